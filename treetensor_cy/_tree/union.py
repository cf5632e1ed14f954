"""Stacking samples whose keys are optional."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from .._leaves.convert import to_leaf
from .._walk import errors, paths, walk
from .tensor import Tensor, wrap_function

stack = wrap_function(torch.stack)


def stack_union(samples: Iterable[Any], fill: Any = 0) -> tuple[Any, Any]:
    """Stack samples with optional keys. Returns the batch and a tree of `present` masks.

    >>> batch, present = stack_union([{"r": 1.0}, {"r": 2.0, "info": {"score": 7}}])
    >>> batch.info.score, present.info.score
    (tensor([0, 7]), tensor([False,  True]))
    """
    trees = [Tensor._convert(sample) for sample in samples]
    if not trees or not all(walk.is_tree(tree) for tree in trees):
        raise ValueError("stack_union needs at least one sample, and each must be a mapping")
    return _union(trees, fill, ())


def _union(values: list[Any], fill: Any, path: errors.Path) -> tuple[Any, Any]:
    """The batch and the masks for one place in the samples, where None stands for absent."""
    given = [value for value in values if value is not None]
    parts = [paths.parts_of(value) for value in values]
    nodes = sum(part is not None for part in parts)
    if given and nodes == len(given):
        pairs = {
            key: _union([(part or {}).get(key) for part in parts], fill, (*path, key))
            for key in dict.fromkeys(key for part in parts for key in part or ())
        }
        batch, masks = ({key: pair[side] for key, pair in pairs.items()} for side in (0, 1))
        return paths.like(given[0], batch), paths.like(given[0], masks)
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
