"""The general way for a ragged call: items of one shape make a dense batch, which torch takes.

The number of calls is that of the different shapes, and nothing is padded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .batch import RaggedBatch
from .layout import RaggedLayout


class Groups:
    """`order` lists the items group by group, and `members` has each group's part of it."""

    def __init__(self, keys: np.ndarray) -> None:
        """Items with equal rows of `keys` go together."""
        self.order = np.lexsort(keys.T) if keys.shape[1] else np.arange(len(keys))
        ranked = keys[self.order]
        self.members = np.split(self.order, 1 + np.flatnonzero((ranked[1:] != ranked[:-1]).any(1)))

    def dense_parts(self, batch: RaggedBatch) -> list[torch.Tensor]:
        layout = batch._layout
        shapes = [
            layout.sizes[m[0]].tolist() if len(m) else [0] * layout.rank for m in self.members
        ]
        # One gather, then a split: a gather for each group would have a backward of the full size.
        rows = batch._take(self.order, False).concat
        parts = rows.split([int(layout.lengths[members].sum()) for members in self.members])
        return [
            part.view(len(members), *shape, *batch._tail)
            for part, members, shape in zip(parts, self.members, shapes)
        ]

    def as_dense(self, parts: Sequence[torch.Tensor], like: RaggedBatch) -> torch.Tensor:
        return torch.cat(list(parts)).index_select(0, like._on_device(np.argsort(self.order)))

    def as_ragged(self, parts: Sequence[torch.Tensor], like: RaggedBatch) -> RaggedBatch:
        shapes = np.array([part.shape[1:] for part in parts], np.int64)
        varying = 1 + np.flatnonzero((shapes != shapes[0]).any(0))
        lost = max(0, like.ndim - parts[0].ndim)
        rank = min(shapes.shape[1], max(1, like._layout.rank - lost, *varying))
        layout = RaggedLayout(np.repeat(shapes[:, :rank], [len(part) for part in parts], 0))
        grouped = like._like(torch.cat([part.flatten(0, rank) for part in parts]), layout)
        return grouped._take(np.argsort(self.order), False)


def map_outputs(function: Callable[[Any], Any], results: Sequence[Any]) -> Any:
    """`function` of the list of all results; or, if each is a tuple, of each output's list."""
    first = results[0]
    if not isinstance(first, (tuple, list)) or isinstance(first, torch.Size):
        return function(results)
    if any(len(result) != len(first) for result in results):
        raise RuntimeError("the items of a ragged batch give different numbers of outputs")
    outputs = [function(list(output)) for output in zip(*results)]
    return type(first)._make(outputs) if hasattr(first, "_make") else type(first)(outputs)  # type: ignore[union-attr]
