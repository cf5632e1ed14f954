"""The import paths that stored pickles name. They must resolve wherever the code has moved to."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])


def also_at(module_name: str, value: Any) -> None:
    """Let an unpickler find `value` in a module that exists only for that."""
    parts = module_name.split(".")
    for name in (".".join(parts[:end]) for end in range(2, len(parts) + 1)):
        if name not in sys.modules:
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = []
    setattr(sys.modules[module_name], value.__name__, value)


def stored_as(module_name: str) -> Callable[[_F], _F]:
    """A decorator: pickles go on naming the function by this module."""

    def rename(function: _F) -> _F:
        function.__module__ = module_name
        also_at(module_name, function)
        return function

    return rename
