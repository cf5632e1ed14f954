"""Per-row Python values that travel with a batch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from typing import Any, overload

import numpy as np
import torch

from .._kernels import cells
from .._walk import walk
from .._walk.stored_names import stored_as
from . import pins


def as_cells(values: Iterable[Any]) -> np.ndarray:
    """One cell per value; numpy would otherwise look inside lists."""
    return np.fromiter(values, dtype=object)


def _stacked_if_columns(values: np.ndarray) -> np.ndarray:
    """So that `Column(iter(column))` has its shape. A DataLoader rebuilds any sequence that way."""
    are_columns = len(values) > 0 and all(type(value) is Column for value in values)
    if not are_columns or len({value.shape for value in values}) > 1:
        return values
    return np.stack([value.to_array() for value in values])


def same_value(left: Any, right: Any) -> bool:
    """Whether one constant or Column can stand for the other without losing anything."""
    if left is right:
        return True
    if type(left) is not type(right) and not (isinstance(left, str) and isinstance(right, str)):
        return False
    try:
        is_equal = left == right
    except (ValueError, RuntimeError):  # holds arrays, whose comparison has no one truth
        is_equal = None
    return bool(is_equal) if isinstance(is_equal, (bool, np.bool_)) else _same_parts(left, right)


def _same_parts(left: Any, right: Any) -> bool:
    """For two values of one type that are arrays, or hold some."""
    if isinstance(left, np.ndarray) and left.dtype != object:
        return left.dtype == right.dtype and np.array_equal(left, right)
    if isinstance(left, (np.ndarray, Column)):
        return left.shape == right.shape and same_value(left.tolist(), right.tolist())
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(same_value(left[k], right[k]) for k in left)
    is_listed = isinstance(left, (list, tuple)) and len(left) == len(right)
    return is_listed and all(map(same_value, left, right))


def on_cpu(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(on_cpu(part) for part in index)
    return index.cpu() if isinstance(index, torch.Tensor) and not index.is_cpu else index


class Column(cells.ColumnBase, Sequence):
    """Strings or other objects, one per row. Operations that move rows move these in step.

    >>> Column(["a", "b", "c"])[[2, 0]]
    Column(['c', 'a'])
    """

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None  # so that `np.int64(1) == column` comes here

    def __init__(self, values: Iterable[Any]) -> None:
        if isinstance(values, (str, bytes)):
            raise TypeError("a Column needs one value per row, not a single string")
        if isinstance(values, Column):
            values = values.to_array()
        if isinstance(values, np.ndarray):
            # As objects, nanosecond times would turn into bare integers.
            flat = values.flat if values.dtype.kind in "mMV" else values.ravel().tolist()
            cells.take_over(self, as_cells(flat).reshape(values.shape))
        else:
            cells.take_over(self, _stacked_if_columns(as_cells(values)))

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape)

    @property
    def ndim(self) -> int:
        return len(self._shape)

    def to_array(self) -> np.ndarray:
        """A new numpy array of objects.

        >>> Column(["a", None]).to_array()
        array(['a', None], dtype=object)
        """
        return cells.read_cells(self, self._slots.array)

    def tolist(self) -> list[Any]:
        return self.to_array().tolist()

    def copy(self) -> Column:
        if not walk.is_traced():
            return cells.copy_column(self)
        # The same loan of the cells, but it reads no value for compiled code to depend on.
        lender, store = self._store, object.__new__(cells.Store)
        store.cells, store.numbers, store.source = lender.cells, lender.numbers, None
        store.process, store.is_lent, lender.is_lent = cells.Process.current, True, True
        return self._over(store, self._covers_more)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Column:
        """Views of one Column stay so, as those of a tensor do."""
        if id(self._store) not in memo:
            memo[id(self._store)] = from_array(deepcopy(self._store.cells.array, memo))._store
        return self._over(memo[id(self._store)], self._covers_more)

    def _over(self, store: cells.Store, covers_more: bool) -> Column:
        column = object.__new__(Column)
        column._store, column._slots, column._shape = store, self._slots, self._shape
        column._covers_more = covers_more
        return column

    def _beside_copies(self) -> Column:
        """For a tree that shares only some of its tensors with this Column's."""
        copy = self.copy()
        copy._store.source = self._store
        return copy

    def _showing_less(self) -> Column:
        return self._over(self._store, True)

    def _at(self, slots: np.ndarray, is_view: bool, covers_more: bool = False) -> Any:
        """The rows with these slots; the value itself if that is one row."""
        if is_view and slots.ndim > 0:
            return cells.view_column(self, slots, covers_more)
        return from_array(cells.read_cells(self, slots))

    def _slots_at(self, index: Any) -> np.ndarray:
        slots = self._slots.array
        if type(index) is int or type(index) is slice:
            return np.asarray(slots[index])
        forward = slots if min(slots.strides) >= 0 else slots.copy()
        return torch.from_numpy(forward)[on_cpu(index)].numpy()

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and len(self._shape) == 1:
            return self._store.cells.array[self._slots.array[index]]
        slots = self._slots_at(index)
        return self._at(
            slots, type(index) is slice or np.may_share_memory(slots, self._slots.array)
        )

    def __setitem__(self, index: Any, value: Any) -> None:
        slots = self._slots_at(index)
        if slots.ndim and isinstance(value, (list, np.ndarray)):
            value = column_for(value, slots.shape)
        values = broadcast_cells(value, slots.shape)
        if pins.has_pins(self) and changes_pinned(self, slots, values):
            raise RuntimeError(f"cannot change a Column {pins.PINNED}")
        cells.write_cells(self, slots, values)

    def __len__(self) -> int:
        return self._shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.to_array()) if self.ndim == 1 else (self[i] for i in range(len(self)))

    @overload  # type: ignore[override]
    def __eq__(self, other: Column | list[Any]) -> bool: ...  # type: ignore[overload-overlap]
    @overload
    def __eq__(self, other: object) -> torch.Tensor: ...
    def __eq__(self, other: object) -> Any:
        """One bool against a list or a Column; against any other value, a tensor of them."""
        if isinstance(other, (Column, list)):
            return self.tolist() == (other.tolist() if isinstance(other, Column) else other)
        if isinstance(other, np.ndarray) and other.ndim:
            pairs = zip(self.to_array().flat, broadcast_cells(Column(other), self._shape).flat)
            found = [bool(left == right) for left, right in pairs]
            return torch.tensor(found, dtype=torch.bool, device="cpu").view(self._shape)
        return self.isin([other])

    @overload  # type: ignore[override]
    def __ne__(self, other: Column | list[Any]) -> bool: ...  # type: ignore[overload-overlap]
    @overload
    def __ne__(self, other: object) -> torch.Tensor: ...
    def __ne__(self, other: object) -> Any:
        is_equal = self == other
        return not is_equal if isinstance(is_equal, bool) else ~is_equal

    def isin(self, values: Iterable[Any]) -> torch.Tensor:
        """Which rows hold one of these values.

        >>> Column(["a", "b", "c"]).isin({"a", "c"})
        tensor([ True, False,  True])
        """
        if isinstance(values, (str, bytes)):
            raise TypeError("isin needs a collection of values, not a single string")
        wanted = list(values)
        texts = {value for value in wanted if isinstance(value, str)}
        cells = self.to_array().ravel().tolist()
        found = [cell in (texts if isinstance(cell, str) else wanted) for cell in cells]
        return torch.tensor(found, dtype=torch.bool, device="cpu").view(self._shape)

    def __repr__(self) -> str:
        if self.ndim > 1 or len(self) <= 10:
            return f"Column({self.tolist()!r})"
        head, tail = repr(self[:3].tolist()), repr(self[-3:].tolist())
        return f"Column({head[:-1]}, ..., {tail[1:]}, rows={len(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        # As plain strings, which torch.load allows.
        values = [str(x) if type(x) is np.str_ else x for x in self.to_array().ravel().tolist()]
        return restore_column, (values, self._shape)


