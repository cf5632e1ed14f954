"""Workloads that are more than one expression, written for each library that can do them."""

import pickle

import numpy as np
import torch
from torch.utils.data import default_collate

import treetensor_cy as ttorch
import treetensor_cy.numpy as tnp

from . import by_hand, data
from .case import case, read


def _join(lib, name, trees):
    function, on_trees = getattr(torch, name), getattr(lib.torch, name)
    return lib.choose(
        lambda: on_trees(trees),
        hand=lambda: by_hand.join(function, trees),
        optree=lambda: lib.optree.tree_map(lambda *leaves: function(leaves), *trees),
    )


@case("wide", "stack 48 steps")
def stack(lib):
    return _join(lib, "stack", [lib.tree(data.step()) for _ in range(48)])


@case("wide", "cat 12 batches")
def cat(lib):
    return _join(lib, "cat", [lib.tree(data.step(8), 8) for _ in range(12)])


@case("everyday", "stack 8 numpy steps")
def stack_steps(lib):
    steps = [by_hand.apply(lambda leaf: leaf.numpy()[()], data.control()) for _ in range(8)]

    def hand():
        return {key: torch.from_numpy(np.array([step[key] for step in steps])) for key in steps[0]}

    return lib.choose(ours=lambda: read(ttorch.stack(steps)), hand=hand)


@case("everyday", "stack_union of 8 steps")
def stack_union(lib):
    steps = [by_hand.apply(lambda leaf: leaf.numpy()[()], data.control()) for _ in range(8)]
    steps[2]["score"] = steps[5]["score"] = np.float32(3)

    def hand():
        examples, batch, present = {k: v for step in steps for k, v in step.items()}, {}, {}
        for key, example in examples.items():
            found = [key in step for step in steps]
            blank = None if all(found) else np.zeros_like(example)
            batch[key] = torch.from_numpy(np.array([step.get(key, blank) for step in steps]))
            present[key] = torch.from_numpy(np.array(found))
        return batch, present

    return lib.choose(ours=lambda: read(ttorch.stack_union(steps)), hand=hand)


@case("wide", "build, stack, cast, edit, split")
def pipeline(lib):
    samples = [
        {"a": torch.rand(3, 8), "b": torch.rand(6), "c": {"d": torch.randint(0, 10, (1,))}}
        for _ in range(4)
    ]

    def on_trees():
        batch = lib.torch.stack([lib.tree(sample) for sample in samples]).float()
        batch["b"] = lib.torch.pow(batch["b"], 2) + 1.0
        batch["c"]["noise"] = torch.zeros(4, 3, 4, 5)
        batch["b"].mean(), batch["a"][:, ::2]
        return tuple(batch.split(1))

    def on_dicts():
        batch = by_hand.apply(torch.Tensor.float, by_hand.join(torch.stack, samples))
        batch["b"] = torch.pow(batch["b"], 2) + 1.0
        batch["c"]["noise"] = torch.zeros(4, 3, 4, 5)
        batch["b"].mean(), batch["a"][:, ::2]
        return by_hand.split(lambda x: x.split(1), batch)

    return lib.choose(on_trees, hand=on_dicts)


def summing(lib, plain):
    x, leaves = lib.tree(plain), by_hand.flatten(plain)
    forms = [lambda: torch.stack([leaf.sum() for leaf in leaves]).sum()]
    if len({leaf.dtype for leaf in leaves}) == 1:
        forms.append(lambda: torch._utils._flatten_dense_tensors(leaves).sum())
    return lib.choose(
        lambda: x.sum(), ours=lambda: x.sum(), hand=forms, tensordict=lambda: x.sum(reduce=True)
    )


def comparing(lib, plain):
    other = by_hand.apply(torch.clone, plain)
    x, y, pairs = lib.tree(plain), lib.tree(other), list(zip(*map(by_hand.flatten, (plain, other))))
    return lib.choose(ours=lambda: x.equal(y), hand=lambda: all(a.equal(b) for a, b in pairs))


@case("wide", "whole-tree sum")
def total(lib):
    return summing(lib, data.params())


@case("large", "stack 32 frames")
def stack_frames(lib):
    frames = _frames(32)
    return _join(lib, "stack", [lib.tree(frame) for frame in by_hand.split(torch.unbind, frames)])


_frames = data.shared(data.frames)


def _identity(leaf, *others):
    return leaf


@case("wide", "flatten params")
def flatten(lib):
    x = data.sorted_keys(data.params())  # optree sorts them
    leaves, optree = ttorch.pytree.tree_flatten, getattr(lib, "optree", None)
    return lib.choose(
        ours=lambda: leaves(x)[0],
        hand=lambda: by_hand.flatten(x),
        optree=lambda: optree.tree_flatten(x)[0],
    )


@case("wide", "map over one tree")
def map_one(lib):
    x = data.params()
    return lib.choose(
        ours=lambda: ttorch.pytree.tree_map(_identity, x),
        hand=lambda: by_hand.apply(_identity, x),
        optree=lambda: lib.optree.tree_map(_identity, x),
    )


@case("wide", "collate 48 dicts")
def collate(lib):
    samples = [data.step() for _ in range(48)]
    return lib.choose(
        ours=lambda: read(ttorch.collate(samples)), hand=lambda: default_collate(samples)
    )


@case("wide", "pickle a step and back")
def pickling(lib):
    tree = lib.tree(data.step())

    def round_trip():
        return pickle.loads(pickle.dumps(tree))

    def through_numpy():
        arrays = pickle.loads(pickle.dumps(by_hand.apply(torch.Tensor.numpy, tree)))
        return by_hand.apply(torch.from_numpy, arrays)

    return lib.choose(round_trip, hand=[round_trip, through_numpy])


@case("toolkit", "handler dispatch")
def handlers(lib):
    tree = {**data.params(), "names": ["a", "b", None]}
    by_type = {str: _identity, type(None): _identity, torch.Tensor: _identity}
    return lib.choose(
        ours=lambda: ttorch.recursive_dict_list_tuple_apply(tree, by_type),
        hand=lambda: by_hand.dispatch(tree, by_type),
    )


@case("toolkit", "stack 48 numpy steps")
def stack_numpy(lib):
    steps = [by_hand.apply(torch.Tensor.numpy, data.step()) for _ in range(48)]
    return lib.choose(ours=lambda: tnp.stack(steps), hand=lambda: by_hand.join(np.stack, steps))


@case("basics", "read t.obs.joints")
def attribute(lib):
    t = lib.tree(data.step())

    def by_key():
        for _ in range(20):
            t["obs"]["joints"], t["obs"]["lidar"], t["next"]["joints"], t["next"]["lidar"]

    def by_attribute():
        for _ in range(20):
            t.obs.joints, t.obs.lidar, t.next.joints, t.next.lidar  # noqa: B018

    return lib.choose(by_attribute, ours=by_attribute, hand=by_key, tensordict=by_key)


@case("basics", "build a tree from a step dict")
def construct(lib):
    plain = data.step()
    return lib.choose(
        lambda: lib.tree(plain),
        ours=lambda: ttorch.Tensor(plain),
        hand=lambda: by_hand.copy_dicts(plain),
    )
