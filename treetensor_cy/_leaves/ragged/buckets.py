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


def extreme_of(dtype: torch.dtype, sign: float) -> Any:
    """The largest value for a positive sign, else the smallest."""
    if dtype.is_floating_point or dtype == torch.bool:
        return sign * math.inf if dtype.is_floating_point else sign > 0
    return torch.iinfo(dtype).max if sign > 0 else torch.iinfo(dtype).min


class Buckets(Groups):
    """For a batch with one ragged dimension."""

    def __init__(self, layout: RaggedLayout) -> None:
        super().__init__(np.frexp(layout.sizes)[1])
        self.layout = layout
        self.widths = [int(layout.lengths[members].max()) for members in self.members]

    def _places(self, widths: Sequence[int], layout: RaggedLayout) -> np.ndarray:
        """Where each row of `layout` lies among the flattened buckets."""
        room = np.repeat(widths, [len(members) for members in self.members])
        starts = np.empty_like(room)
        starts[self.order] = room.cumsum() - room
        return layout.rows_from(starts)

    def padded_parts(self, batch: RaggedBatch, padding: Any) -> list[torch.Tensor]:
        shapes = [(len(members), width) for members, width in zip(self.members, self.widths)]
        sizes, values = [count * width for count, width in shapes], batch.concat
        places = batch._on_device(self._places(self.widths, self.layout))
        padded = values.new_full((sum(sizes), *batch._tail), padding).index_put((places,), values)
        return [part.unflatten(0, shape) for part, shape in zip(padded.split(sizes), shapes)]

    def without_padding(
        self, parts: Sequence[torch.Tensor], like: RaggedBatch, layout: RaggedLayout
    ) -> RaggedBatch:
        places = like._on_device(self._places([part.shape[1] for part in parts], layout))
        flat = torch.cat([part.flatten(0, 1) for part in parts])
        return like._like(flat.index_select(0, places), layout)
