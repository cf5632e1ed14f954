"""Padding all the ragged leaves of a tree."""

from __future__ import annotations

from typing import Any

import torch

from .._leaves.column import Column
from .._leaves.ragged.tensor import NestedTensor
from .._walk import errors, paths, walk
from .._walk.containers import TENSOR


def pad_tree(tree: Any, family: type, value: Any, side: str, multiple_of: int) -> tuple[Any, Any]:
    leaves, structure = walk.flatten(tree)
    values = paths.flat_options(tree, value)
    masks: list[Any] = [None] * len(leaves)
    shares_some = any(isinstance(leaf, torch.Tensor) for leaf in leaves)
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, NestedTensor):
            path = structure.path(position)
            given = [values[path[:n]] for n in range(len(path) + 1) if path[:n] in values]
            with errors.at_path(structure, position):
                leaves[position], masks[position] = leaf.to_padded(
                    [0, *given][-1], side, multiple_of
                )
    if any(mask is not None for mask in masks):
        copy = Column._beside_copies if shares_some else Column.copy
        leaves = [copy(leaf) if isinstance(leaf, Column) else leaf for leaf in leaves]
    all_masks = structure.build(masks, family)
    if any(mask is None for mask in masks):
        all_masks = paths.select(all_masks, lambda _, mask: walk.tag(mask) == TENSOR)
    return structure.build(leaves, family), all_masks
