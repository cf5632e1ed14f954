"""Saving and loading trees as safetensors files."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from typing_extensions import TypeVar

from .._tree.tensor import Tensor
from .._walk import paths as tree_paths
from .._walk import walk
from .._walk.containers import VALUE_RULES
from . import file_format

try:
    import safetensors
    import safetensors.torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "save_file and load_file need safetensors: pip install safetensors", name=error.name
    ) from error

_T = TypeVar("_T", bound=Tensor, default=Tensor)
# safetensors cannot read a header of 100 MB back.
_MAX_DESCRIPTION_BYTES = 90_000_000
_DAMAGE = (
    safetensors.SafetensorError,
    ValueError,
    TypeError,
    LookupError,
    RuntimeError,
    OverflowError,
    AttributeError,
)


@functools.cache
def _check_dtype(dtype: torch.dtype) -> None:
    try:
        safetensors.torch.load(safetensors.torch.save({"": torch.empty(2, dtype=dtype)}))
    except (KeyError, safetensors.SafetensorError):
        raise TypeError(f"safetensors cannot store {dtype}; use torch.save") from None


def _refuse_special_file(path: Path) -> None:
    if path.exists() and not path.is_file() and not path.is_dir():
        raise ValueError(f"{os.fspath(path)!r} is a pipe, a socket or a device, not a regular file")


class _NotTheFilesFault(Exception):
    """Carries an error, such as a lack of memory, past the handler for damaged files."""


def save_file(tree: Any, path: str | os.PathLike[str]) -> None:
    """Write a tree as a safetensors file. The old file stays whole until the new one is.

    >>> ttorch.save_file({"x": [1, 2], "name": ["a", "b"]}, "batch.safetensors")
    """
    if not walk.is_tree(tree):
        raise TypeError(f"save_file takes a tree and then a path, got {type(tree).__name__} first")
    tree = tree if isinstance(tree, Tensor) else Tensor(tree)
    tensors, description = file_format.encode(tree, _check_dtype)
    if len(description) > _MAX_DESCRIPTION_BYTES:
        raise ValueError("the tree's keys and strings exceed 90 MB; use torch.save")
    target = Path(path).resolve()
    _refuse_special_file(target)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
        # An empty file shows the permissions that a new file should get.
        model, scratch = Path(folder, "model"), Path(folder, "scratch")
        model.touch()
        metadata = {"format": "pt", file_format.METADATA_KEY: description}
        safetensors.torch.save_file(tensors, scratch, metadata)
        with safetensors.safe_open(scratch, "pt"), scratch.open("rb+") as file:
            os.fsync(file.fileno())
        shutil.copymode(target if target.exists() else model, scratch)
        scratch.replace(target)


def _outline(file: Any) -> Tensor:
    description = (file.metadata() or {}).get(file_format.METADATA_KEY)
    if description is not None:
        return file_format.outline(file_format.parse(description))
    flags = {"kind": "tensor", "parameter": False, "requires_grad": False}
    keys = file.offset_keys()
    children = [{**flags, "name": key} for key in keys]
    return file_format.outline({"kind": "mapping", "keys": keys, "children": children})


def load_file(
    path: str | os.PathLike[str],
    device: Any = "cpu",
    paths: Iterable[Any] | None = None,
    mmap: bool = False,
    *,
    schema: type[_T] = Tensor,  # type: ignore[assignment]
) -> _T:
    """Read a safetensors file, without running any code from it.

    `paths` chooses keys or paths, as `pick` does. With `mmap`, rows are read from disk as they
    are used, and writes stay in memory. Another tool's file gives a flat tree.

    >>> ttorch.save_file({"x": 1, "y": 2}, "batch.safetensors")
    >>> ttorch.load_file("batch.safetensors", paths=["y"]).to_dict()
    {'y': tensor(2)}
    """
    device = torch.device(device)
    if mmap and device.type != "cpu":
        raise ValueError(f"mmap=True keeps tensors on the CPU, not on {device}")
    torch.empty(0, device=device)  # a device that is not there has its own error
    _refuse_special_file(Path(path))
    Path(path).open("rb").close()  # the usual errors, with the file's name

    def damaged(error: Exception) -> ValueError:
        return ValueError(f"cannot load {os.fspath(path)!r} as a tree: {error}")

    try:
        file = safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise damaged(error) from error
    try:
        outline = _outline(file)
    except _DAMAGE as error:
        raise damaged(error) from error

    def read(name: str) -> torch.Tensor:
        tensor = file.get_tensor(name)  # a private mapping of the file
        try:
            return tensor if mmap else tensor.to(device, copy=True)
        except Exception as error:
            raise _NotTheFilesFault(error) from None

    with file:
        if paths is not None:
            chosen = tree_paths.under_any(outline, [paths] if isinstance(paths, str) else paths)
            outline = tree_paths.select(outline, lambda path, _: chosen(path))
        leaves, structure = walk.flatten(outline, VALUE_RULES)
        decoder = file_format.Decoder(read)
        try:
            leaves = [x and decoder.leaf(x.node) for x in leaves]
        except _NotTheFilesFault as carried:
            raise carried.args[0] from None
        except _DAMAGE as error:
            raise damaged(error) from error
    tree = structure.build(leaves, Tensor)
    return tree if schema is Tensor else schema._from_tree(tree, is_loaded=True)
