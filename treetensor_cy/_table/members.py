"""The one generator of methods, properties and operators: for trees and ragged tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container
from typing import Any

from .operation import Function
from .operators import all_operators

# Gives the function that runs an operation: `wrap(table's name, what each leaf gets, reflected)`.
Wrap = Callable[[str, Any, bool], Function]


def named(wrapper: Function, name: str, original: Any, owner: str = "") -> Function:
    wrapper.__name__ = name
    wrapper.__qualname__ = f"{owner}.{name}" if owner else name
    wrapper.__module__ = "treetensor_cy"
    wrapper.__doc__ = getattr(original, "__doc__", None)
    return wrapper


def mirrored_members(source: type, owner: str, wrap: Wrap, taken: Container[str]) -> dict[str, Any]:
    """A member for each public one of `source`, and for each operator, unless its name is taken."""
    members: dict[str, Any] = {}
    for name in dir(source):
        if name.startswith("_") or name in taken:
            continue
        original = getattr(source, name)
        if callable(original):
            members[name] = named(wrap(name, name, False), name, original, owner)
        else:
            getter = wrap(name, operator.attrgetter(name), False)
            members[name] = property(getter, doc=(original.__doc__ or "").partition("Example")[0])
    for dunder, function, name, is_reflected in all_operators():
        members[dunder] = wrap(name, function, is_reflected)
    return members
