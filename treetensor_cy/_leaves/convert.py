"""The one rule that turns users' values into leaves."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._walk import walk
from .._walk.containers import ARRAY, CONSTANT, NUMBER, TENSOR, PerBatch, is_sequence, leaf_tag
from .column import Column, with_inner_dims

NUMERIC_KINDS = "biufc"


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """Shares the array's memory where torch can."""
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; use array.filled(value)")
    if array.flags.behaved:  # aligned and writable
        try:
            return torch.from_numpy(_with_usual_name(array))
        except ValueError:  # byte-swapped, or strides that torch cannot express
            pass
    return copy_array(np.asarray(array, dtype=array.dtype.newbyteorder("=")).copy())


def copy_array(array: np.ndarray, device: Any = "cpu") -> torch.Tensor:
    """Unlike `torch.from_numpy`'s, this tensor's storage is torch's own, and can be resized."""
    return torch.from_numpy(_with_usual_name(array)).to(device, copy=True)


def _with_usual_name(array: np.ndarray) -> np.ndarray:
    """numpy has two types for uint64, and torch knows one."""
    if torch.compiler.is_compiling() or array.dtype.char != "Q" or not array.dtype.isnative:
        return array
    return array.view(np.uint64)


def holds_only_numbers(values: Any) -> bool:
    kinds = set(map(type, values))
    if any(issubclass(kind, (list, tuple)) for kind in kinds):
        return all(isinstance(row, (list, tuple)) and holds_only_numbers(row) for row in values)
    return all(leaf_tag(kind) == NUMBER for kind in kinds)


def _from_numbers(value: Any, dtype: Any, device: Any) -> torch.Tensor:
    # torch would take the length of the first row for all, and drop the others' numbers if it is 0.
    rows = [value]
    while rows and all(isinstance(row, (list, tuple)) for row in rows):
        if len(set(map(len, rows))) > 1:
            raise ValueError(
                "these lists of numbers differ in length; write ttorch.NestedTensor(rows), or pad"
            )
        rows = [item for row in rows for item in row if isinstance(item, (list, tuple))]
    return torch.tensor(value, dtype=dtype, device=device)


def with_precise_floats(given: list[Any], leaves: list[Any], always: bool = False) -> list[Any]:
    """`leaves`, which are `given` converted. If one is float64, Python's floats become so too."""
    wide = (torch.float64, torch.complex128)
    if not always and not any(isinstance(x, torch.Tensor) and x.dtype in wide for x in leaves):
        return leaves
    return [_precise(value, leaf) for value, leaf in zip(given, leaves)]


def _precise(value: Any, leaf: Any) -> Any:
    is_python = type(value) is float or isinstance(value, (list, tuple))
    is_real = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
    return torch.from_numpy(np.array(value)).clone() if is_python and is_real else leaf


def add_inner_dims(given: list[Any], leaves: list[Any], beside: Any = ()) -> list[Any]:
    """`leaves` are the converted values of `given`, and will be in a tree with those `beside`."""
    positions = [
        position
        for position, leaf in enumerate(leaves)
        if isinstance(leaf, Column) and leaf_tag(type(given[position])) == CONSTANT
    ]
    data = [
        x for x in (*leaves, *beside) if positions and isinstance(x, (torch.Tensor, np.ndarray))
    ]
    for position in positions:
        leaves[position] = with_inner_dims(leaves[position], [leaf.shape for leaf in data])
    return leaves


def convert_leaves(data: Any, family: Any, convert: Any, beside: Any = ()) -> Any:
    """New nodes over the converted leaves of `data`."""
    tree = walk.convert(data, family, convert, None)
    leaves, structure = walk.flatten(tree)
    if Column not in {*map(type, leaves)}:
        return tree
    return structure.build(add_inner_dims(walk.leaves_of(data), leaves, beside), family)


def to_leaf(value: Any, dtype: Any = None, device: Any = None, copy: bool = False) -> Any:
    is_plain = dtype is None and device is None and not copy
    if is_plain and type(value) is np.ndarray and value.dtype.kind in NUMERIC_KINDS:
        return from_numpy(value)
    kind = leaf_tag(type(value))
    if kind == CONSTANT and type(value) is not list and is_sequence(type(value)):
        value = list(value)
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
        return _from_numbers(value, dtype, device)
    if isinstance(value, (list, tuple)) or (copy and isinstance(value, Column)):
        return Column(value)
    return value.to(device) if device is not None and isinstance(value, PerBatch) else value
