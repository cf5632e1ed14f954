"""From one result per leaf to what the caller gets: a tree, or a tuple of trees."""

from __future__ import annotations

from typing import Any

import torch

from .._kernels.columns import link_constants
from .._kernels.links import build_rows
from .._walk import errors
from .._walk.call import Call
from .._walk.containers import PerOutput, like_outputs


def assemble(call: Call, several: bool = False) -> Any:
    """Data makes a tree like the operand's; sizes make a Size, and all else an Object.

    `several` says that even an empty result is a tuple of outputs.
    """
    trees = call.build_each(call.op.library.tree)
    return trees or _combine(call, call.results, set(call.labels), several)


def _combine(call: Call, results: list[Any], labels: set[int], several: bool = False) -> Any:
    library = call.op.library
    computed = [result for i, result in enumerate(results) if i not in labels]
    if not several and all(x is None or isinstance(x, library.data_types) for x in computed):
        if call.is_traced:
            return call.structure.build(results, library.tree)
        tree = build_rows(call.structure, results, labels, library.tree)
        link_constants(call, results, tree)
        return tree
    if several or any(_is_outputs(result, library.data_types) for result in computed):
        trees = [_combine(call, leaves, labels) for leaves in _by_output(call, results, labels)]
        return like_outputs(computed[0] if computed else (), trees)
    all_sizes = all(isinstance(result, torch.Size) for result in computed)
    return call.structure.build(results, library.sizes if all_sizes else library.values)


def _is_outputs(result: Any, data: tuple[type, ...]) -> bool:
    return isinstance(result, (tuple, list)) and any(isinstance(item, data) for item in result)


def _by_output(call: Call, results: list[Any], labels: set[int]) -> list[list[Any]]:
    for position, result in enumerate(results):
        if position not in labels and not isinstance(result, (tuple, list)):
            raise RuntimeError(
                f"the leaf at {errors.format_path(call.structure.path(position))} gives one "
                f"{type(result).__name__}, where others give several outputs"
            )
    counts = {
        position: len(result)
        for position, result in enumerate(results)
        if position not in labels or isinstance(result, PerOutput)
    }
    first = min(counts, default=0)
    for position, count in counts.items():
        if count != counts[first]:
            names = [errors.format_path(call.structure.path(i)) for i in (first, position)]
            raise RuntimeError(
                f"leaves give different numbers of outputs: {counts[first]} at "
                f"{names[0]}, {count} at {names[1]}"
            )
    rows = [
        result if position in counts else [result] * counts.get(first, 0)
        for position, result in enumerate(results)
    ]
    return [list(leaves) for leaves in zip(*rows)]
