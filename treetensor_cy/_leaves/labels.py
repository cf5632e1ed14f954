"""Columns and constants as leaves: how they follow, join, and are written."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._kernels import cells, links
from .._table.indexing import INDEXING, dims_used_by
from .._table.moves import Joins, padded, widened
from .._table.operation import Action
from .._walk import containers, errors, paths, walk
from .._walk.call import Call
from .._walk.containers import ARRAY, TENSOR, PerOutput
from . import pins
from .column import (
    Column,
    are_rows,
    as_cells,
    broadcast_cells,
    changes_pinned,
    column_for,
    from_array,
    restore_column,
    same_value,
    to_cells,
)
from .convert import NUMERIC_KINDS, convert_leaves, holds_only_numbers, to_leaf
from .protocol import Commit, Facts, LabelKind, Replacement, plain_value
from .rows import Misaligned, RowChange

_PLAIN_DATA = {torch.Tensor, np.ndarray}


def all_same(values: Sequence[Any]) -> bool:
    return all(same_value(values[0], value) for value in values[1:])


def _beside_converted(before: list[Any], after: list[Any], are_shared: list[bool]) -> list[Any]:
    """`after`, with copies of the Columns unless all its data is the very memory of `before`."""
    leaves = list(after)
    for position, leaf in enumerate(before if not all(are_shared) else ()):
        if isinstance(leaf, Column):
            leaves[position] = leaf._beside_copies() if any(are_shared) else leaf.copy()
    return leaves


def _is_same_memory(before: Any, after: Any) -> bool:
    if isinstance(before, np.ndarray) == isinstance(after, np.ndarray):
        return before is after
    array, tensor = (before, after) if isinstance(before, np.ndarray) else (after, before)
    return bool(array.ctypes.data == tensor.data_ptr())


def convert_with_labels(data: Any, family: Any, convert: Callable[[Any], Any]) -> Any:
    """For a conversion to another dtype or device, which copies some leaves."""
    return with_labels_of(data, convert_leaves(data, family, convert), family)


def with_labels_of(data: Any, tree: Any, family: Any) -> Any:
    """`tree`, which is `data` converted, with labels that suit what the two now share."""
    before = [] if walk.is_traced() else walk.leaves_of(data)
    if {*map(type, before)} <= _PLAIN_DATA:
        return tree
    constants = [i for i, leaf in enumerate(before) if walk.tag(leaf) == containers.CONSTANT]
    if not constants and Column not in {*map(type, before)}:
        return tree
    after, structure = walk.flatten(tree)
    pairs = [(a, b) for a, b in zip(before, after) if walk.tag(a) in (TENSOR, ARRAY)]
    are_shared = [_is_same_memory(a, b) for a, b in pairs if walk.tag(b) in (TENSOR, ARRAY)]
    tree = structure.build(_beside_converted(before, after, are_shared), family)
    links.link_aliases(structure, constants if any(are_shared) else (), data, tree, None)
    return tree


def _common_rows(change: RowChange, operand: int, label: np.ndarray, rank: int) -> tuple[int, ...]:
    """The first `rank` dimensions, which all the data with the label's rows must agree on."""
    if rank <= label.ndim:
        return label.shape
    shapes = set()
    for position, leaf in enumerate(change.call.leaves[operand]):
        kind = change.kind_at(operand, position)
        rows = None if kind is None else tuple(kind.row_shape(leaf) or ())
        if rows is not None and rows[: label.ndim] == label.shape:
            shapes.add(rows[:rank])
    if len(shapes) != 1 or len(min(shapes)) != rank:
        raise Misaligned
    return shapes.pop()


