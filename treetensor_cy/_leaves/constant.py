"""What belongs to the whole batch, and not to its rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic

import numpy as np
import torch
from torch.utils import _pytree
from typing_extensions import TypeVar

from .._walk import containers, walk
from .._walk.containers import TENSOR, PerBatch
from .column import same_value
from .protocol import Facts, LabelKind, Replacement, plain_value
from .rows import RowChange

_V = TypeVar("_V", default=Any)


class Constant(PerBatch, Generic[_V]):
    """One value for a whole batch. Moves of rows and arithmetic leave it alone.

    >>> batch = ttorch.Tensor({"y": [0, 1], "classes": Constant(["cat", "dog"])})
    >>> (batch[[1, 0, 1]] * 2).classes.value
    ['cat', 'dog']
    """

    __slots__ = ("value",)
    __module__ = "treetensor_cy"  # as pickles name it
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: _V) -> None:
        self.value = value

    def to(self, device: Any, non_blocking: bool = False) -> Constant[_V]:
        """With the tensors in it on `device`. Their dtypes never change."""
        leaves, spec = _pytree.tree_flatten(self.value)
        moved = [
            x.to(device, non_blocking=non_blocking) if walk.tag(x) == TENSOR else x for x in leaves
        ]
        is_there = all(a is b for a, b in zip(leaves, moved))
        return self if is_there else Constant(_pytree.tree_unflatten(moved, spec))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant):
            return False
        mine, theirs = _by_path(self.value), _by_path(other.value)
        return mine.keys() == theirs.keys() and all(_is_same(mine[p], theirs[p]) for p in mine)

    def __repr__(self) -> str:
        return f"Constant({self.value!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.value,)


def _by_path(value: Any) -> dict[Any, Any]:
    return dict(_pytree.tree_flatten_with_path(value)[0])


def _is_same(left: Any, right: Any) -> bool:
    if left is right or walk.tag(left) not in (TENSOR, containers.ARRAY):
        return same_value(left, right) or (type(left) is float and left != left and right != right)
    if walk.tag(right) != walk.tag(left) or left.shape != right.shape:
        return False
    if getattr(left, "is_meta", False) or getattr(right, "is_meta", False):
        return left.device == right.device
    right = right if isinstance(right, np.ndarray) else right.to(left.device)
    return bool(((left == right) | ((left != left) & (right != right))).all())


def _one_value(leaves: list[Any]) -> Any:
    if not all(same_value(leaves[0], leaf) for leaf in leaves):
        raise RuntimeError(
            "a Constant belongs to the whole batch, so it cannot differ between rows"
        )
    return leaves[0]


class WrappedConstant(LabelKind):
    name, types, file_version = "Constant", (Constant,), 2

    def describe(self, leaf: Constant) -> Facts:
        return Facts(None, "Constant")

    def row_shape(self, leaf: Constant) -> None:
        return None

    def blank(self, row: Constant, shape: tuple[int, ...], device: Any) -> Constant:
        return row if device is None else row.to(device)

    def follow(self, leaf: Constant, change: RowChange) -> Constant:
        return leaf

    def join(self, leaves: list[Any], change: RowChange) -> Constant:
        return _one_value(leaves)

    def choose(self, leaves: list[Any], masks: list[Any], change: RowChange) -> Constant:
        return _one_value(leaves)

    def plan_write(
        self, leaf: Constant, index: Any, value: Any, change: RowChange
    ) -> Replacement | None:
        value = value if isinstance(value, Constant) else Constant(value)
        if index is Ellipsis and not change.may_have_aliases(index):
            return Replacement(value)
        _one_value([leaf, value])
        return None

    def encode(self, leaf: Constant, store: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
        return {"kind": self.name, "value": _encode(leaf.value, store)}

    def decode(self, node: dict[str, Any], read: Callable[[Any], torch.Tensor]) -> Constant:
        return Constant(_decode(node["value"], read))


def _encode(value: Any, store: Callable[[torch.Tensor], Any]) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return ["tensor", store(value)]
    if type(value) in (list, tuple):
        return [type(value).__name__, [_encode(item, store) for item in value]]
    if type(value) is dict:
        return ["dict", [_encode(pair, store) for pair in value.items()]]
    return ["plain", plain_value(value)]


def _decode(node: list[Any], read: Callable[[Any], torch.Tensor]) -> Any:
    kind, content = node
    if kind in ("tensor", "plain"):
        return read(content) if kind == "tensor" else content
    build: Any = {"list": list, "tuple": tuple, "dict": dict}[kind]
    return build(_decode(item, read) for item in content)


WRAPPED_CONSTANT = WrappedConstant()
