"""Per-row Python values that travel with a batch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .._core.containers import RowData


def as_cells(values: Iterable[Any]) -> np.ndarray:
    """One cell per value; numpy would otherwise look inside lists."""
    return np.fromiter(values, dtype=object)


def _nested_cells(values: Any) -> tuple[list[Any], tuple[int, ...]]:
    cells, shape = list(values), [len(values)]
    while cells and all(isinstance(cell, (list, tuple)) for cell in cells):
        if len({len(cell) for cell in cells}) != 1:
            break
        shape.append(len(cells[0]))
        cells = [value for cell in cells for value in cell]
    return cells, tuple(shape)


def same_value(left: Any, right: Any) -> bool:
    """Whether one constant or Column can stand for the other without losing anything."""
    if left is right:
        return True
    if type(left) is not type(right) and not (isinstance(left, str) and isinstance(right, str)):
        return False
    try:
        return (left == right) is True
    except (ValueError, RuntimeError):  # holds arrays, whose comparison has no one truth
        return False


def on_cpu(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(on_cpu(part) for part in index)
    return index.cpu() if isinstance(index, torch.Tensor) and not index.is_cpu else index


class _Sealed:
    """Hides an array of objects from torch.compile, which would take it for a tensor."""

    __slots__ = ("array",)

    def __init__(self, array: np.ndarray) -> None:
        self.array = array


class Store:
    """The cells that a Column and its views share."""

    __slots__ = ("cells", "is_lent")

    def __init__(self, cells: np.ndarray) -> None:
        self.cells = _Sealed(cells)
        self.is_lent = False  # another store has the same cells, until one of them writes

    def lend(self) -> Store:
        other = object.__new__(Store)
        other.cells, other.is_lent, self.is_lent = self.cells, True, True
        return other

    def read(self, slots: np.ndarray) -> np.ndarray:
        return self.cells.array[slots.ravel()].reshape(slots.shape)

    def write(self, slots: np.ndarray, values: np.ndarray) -> None:
        if self.is_lent:
            self.cells, self.is_lent = _Sealed(self.cells.array.copy()), False
        self.cells.array[slots.ravel()] = values.ravel()


class Column(RowData, Sequence):
    """Strings or other objects, one per row. Operations that move rows move these in step.

    >>> Column(["a", "b", "c"])[[2, 0]]
    Column(['c', 'a'])
    """

    # Row `i` is `cells[slots[i]]`. torch can move the integer slots as it moves the tensors,
    # and a view shares the cells, so that writing to a slice of a batch reaches the batch.
    __slots__ = ("store", "slots", "shape")
    __hash__ = None  # type: ignore[assignment]
    store: Store
    slots: np.ndarray
    shape: torch.Size

    def __init__(self, values: Iterable[Any]) -> None:
        if isinstance(values, (str, bytes)):
            raise TypeError("a Column needs one value per row, not a single string")
        if isinstance(values, Column):
            values = values.to_array()
        if isinstance(values, np.ndarray):
            # As objects, nanosecond times would turn into bare integers.
            flat = values.flat if values.dtype.kind in "mMV" else values.ravel().tolist()
            self._own(as_cells(flat), values.shape)
        else:
            cells, shape = _nested_cells(list(values))
            self._own(as_cells(cells), shape)

    def _own(self, cells: np.ndarray, shape: Sequence[int]) -> None:
        self.store, self.shape = Store(cells), torch.Size(shape)
        self.slots = np.arange(cells.size).reshape(shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def to_array(self) -> np.ndarray:
        """A new numpy array of objects."""
        return self.store.read(self.slots)

    def tolist(self) -> list[Any]:
        return self.to_array().tolist()

    def copy(self) -> Column:
        if self.slots.size == self.store.cells.array.size and 0 not in self.slots.strides:
            return self.lazy_copy()
        return from_array(self.to_array())

    __copy__ = copy

    def lazy_copy(self) -> Column:
        """A copy that reads no value, so that compiled code does not depend on them."""
        column = object.__new__(Column)
        column.store, column.slots, column.shape = self.store.lend(), self.slots, self.shape
        return column

    def slots_at(self, index: Any) -> np.ndarray:
        if type(index) is int or type(index) is slice:
            return np.asarray(self.slots[index])
        return torch.from_numpy(self.slots)[on_cpu(index)].numpy()

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and len(self.shape) == 1:
            return self.store.cells.array[self.slots[index]]
        if type(index) is slice and index.step is None:
            return from_slots(self.store, self.slots[index], True)
        return self._select(self.slots_at(index))

    def take_numpy(self, index: Any) -> Any:
        """Indexing by numpy's rules rather than torch's."""
        return self._select(np.asarray(self.slots[index]))

    def _select(self, slots: np.ndarray) -> Any:
        forward = min(slots.strides, default=0) >= 0
        return from_slots(self.store, slots, forward and np.may_share_memory(slots, self.slots))

    def __setitem__(self, index: Any, value: Any) -> None:
        slots = self.slots_at(index)
        if slots.ndim and isinstance(value, (list, np.ndarray)):
            value = Column(value)
        self.store.write(slots, broadcast_cells(value, slots.shape))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.to_array()) if self.ndim == 1 else (self[i] for i in range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (Column, list)):
            return NotImplemented
        return self.tolist() == (other.tolist() if isinstance(other, Column) else other)

    def __repr__(self) -> str:
        if self.ndim > 1 or len(self) <= 10:
            return f"Column({self.tolist()!r})"
        head, tail = repr(self[:3].tolist()), repr(self[-3:].tolist())
        return f"Column({head[:-1]}, ..., {tail[1:]}, rows={len(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_column, (self.to_array().ravel().tolist(), tuple(self.shape))


def restore_column(values: list[Any], shape: Sequence[int]) -> Column:
    """Named in pickles: keep its place and its parameters."""
    return from_array(as_cells(values).reshape(shape))


def from_array(values: np.ndarray) -> Any:
    """A Column that takes over `values`, or the value itself if there are no rows."""
    if values.ndim == 0:
        return values[()]
    column = Column.__new__(Column)
    column._own(values.ravel(), values.shape)
    return column


def from_slots(store: Store, slots: np.ndarray, is_view: bool) -> Any:
    if not is_view or slots.ndim == 0:
        return from_array(store.read(slots))
    column = Column.__new__(Column)
    column.store, column.slots, column.shape = store, slots, torch.Size(slots.shape)
    return column


def to_cells(value: Any) -> np.ndarray:
    """A Column's values, or a constant as an array of no dimensions."""
    return value.to_array() if isinstance(value, Column) else as_cells([value]).reshape(())


def broadcast_cells(value: Any, shape: Sequence[int]) -> np.ndarray:
    cells = to_cells(value)
    while cells.ndim > len(shape) and cells.shape[0] == 1:
        cells = cells.reshape(cells.shape[1:])
    try:
        return np.broadcast_to(cells, shape)
    except ValueError:
        raise RuntimeError(f"cannot write {cells.shape} values to {tuple(shape)} rows") from None
