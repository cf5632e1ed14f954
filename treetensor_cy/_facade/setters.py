"""Assignments to a tree that set its leaves instead of adding a key."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._core.containers import TENSOR, TREE_RULES
from . import paths
from .classes import Tensor
from .engine import current
from .op import settle
from .sharing import check_ties


def _set_grad(tree: Any, grad: Any) -> None:
    engine = current()
    call = engine.bind((tree, grad), {})
    settle(engine, call)
    pairs = [call.arguments(position)[0] for position in call.todo()]
    # Tried on aliases first, so that a bad gradient changes nothing.
    call.run(lambda leaf, value: setattr(leaf.detach(), "grad", value))
    for leaf, value in pairs:
        leaf.grad = value


def _set_requires_grad(tree: Any, value: Any) -> None:
    Tensor.requires_grad_(tree, value)


def _try_data(leaf: Any, value: Any) -> None:
    if isinstance(leaf, torch.Tensor) != isinstance(value, torch.Tensor):
        raise TypeError(f"a {type(value).__name__} cannot be a {type(leaf).__name__}'s data")
    leaf.detach().requires_grad_(leaf.requires_grad).data = value


def _set_data(tree: Any, value: Any) -> None:
    engine = current()
    call = engine.bind((tree, value), {}, False, TENSOR, TREE_RULES, True)
    carried = settle(engine, call)
    check_ties(call, call.todo(), id)
    pairs = [(call.columns[0][i], call.columns[1][i]) for i in call.todo()]
    call.run(_try_data)
    # Read first: a value may be another of the leaves.
    for leaf, data in [(leaf, data.detach()) for leaf, data in pairs]:
        leaf.data = data
    for position in carried:
        paths.replace(engine, tree, call.structure.path(position), call.columns[1][position])


def _set_part(name: str, tree: Any, value: Any) -> None:
    Tensor.copy_(getattr(tree, name), value)


def _if_same_paths(name: str, setter: Callable[[Any, Any], None], tree: Any, value: Any) -> None:
    """`data` is also a common key, so only a value shaped like the tree sets the leaves."""
    engine = current()
    own = set(Tensor.paths(tree))
    value = Tensor._adopt(engine, (name,), value)
    if own and isinstance(value, Tensor) and set(Tensor.paths(value)) == own:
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
