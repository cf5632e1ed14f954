"""A ring of records on an accelerator, with the interface of the host's `Ring`.

Each read or write is a few launches, however many fields there are: fields are joined into
records by one `cat`, and parted again by one `split_with_sizes_copy`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..._kernels import devices
from ..._kernels.records import Form
from ..._leaves.convert import to_leaf
from ..._leaves.dense import as_bytes
from ..._tree.tensor import Tensor
from .fields import Fixed
from .layout import Layout


def on_host(values: list[Any]) -> list[Any]:
    """Encoded values, with arrays of bytes in place of the tensors."""
    return [as_bytes(x).cpu().numpy() if isinstance(x, torch.Tensor) else x for x in values]


class DeviceRing:
    def __init__(self, layout: Layout, capacity: int, device: torch.device) -> None:
        self.layout, self.capacity, self.added = layout, capacity, 0
        with torch.inference_mode(False):  # so that it can be written in any mode
            size = layout.dtype.itemsize
            self.rows = torch.empty((capacity, size), dtype=torch.uint8, device=device)
        self.device = self.rows.device
        # A record in parts: each dense field's position and size, and None for what lies between.
        self.parts: list[int | None] = []
        self.sizes: list[int] = []
        for position, field in sorted(enumerate(layout.fields), key=lambda pair: pair[1].offset):
            if field.form == Form.DENSE and field.size:
                self._add_part(None, field.offset - sum(self.sizes))
                self._add_part(position, field.size)
        self._add_part(None, layout.dtype.itemsize - sum(self.sizes))
        self.is_dense = all(field.form in (Form.DENSE, Form.FIXED) for field in layout.fields)
        self.dense = [i for i, field in enumerate(layout.fields) if field.form == Form.DENSE]
        self.dense_layout = layout.codec.layout_at(self.dense)
        self.fixed = {i: x.value for i, x in enumerate(layout.fields) if isinstance(x, Fixed)}
        self.blank = self.rows.new_zeros(1, self.sizes[-1])  # the padding of a dense record

    def _add_part(self, position: int | None, size: int) -> None:
        if size:
            self.parts.append(position)
            self.sizes.append(size)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def restore(self, records: Any, added: int) -> None:
        self.rows[: len(records)] = torch.as_tensor(records)
        self.added = added

    def _records(self, values: list[Any], count: int) -> torch.Tensor:
        """What is on the host travels as one block."""
        is_here = [isinstance(x, torch.Tensor) and x.device == self.device for x in values]
        others = on_host([None if here else x for x, here in zip(values, is_here)])
        if any(value is not None for value in others):
            base = torch.from_numpy(self.layout.codec.pack_encoded(others, count)).to(self.device)
        else:
            base = self.rows.new_zeros(count, self.rows.shape[1])
        if not any(is_here):
            return base
        parts = [
            as_bytes(values[at]).view(-1, part.shape[1]).expand(part.shape)
            if at is not None and is_here[at]
            else part
            for at, part in zip(self.parts, base.split(self.sizes, 1))
        ]
        return torch.cat(parts, 1)

    def _ready_parts(self, values: list[Any], is_batch: bool) -> list[torch.Tensor]:
        """For tensors that are here, and have just the dtypes and shapes of their fields."""
        tensors = [values[at] for at in self.parts if at is not None]
        count = len(tensors[0]) if is_batch else 1
        parts = devices.byte_views(tensors, count)
        if self.parts[-1] is None:  # contiguous, which keeps `cat` to one kernel
            parts.append(self.blank if count == 1 else self.blank.repeat(count, 1))
        return parts

    def _append(self, parts: list[torch.Tensor], is_batch: bool) -> Any:
        """The parts lie side by side in the records. Gives their slots."""
        start, count = self.added, parts[0].shape[0]
        first = start % self.capacity
        if first + count <= self.capacity:
            torch.cat(parts, 1, out=self.rows[first : first + count])
        else:  # in one call too, so that an interrupt cannot come between two halves
            records = torch.cat(parts, 1)[-self.capacity :]
            places = torch.arange(start + count - len(records), start + count, device=self.device)
            self.rows.index_copy_(0, places % self.capacity, records)
        self.added += count
        return torch.arange(start, self.added, device="cpu") % self.capacity if is_batch else first

    def append(self, rows: Any, is_batch: bool) -> Any:
        values = self.layout.codec.match_beside(self.rows, rows, is_batch)
        if values is not None:
            return self._append(self._ready_parts(values, is_batch), is_batch)
        records = self.layout.codec.pack(rows, is_batch)
        if records is None:
            return None
        return self._append([torch.from_numpy(records).to(self.device)], is_batch)

    def append_encoded(self, values: list[Any], count: int) -> torch.Tensor:
        return self._append([self._records(values, count)], True)

    def _checked(self, index: np.ndarray) -> np.ndarray:
        if index.size and not -len(self) <= index.min() <= index.max() < len(self):
            raise IndexError(f"a slot is out of range for a buffer of {len(self)} rows")
        return index % max(1, len(self))

    def update(self, index: np.ndarray, values: list[Any]) -> None:
        slots, is_written = self._checked(index).ravel(), np.zeros(self.rows.shape[1], bool)
        for field, value in zip(self.layout.fields, values):
            if value is not None:
                is_written[field.offset : field.offset + field.size] = True
                is_written[field.length_offset :][: 4 * (field.form != Form.DENSE)] = True
        # Of several writes to one slot, the last wins; a kernel could mix their bytes.
        unique, from_end = np.unique(slots[::-1], return_index=True)
        slots_here, rows = torch.from_numpy(np.stack([unique, len(slots) - 1 - from_end])).to(
            self.device
        )
        new, mask = self._records(values, len(slots))[rows], torch.from_numpy(is_written)
        self.rows[slots_here] = torch.where(mask.to(self.device), new, self.rows[slots_here])

    def _gather(self, slots: torch.Tensor) -> Any:
        records, shape = self.rows.index_select(0, slots.flatten()), tuple(slots.shape)
        count = math.prod(shape)
        leaves: list[Any] = [None] * len(self.layout.fields)
        if not self.is_dense:
            leaves = self.layout.codec.unpack_all_but_dense(records.cpu().numpy(), shape)
            leaves = [
                to_leaf(leaf, device=self.device) if hasattr(leaf, "device") else leaf
                for leaf in leaves
            ]
        for position, value in self.fixed.items():
            leaves[position] = to_leaf(value, device=self.device)
        for position, leaf in zip(
            self.dense, devices.allocate(self.rows, self.dense_layout, shape)
        ):
            leaves[position] = leaf
        outputs = [
            records.new_empty(count, size) if at is None else leaves[at]
            for at, size in zip(self.parts, self.sizes)
        ]
        if count:
            outputs = devices.byte_views(outputs, count)
            torch.split_with_sizes_copy(records, self.sizes, 1, out=outputs)
        return self.layout.structure.build(leaves, Tensor)

    def read(self, index: Any) -> Any:
        if not isinstance(index, np.ndarray) or index.dtype != np.int64:
            return None
        return self._gather(torch.as_tensor(self._checked(index), device=self.device))

    def _oldest_first(self) -> torch.Tensor:
        return torch.arange(self.added - len(self), self.added, device=self.device) % self.capacity

    def read_all(self) -> Any:
        return self._gather(self._oldest_first())

    def _window_starts(self, length: int, ends: Sequence[tuple[int, int, bool]]) -> torch.Tensor:
        order = self._oldest_first()
        is_end = torch.zeros(len(order), dtype=torch.bool, device=self.device)
        for offset, size, has_sign in ends:
            flags = self.rows[:, offset : offset + size][order]
            flags[:, -1] &= 127 if has_sign else 255
            is_end |= flags.any(1).bool()
        episodes = is_end.cumsum(0) - is_end.long()
        return order[: len(order) - length + 1][
            episodes[: len(order) - length + 1] == episodes[length - 1 :]
        ]

    def sample(
        self, count: int, length: int | None, ends: Any, generator: Any, with_slots: bool
    ) -> Any:
        if (length or 1) > len(self):
            return None
        starts = None if length is None else self._window_starts(length, ends)
        choices = len(self if starts is None else starts)
        if choices == 0:
            return None
        device = self.device if generator is None else generator.device
        slots = torch.randint(choices, (count,), generator=generator, device=device).to(self.device)
        if starts is not None:
            slots = (
                starts[slots, None] + torch.arange(length or 1, device=self.device)
            ) % self.capacity
        return (self._gather(slots), slots) if with_slots else self._gather(slots)