@stored_as("treetensor_cy._facade.column")
def restore_column(values: list[Any], shape: Sequence[int]) -> Column:
    """Named in pickles: keep its parameters."""
    return from_array(as_cells(values).reshape(shape))


def from_array(values: np.ndarray) -> Any:
    """A Column that takes over `values`, or the value itself if there are no rows."""
    if values.ndim == 0:
        return values[()]
    return cells.take_over(object.__new__(Column), values)


def changes_pinned(
    column: Column, slots: np.ndarray, values: np.ndarray, source: Any = None
) -> bool:
    pairs = zip(cells.read_cells(column, slots).flat, values.flat)
    changed = slots.ravel()[[not same_value(old, new) for old, new in pairs]]
    return pins.any_is_pinned(column, changed, source)


def are_rows(shape: Sequence[int], beside: Sequence[Any]) -> bool:
    """Whether lists of this shape count rows: only if all the data beside them begins with it."""
    return len(beside) > 0 and all(tuple(other[: len(shape)]) == tuple(shape) for other in beside)


def with_inner_dims(column: Column, shapes: list[Any]) -> Column:
    """For a Column made of a list. Its inner lists become dimensions that all `shapes` have."""
    items, shape = column.tolist(), [len(column)]
    while items and all(isinstance(item, (list, tuple)) for item in items):
        deeper = (*shape, len(items[0]))
        if len(set(map(len, items))) > 1 or not are_rows(deeper, shapes):
            break
        items, shape = [value for item in items for value in item], list(deeper)
    return column if len(shape) == 1 else from_array(as_cells(items).reshape(shape))


def column_for(values: Any, shape: Sequence[int]) -> Column:
    """A list or an array that is to be written to rows of this shape."""
    column = Column(values)
    return column if isinstance(values, np.ndarray) else with_inner_dims(column, [shape])


def to_cells(value: Any) -> np.ndarray:
    """A Column's values, or a constant as an array of no dimensions."""
    return value.to_array() if isinstance(value, Column) else as_cells([value]).reshape(())


def broadcast_cells(value: Any, shape: Sequence[int]) -> np.ndarray:
    values = to_cells(value)
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = values.reshape(values.shape[1:])
    try:
        return values if values.shape == shape else np.broadcast_to(values, shape)
    except ValueError:
        raise RuntimeError(f"cannot write {values.shape} values to {tuple(shape)} rows") from None
