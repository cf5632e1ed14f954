"""A Schema's fields: what each annotation means, and how it converts a value."""

from __future__ import annotations

import copy
import dataclasses
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import torch

from ..._leaves.column import Column
from ..._leaves.constant import Constant
from ..._leaves.convert import holds_only_numbers, to_leaf
from ..._leaves.ragged.tensor import NestedTensor
from ..._walk import walk
from ..._walk.containers import ARRAY, TENSOR, is_sequence
from ..tensor import Tensor

_KINDS = (torch.Tensor, NestedTensor, Column, Constant, Tensor)


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    kind: Any  # a subclass of one of `_KINDS`, or `object` for the rule of any tree
    is_optional: bool  # it may be None
    new_default: Callable[[], Any] | None
    array_type: Any  # jaxtyping's annotation, if it has one

    def convert(self, value: Any, is_loaded: bool = False) -> Any:
        """For a Column or a ragged field, the value may also be that of one row."""
        if value is None and (self.is_optional or self.kind in (Column, object)):
            return None
        if self.kind is Constant:
            return value if isinstance(value, Constant) else Constant(value)
        if self.kind is Column:
            return _as_column(value)
        if self.kind is NestedTensor:
            return _as_ragged(value)
        if self.kind is object:
            return (
                walk.children(Tensor._convert({"value": value}))["value"]
                if walk.has_nodes(value)
                else to_leaf(value)
            )
        if issubclass(self.kind, Tensor) and walk.is_tree(value):
            if isinstance(value, self.kind):
                return value
            return self.kind._from_tree(value, is_loaded)
        leaf = value if walk.has_nodes(value) else to_leaf(value)
        if not isinstance(leaf, self.kind):
            wanted = "tree" if issubclass(self.kind, Tensor) else self.kind.__name__.lower()
            found = "a tensor" if isinstance(value, torch.Tensor) else type(value).__name__
            raise TypeError(f"expected a {wanted}, got {found}")
        return leaf


def _as_column(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Column(value.tolist()) if value.ndim else value.item()
    is_rows = is_sequence(type(value)) or (walk.tag(value) == ARRAY and value.ndim > 0)
    return Column(value) if is_rows else value


def _as_ragged(value: Any) -> Any:
    """What may be one row's item stays dense, until the other fields tell."""
    if is_sequence(type(value)):
        items = list(value)
        is_even = (
            holds_only_numbers(items) and len({len(x) for x in items if is_sequence(type(x))}) < 2
        )
        return to_leaf(items) if is_even else NestedTensor(items)
    leaf = to_leaf(value)
    if getattr(leaf, "is_nested", False):
        return NestedTensor.from_torch_nested(leaf)
    if walk.tag(leaf) != TENSOR or leaf.ndim == 0:
        raise TypeError(f"expected sequences of numbers, got {type(value).__name__}")
    return leaf


def no_value() -> None:
    return None


def _default_of(given: Any) -> Callable[[], Any] | None:
    if isinstance(given, dataclasses.Field):
        if given.default_factory is not dataclasses.MISSING:
            return given.default_factory
        given = given.default
    if given is dataclasses.MISSING:
        return None
    return no_value if given is None else lambda: copy.deepcopy(given)


def field_for(name: str, annotation: Any, default: Any) -> Field:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if is_union else (annotation,)
    chosen = [option for option in options if option is not type(None)]
    kind, array_type = chosen[0] if len(chosen) == 1 else object, None
    jaxtyping = sys.modules.get("jaxtyping")
    if jaxtyping and isinstance(kind, jaxtyping.AbstractArray.__class__):
        array_type, kind = kind, kind.array_type
    kind = typing.get_origin(kind) or kind
    kind = kind if isinstance(kind, type) and issubclass(kind, _KINDS) else object
    is_optional = len(chosen) < len(options) or default is None
    return Field(name, kind, is_optional, _default_of(default), array_type)


def check_array_types(pairs: list[tuple[Field, Any]], owner: str) -> None:
    """All together, so that a name such as `*batch` means one shape."""
    with sys.modules["jaxtyping"].jaxtyped("context"):
        for field, value in pairs:
            problem = "" if value is None else field.array_type.__instancecheck_str__(value)
            if problem:
                raise TypeError(
                    f"{owner}.{field.name} is no {field.array_type.__name__}: {problem}"
                )
