"""From one result per leaf to what the caller gets: a tree, or a tuple of trees."""

from __future__ import annotations

from typing import Any

import torch

from .._core.containers import TensorLike, is_namedtuple
from .classes import Object, Size, Tensor
from .column import Column
from .op import Call, where_is

_TENSORS = (torch.Tensor, TensorLike)


class PerOutput(tuple):  # type: ignore[type-arg]
    """The pieces of a Column that was split along with the tensors."""


def _is_outputs(result: Any) -> bool:
    if not isinstance(result, (tuple, list)) or isinstance(result, torch.Size):
        return False
    return any(isinstance(item, _TENSORS) for item in result)


def assemble(call: Call, carried: list[int], several: bool = False) -> Any:
    """`several` says that even an empty result is a tuple of outputs."""
    if call.uniform and not several:
        return call.build(Tensor)
    trees = None if carried else call.build_each(Tensor)
    if trees:
        return trees
    return _assemble(call, call.results, set(carried), several)


def _assemble(call: Call, results: list[Any], carried: set[int], several: bool) -> Any:
    computed = [result for i, result in enumerate(results) if i not in carried] if carried else results
    if several or any(_is_outputs(result) for result in computed):
        return _transpose(call, results, carried, computed)
    if all(result is None or isinstance(result, _TENSORS) for result in computed):
        return call.structure.build(results, Tensor)
    if all(isinstance(result, torch.Size) for result in computed):
        return call.structure.build(results, Size)
    return call.structure.build(results, Object)


def _transpose(call: Call, results: list[Any], carried: set[int], computed: list[Any]) -> Any:
    counted = computed + [results[i] for i in carried if isinstance(results[i], PerOutput)]
    count = len(counted[0]) if counted else 0
    rows = list(results)
    for position, result in enumerate(results):
        if position in carried and not isinstance(result, PerOutput):
            rows[position] = [result.copy() if isinstance(result, Column) else result] * count
        elif len(result) != count:
            first = next(i for i, other in enumerate(results) if other is counted[0])
            raise RuntimeError(
                f"leaves give different numbers of outputs: {count} at {where_is(call, first)}, "
                f"{len(result)} at {where_is(call, position)}"
            )
    if count and all(isinstance(output, _TENSORS) for output in counted[0]):
        trees = [call.structure.build(list(leaves), Tensor) for leaves in zip(*rows)]
    else:
        trees = [_assemble(call, list(leaves), carried, False) for leaves in zip(*rows)]
    cls = type(counted[0]) if counted else tuple
    if is_namedtuple(cls):
        return cls(*trees)
    return cls(trees) if cls.__module__ == "torch.return_types" else tuple(trees)
