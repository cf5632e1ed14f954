"""Stacking samples whose keys are optional."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch

from .._kernels.union import Union
from .._leaves.dense import check_integers_fit
from .._walk import errors, walk
from .tensor import Tensor, wrap_function

stack = wrap_function(torch.stack)


def stack_union(samples: Iterable[Any], fill: Any = 0) -> tuple[Any, Any]:
    """Stack samples with optional keys. Returns the batch and a tree of `present` masks.

    >>> batch, present = stack_union([{"r": 1.0}, {"r": 2.0, "info": {"score": 7}}])
    >>> batch.info.score, present.info.score
    (tensor([0, 7]), tensor([False,  True]))
    """
    samples = list(samples)
    if not samples or not all(map(walk.is_tree, samples)):
        raise ValueError("stack_union needs at least one sample, and each must be a mapping")
    stack_leaf = functools.partial(_stack_leaf, fill)
    return Union(Tensor, fill, _convert, stack_leaf, not Tensor._library.overrides).stack(samples)


def _convert(values: list[Any], path: errors.Path) -> list[Any]:
    name = errors.format_path(path)
    return [walk.children(Tensor._convert({name: value}))[name] for value in values]


def _stack_leaf(fill: Any, values: list[Any], path: errors.Path) -> Any:
    given = [value for value in values if value is not None]
    name, blank = errors.format_path(path), None
    if len(given) < len(values) and given and isinstance(given[0], torch.Tensor):
        try:
            blank = _filled_like(given[0], fill)
        except RuntimeError as error:
            errors.add_path(error, path)
            raise
    return stack([{name: blank if value is None else value} for value in values])[name]


def _filled_like(leaf: torch.Tensor, fill: Any) -> torch.Tensor:
    """A fill that is no integer, such as NaN, makes the field floating."""
    if leaf.is_floating_point() or leaf.is_complex():
        return torch.full_like(leaf, fill)
    if not float(fill).is_integer():
        return torch.full_like(leaf, fill, dtype=torch.get_default_dtype())
    check_integers_fit(int(fill), leaf.dtype)
    return torch.full_like(leaf, fill)
