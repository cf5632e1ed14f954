"""The one switch between the Cython walk and the one that torch.compile can trace.

Code above asks once per operation, and uses the kernels only if it was given `native`.
"""

from typing import Any

from torch.compiler import is_dynamo_compiling

from .._core import traced
from . import native

__all__ = ["Engine", "current", "native"]

Engine = Any


def current() -> Engine:
    return traced if is_dynamo_compiling() else native
