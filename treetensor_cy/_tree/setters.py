"""Assignments to a tree that set its leaves instead of adding a key."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._leaves.kinds import data_kind
from .._ops.ties import check_ties
from .._walk import paths, walk
from .._walk.call import Call
from .base import Tree


def _bind(tree: Any, value: Any) -> Call:
    """Only the positions of the tree's data are pending."""
    call = walk.bind((tree, value))
    for position in call.pending_positions():
        if data_kind(call.results[position]) is None:
            call.set_result(position, call.results[position])
    return call


def _set_grad(tree: Any, grad: Any) -> None:
    call = _bind(tree, tree._convert(grad) if walk.is_tree(grad) else grad)
    pairs = [call.arguments(position)[0] for position in call.pending_positions()]
    # Tried on aliases first, so that a bad gradient changes nothing.
    call.run(lambda leaf, value: setattr(leaf.detach(), "grad", value))
    for leaf, value in pairs:
        leaf.grad = value


def _set_requires_grad(tree: Any, value: Any) -> None:
    type(tree).requires_grad_(tree, value)


def _try_data(leaf: Any, value: Any) -> None:
    if isinstance(leaf, torch.Tensor) != isinstance(value, torch.Tensor):
        raise TypeError(f"a {type(value).__name__} cannot be a {type(leaf).__name__}'s data")
    leaf.detach().requires_grad_(leaf.requires_grad).data = value


def _set_data(tree: Any, value: Any) -> None:
    call = _bind(tree, value)
    labels = set(range(len(call.results))) - set(call.pending_positions())
    check_ties(call, call.pending_positions(), id)
    pairs = [(call.leaves[0][i], call.leaves[1][i]) for i in call.pending_positions()]
    call.run(_try_data)
    # Read first: a value may be another of the leaves.
    for leaf, data in [(leaf, data.detach()) for leaf, data in pairs]:
        leaf.data = data
    replaced = {call.structure.path(position): call.leaves[1][position] for position in labels}
    for commit in paths.plan_replacing(tree, replaced):
        commit()


def _set_part(name: str, tree: Any, value: Any) -> None:
    type(tree).copy_(getattr(tree, name), value)


def _if_same_paths(name: str, setter: Callable[[Any, Any], None], tree: Any, value: Any) -> None:
    """`data` is also a common key, so only a value shaped like the tree sets the leaves."""
    own = set(walk.flatten(tree)[1].paths())
    value = Tree._adopt(tree, (name,), value)
    if own and walk.is_tree(value) and set(walk.flatten(value)[1].paths()) == own:
        setter(tree, value)
    else:
        tree[name] = value


SETTERS: dict[str, Callable[[Any, Any], None]] = {
    "grad": _set_grad,
    "requires_grad": _set_requires_grad,
    "data": functools.partial(_if_same_paths, "data", _set_data),
    **{
        name: functools.partial(_if_same_paths, name, functools.partial(_set_part, name))
        for name in ("real", "imag")
    },
}
