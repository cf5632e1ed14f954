"""numpy arrays as leaves, in trees of arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .dense import as_source, check_fit, without_extra_dims
from .labels import CONSTANT
from .protocol import Commit, DataKind, Facts
from .rows import RowChange


def check_writable(leaf: Any) -> None:
    if not isinstance(leaf, np.ndarray) or not leaf.flags.writeable:
        raise ValueError("this leaf is read-only")


class Array(DataKind):
    name, types = "array", (np.ndarray, np.number, np.bool_)

    def describe(self, leaf: np.ndarray) -> Facts:
        return Facts(leaf.shape, str(leaf.dtype), "cpu", leaf.nbytes)

    def blank(self, row: np.ndarray, shape: tuple[int, ...], device: Any) -> np.ndarray:
        if device is not None and torch.device(device).type != "cpu":
            raise ValueError(f"an array cannot be on {device}")
        return np.zeros((*shape, *row.shape), row.dtype)

    def count(self, leaf: np.ndarray) -> int:
        return leaf.size

    def shares_memory(self, leaf: np.ndarray, other: Any) -> bool:
        return leaf is other or isinstance(other, np.ndarray) and np.may_share_memory(leaf, other)

    def is_view(self, leaf: np.ndarray) -> bool:
        if not isinstance(leaf, np.ndarray):
            return True  # a scalar is one row's copy, and cannot be written at all
        base = leaf.base
        size = base.untyped_storage().nbytes() if isinstance(base, torch.Tensor) else None
        if isinstance(base, np.ndarray):
            return base.nbytes > leaf.nbytes or base.shape == (1, *leaf.shape)
        return size is not None and size > leaf.nbytes

    def identity(self, leaf: np.ndarray) -> Any:
        if not isinstance(leaf, np.ndarray) or leaf.size == 0:
            return id(leaf)
        steps = tuple(step for step, size in zip(leaf.strides, leaf.shape) if size > 1)
        return leaf.ctypes.data, leaf.shape, steps, leaf.dtype

    def plan_write(self, leaf: np.ndarray, index: Any, value: Any, change: RowChange) -> Commit:
        check_writable(leaf)
        known = change.memo_for(index)
        if leaf.shape not in known:
            known[leaf.shape] = np.broadcast_to(False, leaf.shape)[index].shape
        if not isinstance(value, np.ndarray) or value.dtype != leaf.dtype:
            dtype = torch.from_numpy(np.empty(0, leaf.dtype.newbyteorder("="))).dtype
            value = as_source(value, dtype, "cpu").numpy(force=True)
        check_fit(value.shape, known[leaf.shape])
        value = without_extra_dims(value, known[leaf.shape])
        return functools.partial(operator.setitem, leaf, index, value)

    def encode(self, leaf: Any, store: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
        """Only trees of tensors are stored, so this is one row's value from a Column."""
        return CONSTANT.encode(leaf, store)


ARRAY = Array()
