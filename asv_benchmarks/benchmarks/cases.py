"""Each workload, written for treetensor_cy and for every peer that can do it.

A case takes a `Library` and returns the call to time, or None if that library has no way to do
the work. "hand" and "foreach" work on plain dicts.
"""

import dataclasses
import functools
import operator
import pickle
from collections.abc import Callable

import numpy as np
import torch
from torch.utils.data import default_collate

import treetensor_cy as ttorch

from . import by_hand, data

OURS = "treetensor_cy"
PEERS = ("hand", "foreach", "optree", "tensordict", "DI-treetensor")


@dataclasses.dataclass
class Case:
    group: str
    title: str
    target: float
    make: Callable


CASES = {}


def case(group, title, target):
    def register(make):
        CASES[make.__name__] = Case(group, title, target, make)
        return make

    return register


def read(result):
    """Touch every leaf, so that deferred work is paid for."""
    if type(result) is tuple:
        for tree in result:
            tree.leaves()
    elif type(result) is ttorch.Tensor:
        result.leaves()
    return result


class Library:
    def __init__(self, name):
        self.name = name
        self.has_trees = name in (OURS, "tensordict", "DI-treetensor")
        self.torch = ttorch if name == OURS else torch
        if name == "DI-treetensor":
            import treetensor.torch

            self.torch = treetensor.torch
        if name == "optree":
            import optree

            self.optree = optree

    def tree(self, plain, *batch_size):
        if self.name == "tensordict":
            from tensordict import TensorDict

            return TensorDict(plain, batch_size=batch_size)
        return self.torch.Tensor(plain) if self.has_trees else plain

    def choose(self, trees=None, **others):
        work = trees if self.has_trees else None
        work = others.get("ours" if self.name == OURS else self.name.replace("-", "_"), work)
        return (lambda: read(work())) if self.name == OURS and work is trees else work

    def leafwise(self, function, *operands, trees, foreach=None, **others):
        apply = by_hand.apply if len(operands) == 1 else by_hand.apply2
        return self.choose(
            trees,
            hand=lambda: apply(function, *operands),
            optree=lambda: self.optree.tree_map(function, *operands),
            foreach=foreach and (lambda: by_hand.foreach(foreach, *operands)),
            **others,
        )


def _join(lib, name, trees):
    function, on_trees = getattr(torch, name), getattr(lib.torch, name)
    return lib.choose(
        lambda: on_trees(trees),
        hand=lambda: by_hand.join(function, trees),
        optree=lambda: lib.optree.tree_map(lambda *leaves: function(leaves), *trees),
    )


def _index(lib, tree, rows):
    copies = isinstance(rows, torch.Tensor)
    return lib.choose(
        lambda: tree[rows],
        hand=lambda: (by_hand.select if copies else by_hand.index)(tree, rows),
        optree=lambda: lib.optree.tree_map(lambda x: x[rows], tree),
    )


def _write(lib, buffer, rows, values):
    def on_trees():
        buffer[rows] = values
        return buffer

    return lib.choose(on_trees, ours=on_trees, hand=lambda: by_hand.write(buffer, rows, values))


@case("batch", "stack 48 steps", 2)
def stack(lib):
    return _join(lib, "stack", [lib.tree(data.step()) for _ in range(48)])


@case("batch", "cat 12 batches", 1.5)
def cat(lib):
    return _join(lib, "cat", [lib.tree(data.step(8), 8) for _ in range(12)])


@case("batch", "gather 192 of 30,000 rows", 2)
def gather(lib):
    return _index(lib, lib.tree(data.step(30_000), 30_000), torch.randint(0, 30_000, (192,)))


@case("batch", "write one row", 4)
def write_row(lib):
    return _write(lib, lib.tree(data.step(1000), 1000), 17, lib.tree(data.step()))


@case("batch", "write 24 rows by index", 3)
def write_rows(lib):
    rows = torch.randperm(1000)[:24]
    return _write(lib, lib.tree(data.step(1000), 1000), rows, lib.tree(data.step(24), 24))


@case("batch", "clone a step", 2)
def clone(lib):
    tree = lib.tree(data.step())
    return lib.leafwise(torch.clone, tree, trees=lambda: tree.clone())


