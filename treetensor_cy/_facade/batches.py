"""Tools for batches that torch has no name for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from .._core import errors
from .._core.containers import ARRAY, COLUMN, TENSOR, TensorLike
from . import paths
from .alignment import columns_among, own_column
from .classes import Tensor
from .column import Column, from_array
from .convert import to_leaf
from .engine import Engine, current
from .moves import get_rows
from .op import settle
from .results import assemble
from .table import wrap_function

stack = wrap_function(torch.stack)


def batch_size(tree: Any) -> int:
    """The first dimension, on which all leaves must agree."""
    engine = current()
    leaves, structure = engine.flatten(tree)
    sizes = {
        position: leaf.shape[0] if leaf.ndim else None
        for position, leaf in enumerate(leaves)
        if engine.kind(leaf) in (TENSOR, COLUMN, ARRAY)
    }
    found = list(sizes.values())
    if not found:
        raise ValueError("a tree with no tensors has no batch size")
    if found[0] is None or any(size != found[0] for size in found):
        all_paths = structure.paths()
        by_size: dict[int | None, list[errors.Path]] = {}
        for position, size in sizes.items():
            by_size.setdefault(size, []).append(all_paths[position])
        listed = [
            f"{'no dimensions' if size is None else size} at {errors.format_paths(where)}"
            for size, where in by_size.items()
        ]
        raise ValueError(f"the leaves have no common first dimension: {'; '.join(listed)}")
    return found[0]


def minibatches(
    tree: Any,
    size: int,
    shuffle: bool = False,
    drop_last: bool = False,
    generator: torch.Generator | None = None,
) -> Iterator[Any]:
    """Batches of `size` rows: views in order, or copies if shuffled."""
    if size < 1:
        raise ValueError(f"the size of a minibatch must be at least 1, got {size}")
    rows = batch_size(tree)
    starts = range(0, rows - size + 1 if drop_last else rows, size)
    if not shuffle:
        return (get_rows(tree, slice(start, start + size)) for start in starts)
    device = "cpu" if generator is None else generator.device
    order = torch.randperm(rows, generator=generator, device=device)
    return (get_rows(tree, order[start : start + size]) for start in starts)


def new_batch(row: Any, rows: int) -> Any:
    """Zeroed storage for `rows` rows like this one. Strings get a Column of None."""
    if rows < 0:
        raise ValueError(f"the number of rows cannot be negative, got {rows}")

    def storage(leaf: Any) -> Any:
        if isinstance(leaf, TensorLike):
            raise TypeError("a ragged leaf has no fixed size to reserve")
        if isinstance(leaf, torch.Tensor):
            return torch.zeros((rows, *leaf.shape), dtype=leaf.dtype, device=leaf.device)
        shape = leaf.shape if isinstance(leaf, Column) else ()
        return None if leaf is None else from_array(np.full((rows, *shape), None))

    return current().convert(row, Tensor, storage, None)


def floats(tree: Any) -> Any:
    """New nodes over only the floating leaves."""
    engine = current()
    return paths.select(
        engine, tree, lambda _, leaf: engine.kind(leaf) == TENSOR and leaf.dtype.is_floating_point
    )


def map_tensors(tree: Any, function: Callable[..., Any], *others: Any) -> Any:
    """`function(leaf, *other_leaves)` for each tensor leaf."""
    engine = current()
    call = engine.bind((tree, *others), {})
    carried = settle(engine, call) if call.odd else []
    call.run(function)
    for position in columns_among(call, carried):
        own_column(engine, call, position)
    if not call.uniform and any(engine.is_tree(result) for result in call.results):
        return Tensor._convert(engine, call.build(Tensor))
    return assemble(call, carried)


def stack_union(samples: Iterable[Any], fill: Any = 0) -> tuple[Any, Any]:
    """Stack samples with optional keys. Returns the batch and a tree of `present` masks.

    >>> batch, present = stack_union([{"r": 1.0}, {"r": 2.0, "info": {"score": 7}}])
    >>> batch.info.score, present.info.score
    (tensor([0, 7]), tensor([False,  True]))
    """
    engine = current()
    trees = [Tensor._convert(engine, sample) for sample in samples]
    if not trees or not all(engine.is_tree(tree) for tree in trees):
        raise ValueError("stack_union needs at least one sample, and each must be a mapping")
    return _union(engine, trees, fill, ())


def _union(engine: Engine, values: list[Any], fill: Any, path: errors.Path) -> tuple[Any, Any]:
    """The batch and the masks for one place in the samples, where None stands for absent."""
    given = [value for value in values if value is not None]
    parts = [paths.parts_of(engine, value) for value in values]
    nodes = sum(part is not None for part in parts)
    if given and nodes == len(given):
        pairs = {
            key: _union(engine, [(part or {}).get(key) for part in parts], fill, (*path, key))
            for key in dict.fromkeys(key for part in parts for key in part or ())
        }
        batch, masks = ({key: pair[side] for key, pair in pairs.items()} for side in (0, 1))
        return paths.like(engine, given[0], batch), paths.like(engine, given[0], masks)
    name = errors.format_path(path)
    if nodes:
        raise KeyError(f"{name} is a subtree in only some samples")
    blank = None
    if len(given) < len(values) and given and isinstance(given[0], torch.Tensor):
        blank = _filled_like(given[0], fill)
    stacked = stack([{name: blank if value is None else value} for value in values])
    return stacked[name], to_leaf([value is not None for value in values])


def _filled_like(leaf: torch.Tensor, fill: Any) -> torch.Tensor:
    """A fill that an integer leaf cannot hold, such as NaN, makes the field floating."""
    exact = leaf.is_floating_point() or leaf.is_complex() or float(fill).is_integer()
    return torch.full_like(leaf, fill, dtype=None if exact else torch.get_default_dtype())