def _ways_of_joining(change: RowChange, label: np.ndarray) -> set[tuple[bool, int] | None]:
    """For each data leaf, whether it was stacked, and along which dimension."""
    rule, site = change.rule, change.site(change.position)
    assert isinstance(rule, Joins)
    if rule.along(1, site) == rule.along(2, site) and (rule.along(1, site) or (0, 1))[1] == 0:
        return {rule.along(1, site)}
    leaves = [change.call.leaves[0][position] for position, _ in change.data()]
    ranks = {leaf.ndim for leaf in leaves if tuple(leaf.shape[: label.ndim]) == label.shape}
    return {rule.along(ndim, site) for ndim in ranks or [label.ndim]}


def _would_seem_aligned(lengths: list[int], dim: int, change: RowChange) -> bool:
    """Whether a label's parts fit no data's, though together they are as long as some."""
    fits = []
    for position in range(len(change.call.results)):
        shapes = data_shapes(change.call.values_at(position))
        parts = [shape[dim] for shape in shapes if dim < len(shape)]
        if len(parts) == len(lengths) and sum(parts) == sum(lengths):
            fits.append(parts == lengths)
    return len(fits) > 0 and not any(fits)


def as_one_cell_each(labels: list[Any]) -> Column:
    if any(issubclass(kind, Column) for kind in {*map(type, labels)}):
        labels = [x.tolist() if isinstance(x, Column) else x for x in labels]
    return from_array(as_cells(labels))


def data_shapes(leaves: list[Any]) -> list[Any]:
    """Of the values that are data, or will be once they are converted."""
    shapes = []
    for leaf in leaves:
        tag = walk.tag(leaf)
        if tag == TENSOR or (tag == ARRAY and leaf.dtype.kind in NUMERIC_KINDS):
            is_ragged = isinstance(leaf, containers.TensorLike) or getattr(leaf, "is_nested", False)
            shapes.append((leaf.size(0),) if is_ragged else leaf.shape)
        elif tag == containers.NUMBER:
            shapes.append(())
        elif isinstance(leaf, (list, tuple)) and len(leaf) > 0 and holds_only_numbers(leaf):
            shapes.append((len(leaf),))
    return shapes


def sample_shapes(call: Call, sample: int) -> list[Any]:
    """A field that is named as ragged has no first dimension that a list could share."""
    call.open()
    is_ragged = paths.named_by(call.options.get("ragged"))
    return [()] if is_ragged or "_collating" in call.options else data_shapes(call.leaves[sample])


def _are_lists_within_rows(labels: list[Any], change: RowChange) -> bool:
    """Whether these samples' Columns are like chats, rather than a value for each of their rows."""
    shapes = {label.shape for label in labels if isinstance(label, Column)}
    if len(shapes) > 1:
        return len({len(shape) for shape in shapes}) == 1
    beside = sample_shapes(change.call, 0)
    return len(beside) > 0 and not are_rows(shapes.pop()[:1], beside)


def _are_cells_of_single_rows(change: RowChange) -> bool:
    """As in `cat([row[None], ...])`, which gives their Column back even if they are equal."""
    call, rule = change.call, change.rule
    if not call.has_cell(0, change.position) or not isinstance(rule, Joins):
        return False
    data = [leaves[position] for position, _ in change.data() for leaves in call.leaves]
    is_along_rows = rule.along(2, change.site(change.position)) == (False, 0)
    return is_along_rows and {tuple(getattr(x, "shape", ()))[:1] for x in data} == {(1,)}


