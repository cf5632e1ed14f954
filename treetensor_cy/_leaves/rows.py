"""What one call does to the rows of its data, as the labels beside that data need to know it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._kernels.columns import unlike_positions
from .._kernels.links import Alias, alias_at
from .._table.indexing import INDEXING
from .._table.moves import agree, as_outputs, widened
from .._table.operation import Args, Kwargs
from .._table.rules import TRUSTED, Rule, Site
from .._walk import errors, walk
from .._walk.call import Call
from .._walk.traced import invoke
from .column import on_cpu
from .pins import holds_after_collecting
from .protocol import DataKind

# Sites, by how many leading dimensions their leaves share with a label.
Witnesses = dict[int, list[Site]]


class Misaligned(RuntimeError):
    """A label cannot follow. `RowChange.explain` turns it into the error that users see."""


def pad_leading(
    args: Args, kwargs: Kwargs, leading: Sequence[int], known: dict[Any, Any] | None = None
) -> tuple[Args, Kwargs]:
    """Give the arguments that were wrapped in `leading` as many dimensions as any other.

    `known` keeps the results for the next leaf.
    """
    values = [*args, *kwargs.values()]
    ndim = max([getattr(value, "ndim", 0) for value in values])
    for number in leading:
        value = values[number]
        if known and (id(value), ndim) in known:
            values[number] = known[id(value), ndim]
        elif isinstance(value, (torch.Tensor, np.ndarray)) and value.ndim < ndim:
            values[number] = value[(..., *[None] * (ndim - value.ndim))]
            if known is not None:
                known[id(value), ndim] = values[number]
    return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :])) if kwargs else kwargs


def _shared_rank(left: Sequence[int], right: Sequence[int]) -> int:
    rank = 0
    while rank < len(left) and rank < len(right) and left[rank] == right[rank]:
        rank += 1
    return rank


class RowChange:
    """`data_kind` finds a leaf's `DataKind`, if it has one.

    With `is_write`, the call writes rows, by an index or else all of them, and has no results.
    """

    def __init__(
        self, call: Call, data_kind: Callable[[Any], DataKind | None], is_write: bool = False
    ) -> None:
        self.call, self.data_kind, self.is_write = call, data_kind, is_write
        self.rule: Rule = INDEXING if is_write else call.op.declaration.rows
        self.is_numpy = call.op.library.is_numpy
        self.position = 0  # of the leaf at work
        self._witnesses: dict[Any, Witnesses] = {}
        self._memos: dict[Any, dict[Any, Any]] = {}
        self._data: list[tuple[int, DataKind]] | None = None
        self._aliased: tuple[bool, bool] | None = None
        self._kept: list[int] | None = None  # data that `keeps_rows_in_new_tensors` vouched for

    def explain(self) -> RuntimeError:
        where = errors.format_path(self.call.structure.path(self.position))
        title = "indexing" if self.rule is INDEXING else self.call.op.title
        return RuntimeError(
            f"{title} cannot keep the Column at {where} aligned with the tensors; "
            "leave it out with omit()"
        )

    def kind_at(self, operand: int, position: int) -> DataKind | None:
        """An array that a row has from a Column is no data."""
        is_cell = self.call.has_cell(operand, position)
        return None if is_cell else self.data_kind(self.call.leaves[operand][position])

    def data(self) -> list[tuple[int, DataKind]]:
        """The position and kind of each data leaf. A packed result keeps its rows, and is new."""
        if self._data is None:
            if not self.call.has_packed_results:
                self.call.open()
            kinds = [self.kind_at(0, position) for position in range(len(self.call.results))]
            is_packed = [hasattr(type(x), "is_tensor_stand_in") for x in self.call.results]
            self._data = [(i, k) for i, k in enumerate(kinds) if k is not None and not is_packed[i]]
        return self._data

    def site(self, position: int, operand: int = 0) -> Site:
        call = self.call
        leaf, (args, kwargs) = call.leaves[operand][position], call.arguments(position)
        if self.is_write:
            index = args[1] if call.op.declaration.rows is INDEXING else ...
            return Site(leaf, (leaf, index), {}, is_numpy=self.is_numpy)
        if call.leading:
            args, kwargs = pad_leading(args, kwargs, call.leading)
        place = call.argument_of(operand)
        leaf = [*args, *kwargs.values()][place] if place in call.leading else leaf
        return Site(leaf, args, kwargs, place, call.results[position], self.is_numpy)

    def witnesses(self, shape: Sequence[int], operand: int = 0) -> Witnesses:
        """The data that has a label's rows. Where the call cannot tell them apart, one leaf of
        each shape stands for all.
        """
        key = operand, tuple(shape)
        if key in self._witnesses:
            return self._witnesses[key]
        found: Witnesses = {}
        seen: list[Any] = []
        are_alike = len(self.call.operands) == 1 or self.is_write and self.call.argument_of(1) != 1
        are_alike = are_alike and self.rule is not TRUSTED and not self.call.is_traced
        for position, _ in self.data():
            leaf = self.call.leaves[operand][position]
            kind = self.data_kind(leaf)
            rows = () if kind is None else kind.row_shape(leaf) or ()
            rank = _shared_rank(rows, shape)
            if rank == 0 or (are_alike and len(rows) == leaf.ndim and rows in seen):
                continue
            seen = [*seen[-15:], rows] if len(rows) == leaf.ndim else seen
            found.setdefault(rank, []).append(self.site(position, operand))
        self._witnesses[key] = found
        return found

    def keeps(self, shape: Sequence[int], operand: int = 0) -> bool:
        groups = self.witnesses(shape, operand).items()
        return all(self.rule.keeps(rank, site) for rank, sites in groups for site in sites)

    def keeps_rows_in_new_tensors(self) -> bool:
        """The commonest answer, found once for all Columns. False says nothing."""
        if self._kept is None:
            is_unknown = self.call.is_traced or self.rule.moves
            found = [] if is_unknown else unlike_positions(self.call) or []
            self._kept = found if all(self.rule.keeps(1, self.site(k)) for k in found) else []
        return len(self._kept) > 0

    def check_results(self, shape: Sequence[int], outputs: list[Sequence[int]] | None) -> None:
        """A safeguard beside the table: the results must begin with the label's new shapes."""
        witnesses = self.witnesses(shape)
        for rank, sites in witnesses.items():
            for site in sites:
                for number, result in enumerate(self.outputs_of(site)):
                    kind = self.data_kind(result)
                    rows = shape if outputs is None else outputs[number]
                    rows = rows[: rank if outputs is None else len(rows) - len(shape) + rank]
                    if kind is None or (outputs is not None and rank < max(witnesses)):
                        continue
                    if _shared_rank(kind.row_shape(result) or (), rows) < len(rows):
                        raise Misaligned

    def outputs_of(self, site: Site) -> list[Any]:
        is_subtree = self.rule is TRUSTED and walk.is_tree(site.result)
        return walk.leaves_of(site.result) if is_subtree else as_outputs(site.result)

    def number_of_outputs(self) -> int | None:
        """None unless each leaf gave a tuple of results."""
        positions = self._kept or [position for position, _ in self.data()[:1]]
        first: Any = self.call.results[positions[0]] if positions else None
        is_tuple = isinstance(first, (tuple, list))
        return len(first) if is_tuple and any(self.data_kind(x) for x in first) else None

    def aliasing(self) -> tuple[bool, bool]:
        """Whether some results, and whether all, share memory with their leaves."""
        if self._aliased is None:
            shares = [False] if self.call.has_packed_results else []
            for position, kind in self.data():
                leaf, result = self.call.leaves[0][position], self.call.results[position]
                outputs = walk.leaves_of(result) if walk.is_tree(result) else as_outputs(result)
                if outputs and kind.row_shape(leaf) and getattr(outputs[0], "ndim", 0) > 0:
                    is_detached = self.call.is_traced and self.call.op.name in ("detach", "data")
                    shares.append(is_detached or kind.shares_memory(leaf, outputs[0]))
            self._aliased = any(shares), all(shares) and len(shares) > 0
        return self._aliased

    def gives_views(self) -> bool:
        """Whether all results share memory with their leaves, also those of no dimensions."""
        leaves, results = self.call.leaves[0], self.call.results
        if self.call.is_traced or self.call.has_packed_results or not self.data():
            return False
        return all(
            kind.shares_memory(leaves[position], output)
            for position, kind in self.data()
            for output in as_outputs(results[position])[:1]
        )

    def shows_less(self, shape: Sequence[int], rows_after: int | None = None) -> bool:
        """Whether a result holds only a part of each of its rows, as `t[:, 0]` does."""
        before = math.prod(shape)
        after = before if rows_after is None else rows_after
        for site in self.witnesses(shape).get(len(shape), []):
            kind, outputs = self.data_kind(site.leaf), self.outputs_of(site)
            if kind is None or not outputs or self.data_kind(outputs[0]) is not kind:
                continue
            is_even = len(kind.row_shape(site.leaf) or ()) == site.leaf.ndim
            smaller = kind.count(outputs[0]) * before < kind.count(site.leaf) * after
            if smaller and (is_even or rows_after is None):
                return True
        return after > before

    def replay(self, site: Site, slots: np.ndarray, index: Any = None) -> Any:
        """Run the operation, or else `slots[index]`, on slots in place of the site's leaf."""
        target, args, kwargs = self.call.target, site.args[1:], site.kwargs
        if index is not None:
            target, args, kwargs = operator.getitem, (index,), {}
        if self.is_numpy:
            moved = invoke(target, (slots, *args), kwargs)
            return (
                [np.asarray(x) for x in moved]
                if type(moved) in (list, tuple)
                else np.asarray(moved)
            )
        probe = torch.from_numpy(slots if min([0, *slots.strides]) >= 0 else slots.copy())
        moved = invoke(target, (probe, *on_cpu(args)), {k: on_cpu(v) for k, v in kwargs.items()})
        return [x.numpy() for x in moved] if isinstance(moved, (list, tuple)) else moved.numpy()

    def move(self, slots: np.ndarray) -> list[np.ndarray]:
        """Where a label's slots go, for each output."""
        witnesses = self.witnesses(slots.shape)
        if list(witnesses) == [slots.ndim]:
            return self._moved(slots, witnesses[slots.ndim])
        if not witnesses:
            site = self.site(self.position)._replace(leaf=slots)
            try:
                result = None if self.is_write else self.replay(site, slots)
            except (RuntimeError, TypeError, ValueError) as error:
                raise Misaligned from error
            return self._moved(slots, [site._replace(result=result)])
        # Some data shares only the first dimensions. To it, the label's others are features.
        rank = max(witnesses)
        numbers = {
            r: np.arange(math.prod(slots.shape[:r])).reshape(slots.shape[:r]) for r in witnesses
        }
        moved = {r: self._moved(numbers[r], sites) for r, sites in witnesses.items()}
        for r in moved:
            coarse = [rows // max(1, math.prod(slots.shape[r:rank])) for rows in moved[rank]]
            pairs = [(a, b) for a, b in zip(moved[r], coarse) if b.shape[: a.ndim] == a.shape]
            if not agree([widened(a, b.shape) for a, b in pairs], coarse):
                raise Misaligned
        by_row = slots.reshape(numbers[rank].size, *slots.shape[rank:])
        return [by_row[rows] for rows in moved[rank]]

    def _moved(self, slots: np.ndarray, sites: list[Site]) -> list[np.ndarray]:
        try:
            moved = None if sites[0].place != 0 else self.rule.move(slots, sites, self.replay)
        except ValueError as error:  # from numpy, for slots that cannot take the new shape
            raise Misaligned from error
        if moved is None:
            raise Misaligned
        return moved

    # For writes.

    def memo_for(self, index: Any) -> dict[Any, Any]:
        """A place for what all leaves can share, as long as they have the same index."""
        if self.call.is_traced or index is not self.call.given()[0][1]:
            return {}
        return self._memos.setdefault("selected", {})

    def index_on(self, device: torch.device, index: Any) -> Any:
        if device.type == "cpu":
            return index
        memo = self.memo_for(index)
        if device not in memo:
            memo[device] = uploaded(index, device)
        return memo[device]

    def any_is_view(self) -> bool:
        return any(kind.is_view(self.call.leaves[0][i]) for i, kind in self.data())

    def may_have_aliases(self, index: Any) -> bool:
        """Whether another tree may show the written data beside its own copy of this constant."""
        call = self.call
        if self.any_is_view() or self.any_is_shared():
            return True
        if call.is_traced:
            return False
        written = [
            leaf[index, ...]
            if type(index) in (int, slice)
            and type(leaf) in (torch.Tensor, np.ndarray)
            and leaf.ndim
            else kind.memory(leaf)
            for leaf, kind in [(call.leaves[0][i], kind) for i, kind in self.data()]
        ]
        source = self.alias(-1)
        return holds_after_collecting(
            lambda: any(x.overlaps(written) for x in self.other_aliases() if x is not source)
        )

    def alias(self, operand: int) -> Alias | None:
        call = self.call
        if call.is_traced:
            return None
        return alias_at(call.structure, self.position, call.operands[operand])

    def other_aliases(self) -> list[Alias]:
        """Of the living trees that share memory with the written one, beside this constant."""
        own = self.alias(0)
        return [] if own is None else own.others()

    def memory_of(self, rows: slice) -> list[Any]:
        return [kind.memory(self.call.leaves[0][i][rows]) for i, kind in self.data()]

    def any_is_shared(self) -> bool:
        """Whether other processes may see some of the data."""
        memory = [kind.memory(self.call.leaves[0][i]) for i, kind in self.data()]
        memory = [x.base if isinstance(x, np.ndarray) else x for x in memory]
        return any(isinstance(x, torch.Tensor) and x.is_cpu and x.is_shared() for x in memory)


def uploaded(index: Any, device: torch.device) -> Any:
    """The index on an accelerator. torch would upload it again for each leaf."""
    if isinstance(index, tuple):
        return tuple(uploaded(part, device) for part in index)
    # A mask on the device would stall the stream, and torch reads a 0-d index as an int.
    is_rows = isinstance(index, torch.Tensor) and index.dtype in (torch.int32, torch.int64)
    return index.to(device) if is_rows and index.is_cpu and index.ndim else index
