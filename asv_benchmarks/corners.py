"""Each feature on awkward trees, through each interface, sorted by ratio to the fastest peer."""

import operator
import sys
import warnings

import numpy as np
import torch
import torch.nn.functional as F

import treetensor_cy as ttorch
import treetensor_cy.numpy as tnp

from .benchmarks import by_hand
from .benchmarks.cases import OURS, Library, read
from .timing import falls_short, time_together

ROWS = 16
INDEX = torch.tensor([3, 9, 0, 3, 12])
ORDER = INDEX.tolist()
MASK = torch.arange(ROWS) % 3 == 0


def flat(count, make=lambda i: torch.randn(ROWS, 6)):
    return {f"k{i}": make(i) for i in range(count)}


def deep():
    tree = flat(1)
    for _ in range(40):
        tree = {"x": torch.randn(ROWS, 6), "next": tree}
    return tree


def with_names():
    return {**flat(12), "name": [f"row {i}" for i in range(ROWS)]}


DTYPES = (torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8)
SHAPES = {
    "1 leaf": lambda: flat(1),
    "3 leaves": lambda: flat(3),
    "100,000 leaves": lambda: {f"n{i}": flat(100) for i in range(1000)},
    "deep": deep,
    "strided": lambda: flat(12, lambda i: torch.randn(6, ROWS).T),
    "mixed dtypes": lambda: flat(12, lambda i: torch.rand(ROWS, 6).mul(9).to(DTYPES[i % 6])),
    "reordered keys": lambda: flat(12),
    "gradients": lambda: flat(12, lambda i: torch.randn(ROWS, 6, requires_grad=True) * 1),
    "Column": with_names,
}


def each(function):
    return lambda x, y, row: by_hand.apply(function, x)


# name: (on trees, given the library's torch; by hand; by hand on a list of names)
FEATURES = {
    "x + y": (
        lambda t, x, y, row: x + y,
        lambda x, y, row: by_hand.apply2(operator.add, x, y),
        list,
    ),
    "x * 2": (lambda t, x, y, row: x * 2, each(lambda a: a * 2), list),
    "x.abs()": (lambda t, x, y, row: x.abs(), each(torch.abs), list),
    "ttorch.abs": (lambda t, x, y, row: t.abs(x), each(torch.abs), list),
    "torch.abs": (lambda t, x, y, row: torch.abs(x), each(torch.abs), list),
    "F.relu": (lambda t, x, y, row: F.relu(x), each(F.relu), list),
    "where": (
        lambda t, x, y, row: t.where(x > 1, x, y),
        lambda x, y, row: by_hand.apply2(lambda a, b: torch.where(a > 1, a, b), x, y),
        list,
    ),
    "leading": (
        lambda t, x, y, row: x * t.leading(MASK),
        each(lambda a: a * MASK.view(-1, *[1] * (a.ndim - 1))),
        list,
    ),
    "x.mul_(1)": (lambda t, x, y, row: x.mul_(1), each(lambda a: a.mul_(1)), None),
    "x.copy_(y)": (
        lambda t, x, y, row: x.copy_(y),
        lambda x, y, row: by_hand.apply2(torch.Tensor.copy_, x, y),
        list,
    ),
    "x.double()": (lambda t, x, y, row: x.double(), each(torch.Tensor.double), list),
    "x.to(cpu)": (lambda t, x, y, row: x.to("cpu"), each(lambda a: a.to("cpu")), None),
    "x.detach()": (lambda t, x, y, row: x.detach(), each(torch.Tensor.detach), None),
    "x.clone()": (lambda t, x, y, row: x.clone(), each(torch.clone), list),
    "x.sum()": (lambda t, x, y, row: x.sum(), lambda x, y, row: by_hand.total(x), None),
    "x.sum(1)": (lambda t, x, y, row: x.sum(1), each(lambda a: a.sum(1)), list),
    "x.max(1)": (
        lambda t, x, y, row: tuple(x.max(1)),
        lambda x, y, row: by_hand.split(lambda a: a.max(1), x),
        list,
    ),
    "x.shape": (lambda t, x, y, row: x.shape, each(lambda a: a.shape), len),
    "reshape": (
        lambda t, x, y, row: x.reshape(4, 4, -1),
        each(lambda a: a.reshape(4, 4, -1)),
        lambda n: [n[i : i + 4] for i in range(0, ROWS, 4)],
    ),
    "x[3]": (lambda t, x, y, row: x[3], lambda x, y, row: by_hand.index(x, 3), lambda n: n[3]),
    "x[:, 1]": (
        lambda t, x, y, row: x[:, 1],
        lambda x, y, row: by_hand.index(x, (slice(None), 1)),
        None,
    ),
    "x[tensor]": (
        lambda t, x, y, row: x[INDEX],
        lambda x, y, row: by_hand.select(x, INDEX),
        lambda n: [n[i] for i in INDEX.tolist()],
    ),
    "x[list]": (
        lambda t, x, y, row: x[ORDER],
        lambda x, y, row: by_hand.select(x, torch.tensor(ORDER)),
        lambda n: [n[i] for i in ORDER],
    ),
    "x[mask]": (
        lambda t, x, y, row: x[MASK],
        lambda x, y, row: by_hand.index(x, MASK),
        lambda n: [a for a, m in zip(n, MASK.tolist()) if m],
    ),
    "x[3] = row": (
        lambda t, x, y, row: x.__setitem__(3, row),
        lambda x, y, row: by_hand.write(x, 3, row),
        None,
    ),
    "stack": (
        lambda t, x, y, row: t.stack([x, y] * 2),
        lambda x, y, row: by_hand.join(torch.stack, [x, y] * 2),
        lambda n: [n] * 4,
    ),
    "torch.cat": (
        lambda t, x, y, row: torch.cat([x, y] * 2),
        lambda x, y, row: by_hand.join(torch.cat, [x, y] * 2),
        lambda n: n * 4,
    ),
    "split": (
        lambda t, x, y, row: x.split(4),
        lambda x, y, row: by_hand.split(lambda a: a.split(4), x),
        lambda n: [n[i : i + 4] for i in range(0, ROWS, 4)],
    ),
    "equal": (
        lambda t, x, y, row: t.equal(x, x),
        lambda x, y, row: all(map(torch.equal, by_hand.flatten(x), by_hand.flatten(x))),
        None,
    ),
    "map": (lambda t, x, y, row: x.map(torch.abs), each(torch.abs), list),
}
# In these a peer does other work: it gives one shape, or reduces leaf by leaf.
OURS_ONLY = {"tensordict": {"x.shape", "x.sum()", "x.max(1)", "x[:, 1]"}, "DI-treetensor": set()}
# Peers that are left out: they take too long on these, or keep strings in another way.
TOO_SLOW = {
    "tensordict": {"Column", "100,000 leaves"},
    "DI-treetensor": {"Column", "deep", "100,000 leaves"},
}