class Label(LabelKind):
    """What Columns and constants share. A constant is a Column of no dimensions."""

    def join(self, leaves: list[Any], change: RowChange) -> Any:
        are_constants = Column not in {*map(type, leaves)}
        is_stack = change.call.op.title == "stack"
        if are_constants and (all(x is None for x in leaves) if is_stack else all_same(leaves)):
            return as_one_cell_each(leaves) if _are_cells_of_single_rows(change) else leaves[0]
        ways = _ways_of_joining(change, to_cells(leaves[0]))
        if ways == {(True, 0)} and (are_constants or _are_lists_within_rows(leaves, change)):
            return as_one_cell_each(leaves)
        arrays = [to_cells(leaf) for leaf in leaves]
        rank = max(array.ndim for array in arrays)

        # Joined within each row: stacking at the rank itself still adds a dimension of rows.
        is_within = all(way is not None and way[1] >= rank for way in ways)
        makes_rows = len(ways) == 1 and (ways == {(True, rank)} or is_stack and are_constants)
        try:
            if not is_within or makes_rows or not all_same(leaves):
                return self._join_cells(arrays, ways, change)
        except Misaligned:
            if not is_within or not all_same(leaves):
                raise
        return leaves[0] if are_constants else leaves[0].copy()

    def _join_cells(self, arrays: list[np.ndarray], ways: set[Any], change: RowChange) -> Any:
        if len(ways) != 1 or None in ways:
            raise Misaligned
        ((stacks, dim),) = ways
        rank = max(dim + (not stacks), *[array.ndim for array in arrays])
        change.call.open()
        arrays = [widened(a, _common_rows(change, k, a, rank)) for k, a in enumerate(arrays)]
        if not stacks and _would_seem_aligned([a.shape[dim] for a in arrays], dim, change):
            raise Misaligned
        try:
            return from_array(np.stack(arrays, dim) if stacks else np.concatenate(arrays, dim))
        except ValueError as error:
            raise Misaligned from error

    def choose(self, leaves: list[Any], masks: list[Any], change: RowChange) -> Any:
        """The masks must agree, and pick whole rows."""
        arrays = [to_cells(leaf) for leaf in leaves]
        rank = max(array.ndim for array in arrays)
        varying = [dim + 1 for mask in masks for dim in range(mask.ndim) if _varies(mask, dim)]
        is_one_row = any(mask.ndim == 0 for mask in masks)
        rank = rank or max([not is_one_row, *varying])
        if not masks or max([0, *varying]) > rank or any(m.ndim < rank for m in masks):
            raise Misaligned
        rows = [
            mask[(..., *[0] * (mask.ndim - rank))] for mask in masks if 0 not in mask.shape[rank:]
        ]
        if not rows or not all(np.array_equal(rows[0], other) for other in rows):
            raise Misaligned
        if any(rows[0].shape[: array.ndim] != array.shape for array in arrays):
            raise Misaligned
        return from_array(np.where(rows[0], *[padded(array, rank) for array in arrays]))


def _varies(mask: np.ndarray, dim: int) -> bool:
    compact = mask[tuple(slice(0, 1 if step == 0 else None) for step in mask.strides)]
    return compact.size > 0 and bool((compact != compact.take([0], dim)).any())


