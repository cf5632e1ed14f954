"""Trees of Python values: what a tree of tensors gives where a tensor would give no tensor."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from .._leaves.column import Column
from .._table.operators import all_operators
from .._walk import paths, walk
from .._walk.containers import VALUE_RULES
from .base import Tree, yield_to_keys

_V = TypeVar("_V", bound=type)
NO_KEYS: dict[str, Any] = {}


def is_inert(value: Any) -> bool:
    """Whether a leaf of a tree of values was only carried along from the tensor tree."""
    return value is None or isinstance(value, (str, Column))


def _equals(left: Any, right: Any) -> bool:
    """Part by part where `right` has the same parts; else `right` must equal every leaf."""
    mine = paths.parts_of(left)
    if mine is None:
        right = tuple(right) if _is_size(left) and isinstance(right, list) else right
        if isinstance(left, Column) or isinstance(right, Column):
            return (left == right) is True
        return not walk.is_tree(right) and bool(left == right)
    theirs = paths.parts_of(right)
    alike = theirs is not None and walk.is_tree(left) == walk.is_tree(right)
    paired = alike and set(mine) == set(theirs or ())
    if paired and all(_equals(mine[key], (theirs or {})[key]) for key in mine):
        return True
    if walk.is_tree(right) or (alike and not any(map(_is_size, mine.values()))):
        return False
    compared = [part for part in mine.values() if is_inert(right) or not is_inert(part)]
    return all(_equals(part, right) for part in compared)


def _is_size(value: Any) -> bool:
    return isinstance(value, torch.Size)


class Values(Tree):
    """A tree of Python values. `==` gives one bool; a single value is compared with each leaf."""

    __slots__ = ()
    __hash__ = None
    _rules = VALUE_RULES

    def __eq__(self, other: object) -> bool:
        walk.flatten(self, VALUE_RULES)  # refuses cycles
        return _equals(self, other)

    def _each(self, function: Any, family: type[Tree]) -> Any:
        leaves, structure = walk.flatten(self, VALUE_RULES)
        return structure.build([v if is_inert(v) else function(v) for v in leaves], family)

    def _present(self) -> list[Any]:
        return [leaf for leaf in walk.flatten(self, VALUE_RULES)[0] if not is_inert(leaf)]


def _operator(function: Callable[..., Any], is_reflected: bool) -> Callable[..., Any]:
    def apply(*args: Any) -> Any:
        if any(isinstance(operand, Tree) and operand._holds_data for operand in args):
            return NotImplemented
        call = walk.bind(args[::-1] if is_reflected else args, rules=VALUE_RULES)
        for position in call.pending_positions():
            if is_inert(call.results[position]):
                call.set_result(position, call.results[position])
        call.run(function)
        return call.build(Object)

    return apply


def _with_operators(cls: _V) -> _V:
    for dunder, function, name, is_reflected in all_operators():
        if name not in ("eq", "ne") and not name.endswith("_"):
            setattr(cls, dunder, _operator(function, is_reflected))
    return cls


@_with_operators
@yield_to_keys
class Object(Values):
    """What a tree gives where a tensor would give a Python value: `t.ndim`, `t.tolist()`.

    >>> Tensor({"a": [1, 2], "b": 3}).ndim.to_dict()
    {'a': 1, 'b': 0}
    """

    __slots__ = ()

    def __new__(cls, data: Any = NO_KEYS) -> Any:
        return object.__new__(cls) if walk.is_tree(data) else data

    @classmethod
    def _family(cls) -> type[Tree]:
        return Object

    def _truths(self) -> list[bool]:
        # An object carried along from the tensor tree says nothing about the tensors.
        values = self._present()
        answers = [value for value in values if isinstance(value, numbers.Number)]
        return [bool(value) for value in answers or values]

    def all(self) -> bool:
        return all(self._truths())

    def any(self) -> bool:
        return any(self._truths())

    def __bool__(self) -> bool:
        truths = self._truths()
        if any(truths) and not all(truths):
            raise RuntimeError("some leaves are true and some false; use .all() or .any()")
        return any(truths)


@yield_to_keys
class Size(Values):
    """A tree of `torch.Size`. Indexing and slicing apply to each size.

    >>> Tensor({"a": [[1, 2]], "b": [3]}).shape[0] == 1
    True
    """

    __slots__ = ()

    def __new__(cls, data: Any = NO_KEYS) -> Any:
        return object.__new__(cls) if walk.is_tree(data) else torch.Size(_to_size(data))

    @classmethod
    def _family(cls) -> type[Tree]:
        return Size

    @classmethod
    def _convert(cls, value: Any) -> Any:
        return walk.convert(value, Size, _to_size, torch.Size)

    def _index(self, index: Any) -> Any:
        call = walk.bind((self, index), rules=VALUE_RULES)
        for position, size in enumerate(call.results):
            if not _is_size(size):
                call.set_result(position, size)
        call.run("__getitem__")
        return call.build(Size if isinstance(index, slice) else Object)

    def numel(self) -> int:
        """The number of elements in all leaves."""
        return sum(size.numel() for size in self._present() if _is_size(size))

    def count(self, value: int) -> int:
        """How many dimensions, in all leaves, have this length."""
        return sum(size.count(value) for size in self._present() if _is_size(size))

    def index(self, value: int) -> Object:
        """Each leaf's first dimension of this length, or None. Raises if no leaf has one."""
        if Size.count(self, value) == 0:
            raise ValueError(f"no leaf has a dimension of length {value}")
        return self._each(lambda s: s.index(value) if _is_size(s) and value in s else None, Object)


def _to_size(value: Any) -> Any:
    if isinstance(value, (torch.Tensor, np.ndarray, np.integer)):
        value = value.tolist()
    if isinstance(value, int):
        return torch.Size([value])
    if not isinstance(value, (list, tuple)):
        return value
    if any(isinstance(item, (list, tuple)) for item in value):
        return tuple(_to_size(item) for item in value)
    return torch.Size(value)