def inputs(shape):
    x, y = SHAPES[shape](), SHAPES[shape]()
    y = dict(reversed(y.items())) if shape == "reordered keys" else y
    return x, y, by_hand.apply(lambda leaf: leaf[0], y)


def without_names(tree):
    return {key: value for key, value in tree.items() if key != "name"}


def tensor_calls(shape):
    plain = inputs(shape)
    trees = {}
    for name in (OURS, "tensordict", "DI-treetensor"):
        if shape not in TOO_SLOW.get(name, ()):
            library = Library(name)
            trees[name] = (
                library.torch,
                *map(library.tree, plain[:2], [ROWS] * 2),
                library.tree(plain[2]),
            )
    names, bare = plain[0].get("name"), [without_names(tree) for tree in plain]
    for feature, (on_trees, on_dicts, on_names) in FEATURES.items():
        calls = {
            OURS: lambda f=on_trees: read(f(*trees[OURS])),
            "hand": lambda f=on_dicts: f(*bare),
        }
        if names and on_names:
            calls["hand"] = lambda f=on_dicts, g=on_names: (f(*bare), g(names))
        for name in set(trees) - {OURS}:
            if feature not in OURS_ONLY[name] and works(lambda f=on_trees, n=name: f(*trees[n])):
                calls[name] = lambda f=on_trees, n=name: f(*trees[n])
        yield feature, calls
    if not names:
        yield (
            "plain dicts",
            {
                OURS: lambda: read(ttorch.add(*plain[:2])),
                "hand": lambda: by_hand.apply2(torch.add, *plain[:2]),
            },
        )
        yield (
            "construct",
            {OURS: lambda: ttorch.Tensor(plain[0]), "hand": lambda: by_hand.copy_dicts(plain[0])},
        )


def numpy_calls(shape):
    if shape in ("gradients", "Column"):
        return
    x, y, row = (by_hand.apply(torch.Tensor.numpy, tree) for tree in inputs(shape))
    a, b, rows = tnp.ndarray(x), tnp.ndarray(y), INDEX.numpy()
    for feature, ours, hand in (
        ("numpy a + b", lambda: a + b, lambda: by_hand.apply2(operator.add, x, y)),
        ("numpy np.abs", lambda: np.abs(a), lambda: by_hand.apply(np.abs, x)),
        ("numpy a[rows]", lambda: a[rows], lambda: by_hand.index(x, rows)),
        ("numpy a[3] = row", lambda: a.__setitem__(3, row), lambda: by_hand.write(x, 3, row)),
        ("numpy stack", lambda: tnp.stack([a, b] * 2), lambda: by_hand.join(np.stack, [x, y] * 2)),
        ("a.tensor()", lambda: a.tensor(), lambda: by_hand.apply(torch.from_numpy, x)),
    ):
        yield feature, {OURS: ours, "hand": hand}


def works(call):
    try:
        call()
    except Exception:
        return False
    return True


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rows = []
    for shape in sys.argv[1:] or SHAPES:
        for source in (tensor_calls, numpy_calls):
            for feature, calls in source(shape):
                times = time_together(calls, rounds=3 if shape.startswith("100") else 11)
                ours = times.pop(OURS)
                peer = min(times, key=times.get)
                behind = any(time < ours for name, time in times.items() if name != "hand")
                short = behind or falls_short(ours, times["hand"])
                rows.append((times[peer] / ours, feature, shape, ours, peer, times[peer], short))
    print("| Work | Tree | Ours, µs | Fastest peer | Its time | Ratio |\n" + "| --- " * 6 + "|")
    for ratio, feature, shape, ours, peer, time, short in sorted(rows):
        mark = "!" if short else ""
        print(f"| {feature} | {shape} | {ours:,.1f} | {peer} | {time:,.1f} | {ratio:.2f}{mark} |")
    print(f"\n{sum(row[-1] for row in rows)} of {len(rows)} fall short (!): under 0.95 of the")
    print("hand-written code beyond 1 µs of fixed cost, or behind tensordict or DI-treetensor.")


if __name__ == "__main__":
    main()
