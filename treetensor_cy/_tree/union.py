"""Stacking samples whose keys are optional."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from .._kernels.union import Union
from .._leaves.column import Column, are_rows, broadcast_cells, from_array
from .._leaves.constant import Constant
from .._leaves.convert import with_precise_floats
from .._leaves.dense import check_integers_fit
from .._leaves.labels import as_one_cell_each, data_shapes
from .._leaves.ragged.tensor import NestedTensor
from .._ops.executor import schema_that_stacks
from .._walk import errors, paths, walk
from .schema.stacking import Plan
from .tensor import Tensor, wrap_function

stack = wrap_function(torch.stack)


def stack_union(
    samples: Iterable[Any], fill: Any = 0, ragged: paths.Keys = False
) -> tuple[Tensor, Tensor]:
    """Stack samples with optional keys. Returns the batch and a tree of `present` masks.

    An absent tensor is all `fill`, or empty if `ragged` names it, and any other value None.

    >>> batch, present = stack_union([{"r": 1.0}, {"r": 2.0, "info": {"score": 7}}])
    >>> batch.info.score, present.info.score
    (tensor([0, 7]), tensor([False,  True]))
    """
    samples = list(samples)
    if not samples or not all(map(walk.is_tree, samples)):
        raise ValueError("stack_union needs at least one sample, and each must be a mapping")
    cells = _cells_of_rows(samples)
    if cells or schema_that_stacks(tuple(samples), Tensor, -1):
        return _stack_by_kinds(samples, fill, ragged, cells)
    return _stack(samples, fill, ragged)


def _cells_of_rows(samples: list[Any]) -> list[errors.Path]:
    leaves, structure = walk.flatten(tuple(samples))
    positions = structure.cells(leaves)
    all_paths = structure.paths() if positions else []
    return list(dict.fromkeys(all_paths[position][1:] for position in sorted(positions)))


def _stack(samples: list[Any], fill: Any, ragged: Any) -> tuple[Tensor, Tensor]:
    stack_leaf = functools.partial(_stack_leaf, samples, fill, ragged)
    may_copy = not Tensor._library.overrides and ragged in (False, True)
    batch, present = Union(Tensor, fill, _convert, stack_leaf, may_copy).stack(samples)
    if not may_copy:
        paths.under_any(batch, paths.named_by(ragged))  # each must be in some sample
    return batch, present


def _stack_by_kinds(
    samples: list[Any], fill: Any, ragged: Any, known_cells: list[errors.Path]
) -> tuple[Tensor, Tensor]:
    """Every sample is asked for the kinds, since an optional field may be absent from the first."""
    named = list(paths.named_by(ragged))
    cells = {path: [_value_or_none(sample, path) for sample in samples] for path in known_cells}
    for sample in samples:
        plan = Plan(sample)
        named += [path for path in plan.ragged if path not in named]
        for path in plan.single_cells(sample):
            is_set = paths.get(sample, path) is not None or not plan.is_optional(path)
            if path not in cells and is_set:
                cells[path] = [_value_or_none(other, path) for other in samples]
    for path, values in cells.items():
        samples = [x if v is None else _with_marker(x, path) for x, v in zip(samples, values)]
    batch, present = _stack(samples, fill, named or ragged)
    for path, values in cells.items():
        paths.replace(batch, path, as_one_cell_each(values))
    return batch, present


def _value_or_none(sample: Any, path: errors.Path) -> Any:
    value, depth = paths.find(sample, path)
    return value if depth == len(path) else None


def _with_marker(node: Any, path: errors.Path) -> Any:
    """A copy with a string at `path`, which counts as present and which no rule converts."""
    parts = paths.parts_of(node) if path else None
    if parts is None:
        return "present"
    return paths.like(node, {**parts, path[0]: _with_marker(parts[path[0]], path[1:])})


def _convert(values: list[Any], path: errors.Path) -> list[Any]:
    """A node keeps its values as they are, until each meets those of the other samples."""
    name = errors.format_path(path)

    def convert(value: Any) -> Any:
        if walk.has_nodes(value):
            return walk.convert({name: value}, Tensor, lambda leaf: leaf, None)
        return Tensor._convert({name: value})

    return with_precise_floats(values, [walk.children(convert(value))[name] for value in values])


def _stack_leaf(
    samples: list[Any], fill: Any, ragged: Any, values: list[Any], path: errors.Path
) -> Any:
    given = [k for k, value in enumerate(values) if value is not None]
    if not given:
        return None
    if any(isinstance(values[k], Column) for k in given):
        return _stack_columns(samples, values, path, bool(paths.named_by(ragged)))
    name = errors.format_path(path)
    blank: Any = None
    is_named = any(path[: len(named)] == named for named in paths.named_by(ragged))
    if is_named:
        values = [x._as_item() if isinstance(x, NestedTensor) else x for x in values]
    example = next(
        (values[k] for k in given if getattr(values[k], "shape", 0) != (0,)), values[given[0]]
    )
    if isinstance(example, Constant):
        blank = example
    elif len(given) < len(values) and isinstance(example, torch.Tensor):
        differ = ragged is True and len({getattr(values[k], "shape", 0) for k in given}) > 1
        try:
            blank = (
                example[:0]
                if (is_named or differ) and example.ndim
                else _filled_like(example, fill)
            )
        except RuntimeError as error:
            errors.add_path(error, path)
            raise
    rows = [{name: blank if value is None else value} for value in values]
    return stack(rows, ragged=[name] if is_named else ragged is True)[name]


def _stack_columns(
    samples: list[Any], values: list[Any], path: errors.Path, has_ragged: bool
) -> Column:
    """As in `stack`, arrays and lists with an item for each row keep their dimensions."""
    cells = [
        paths.find(sample, path)[0] if x is not None else x for sample, x in zip(samples, values)
    ]
    shapes = {getattr(value, "shape", ()) for value in values if value is not None}
    shape = tuple(shapes.pop())
    keep_dims = not shapes and all(
        cell is None
        or isinstance(cell, np.ndarray)
        or not has_ragged
        and are_rows(shape[:1], data_shapes(walk.leaves_of(sample)))
        for sample, cell in zip(samples, cells)
    )
    if not keep_dims:
        return as_one_cell_each([x.tolist() if isinstance(x, np.ndarray) else x for x in cells])
    return from_array(np.stack([broadcast_cells(value, shape) for value in values]))


def _filled_like(leaf: torch.Tensor, fill: Any) -> torch.Tensor:
    """A fill that is no integer, such as NaN, makes the field floating."""
    if leaf.is_floating_point() or leaf.is_complex():
        return torch.full_like(leaf, fill)
    if not float(fill).is_integer():
        return torch.full_like(leaf, fill, dtype=torch.get_default_dtype())
    check_integers_fit(int(fill), leaf.dtype)
    return torch.full_like(leaf, fill)