@case("batch", "build, stack, cast, edit, split", 1.2)
def pipeline(lib):
    samples = [
        {"a": torch.rand(3, 8), "b": torch.rand(6), "c": {"d": torch.randint(0, 10, (1,))}}
        for _ in range(4)
    ]

    def on_trees():
        make = (lambda s: lib.tree(s).clone()) if lib.name == "tensordict" else lib.torch.tensor
        batch = lib.torch.stack([make(sample) for sample in samples]).float()
        batch["b"] = lib.torch.pow(batch["b"], 2) + 1.0
        batch["c"]["noise"] = torch.zeros(4, 3, 4, 5)
        batch["b"].mean(), batch["a"][:, ::2]
        return tuple(batch.split(1))

    def on_dicts():
        batch = by_hand.join(torch.stack, [by_hand.apply(torch.clone, s) for s in samples])
        batch = by_hand.apply(torch.Tensor.float, batch)
        batch["b"] = torch.pow(batch["b"], 2) + 1.0
        batch["c"]["noise"] = torch.zeros(4, 3, 4, 5)
        batch["b"].mean(), batch["a"][:, ::2]
        return by_hand.split(lambda x: x.split(1), batch)

    return lib.choose(on_trees, hand=on_dicts)


@case("view", "one row", 1)
def row(lib):
    return _index(lib, lib.tree(data.step(48), 48), 5)


@case("view", "a slice", 1)
def rows(lib):
    return _index(lib, lib.tree(data.step(48), 48), slice(4, 20))


@case("view", "unbind 48", 1)
def unbind(lib):
    tree = lib.tree(data.step(48), 48)
    return lib.choose(lambda: tree.unbind(0), hand=lambda: by_hand.split(torch.unbind, tree))


@case("view", "split by 6", 1)
def split(lib):
    tree = lib.tree(data.step(48), 48)
    return lib.choose(lambda: tree.split(6), hand=lambda: by_hand.split(lambda x: x.split(6), tree))


@case("math", "params times a scalar", 3)
def scale(lib):
    x = lib.tree(data.params())
    return lib.leafwise(
        lambda a: a * 0.3, x, trees=lambda: x * 0.3, foreach=lambda a: torch._foreach_mul(a, 0.3)
    )


def _add(lib, x, y):
    return lib.leafwise(operator.add, x, y, trees=lambda: x + y, foreach=torch._foreach_add)


@case("math", "params + params", 1.5)
def add(lib):
    return _add(lib, lib.tree(data.params()), lib.tree(data.params()))


@case("math", "tanh", 1.5)
def tanh(lib):
    x = lib.tree(data.params())
    return lib.leafwise(torch.tanh, x, trees=lambda: x.tanh(), foreach=torch._foreach_tanh)


@case("math", "five-operation chain", 5)
def chain(lib):
    x, y = lib.tree(data.params()), lib.tree(data.params())

    def formula(a, b):
        return ((a - b) / (b.abs() + 1e-3)).clamp(-2.0, 2.0)

    def foreach(a, b):
        scale = torch._foreach_abs(b)
        torch._foreach_add_(scale, 1e-3)
        out = torch._foreach_sub(a, b)
        torch._foreach_div_(out, scale)
        torch._foreach_clamp_min_(out, -2.0)
        torch._foreach_clamp_max_(out, 2.0)
        return out

    return lib.leafwise(formula, x, y, trees=lambda: formula(x, y), foreach=foreach)


@case("math", "lerp_", 2)
def lerp_(lib):
    x, y = lib.tree(data.params()), lib.tree(data.params())

    def foreach():
        torch._foreach_lerp_(by_hand.flatten(x), by_hand.flatten(y), 0.01)
        return x

    return lib.choose(
        lambda: x.lerp_(y, 0.01),
        hand=lambda: by_hand.apply2(lambda a, b: a.lerp_(b, 0.01), x, y),
        foreach=foreach,
    )


@case("math", "whole-tree sum", 6)
def total(lib):
    x = lib.tree(data.params())
    return lib.choose(
        lambda: x.sum(), hand=lambda: by_hand.total(x), tensordict=lambda: x.sum(reduce=True)
    )


@functools.lru_cache(maxsize=1)
def _shared(make):
    """Large inputs are made once: where their pages lie changes a copy's time by a fifth."""
    return make()


def _frame_list():
    return [data.frames() for _ in range(32)]


def _frame_buffer():
    return data.frames(2000), torch.randint(0, 2000, (128,))


def _large_pair():
    return data.wide(4, 1_000_000), data.wide(4, 1_000_000)


