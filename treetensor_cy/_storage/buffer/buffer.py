"""`Buffer`, over a ring of records in memory, in a file or on a device."""

from __future__ import annotations

import operator
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import torch
from typing_extensions import Self, TypeVar

from ..._kernels.ring import STATE_BYTES, Ring, draw_seed
from ..._tree.rows import Rows
from ..._tree.tensor import Tensor
from ..._walk import paths
from ..._walk.stored_names import stored_as
from . import folder
from .device import DeviceRing, on_host
from .layout import Layout

_T = TypeVar("_T", bound=Tensor, default=Tensor)
_S = TypeVar("_S", bound=Tensor, default=Tensor)

PICKLE_VERSION = 1
# Tests take "cpu" out, to run the code for devices without one.
HOST_DEVICE_TYPES = {"cpu"}
_IN_ANOTHER_PROCESS = (
    "is a copy in another process, so no one else would see the write; give it a path"
)
_in_memory: weakref.WeakSet[Buffer[Any]] = weakref.WeakSet()


class _Closed:
    def __getattr__(self, name: str = "") -> Any:
        raise ValueError("this Buffer is closed")

    __len__ = __getattr__


class Buffer(torch.utils.data.Dataset[_T]):
    """A ring of rows like `example`: in memory, on a `device`, or on disk at `path`.

    `sizes` is the most bytes that a string may take, 256 by default; or a dict by key or path,
    which also bounds ragged fields and objects. `fill` is what a missing tensor gets, and
    `ignore_extra` drops unknown keys. With a path, `device` is where reads go.

    >>> buffer = Buffer({"reward": 0.0, "task": ""}, capacity=2)
    >>> buffer.extend({"reward": [1, 2, 3], "task": ["a", "b", "c"]})
    tensor([0, 1, 0])
    >>> len(buffer), buffer.to_tree().task
    (2, Column(['b', 'c']))
    """

    __module__ = "treetensor_cy"

    def __init__(
        self,
        example: _T | Mapping[str, Any],
        capacity: int,
        path: str | os.PathLike[str] | None = None,
        device: torch.device | str | int | None = None,
        *,
        sizes: Any = None,
        fill: float | None = None,
        ignore_extra: bool = False,
    ) -> None:
        layout, capacity = (
            Layout.of_example(example, sizes, fill, ignore_extra),
            operator.index(capacity),
        )
        if not 0 < capacity * layout.dtype.itemsize < 2**62:
            raise ValueError(f"the capacity must be at least 1 and fit a machine, got {capacity}")
        device = _checked(device)
        if path is None:
            self._start_in_memory(layout, capacity, device)
        else:
            folder.create(Path(path).absolute(), layout, capacity)
            self._start_on_disk(Path(path).absolute(), "r+", device, layout)

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        mode: Literal["r", "r+"] = "r+",
        device: torch.device | str | int | None = None,
        *,
        schema: type[_S] = Tensor,  # type: ignore[assignment]
    ) -> Buffer[_S]:
        """The buffer at `path`, in any process, and also after a crash. Mode "r" only reads.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as scratch:
        ...     slot = Buffer({"x": 0}, 10, f"{scratch}/rows").add({"x": 7})
        ...     Buffer.open(f"{scratch}/rows", "r")[slot].x
        tensor(7)
        """
        if mode not in ("r", "r+"):
            raise ValueError(f'the mode must be "r" or "r+", got {mode!r}')
        buffer: Any = cls.__new__(cls)
        buffer._start_on_disk(Path(path).absolute(), mode, _checked(device), None, schema)
        if schema is not Tensor:
            buffer[:0]._check_kinds()
        return buffer

    def _start_in_memory(self, layout: Layout, capacity: int, device: torch.device | None) -> None:
        self._layout, self.capacity, self.path, self.device = layout, capacity, None, device
        self._folder: folder.Folder | None = None
        self._why_read_only: str | None = None
        self._is_on_device, self._moves_reads = device is not None, False
        self._ring: Any
        if device is None:
            rows = np.zeros((capacity, layout.dtype.itemsize), np.uint8)
            self._ring = Ring(layout.codec, rows, np.zeros(STATE_BYTES, np.uint8))
        else:
            self._ring = DeviceRing(layout, capacity, device)
        _in_memory.add(self)

    def _start_on_disk(
        self, path: Path, mode: str, device: Any, layout: Layout | None, schema: Any = Tensor
    ) -> None:
        """A file names no classes. A `layout` with the same fields brings its own."""
        self._folder = opened = folder.Folder(path, may_write=mode == "r+")
        if schema is not Tensor:
            layout = opened.layout.declared_by(schema)
        elif layout is not None and not layout.has_fields_of(opened.layout):
            raise ValueError(f"the buffer at {str(path)!r} has other fields than expected")
        self._layout, self.capacity = layout or opened.layout, opened.capacity
        self.path, self.device = path, device  # type: ignore[assignment]
        self._why_read_only = 'was opened with mode "r"' if mode == "r" else None
        self._is_on_device, self._moves_reads = False, device is not None
        self._ring = opened.map(self._layout.codec)

    def __len__(self) -> int:
        return len(self._ring)

    def _refusal(self) -> RuntimeError:
        return RuntimeError(f"this Buffer {self._why_read_only}")

    def _encode(self, values: list[Any], rows: tuple[int, ...], is_partial: bool) -> list[Any]:
        encoded = self._layout.encode(values, rows, is_partial)
        return encoded if self._is_on_device else on_host(encoded)

    def add(self, row: Any) -> int:
        """Store one row, in place of the oldest if the ring is full. Returns its slot.

        >>> Buffer({"x": 0}, 10).add({"x": 5})
        0
        """
        if self._why_read_only:
            raise self._refusal()
        slot = self._ring.append(row, False)
        if slot is None:
            values = self._encode(self._layout.values_of(row), (), False)
            slot = int(self._ring.append_encoded(values, 1))
        return slot

    def extend(self, batch: Any) -> torch.Tensor:
        """Store a batch's rows one after the other, with no other writer's between them.

        >>> Buffer({"x": 0}, 10).extend({"x": [5, 6]})
        tensor([0, 1])
        """
        if self._why_read_only:
            raise self._refusal()
        if self._layout.tuple_paths:
            self._layout.check_tuples(batch)
        slots = self._ring.append(batch, True)
        if slots is None:
            values = self._layout.values_of(batch)
            count = self._layout.count_rows(values)
            slots = self._ring.append_encoded(self._encode(values, (count,), False), count)
        return slots

    def _slots(self, index: Any) -> np.ndarray:
        if isinstance(index, slice):
            return np.arange(*index.indices(len(self)), dtype=np.int64)
        slots = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
        if slots.dtype == bool and slots.shape == (len(self),):
            return np.flatnonzero(slots)
        if isinstance(index, tuple) or (slots.dtype.kind not in "iu" and slots.size):
            what = "a key" if paths.is_path(index) else f"{slots.dtype} of shape {slots.shape}"
            raise IndexError(f"a Buffer takes slots, a slice or a mask of its rows, not {what}")
        if slots.dtype == np.uint64:
            slots = np.minimum(slots, 2**62)
        return np.array(slots, np.int64, order="C")

    def _delivered(self, tree: Any) -> _T:
        return Tensor.to(tree, self.device) if self._moves_reads else tree

    def __getitem__(self, slots: Any) -> _T:
        tree = self._ring.read(slots)
        return self._delivered(self._ring.read(self._slots(slots)) if tree is None else tree)

    def __getitems__(self, slots: Sequence[Any]) -> Rows:
        return Rows(self, [int(slot) for slot in slots])

    def __setitem__(self, slots: Any, rows: Any) -> None:
        if self._why_read_only:
            raise self._refusal()
        slots, values = self._slots(slots), self._layout.values_of(rows, is_partial=True)
        if slots.ndim:
            self._layout.check_tuples(rows)
        self._ring.update(slots, self._encode(values, slots.shape, True))

    @overload
    def sample(
        self,
        size: int,
        generator: torch.Generator | None = None,
        *,
        length: int | None = None,
        ends: Any = None,
        with_slots: Literal[False] = False,
    ) -> _T: ...

    @overload
    def sample(
        self,
        size: int,
        generator: torch.Generator | None = None,
        *,
        length: int | None = None,
        ends: Any = None,
        with_slots: Literal[True],
    ) -> tuple[_T, torch.Tensor]: ...

    def sample(
        self,
        size: int,
        generator: torch.Generator | None = None,
        *,
        length: int | None = None,
        ends: Any = None,
        with_slots: bool = False,
    ) -> Any:
        """Rows drawn uniformly, with replacement; or with `length`, windows of so many rows.

        No window crosses the write position, or goes on after a row in which the key, path or
        list of keys `ends` is set.

        >>> buffer = Buffer({"t": 0, "done": False}, 10)
        >>> _ = buffer.extend({"t": [0, 0, 1, 0], "done": [True, False, True, False]})
        >>> buffer.sample(1, length=2, ends="done").t
        tensor([[0, 1]])
        """
        if operator.index(size) < 0:
            raise ValueError(f"the size of a sample cannot be negative, got {size}")
        if operator.index(length) < 1 if length is not None else ends is not None:
            raise ValueError("windows need a length of at least 1")
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"expected a torch.Generator, got {type(generator).__name__}")
        flags = () if ends is None else self._layout.flags_at(ends)
        source = generator if self._is_on_device else draw_seed(generator)
        drawn = self._ring.sample(size, length, flags, source, with_slots)
        if drawn is None:
            what = "row" if length is None else f"whole window of {length} rows"
            raise ValueError(f"the buffer has no {what} to sample, among its {len(self)}")
        if not self._moves_reads:
            return drawn
        return (self._delivered(drawn[0]), drawn[1]) if with_slots else self._delivered(drawn)

    def to_tree(self) -> _T:
        """A copy of all the rows, oldest first.

        >>> Buffer({"x": [0.0, 0.0]}, 10).to_tree().x.shape
        torch.Size([0, 2])
        """
        return self._delivered(self._ring.read_all())

    def flush(self) -> None:
        """Wait until all earlier rows, of every writer, are on the disk.

        >>> Buffer({"x": 0}, 10).flush()  # with no path there is nothing to do
        """
        len(self)  # it must be open
        if self._folder is not None:
            self._folder.flush()

    def close(self) -> None:
        """Release its memory and files now, as leaving a `with` block does. It does not flush.

        >>> with Buffer({"x": 0}, 10) as buffer:
        ...     buffer.close()
        """
        self._ring, self._folder = _Closed(), None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        rows = (
            "closed"
            if isinstance(self._ring, _Closed)
            else f"{len(self):,} of {self.capacity:,} rows"
        )
        place = f"at {str(self.path)!r}" if self.path else f"on {self.device or 'cpu'}"
        return f"<Buffer {place}: {rows}, {self._layout.dtype.itemsize:,} bytes each>"

    def __reduce__(self) -> tuple[Any, ...]:
        count, device = len(self), None if self.device is None else str(self.device)
        if self.path is not None:
            mode = "r" if self._why_read_only else "r+"
            return reopen_buffer, (
                PICKLE_VERSION,
                self._layout.arguments(),
                str(self.path),
                mode,
                device,
            )
        added, records = (
            self._ring.added,
            torch.as_tensor(self._ring.rows[:count]).to("cpu", copy=True),
        )
        return restore_buffer, (
            PICKLE_VERSION,
            self._layout.arguments(),
            self.capacity,
            device,
            records,
            added,
        )


