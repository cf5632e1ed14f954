"""Writes the stubs of the generated names, for editors: `python -m treetensor_cy._stubs`."""

from __future__ import annotations

import keyword
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import treetensor_cy as ttorch

from ._table.operators import all_operators
from ._tree.batches import Batch

_HEADER = """\
# Written by `make stubs`.
# ruff: noqa
# fmt: off
# mypy: ignore-errors
from typing import Any
"""
_OWN_MODULES = ("fft", "linalg", "nn", "special", "pytree", "numpy", "distributed", "functional")


def _function(name: str, first: str = "") -> str:
    return f"def {name}({first}*args: Any, **kwargs: Any) -> Any: ..."


def _module_lines(module: Any, source: types.ModuleType) -> Iterator[str]:
    for name in dir(module):
        value = getattr(module, name, None)
        home = getattr(value, "__module__", None) or ""
        if name in _OWN_MODULES and getattr(value, "__name__", "").startswith("treetensor_cy"):
            yield f"from . import {name} as {name}"
        elif hasattr(value, "__wrapped__") and home == module.__name__:
            yield _function(name)
        elif name.endswith("_functions"):
            yield f"{name}: TorchFuncRegistry"
        elif name in ("general_path", "fast_paths_available"):
            yield f"from treetensor_cy._kernels.torch_state import {name} as {name}"
        elif home.startswith("treetensor_cy."):
            yield f"from {home} import {name} as {name}"
        elif (
            value is not None
            and not isinstance(value, types.ModuleType)
            or name in ("cuda", "optim")
        ):
            yield f"from {source.__name__} import {name} as {name}"
    yield "def __getattr__(name: str) -> Any: ..."


def _member_lines() -> Iterator[str]:
    yield "class GeneratedMembers:"
    for name in dir(ttorch.Tensor):
        if not name.startswith("_") and not hasattr(Batch, name) and not keyword.iskeyword(name):
            is_method = callable(getattr(ttorch.Tensor, name))
            yield "    " + (_function(name, "self, ") if is_method else f"{name}: Any")
    for dunder, *_ in all_operators():
        yield "    " + _function(dunder, "self, ")


def generate() -> dict[str, str]:
    files = {
        "__init__.pyi": _module_lines(ttorch, torch),
        "fft.pyi": _module_lines(ttorch.fft, torch.fft),
        "linalg.pyi": _module_lines(ttorch.linalg, torch.linalg),
        "special.pyi": _module_lines(ttorch.special, torch.special),
        "nn/__init__.pyi": _module_lines(ttorch.nn, torch.nn),
        "nn/functional.pyi": _module_lines(ttorch.nn.functional, torch.nn.functional),
        "_tree/generated_members.pyi": _member_lines(),
    }
    return {name: _HEADER + "\n".join(lines) + "\n" for name, lines in files.items()}


if __name__ == "__main__":
    for name, text in generate().items():
        path = Path(__file__).parent / name
        if "--check" not in sys.argv:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{name} is out of date; run `make stubs`")
