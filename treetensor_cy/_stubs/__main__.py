"""Writes the files, or with `--check` fails if one is out of date."""

from __future__ import annotations

import keyword
import re
import sys
import textwrap
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

import treetensor_cy as ttorch

from .._table.declarations import table_name
from .._table.operators import all_operators
from .._tree.batches import Batch
from . import signatures
from .definitions import function_lines, method_lines, result_of

_HEADER = """\
# Written by `make stubs`.
# ruff: noqa
# fmt: off
# mypy: ignore-errors
from collections.abc import Sequence
from typing import Any, Literal, overload
from typing_extensions import Self
"""
_OWN_MODULES = ("fft", "linalg", "nn", "special", "pytree", "numpy", "distributed", "functional")
# The class writes the first two itself. `name` means nothing in torch, and is a common field.
_LEFT_OUT = ("numpy", "where", "name")
_PACKAGE = Path(ttorch.__file__).parent


def _home_of(name: str) -> str:
    """The module that the package takes one of its own names from."""
    if name in ("save_file", "load_file"):
        return "_storage.files"
    source = (_PACKAGE / "__init__.py").read_text()
    return re.findall(rf"^from \.(\S+) import .*\b{name}\b", source, re.MULTILINE)[0]


def _module_lines(module: Any, source: types.ModuleType) -> Iterator[str]:
    own = {*ttorch.__all__, "save_file", "load_file"} if module is ttorch else set()
    borrowed = []
    for name in dir(module):
        value = getattr(module, name, None)
        if name in _OWN_MODULES and getattr(value, "__name__", "").startswith("treetensor_cy"):
            yield f"from . import {name} as {name}"
        elif name in own:
            yield f"from .{_home_of(name)} import {name} as {name}"
        elif hasattr(value, "__wrapped__") and value.__module__ == module.__name__:  # type: ignore[union-attr]
            original = value.__wrapped__  # type: ignore[union-attr]
            yield from function_lines(table_name(original), name, signatures.of_function(original))
        elif value is not None and name in getattr(source, "__all__", [name]):
            borrowed.append(f"{name}·as·{name}")
    if borrowed:
        names = textwrap.fill(
            ", ".join(borrowed), 100, initial_indent="    ", subsequent_indent="    "
        )
        yield f"from {source.__name__} import (\n{names.replace('·', ' ')}\n)"
    if module is ttorch:
        yield "__version__: _str"


def _member_lines() -> Iterator[str]:
    for name in dir(ttorch.Tensor):
        member = getattr(ttorch.Tensor, name)
        is_generated = hasattr(torch.Tensor, name) and not hasattr(Batch, name)
        if name.startswith("_") or not is_generated or keyword.iskeyword(name) or name in _LEFT_OUT:
            continue
        if callable(member):
            yield from method_lines(name, signatures.of_method(name))
        elif member.fset is not None:
            yield f"{name}: Any"
        else:
            yield from ("@property", f"def {name}(self) -> {result_of(name, '', 'Self')}: ...")


def _operator_lines() -> Iterator[str]:
    for dunder, _, name, _ in all_operators():
        is_unary = name in ("neg", "positive", "abs", "bitwise_not")
        yield f"def {dunder}(self{'' if is_unary else ', other: Any'}) -> Self: ..."


def _class(header: str, lines: Iterable[str]) -> list[str]:
    return [f"class {header}:", *(f"    {line}" for line in lines)]


def _file(lines: Iterable[str]) -> str:
    body = "\n".join(lines) + "\n"
    known = re.findall(r"^(?:class )?(_\w+)", (_PACKAGE / "_stubs/aliases.pyi").read_text(), re.M)
    used = [name for name in known if re.search(rf"\b{name}\b", body)]
    return (
        _HEADER
        + f"from treetensor_cy._stubs.aliases import {', '.join(used)}\n" * bool(used)
        + body
    )


def generate() -> dict[str, str]:
    operators = "from treetensor_cy._stubs.generated.operators import Operators"
    files = {
        "__init__.pyi": _module_lines(ttorch, torch),
        "fft.pyi": _module_lines(ttorch.fft, torch.fft),
        "linalg.pyi": _module_lines(ttorch.linalg, torch.linalg),
        "special.pyi": _module_lines(ttorch.special, torch.special),
        "nn/__init__.pyi": _module_lines(ttorch.nn, torch.nn),
        "nn/functional.pyi": _module_lines(ttorch.nn.functional, torch.nn.functional),
        "_stubs/generated/operators.pyi": _class("Operators", _operator_lines()),
        "_stubs/generated/members.pyi": [operators, *_class("Members(Operators)", _member_lines())],
    }
    return {name: _file(lines) for name, lines in files.items()}


if __name__ == "__main__":
    for name, text in generate().items():
        if "--check" not in sys.argv:
            (_PACKAGE / name).write_text(text)
        elif (_PACKAGE / name).read_text() != text:
            sys.exit(f"{name} is out of date; run `make stubs`")
