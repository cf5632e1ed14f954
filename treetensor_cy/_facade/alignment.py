"""Keeping Columns in step with the tensors beside them.

An operation that moves rows is replayed on row numbers laid out like each tensor leaf. The
Column follows if all leaves agree on where the rows went.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from .._core.traced import invoke
from . import names
from .column import Column, Store, from_array, from_slots, same_value, to_cells
from .engine import Engine, native
from .op import Call, Kwargs, Op, tensor_positions, where_is
from .results import PerOutput

# These take a dim, but leave each row where it is.
_ORDER_KEEPING = frozenset(
    "softmax log_softmax softmin cumsum cumprod cummax cummin logcumsumexp normalize renorm "
    "index_fill index_add".split()
)
# These put rows of one operand among those of another.
ROW_MIXING = frozenset(
    "index_copy index_put put scatter masked_scatter select_scatter slice_scatter".split()
)


def misaligned(op: Op, call: Call, position: int) -> RuntimeError:
    where = where_is(call, position)
    return RuntimeError(
        f"{op.name} cannot keep the Column at {where} aligned with the tensors; "
        "leave it out with omit()"
    )


def columns_among(call: Call, positions: Sequence[int]) -> list[int]:
    return [i for i in positions if isinstance(call.results[i], Column)]


def values_at(call: Call, position: int) -> list[Any]:
    return [column[position] for column in call.columns]


def all_same(values: Sequence[Any]) -> bool:
    return all(same_value(values[0], value) for value in values[1:])


def _one_of_each_shape(leaves: list[Any], positions: Iterable[int]) -> Iterable[int]:
    try:
        return {leaves[i].shape: i for i in positions}.values()
    except TypeError:  # symbolic sizes have no hash
        return positions


def _witnesses(call: Call, rows: Sequence[int]) -> list[int]:
    """The tensor leaves whose first dimensions are the Column's. With one operand, leaves of one
    shape fare alike, so one stands for all.
    """
    leaves, rank, rows = call.columns[0], len(rows), tuple(rows)
    positions: Iterable[int] = tensor_positions(call)
    if len(call.columns) == 1:
        positions = _one_of_each_shape(leaves, positions)
    return [i for i in positions if leaves[i].shape[:rank] == rows]


def _first_tensor(result: Any) -> Any:
    while isinstance(result, (tuple, list)) and len(result) > 0:
        result = result[0]
    return result if isinstance(result, torch.Tensor) else None


def _dims_used(op: Op, args: Sequence[Any], kwargs: Kwargs) -> list[int]:
    if op.name in _ORDER_KEEPING:
        return []
    index, dims = names.dim_parameter(op.name)
    dims = kwargs.get("dim", kwargs.get("axis", args[index] if 0 <= index < len(args) else dims))
    return [
        dim for dim in (dims if isinstance(dims, (list, tuple)) else [dims]) if type(dim) is int
    ]


def own_column(engine: Engine, call: Call, position: int) -> None:
    """New tensors get their own Column, or a row written to one tree would change both."""
    column = call.results[position]
    call.results[position] = column.copy() if engine is native else column.lazy_copy()


def carry(op: Op, engine: Engine, call: Call, carried: list[int], elementwise: bool) -> None:
    """After an operation that should leave rows in place: check that it did."""
    if op.name.rstrip("_") in ROW_MIXING:
        refuse_mixing(op, call, carried)
    for position in columns_among(call, carried):
        column = call.results[position]
        # A packed result has the shape of its operands, and new memory.
        all_packed = call.has_packed_results and torch.Tensor not in map(type, call.results)
        witnesses = [] if all_packed else _witnesses(call, column.shape)
        shared = len(witnesses) > 0
        for i in witnesses:
            leaf, result = call.columns[0][i], _first_tensor(call.results[i])
            shared = shared and result is not None and _is_alias(engine, leaf, result)
            if result is None:
                continue
            dims = [] if elementwise else _dims_used(op, *call.arguments(i))
            across_rows = any(dim % leaf.ndim < column.ndim for dim in dims)
            across_rows = across_rows or (elementwise and result.ndim != leaf.ndim)
            if across_rows or result.shape[: column.ndim] != column.shape:
                raise misaligned(op, call, position)
        if not shared:
            own_column(engine, call, position)


def refuse_mixing(op: Op, call: Call, carried: list[int]) -> None:
    for position in carried:
        values = values_at(call, position)
        if not all_same(values) or (len(values) > 1 and isinstance(values[0], Column)):
            raise misaligned(op, call, position)


def _is_alias(engine: Engine, leaf: Any, result: Any) -> bool:
    return engine is native and torch._C._is_alias_of(leaf, result)  # type: ignore[attr-defined]


def _row_numbers(numbers: np.ndarray, leaf: torch.Tensor, dense: bool) -> torch.Tensor:
    probe = torch.from_numpy(numbers).to(leaf.device)
    probe = probe.reshape(numbers.shape + (1,) * (leaf.ndim - numbers.ndim))
    return probe.expand(leaf.shape).contiguous() if dense else probe.expand(leaf.shape)


def _leading(moved: torch.Tensor, rank: int) -> torch.Tensor:
    if 0 in moved.shape[rank:]:
        return moved.new_empty(moved.shape[:rank])
    index: Any = (..., *[0] * (moved.ndim - rank))
    return moved[index]


def _rank_of_rows(moved: torch.Tensor, features: torch.Size, rank: int) -> int:
    """How many leading dimensions of `moved` count rows."""
    kept = moved.ndim - len(features)
    has_features = kept >= 0 and moved.shape[kept:] == features
    needed = moved.ndim
    while needed > (kept if has_features else 0) and (
        moved.shape[needed - 1] <= 1
        or moved.stride(needed - 1) == 0
        or bool((moved == moved.narrow(needed - 1, 0, 1)).all())
    ):
        needed -= 1
    # Dimensions of length 1 could be either; the leaf's own trailing shape settles it.
    if has_features and kept >= needed:
        return kept
    return max(needed, min(rank, moved.ndim))


def _agreed_rows(outputs: list[tuple[torch.Tensor, torch.Size]], rank: int) -> np.ndarray | None:
    ranks = [_rank_of_rows(moved, features, rank) for moved, features in outputs]
    rows = _leading(outputs[0][0], min(ranks)).cpu()
    if len(outputs) == 1:
        return rows.numpy()
    for moved, _ in outputs:
        if moved.shape[: rows.ndim] != rows.shape:
            return None
        padded = rows.reshape((*rows.shape, *[1] * (moved.ndim - rows.ndim)))
        compact = moved[tuple(slice(0, 1 if step == 0 else None) for step in moved.stride())]
        if not bool((compact.cpu() == padded).all()):
            return None
    return rows.numpy()


def moved_slots(op: Op, call: Call, position: int, slots: list[np.ndarray], target: Any) -> Any:
    """What `target` makes of the first operands' `slots`: an array, or a tuple of arrays."""
    rank = max(numbers.ndim for numbers in slots)
    trials, seen = [], set()
    for i in _witnesses(call, slots[0].shape):
        leaves = values_at(call, i)
        shapes = tuple(getattr(leaf, "shape", None) for leaf in leaves)
        if shapes in seen and len(slots) == len(leaves) or 0 in leaves[0].shape[rank:]:
            continue
        seen.add(shapes)
        if any(leaf.shape[: n.ndim] != n.shape for leaf, n in zip(leaves, slots)):
            raise misaligned(op, call, position)
        probes = [
            _row_numbers(n, leaf, op.name.startswith("view")) for n, leaf in zip(slots, leaves)
        ]
        moved = invoke(target, *call.arguments(i, probes + leaves[len(slots) :]))
        trials.append((moved, leaves[0].shape[rank:]))
    if not trials:
        probes = [torch.from_numpy(numbers) for numbers in slots]
        try:
            arguments = call.arguments(position, probes + values_at(call, position)[len(slots) :])
            trials.append((invoke(target, *arguments), torch.Size()))
        except (RuntimeError, IndexError, TypeError) as error:
            raise misaligned(op, call, position) from error

    several = isinstance(trials[0][0], (tuple, list))
    found = []
    for k in range(len(trials[0][0]) if several else 1):
        if several and any(len(moved) != len(trials[0][0]) for moved, _ in trials):
            raise misaligned(op, call, position)
        rows = _agreed_rows([(m[k] if several else m, features) for m, features in trials], rank)
        if rows is None:
            raise misaligned(op, call, position)
        found.append(rows)
    return tuple(found) if several else found[0]


