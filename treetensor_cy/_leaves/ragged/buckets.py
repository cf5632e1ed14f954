"""Scans and reductions along the ragged dimension, on items padded to nearly their own length.

Items whose lengths are within a factor of two make one dense batch. So there are few calls however
many lengths there are, and never more padding than data.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .batch import RaggedBatch
from .groups import Groups
from .layout import RaggedLayout

# Padding and its index take several times the data's memory, so a large batch goes in blocks.
_MAX_BLOCKS, _MIN_BLOCK_NUMEL = 16, 1 << 16


def extreme_of(dtype: torch.dtype, sign: float) -> Any:
    """The largest value for a positive sign, else the smallest."""
    if dtype.is_floating_point or dtype == torch.bool:
        return sign * math.inf if dtype.is_floating_point else sign > 0
    return torch.iinfo(dtype).max if sign > 0 else torch.iinfo(dtype).min


def blocks_of(batch: RaggedBatch) -> list[RaggedBatch]:
    """Runs of items. One that would fill a block stands alone, and so needs no padding."""
    layout, values = batch._layout, batch.concat
    count = min(_MAX_BLOCKS, values.numel() // _MIN_BLOCK_NUMEL)
    if count < 2:
        return [batch._like(values)]
    rows = -(-len(values) // count)
    long = np.flatnonzero(layout.lengths >= rows)
    even = layout.offsets.searchsorted(np.arange(0, len(values), rows))
    cuts = np.unique([*even, *long, *(long + 1), layout.count])
    parts = values.split(np.diff(layout.offsets[cuts]).tolist())
    return [
        batch._like(part, RaggedLayout(layout.sizes[start:stop]))
        for part, start, stop in zip(parts, cuts, cuts[1:])
    ]


class Buckets(Groups):
    """For a batch with one ragged dimension."""

    def __init__(self, layout: RaggedLayout) -> None:
        super().__init__(np.frexp(layout.sizes)[1])
        self.layout = layout
        self.widths = [int(layout.lengths[members].max()) for members in self.members]
        self.is_even = bool((layout.lengths == self.widths[0]).all())

    def _places(self, widths: Sequence[int], layout: RaggedLayout) -> np.ndarray:
        """Where each row of `layout` lies among the flattened buckets."""
        room = np.repeat(widths, [len(members) for members in self.members])
        starts = np.empty_like(room)
        starts[self.order] = room.cumsum() - room
        return layout.rows_from(starts)

    def padded_parts(self, batch: RaggedBatch, padding: Any) -> list[torch.Tensor]:
        shapes = [(len(members), width) for members, width in zip(self.members, self.widths)]
        sizes, values = [count * width for count, width in shapes], batch.concat
        if self.is_even:
            return [values.unflatten(0, shapes[0])]
        places = batch._on_device(self._places(self.widths, self.layout))
        padded = values.new_full((sum(sizes), *batch._tail), padding).index_put((places,), values)
        return [part.unflatten(0, shape) for part, shape in zip(padded.split(sizes), shapes)]

    def without_padding(
        self, parts: Sequence[torch.Tensor], like: RaggedBatch, layout: RaggedLayout
    ) -> torch.Tensor:
        if self.is_even:
            return parts[0].flatten(0, 1)
        places = like._on_device(self._places([part.shape[1] for part in parts], layout))
        return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, places)