@case("large", "stack 32 frames", 0.95)
def stack_frames(lib):
    return _join(lib, "stack", [lib.tree(frame) for frame in _shared(_frame_list)])


@case("large", "gather 128 of 2,000 frames", 0.95)
def gather_frames(lib):
    buffer, rows = _shared(_frame_buffer)
    return _index(lib, lib.tree(buffer, 2000), rows)


@case("large", "add million-element leaves", 0.95)
def add_large(lib):
    return _add(lib, *map(lib.tree, _shared(_large_pair)))


def _identity(leaf, *others):
    return leaf


@case("pytree", "flatten params", 3)
def flatten(lib):
    x = data.params()
    return lib.choose(
        ours=lambda: ttorch.pytree.tree_flatten(x)[0], optree=lambda: lib.optree.tree_flatten(x)[0]
    )


@case("pytree", "map over one tree", 1.5)
def map_one(lib):
    x = data.params()
    return lib.leafwise(_identity, x, trees=None, ours=lambda: ttorch.pytree.tree_map(_identity, x))


@case("pytree", "map over two trees", 1.5)
def map_two(lib):
    x, y = data.params(), data.params()
    ours = ttorch.pytree.tree_map
    return lib.leafwise(_identity, x, y, trees=None, ours=lambda: ours(_identity, x, y))


@case("io", "collate 48 dicts", 2.5)
def collate(lib):
    samples = [data.step() for _ in range(48)]
    return lib.choose(
        ours=lambda: read(ttorch.collate(samples)), hand=lambda: default_collate(samples)
    )


@case("io", "pickle a step and back", 5)
def pickling(lib):
    tree = lib.tree(data.step())

    def round_trip():
        return pickle.loads(pickle.dumps(tree))

    return lib.choose(round_trip, hand=round_trip)


@case("toolkit", "handler dispatch", 3)
def handlers(lib):
    tree = {**data.params(), "names": ["a", "b", None]}
    by_type = {str: _identity, type(None): _identity, torch.Tensor: _identity}
    return lib.choose(
        ours=lambda: ttorch.recursive_dict_list_tuple_apply(tree, by_type),
        hand=lambda: by_hand.dispatch(tree, by_type),
    )


def _sequences():
    return [torch.randn(int(length), 16) for length in torch.randint(5, 60, (64,))]


@case("toolkit", "pad 64 sequences, with mask", 1.5)
def pad(lib):
    sequences = _sequences()

    def ours():
        nested = ttorch.NestedTensor(sequences)
        return [nested.tensor, nested.mask]

    def hand():
        padded = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
        lengths = torch.tensor([sequence.shape[0] for sequence in sequences])
        return [padded, torch.arange(padded.shape[1]) < lengths[:, None]]

    return lib.choose(ours=ours, hand=hand)


@case("toolkit", "ragged elementwise (hand: torch.nested)", 2)
def ragged_math(lib):
    sequences = _sequences()
    ours = ttorch.NestedTensor(sequences)
    jagged = torch.nested.nested_tensor(sequences, layout=torch.jagged)
    return lib.choose(
        ours=lambda: (ours * 2 + ours).concat, hand=lambda: (jagged * 2 + jagged).values()
    )


@case("toolkit", "stack 48 numpy steps", 2)
def stack_numpy(lib):
    import treetensor_cy.numpy as tnp

    steps = [by_hand.apply(torch.Tensor.numpy, data.step()) for _ in range(48)]
    return lib.choose(ours=lambda: tnp.stack(steps), hand=lambda: by_hand.join(np.stack, steps))


@case("basics", "read t.obs.joints", 0.5)
def attribute(lib):
    t = lib.tree(data.step())

    def by_key():
        for _ in range(20):
            t["obs"]["joints"], t["obs"]["lidar"], t["next"]["joints"], t["next"]["lidar"]

    def by_attribute():
        for _ in range(20):
            t.obs.joints, t.obs.lidar, t.next.joints, t.next.lidar  # noqa: B018

    return lib.choose(by_attribute, ours=by_attribute, hand=by_key, tensordict=by_key)


@case("basics", "build a tree from a step dict", 1)
def construct(lib):
    plain = data.step()
    return lib.choose(
        lambda: lib.tree(plain),
        ours=lambda: ttorch.Tensor(plain),
        hand=lambda: by_hand.copy_dicts(plain),
    )


def prepare(name, library):
    """The call to time for one case and library, on the same data for every library."""
    torch.manual_seed(0)
    return CASES[name].make(Library(library))