def follow(op: Op, call: Call, carried: list[int]) -> None:
    """After an operation that moved the first operand's rows: move its Columns too."""
    for position in columns_among(call, carried):
        call.open()
        column = call.results[position]
        slots = moved_slots(op, call, position, [column.slots], op.target)
        pairs = [(call.columns[0][i], call.results[i]) for i in _witnesses(call, column.shape)]
        is_view = all(
            _first_tensor(result) is None or _is_alias(native, leaf, _first_tensor(result))
            for leaf, result in pairs
        )
        if isinstance(slots, tuple):
            call.results[position] = PerOutput(from_slots(column.store, s, is_view) for s in slots)
        else:
            call.results[position] = from_slots(column.store, slots, is_view and bool(pairs))


def join_values(op: Op, call: Call, position: int, on_first_dim: bool) -> Any:
    """The constants and Columns at one position of a `stack` or `cat`."""
    values = values_at(call, position)
    stacking = op.name == "stack"
    constants = Column not in {*map(type, values)}
    if constants and (all(v is None for v in values) if stacking else all_same(values)):
        return values[0]
    if stacking and constants and on_first_dim:
        return from_array(np.fromiter(values, dtype=object))
    arrays = [to_cells(value) for value in values]
    alike = len({array.shape[0 if stacking else 1 :] for array in arrays}) == 1
    if on_first_dim and alike and (stacking or all(array.ndim > 0 for array in arrays)):
        return from_array((np.stack if stacking else np.concatenate)(arrays))
    if stacking and on_first_dim:
        # Lists of strings of different lengths: each row keeps its own.
        rows = (value.tolist() if isinstance(value, Column) else value for value in values)
        return from_array(np.fromiter(rows, dtype=object))

    call.open()
    if not constants and all_same(values):
        starts = [0] * len(arrays)
    else:
        starts = np.cumsum([0] + [array.size for array in arrays[:-1]]).tolist()
    slots = [start + np.arange(a.size).reshape(a.shape) for start, a in zip(starts, arrays)]
    moved = moved_slots(op, call, position, [np.asarray(numbers) for numbers in slots], op.target)
    return from_slots(Store(np.concatenate([array.ravel() for array in arrays])), moved, False)


def choose_values(op: Op, call: Call, position: int, conditions: list[Any], pair: list[Any]) -> Any:
    """`where` between two constants or Columns: the conditions must pick whole rows."""
    arrays = [to_cells(value) for value in pair]
    rank = max(array.ndim for array in arrays)
    outputs = [(mask.long(), mask.shape[max(rank, 1) :]) for mask in conditions]
    rows = _agreed_rows(outputs, rank) if outputs else None
    if rows is None or any(rows.shape[: array.ndim] != array.shape for array in arrays):
        raise misaligned(op, call, position)
    if rank and rows.ndim > rank:
        raise misaligned(op, call, position)
    first, second = (a.reshape(a.shape + (1,) * (rows.ndim - a.ndim)) for a in arrays)
    return from_array(np.where(rows != 0, first, second))