def _checked(device: Any) -> torch.device | None:
    if device is None or torch.device(device).type in HOST_DEVICE_TYPES:
        return None
    return torch.empty(0, device=device).device  # one that is not there has its own error


def _unpickled(version: int, layout: Any) -> tuple[Buffer, Layout]:
    if version != PICKLE_VERSION:
        raise ValueError(
            f"this Buffer has pickle format {version}; upgrade treetensor_cy to load it"
        )
    return Buffer.__new__(Buffer), Layout.of_skeleton(*layout)


@stored_as("treetensor_cy._stored")
def reopen_buffer(version: int, layout: Any, path: str, mode: str, device: Any) -> Buffer:
    """Named in pickles: keep its parameters."""
    buffer, layout = _unpickled(version, layout)
    buffer._start_on_disk(Path(path), mode, _checked(device), layout)
    return buffer


@stored_as("treetensor_cy._stored")
def restore_buffer(
    version: int, layout: Any, capacity: int, device: Any, records: torch.Tensor, added: int
) -> Buffer:
    """Named in pickles: keep its parameters."""
    buffer, layout = _unpickled(version, layout)
    if len(records) != min(added, capacity):
        raise ValueError("the pickled Buffer's rows do not fit its count")
    buffer._start_in_memory(layout, capacity, _checked(device))
    buffer._ring.restore(torch.as_tensor(records).cpu().numpy(), added)
    return buffer


def _receive(restore: Any, arguments: Any) -> Buffer:
    buffer = restore(*arguments)
    if buffer.path is None:
        buffer._why_read_only = _IN_ANOTHER_PROCESS
    return buffer


def reduce_between_processes(buffer: Buffer) -> tuple[Any, ...]:
    # As an array: a tensor would go by shared memory, which is freed before the child starts.
    restore, arguments = buffer.__reduce__()
    return _receive, (restore, [x.numpy() if torch.is_tensor(x) else x for x in arguments])


def _after_fork() -> None:
    for buffer in _in_memory:
        buffer._why_read_only = _IN_ANOTHER_PROCESS


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
