"""The one rule that turns users' values into leaves."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._walk.containers import ARRAY, NUMBER, TENSOR, leaf_tag
from .column import Column

NUMERIC_KINDS = "biufc"


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """Shares the array's memory where torch can."""
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; use array.filled(value)")
    if array.flags.behaved:  # aligned and writable
        try:
            return torch.from_numpy(array)
        except ValueError:  # byte-swapped, or strides that torch cannot express
            pass
    return copy_array(np.asarray(array, dtype=array.dtype.newbyteorder("=")).copy())


def copy_array(array: np.ndarray, device: Any = "cpu") -> torch.Tensor:
    """Unlike `torch.from_numpy`'s, this tensor's storage is torch's own, and can be resized."""
    return torch.from_numpy(array).to(device, copy=True)


def holds_only_numbers(values: Any) -> bool:
    kinds = set(map(type, values))
    if any(issubclass(kind, (list, tuple)) for kind in kinds):
        return all(isinstance(row, (list, tuple)) and holds_only_numbers(row) for row in values)
    return all(leaf_tag(kind) == NUMBER for kind in kinds)


def to_leaf(value: Any, dtype: Any = None, device: Any = None, copy: bool = False) -> Any:
    is_plain = dtype is None and device is None and not copy
    if is_plain and type(value) is np.ndarray and value.dtype.kind in NUMERIC_KINDS:
        return from_numpy(value)
    kind = leaf_tag(type(value))
    if kind == ARRAY and value.dtype.kind not in NUMERIC_KINDS:
        return Column(value) if value.ndim else value[()]
    if isinstance(value, np.generic) and kind == NUMBER:
        value, kind = copy_array(np.asarray(value)), TENSOR
    if kind == ARRAY:
        value, kind = from_numpy(value), TENSOR
    if kind == TENSOR:
        if copy:
            return value.detach().to(device=device, dtype=dtype, copy=True)
        return value if dtype is None and device is None else value.to(device=device, dtype=dtype)
    if kind == NUMBER or (isinstance(value, (list, tuple)) and holds_only_numbers(value)):
        return torch.tensor(value, dtype=dtype, device=device)
    if isinstance(value, (list, tuple)) or (copy and isinstance(value, Column)):
        return Column(value)
    return value
