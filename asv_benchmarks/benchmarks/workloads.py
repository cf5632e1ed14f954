"""Each one-line workload, with the best hand-written forms of it. See `Expression`."""

import torch

from . import by_hand
from .expressions import Expression


def _in_order_of(lead, tree):
    return by_hand.join(lambda pair: pair[1], [lead, tree])


def foreach(kernel):
    """With the lists of leaves kept from call to call, and a scalar as a ready tensor."""

    def prepare(operands):
        x, y = by_hand.flatten(operands.x), by_hand.flatten(_in_order_of(operands.x, operands.y))
        half = operands.half
        if operands.names is not None or len({leaf.dtype for leaf in x}) > 1:
            return None

        def call():
            result = kernel(x, y, half)
            is_in_place = result is None or result is x
            return operands.x if is_in_place else by_hand.unflatten(operands.x, iter(result))

        return call

    return prepare


def _chain(x, y, half, tiny=torch.tensor(1e-3)):  # noqa: B008
    scale = torch._foreach_abs(y)
    torch._foreach_add_(scale, tiny, alpha=1)
    out = torch._foreach_sub(x, y)
    torch._foreach_div_(out, scale)
    torch._foreach_clamp_min_(out, -2.0)
    torch._foreach_clamp_max_(out, 2.0)
    return out


def write(code, *loops, names="pass", **options):
    return Expression(code, loops, names, "write", **options)


def pieces(code, names):
    return Expression(code, names=names, gives="trees")


LEADING = "mask[(...,) + (None,) * (x.ndim - 1)]"
PICKED = "[names[i] for i in index.tolist()]"
IN_FOURS = "[names[i : i + 4] for i in range(0, len(names), 4)]"

WORK = {
    "x + y": Expression("x + y", other=foreach(lambda x, y, half: torch._foreach_add(x, y))),
    "x * 0.5": Expression(
        "x * 0.5",
        ("x * 0.5", "x * half"),
        other=foreach(lambda x, y, half: torch._foreach_mul(x, half)),
    ),
    "tanh": Expression("x.tanh()", other=foreach(lambda x, y, half: torch._foreach_tanh(x))),
    "chain": Expression("((x - y) / (y.abs() + 1e-3)).clamp(-2.0, 2.0)", other=foreach(_chain)),
    "normalise": Expression(
        "((x - mean) / std).clamp(-5.0, 5.0)",
        ("((x - mean) / std).clamp(-5.0, 5.0)", "(x - mean).div_(std).clamp_(-5.0, 5.0)"),
    ),
    "x.abs()": Expression("x.abs()"),
    "ttorch.abs": Expression("t.abs(x)"),
    "torch.abs": Expression("torch.abs(x)"),
    "plain dicts": Expression("t.add(p, q)"),
    "F.relu": Expression("F.relu(x)"),
    "map": Expression("x.map(torch.abs)", ("torch.abs(x)",)),
    "where": Expression("t.where(x > 1, x, y)"),
    "where leading": Expression(
        "t.where(t.leading(mask), x, y)", (f"torch.where({LEADING}, x, y)",)
    ),
    "times leading": Expression("x * t.leading(mask)", (f"x * {LEADING}",)),
    "mean(0)": Expression("x.mean(0)"),
    "sum(1)": Expression("x.sum(1)"),
    "max(1)": pieces("x.max(1)", "[list(names), list(names)]"),
    "lerp_": write(
        "x.lerp_(y, 0.01)", other=foreach(lambda x, y, half: torch._foreach_lerp_(x, y, 0.01))
    ),
    "add_": write("x.add_(y)", other=foreach(lambda x, y, half: torch._foreach_add_(x, y))),
    "mul_": write("x.mul_(1)"),
    "copy_": write("x.copy_(y)", names="names[:] = names"),
    "to": Expression("x.to(cpu)", names="names"),
    "float": Expression("x.float()", names="names"),
    "double": Expression("x.double()"),
    "zeros_like": Expression("t.zeros_like(x)"),
    "clone": Expression("x.clone()"),
    "detach": Expression("x.detach()", names="names"),
    "row": Expression("x[5]", names="names[5]"),
    "slice": Expression("x[4:12]", names="names[4:12]"),
    "x[:, 2]": Expression("x[:, 2]", names="names"),
    "flatten": Expression("x.flatten(0, 1)", names="[name for line in names for name in line]"),
    "unsqueeze": Expression("x.unsqueeze(0)", ("x.unsqueeze(0)", "x[None]"), "[names]"),
    "reshape": Expression("x.reshape(4, 4, -1)", names=IN_FOURS),
    "unbind": pieces("x.unbind(0)", "names"),
    "split": pieces("x.split(4)", IN_FOURS),
    "chunk": pieces(
        "x.chunk(4)", "[names[i : i + n] for n in [len(names) // 4] for i in range(0, 4 * n, n)]"
    ),
    "gather": Expression("x[index]", ("x.index_select(0, index)",), PICKED),
    "gather by list": Expression(
        "x[order]", ("x.index_select(0, chosen)",), PICKED, before="chosen = torch.tensor(order)"
    ),
    "index_select": Expression("x.index_select(0, index)", names=PICKED),
    "sample": Expression(
        "x[chosen]",
        ("x.index_select(0, chosen)", "torch.from_numpy(a.take(numbers, 0))"),
        "[names[i] for i in numbers.tolist()]",
        before="chosen, numbers = next(samples)",
    ),
    "mask": Expression(
        "x[chosen]",
        names="[name for name, keep in zip(names, chosen.tolist()) if keep]",
        before="chosen = next(masks)",
    ),
    "repeat_interleave": Expression(
        "x.repeat_interleave(4, dim=0)", names="[name for name in names for _ in range(4)]"
    ),
    "stack": Expression("t.stack([x, y, x, y])", names="[names] * 4"),
    "cat": Expression("torch.cat([x, y])", names="names + names"),
    "write row": write("x[5] = row", names="names[5] = names[0]"),
    "write step": write("x[5] = step", "a[5] = step"),
    "write rows": write("x[index] = some"),
    "write cell": write("x[3, 5] = mean"),
    "write cells": write("x[3, index] = some"),
    "fill rows": write("x[mask] = 0"),
    "wrap": Expression("t.Tensor(arrays)", ("torch.from_numpy(arrays)",)),
    "numpy a + b": Expression("a + b"),
    "numpy abs": Expression("np.abs(a)"),
    "numpy gather": Expression("a[array]", ("a.take(array, 0)",)),
    "numpy write": write("a[5] = step"),
    "numpy stack": Expression("tnp.stack([a, b, a, b])", ("np.stack([a, b, a, b])",)),
    "numpy to tensors": Expression("a.tensor()", ("torch.from_numpy(a)",)),
}
