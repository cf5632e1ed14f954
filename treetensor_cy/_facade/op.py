"""One torch operation, and the steps that every kind of operation shares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._core import errors
from .._core.containers import ARRAY, NUMBER, TENSOR
from .classes import Tensor, Values
from .convert import to_leaf
from .engine import Engine

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Call = Any


class Op(NamedTuple):
    name: str
    target: Any  # what each leaf gets: a function, or the name of a method
    kind: Any
    route: int = 0  # a `routes.Route` that is tried first, and its detail
    detail: Any = None


Kind = Callable[[Op, Engine, Args, Kwargs], Any]


def where_is(call: Call, position: int) -> str:
    return errors.format_path(call.structure.path(position))


def convert_at(call: Call, operand: int, position: int, convert: Any = to_leaf) -> Any:
    column = call.columns[operand]
    try:
        column[position] = convert(column[position])
    except Exception as error:
        errors.add_path(error, call.structure.path(position))
        raise
    return column[position]


def is_raw(operand: Any) -> bool:
    """Whether a tree operand's leaves have not been through the conversion rule."""
    return not isinstance(operand, (Tensor, Values))


def settle(engine: Engine, call: Call, lists_are_data: bool = False) -> list[int]:
    """Convert what plain dicts brought in, and carry the positions that have no tensor.

    A number or a tuple beside a tensor stays as it is: it may be a scalar, a dim or a shape.
    Returns the carried positions.
    """
    carried = []
    raw = [k for k, operand in enumerate(call.operands) if is_raw(operand)]
    for position in call.odd:
        for k in raw:
            value = call.columns[k][position]
            if engine.kind(value) == ARRAY or (lists_are_data and isinstance(value, (list, tuple))):
                convert_at(call, k, position)
        if TENSOR in [engine.kind(column[position]) for column in call.columns]:
            continue
        value = convert_at(call, 0, position) if 0 in raw else call.columns[0][position]
        if engine.kind(value) not in (TENSOR, NUMBER) or (
            engine.kind(value) == NUMBER and isinstance(call.operands[0], Tensor)
        ):
            call.put(position, value)
            carried.append(position)
    return carried


def tensor_positions(call: Call) -> list[int]:
    return [i for i, leaf in enumerate(call.columns[0]) if isinstance(leaf, torch.Tensor)]


def first_argument(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Move `input=` or `tensors=` to the front."""
    if not args:
        for name in ("input", "tensors", "tensor"):
            if name in kwargs:
                return (kwargs[name],), without(kwargs, name)
    return args, kwargs


def without(kwargs: Kwargs, *names: str) -> Kwargs:
    return {key: value for key, value in kwargs.items() if key not in names}
