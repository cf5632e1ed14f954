"""The one switch between the Cython walk and the one that torch.compile can trace.

Code above asks once per operation, and uses the kernels only if it was given `native`.
"""

from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from .._core import traced
from . import native

__all__ = ["Engine", "constant_when_compiled", "current", "native"]

Engine = Any
_F = TypeVar("_F")


def constant_when_compiled(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def current() -> Engine:
    return traced if is_dynamo_compiling() else native
