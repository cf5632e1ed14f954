"""Gives the tree classes their methods, properties and operators, generated from torch's."""

from __future__ import annotations

import gc
import operator
from collections.abc import Callable
from typing import Any

import torch

from . import batches, display, names
from .assign import set_rows
from .classes import Object, Tensor
from .engine import current
from .leafwise import apply_to_values
from .moves import get_rows
from .setters import SETTERS
from .table import torch_function, where_arguments, wrap_function, wrap_method
from .tree import Tree, add_member


def named(wrapper: Callable[..., Any], name: str, original: Any, owner: str) -> Callable[..., Any]:
    wrapper.__name__ = name
    wrapper.__qualname__ = f"{owner}.{name}" if owner else name
    wrapper.__module__ = "treetensor_cy"
    wrapper.__doc__ = getattr(original, "__doc__", None)
    return wrapper


_where = wrap_function(torch.where)


def _where_method(self: Any, condition: Any, other: Any) -> Any:
    return _where(*where_arguments(self, condition, other))


def _add_torch_members() -> None:
    for name in dir(torch.Tensor):
        if name.startswith("_") or hasattr(Tree, name):
            continue
        original = getattr(torch.Tensor, name)
        if callable(original):
            wrapper = _where_method if name == "where" else wrap_method(name, name)
            add_member(Tensor, name, named(wrapper, name, original, "Tensor"))
        else:
            getter = wrap_method(name, operator.attrgetter(name))
            add_member(Tensor, name, property(getter, SETTERS.get(name), doc=original.__doc__))


def _value_operator(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def apply(*args: Any) -> Any:
        if any(isinstance(operand, Tensor) for operand in args):
            return NotImplemented
        call = apply_to_values(function, current(), args[::-1] if reflected else args)
        return call.build(Object)

    return apply


def _add_operators() -> None:
    for dunder, function, name, reflected in names.all_operators():
        setattr(Tensor, dunder, wrap_method(name, function, reflected))
        if name not in ("eq", "ne") and not name.endswith("_"):
            setattr(Object, dunder, _value_operator(function, reflected))


def _add_own_members() -> None:
    own = {
        "_index": get_rows,
        "_write": set_rows,
        "__torch_function__": classmethod(torch_function),
        "batch_size": property(batches.batch_size),
        "minibatches": batches.minibatches,
        "new_batch": batches.new_batch,
        "floats": batches.floats,
        "map": batches.map_tensors,
    }
    for name, member in own.items():
        add_member(Tensor, name, member)
    add_member(Tree, "__repr__", display.draw)
    add_member(Tree, "_repr_html_", display.to_html)
    add_member(Tree, "summary", display.summary)


def add_all() -> None:
    # Thousands of new objects would set off a full collection of torch's large heap.
    collecting = gc.isenabled()
    gc.disable()
    try:
        _add_torch_members()
        _add_operators()
        _add_own_members()
    finally:
        if collecting:
            gc.enable()


add_all()