class ColumnKind(Label):
    name, types = "column", (Column,)

    def describe(self, leaf: Column) -> Facts:
        return Facts(tuple(leaf.shape), "Column")

    def blank(self, row: Column, shape: tuple[int, ...], device: Any) -> Column:
        return from_array(np.full((*shape, *row.shape), None))

    def stays(self, column: Column, change: RowChange) -> bool:
        """Whether its rows stay, and with them those of any other operand that has a Column."""
        others = enumerate(change.call.values_at(change.position))
        return change.keeps(column._shape) and all(
            change.keeps(x._shape, k) for k, x in others if k > 0 and isinstance(x, Column)
        )

    def check_stays(self, leaf: Column, change: RowChange) -> None:
        if not self.stays(leaf, change):
            raise Misaligned

    def follow(self, leaf: Column, change: RowChange) -> Any:
        if change.keeps_rows_in_new_tensors():
            return _one_per_output(leaf.copy, change)
        if self.stays(leaf, change) and (change.witnesses(leaf._shape) or not change.rule.moves):
            change.check_results(leaf._shape, None)
            return self._beside_results(leaf, change)
        outputs = change.move(leaf._slots.array)
        change.check_results(leaf._shape, [slots.shape for slots in outputs])
        some, every = change.aliasing()
        covers_more = every and bool(outputs) and change.shows_less(leaf._shape, outputs[0].size)
        are_viewed_rows = all(slots.ndim == 0 for slots in outputs) and change.gives_views()
        moved = [
            cells.view_cell(leaf, int(slots))
            if are_viewed_rows
            else leaf._at(slots, every, covers_more)
            for slots in outputs
        ]
        for column in moved if some and not every else ():
            if isinstance(column, Column):
                column._store.source = leaf._store
        return PerOutput(moved) if change.call.op.declaration.action == Action.SPLIT else moved[0]

    def _beside_results(self, column: Column, change: RowChange) -> Any:
        some, every = change.aliasing()
        if every:
            return column._showing_less() if change.shows_less(column._shape) else column
        return _one_per_output(column._beside_copies if some else column.copy, change)

    def plan_write(self, leaf: Column, index: Any, value: Any, change: RowChange) -> Commit | None:
        if leaf is value and index is Ellipsis:
            return None
        slots, is_whole = _selected(leaf, index, change)
        if slots.ndim == 0 and _labels_finer_rows(value, leaf, slots, change):
            raise ValueError(
                f"cannot write a Column of {list(value.shape)} where one string labels the whole "
                "row; give the batch a Column with those dimensions, or write a list as one cell"
            )
        values = _lined_up(value, slots.shape, leaf.ndim, change)
        obstacle = _obstacle(leaf, is_whole, change)
        if pins.has_pins(leaf) and changes_pinned(leaf, slots, values, change.alias(-1)):
            obstacle = pins.PINNED
        if obstacle is None:
            return functools.partial(cells.write_cells, leaf, slots, values)
        if all(map(same_value, cells.read_cells(leaf, slots).flat, values.flat)):
            return None
        raise RuntimeError(f"cannot change a Column {obstacle}")

    def encode(self, leaf: Column, store: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
        values = plain_value(leaf.to_array().ravel().tolist())
        return {"kind": self.name, "shape": list(leaf.shape), "values": values}

    def decode(self, node: dict[str, Any], read: Callable[[Any], torch.Tensor]) -> Column:
        shape, values = node["shape"], node["values"]
        if not shape or min(shape) < 0 or math.prod(shape) != len(values):
            raise ValueError("a column's shape does not fit its values")
        return restore_column(values, shape)


def _one_per_output(copy: Callable[[], Column], change: RowChange) -> Any:
    count = change.number_of_outputs()
    return copy() if count is None else PerOutput([copy() for _ in range(count)])


def _selected(column: Column, index: Any, change: RowChange) -> tuple[np.ndarray, bool]:
    """The slots that a write reaches, and whether it covers all of their rows."""
    slots = column._slots.array
    if type(index) in (int, slice) or index is Ellipsis:
        return np.asarray(slots[index]), True
    if not walk.has_tree((index,), {}) and dims_used_by(index) == 1:
        return change.replay(change.site(change.position), slots, index), True
    groups = change.witnesses(slots.shape).items()
    is_whole = all(INDEXING.takes_whole_rows(rank, s) for rank, sites in groups for s in sites)
    return change.move(slots)[0], is_whole


def _labels_finer_rows(value: Any, column: Column, slot: np.ndarray, change: RowChange) -> bool:
    """Whether `value` has a cell for each step of a row, rather than being that row's list."""
    if not isinstance(value, Column) or value.shape == (1,):
        return False
    if not isinstance(cells.read_cells(column, slot).item(), str):
        return False
    return are_rows(value.shape[:1], data_shapes(change.call.leaves[-1]))


def _lined_up(value: Any, shape: tuple[int, ...], rank: int, change: RowChange) -> np.ndarray:
    """One value per selected slot, broadcast as the data beside it is."""
    is_list = shape and isinstance(value, (list, tuple, np.ndarray))
    if is_list and not change.call.has_cell(len(change.call.operands) - 1, change.position):
        value = column_for(value, shape)
    if not isinstance(value, Column):
        return broadcast_cells(value, shape)
    sources = [change.call.leaves[-1][position] for position, _ in change.data()]
    is_batch_of_one = all(tuple(getattr(x, "shape", ()))[:1] == (1,) for x in sources)
    if not shape and (value.shape != (1,) or not is_batch_of_one):
        return to_cells(value.tolist())  # one row's list
    missing = 0
    for position, _ in change.data()[:1] if value.ndim < len(shape) else ():
        target, source = change.call.leaves[0][position], change.call.leaves[-1][position]
        if tuple(getattr(source, "shape", ()))[: value.ndim] == value.shape:
            missing = max(0, min(len(shape), source.ndim - target.ndim + rank) - value.ndim)
    return broadcast_cells(from_array(padded(value.to_array(), value.ndim + missing)), shape)


_IN_OTHER_PROCESSES = (
    "beside tensors in shared memory: other processes would see the tensors change, but not the "
    "Column; clone() the tree first, or keep the rows in a ttorch.Buffer"
)


def _obstacle(column: Column, is_whole: bool, change: RowChange) -> str | None:
    """Why a new value would label data that the write does not reach."""
    if not is_whole or column._covers_more:
        return "in a write to a part of its rows; write whole rows, or omit() the Column"
    if cells.is_entangled(column):
        return "in a tree that shares only some of its tensors with another; clone() it first"
    if column._store.process is not cells.Process.current and change.any_is_shared():
        return _IN_OTHER_PROCESSES
    return None


class ConstantKind(Label):
    name, types = "constant", (object,)

    def describe(self, leaf: Any) -> Facts:
        return Facts(None, type(leaf).__name__)

    def row_shape(self, leaf: Any) -> None:
        return None

    def blank(self, row: Any, shape: tuple[int, ...], device: Any) -> Column | None:
        return None if row is None else from_array(np.full(shape, None))

    def follow(self, leaf: Any, change: RowChange) -> Any:
        return leaf

    def plan_write(
        self, leaf: Any, index: Any, value: Any, change: RowChange
    ) -> Replacement | None:
        if same_value(leaf, value):
            return None
        if isinstance(value, Column) and all(same_value(leaf, x) for x in to_cells(value).flat):
            return None
        if walk.tag(value) in (TENSOR, ARRAY) and not isinstance(to_leaf(value), Column):
            raise TypeError("cannot write a tensor into a constant")
        where = errors.format_path(change.call.structure.path(change.position))
        refusal = ValueError(
            f"cannot keep {value!r:.80}: {where} holds one constant for all rows, or is one row of "
            "a batch. Write to the batch itself, and make it a Column first, as new_batch() does"
        )
        if change.any_is_view():
            raise refusal
        if change.any_is_shared():
            raise RuntimeError(f"cannot change a constant {_IN_OTHER_PROCESSES}")
        if change.may_have_aliases(index):
            raise RuntimeError(
                "cannot change a constant while another tree shows these rows; make it a "
                "Column, or clone() the tree first"
            )
        if index is Ellipsis and not isinstance(value, Column):
            return Replacement(value)
        used = None if walk.has_tree((index,), {}) else dims_used_by(index)
        rank = value.ndim if index is Ellipsis else max(used or 1, 1)
        try:
            shape = _common_rows(change, 0, to_cells(leaf), rank)
        except Misaligned:
            raise refusal from None
        column = from_array(np.array(np.broadcast_to(to_cells(leaf), shape)))
        commit = COLUMN.plan_write(column, index, value, change)
        if commit is not None:
            commit()  # no one has this Column yet
        pins.pin_rows(column, change.other_aliases(), change.memory_of)
        return Replacement(column)

    def encode(self, leaf: Any, store: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
        if type(leaf) is tuple and not leaf:  # as `collate` gives for a field with no parts
            return {"kind": "tuple", "children": []}
        return {"kind": self.name, "value": plain_value(leaf)}

    def decode(self, node: dict[str, Any], read: Callable[[Any], torch.Tensor]) -> Any:
        return node["value"]


COLUMN, CONSTANT = ColumnKind(), ConstantKind()
