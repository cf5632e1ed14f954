"""From one result per leaf to what the caller gets: a tree, or a tuple of trees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._core.containers import TensorLike, is_namedtuple, is_return_type
from .classes import Object, Size, Tensor
from .column import Column
from .op import Call, where_is

TENSORS: Any = (torch.Tensor, TensorLike)


class PerOutput(tuple):
    """The pieces of a Column that was split along with the tensors."""


def assemble(call: Call, carried: list[int], several: bool = False) -> Any:
    """`several` says that even an empty result is a tuple of outputs."""
    if call.uniform and not several:
        return call.build(Tensor)
    trees = None if carried else call.build_each(Tensor)
    if trees:
        return _like_outputs(call.results[0], trees)
    return assemble_as(call, carried, Tensor, TENSORS, several)


def assemble_as(
    call: Call, carried: list[int], family: type, data: tuple[type, ...], several: bool = False
) -> Any:
    """Results of the `data` types make a tree of `family`; sizes a Size, all else an Object."""
    return _combine(call, call.results, set(carried), family, data, several)


def _combine(
    call: Call,
    results: list[Any],
    carried: set[int],
    family: type,
    data: tuple[type, ...],
    several: bool = False,
) -> Any:
    computed = [result for i, result in enumerate(results) if i not in carried]
    if not several and all(result is None or isinstance(result, data) for result in computed):
        return call.structure.build(results, family)
    if several or any(_is_outputs(result, data) for result in computed):
        outputs = _by_output(call, results, carried)
        trees = [_combine(call, leaves, carried, family, data) for leaves in outputs]
        return _like_outputs(computed[0] if computed else (), trees)
    all_sizes = all(isinstance(result, torch.Size) for result in computed)
    return call.structure.build(results, Size if all_sizes else Object)


def _is_outputs(result: Any, data: tuple[type, ...]) -> bool:
    return isinstance(result, (tuple, list)) and any(isinstance(item, data) for item in result)


def _by_output(call: Call, results: list[Any], carried: set[int]) -> list[list[Any]]:
    counts = {
        position: len(result)
        for position, result in enumerate(results)
        if position not in carried or isinstance(result, PerOutput)
    }
    first = min(counts, default=0)
    for position, count in counts.items():
        if count != counts[first]:
            raise RuntimeError(
                f"leaves give different numbers of outputs: {counts[first]} at "
                f"{where_is(call, first)}, {count} at {where_is(call, position)}"
            )
    rows = [
        result if position in counts else _repeated(result, counts.get(first, 0))
        for position, result in enumerate(results)
    ]
    return [list(leaves) for leaves in zip(*rows)]


def _repeated(value: Any, count: int) -> list[Any]:
    return [value.copy() if isinstance(value, Column) else value for _ in range(count)]


def _like_outputs(example: Any, trees: Sequence[Any]) -> Any:
    cls = type(example)
    if is_return_type(cls):
        return cls(trees)
    return cls(*trees) if cls is not tuple and is_namedtuple(cls) else tuple(trees)
