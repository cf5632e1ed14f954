"""The storage of a ragged batch, and moves of its items. `tensor.py` adds torch's operations."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from ..._kernels import segments
from ..._walk import walk
from ..._walk.containers import TensorLike
from ..column import on_cpu
from ..convert import copy_array
from ..dense import as_source
from .layout import RaggedLayout

_R = TypeVar("_R", bound="RaggedBatch")


def _can_hold(dtype: torch.dtype, value: Any) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not math.isfinite(abs(value)) or abs(value) <= torch.finfo(dtype).max
    return dtype != torch.bool and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


class RaggedBatch(TensorLike):
    """Items lie end to end in `_buffer`. In a view with gaps, they begin at `_starts` instead."""

    __slots__ = ("_buffer", "_layout", "_starts", "padding_value")
    _buffer: torch.Tensor
    _layout: RaggedLayout
    _starts: np.ndarray | None
    padding_value: Any

    @classmethod
    def _from_parts(
        cls: type[_R],
        buffer: torch.Tensor,
        layout: RaggedLayout,
        padding_value: Any,
        starts: np.ndarray | None = None,
    ) -> _R:
        batch = object.__new__(cls)
        batch._buffer, batch._layout, batch._starts = buffer, layout, starts
        batch.padding_value = padding_value
        return batch

    @classmethod
    def _from_dense(cls: type[_R], dense: torch.Tensor, padding_value: Any = 0) -> _R:
        rank = min(1, dense.ndim - 1)
        layout = RaggedLayout(np.full((len(dense), rank), dense.shape[rank], np.int64))
        return cls._from_parts(dense.flatten(0, rank), layout, padding_value)

    def _like(
        self: _R,
        buffer: torch.Tensor,
        layout: RaggedLayout | None = None,
        starts: np.ndarray | None = None,
    ) -> _R:
        padding = self.padding_value
        if buffer.dtype != self._buffer.dtype and not _can_hold(buffer.dtype, padding):
            padding = 0
        return self._from_parts(buffer, layout or self._layout, padding, starts)

    def _on_device(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._buffer.device)

    @property
    def _item_starts(self) -> np.ndarray:
        return self._layout.offsets[:-1] if self._starts is None else self._starts

    def _rows(self) -> torch.Tensor:
        """Where each row of `concat` lies in the buffer."""
        return self._on_device(self._layout.rows_from(self._item_starts))

    @property
    def concat(self) -> torch.Tensor:
        """The items' ragged dimensions, flattened and joined. For a view with gaps, a copy.

        >>> NestedTensor([[1, 2], [3]]).concat
        tensor([1, 2, 3])
        """
        return self._buffer if self._starts is None else self._copy_of_rows()

    def _copy_of_rows(self) -> torch.Tensor:
        starts, offsets = self._item_starts, self._layout.offsets
        rows = None if walk.is_traced() else segments.join_runs(self._buffer, starts, offsets)
        return self._buffer.index_select(0, self._rows()) if rows is None else rows

    def _for_each_row(self, per_item: torch.Tensor) -> torch.Tensor:
        """One value for each item, as one for each row of `concat`."""
        rows = None if walk.is_traced() else segments.repeat_rows(per_item, self._layout.offsets)
        if rows is None:
            return per_item.index_select(0, self._on_device(self._layout.owners))
        return rows

    def _rows_at(self, numbers: np.ndarray, places: np.ndarray) -> torch.Tensor:
        """Where these places of these items lie in the buffer."""
        lengths = self._layout.lengths[numbers]
        if ((places >= lengths) | (places < -lengths)).any():
            raise IndexError("an index is out of range for its item of the ragged batch")
        rows = self._item_starts[numbers] + np.where(places < 0, places + lengths, places)
        return self._on_device(np.asarray(rows))

    def _write_back(self, concat: torch.Tensor) -> None:
        """After a write to `concat`, which may have been a copy."""
        if concat is not self._buffer:
            self._buffer[self._rows()] = concat

    @property
    def _tail(self) -> torch.Size:
        return self._buffer.shape[1:]

    @property
    def shape(self) -> torch.Size:
        """That of `tensor`."""
        return torch.Size((*self._layout.padded, *self._tail))

    @property
    def ndim(self) -> int:
        return self._layout.rank + self._buffer.ndim

    def _width(self, multiple_of: int = 1) -> int:
        longest = self._layout.padded[1] if self._layout.rank else 0
        return -(-longest // multiple_of) * multiple_of

    def _padded(self, value: Any, width: int, on_left: bool = False) -> torch.Tensor:
        layout, values = self._layout, self.concat
        if layout.rank == 0:
            return values.clone()
        padded = values.new_full((layout.count, width, *layout.padded[2:], *self._tail), value)
        is_plain = layout.rank == 1 and not walk.is_traced()
        if is_plain and segments.pad_items(values, layout.offsets, padded, on_left) is not None:
            return padded
        places = self._on_device(np.flatnonzero(layout.mask(width, on_left)))
        return padded.flatten(0, layout.rank).index_copy_(0, places, values).view(padded.shape)

    def _as_item(self) -> torch.Tensor:
        """For one row's tensor that a Schema took for a batch, as its length allowed."""
        if (self._layout.sizes != self._layout.sizes[:1]).any():
            raise TypeError("a ragged batch cannot be one row of another; use cat")
        return self.tensor

    def _mask(self, width: int, on_left: bool = False) -> torch.Tensor:
        return copy_array(self._layout.mask(width, on_left), self._buffer.device)

    def to_padded(
        self, value: Any = 0, side: str = "right", multiple_of: int = 1
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A new dense tensor and its mask. The options are about the first ragged dimension.

        >>> NestedTensor([[1, 2], [3]]).to_padded(-1, "left")[0].tolist()
        [[1, 2], [-1, 3]]
        """
        if side not in ("left", "right") or multiple_of < 1:
            raise ValueError('side must be "left" or "right", and multiple_of at least 1')
        if type(value) is not int or value != 0:
            value = as_source(value, self._buffer.dtype, "cpu").item()
        width, on_left = self._width(multiple_of), side == "left"
        return self._padded(value, width, on_left), self._mask(width, on_left)

    @property
    def tensor(self) -> torch.Tensor:
        """A new dense tensor, padded with `padding_value`.

        >>> NestedTensor([[1, 2], [3]]).tensor.tolist()
        [[1, 2], [3, 0]]
        """
        return self._padded(self.padding_value, self._width())

    @property
    def mask(self) -> torch.Tensor:
        """True where `tensor` holds data. It covers the batch and the ragged dimensions.

        >>> NestedTensor([[1, 2], [3]]).mask.tolist()
        [[True, True], [True, False]]
        """
        return self._mask(self._width())

    @property
    def lengths(self) -> torch.Tensor:
        """How many rows of `concat` each item has.

        >>> NestedTensor([[1, 2], [3]]).lengths
        tensor([2, 1])
        """
        return copy_array(self._layout.lengths, self._buffer.device)

    @property
    def offsets(self) -> torch.Tensor:
        """Where each item begins in `concat`, and then where the last one ends.

        >>> NestedTensor([[1, 2], [3]]).offsets
        tensor([0, 2, 3])
        """
        return copy_array(self._layout.offsets, self._buffer.device)

    def __len__(self) -> int:
        return self._layout.count

    def _item(self, number: int) -> torch.Tensor:
        start = int(self._item_starts[number])
        rows = self._buffer[start : start + int(self._layout.lengths[number])]
        if self._layout.rank == 1:
            return rows
        return rows.view((*self._layout.sizes[number].tolist(), *self._tail))

    def __iter__(self) -> Iterator[torch.Tensor]:
        return map(self._item, range(len(self)))

    def _numbers_at(self, index: Any) -> np.ndarray:
        if isinstance(index, slice) or type(index) is int:
            return np.asarray(range(len(self))[index], dtype=np.int64)
        index = on_cpu(index)
        numbers = np.asarray(index)
        if numbers.dtype.kind != "i":  # a mask, or what torch has an error for
            return torch.arange(len(self), device="cpu")[index].numpy()
        if numbers.size and not -len(self) <= numbers.min() <= numbers.max() < len(self):
            raise IndexError(f"an index is out of bounds for a ragged batch of {len(self)} items")
        return numbers

    def _view_of(self: _R, numbers: np.ndarray) -> _R:
        """These items, over the same memory."""
        if numbers.ndim != 1:
            raise IndexError("a ragged batch has one batch dimension, so its index must too")
        layout, starts = RaggedLayout(self._layout.sizes[numbers]), self._item_starts[numbers]
        first = int(starts[0]) if len(starts) else 0
        if np.array_equal(starts - first, layout.offsets[:-1]):
            return self._like(self._buffer[first : first + int(layout.offsets[-1])], layout)
        return self._like(self._buffer, layout, starts)

    def _take(self, numbers: np.ndarray, is_view: bool) -> Any:
        """These items, or one item for a number of no dimensions."""
        if numbers.ndim == 0:
            return self._item(int(numbers))
        view = self._view_of(numbers)
        if is_view:
            return view
        return self._like(view._copy_of_rows(), view._layout)
