"""Random programs of moves, views and writes, beside plain lists of rows.

A model is a numpy array of `Row` objects. A view of a tree has the same objects, and a copy has new
ones. After each step every tree must hold, in every field, what its model says.
"""

import copy
import dataclasses
import os
import random

import numpy as np
import pytest
import torch

import treetensor_cy as ttorch

SEEDS = range(int(os.environ.get("TREETENSOR_SEEDS", 60)))


@dataclasses.dataclass
class Row:
    number: int
    length: int  # of its ragged field, which a write must keep


def copied(model):
    return np.fromiter(map(copy.copy, model.flat), object).reshape(model.shape)


def tree_of(model, ragged):
    numbers = torch.tensor([row.number for row in model.flat], dtype=torch.int64).view(model.shape)
    names = np.array([f"row{row.number}" for row in model.flat], object).reshape(model.shape)
    fields = {
        "id": numbers.clone(),
        "x": numbers[..., None].float() + torch.zeros(2),
        "mode": "train",
    }
    fields["meta"] = {"name": ttorch.Column(names) if model.ndim else names[()], "none": None}
    if ragged:
        items = [torch.full((row.length,), row.number) for row in model.flat]
        fields["tokens"] = items[0] if model.ndim == 0 else ttorch.NestedTensor(items or [[0]])
        fields["tokens"] = fields["tokens"] if model.size else fields["tokens"][:0]
    return ttorch.Tensor(fields)


def assert_holds(tree, model):
    numbers = np.array([row.number for row in model.flat], np.int64).reshape(model.shape)
    assert tree.id.tolist() == numbers.tolist() == tree.x[..., 1].tolist()
    assert tree.meta.name.shape == model.shape and tree.meta.none is None
    assert list(tree.meta.name.to_array().flat) == [f"row{n}" for n in numbers.flat]
    assert torch.as_tensor(tree.mode == "train").all()
    if "tokens" in tree:
        assert tree.tokens.tolist() == [[row.number] * row.length for row in model]


def random_index(rng, shape):
    """An index without repeats, and whether it gives a view."""
    size = shape[0]
    some = rng.sample(range(size), rng.randint(1, size))
    steps = slice(rng.randrange(size), rng.choice([None, size]), rng.randint(1, 2))
    choices = [(steps, True), (some, False), (np.isin(np.arange(size), some), False)]
    if len(shape) == 2:
        other = rng.randrange(shape[1])
        choices += [(some[0], True), ((steps, other), True), ((some, other), False)]
        choices += [((slice(None), [other]), False), ((some[0], slice(other, None)), True)]
        choices += [(np.arange(size * shape[1]).reshape(shape) % 2 == 0, False)]
    return rng.choice(choices)


def move(rng, tree, model):
    """The moved tree and model, and whether they are views; None if torch decides that."""
    dim = rng.randrange(model.ndim)
    size, (index, is_view) = model.shape[dim], random_index(rng, model.shape)
    order = torch.tensor([rng.randrange(size) for _ in range(3)])
    start, part = rng.randrange(size), rng.randrange(2) if size > 1 else 0
    moves = [
        lambda: (tree[index], model[index], is_view),
        lambda: (tree[index], model[index], is_view),
        lambda: (tree.flip(dim), np.flip(model, dim), False),
        lambda: (torch.roll(tree, 1, dim), np.roll(model, 1, dim), False),
        lambda: (tree.index_select(dim, order), model.take(order.numpy(), dim), False),
        lambda: (tree.repeat_interleave(2, dim), model.repeat(2, dim), False),
        lambda: (tree.narrow(dim, start, 1), model.take([start], dim), True),
        lambda: (tree.tensor_split(2, dim)[part], np.array_split(model, 2, dim)[part], True),
        lambda: (ttorch.cat([tree, tree * 1], dim), np.concatenate([model, model], dim), False),
        lambda: (tree * 1, model, False),
        lambda: (tree.clone(), model, False),
        lambda: (tree.map(torch.abs), model, False),
        lambda: (tree.detach().to("cpu"), model, True),
    ]
    if "tokens" not in tree and model.ndim == 1:
        moves += [
            lambda: (tree.unsqueeze(0), model[None], True),
            lambda: (ttorch.stack([tree, tree], part), np.stack([model, model], part), False),
            lambda: (tree.unflatten(0, (-1, 2 - size % 2)), model.reshape(-1, 2 - size % 2), True),
        ] * 2
    if model.ndim == 2:
        moves += [
            lambda: (tree.transpose(0, 1), model.T, True),
            lambda: (tree.flatten(0, 1), model.reshape(-1), None),
            lambda: (tree.unbind(dim)[start], model.take(start, dim), True),
        ]
    return rng.choice(moves)()


def write(rng, tree, model):
    index, is_view = random_index(rng, model.shape)
    if rng.random() < 0.3:
        index, is_view = tuple(rng.randrange(size) for size in model.shape), False
        index = index[0] if model.ndim == 1 else index
    targets = np.asarray(model[index], object)
    new = copied(targets)
    for row in new.flat:
        row.number = rng.randrange(1000)
    value = tree_of(new, "tokens" in tree)
    if is_view and rng.random() < 0.5:
        tree[index].copy_(value)
    else:
        tree[index] = value.to_dict() if rng.random() < 0.3 else value
    for target, row in zip(targets.flat, new.flat):
        target.number = row.number


def refused_write(rng, tree, model):
    """A write that would reach only some fields of some tree's row."""
    at = (0,) * model.ndim
    row = tree_of(np.asarray(Row(-1, model[at].length), object), "tokens" in tree)
    attempts = [
        lambda: tree[at].copy_(row),
        lambda: tree.float().__setitem__(at, row),
        lambda: tree.pick("x", "meta").__setitem__((*at, 0), row.pick("x", "meta")[0]),
        lambda: tree.pick("x", "meta")[..., :1].__setitem__(at, row.pick("x", "meta")[:1]),
    ]
    with pytest.raises((RuntimeError, ValueError), match=r"meta\.name"):
        rng.choice(attempts)()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(seed, all_paths):
    rng = random.Random(seed)
    model = np.fromiter((Row(number, rng.randint(0, 3)) for number in range(6)), object)
    pool = [(tree_of(model, ragged=seed % 2), model)]
    for _ in range(30):
        tree, model = rng.choice(pool[-3:] + pool[:1])
        step = rng.random()
        if step < 0.55 and model.size < 50:
            moved, rows, is_view = move(rng, tree, model)
            is_view = torch._C._is_alias_of(tree.id, moved.id) if is_view is None else is_view
            if is_view == torch._C._is_alias_of(tree.x, moved.x):
                pool.append((moved, rows if is_view else copied(rows)))
        else:
            (write if step < 0.9 else refused_write)(rng, tree, model)
        for pair in pool:
            assert_holds(*pair)
