"""`stack`, `cat` and their like."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._kernels.segments import join_integer_lists
from .._leaves.column import Column, are_rows, as_cells, from_array, with_inner_dims
from .._leaves.convert import NUMERIC_KINDS, holds_only_numbers
from .._leaves.kinds import label_kind
from .._leaves.labels import as_one_cell_each, sample_shapes
from .._leaves.ragged.layout import with_lengths
from .._leaves.ragged.tensor import NestedTensor
from .._leaves.rows import RowChange
from .._table.operation import Args, Kwargs
from .._table.rules import DIM_NAMES, Rule, Site
from .._walk import errors, paths, walk
from .._walk.call import Call
from .._walk.containers import ARRAY, COLUMN, NUMBER, TENSOR, is_sequence
from .procedure import Procedure, convert_at, for_each_label, raw_operands, set_label, where_is


def _joins_trees(call: Call) -> bool:
    """False for a list that also holds plain tensors, and for one tree of lists."""
    samples = call.given()[0][:1]
    return call.argument_of(0) < 0 and len(samples) == 1 and len(samples[0]) == len(call.operands)


def _dim(call: Call) -> Any:
    return Site(None, *call.given()).argument(1, DIM_NAMES, 0)


def _stacks_rows(call: Call) -> bool:
    return call.op.title == "stack" and _dim(call) == 0


def _stack_lists_of_objects(call: Call, position: int, raw: list[int]) -> bool:
    """Only in `raw` samples may a list be rows: in a tree it is one row's value from a Column."""
    values, is_collating = call.values_at(position), "_collating" in call.options
    are_arrays = all(isinstance(x, np.ndarray) and not _is_data(x) for x in values)
    is_grid = are_arrays and len({x.shape for x in values}) == 1 and values[0].ndim > 0
    if is_grid and _stacks_rows(call) and not is_collating:
        call.set_result(position, from_array(np.stack([Column(x).to_array() for x in values])))
        return True
    if is_collating:
        values = [
            x.tolist() if isinstance(x, np.ndarray) and not _is_data(x) else x for x in values
        ]
    lists = {k: list(values[k]) for k in raw if is_sequence(type(values[k]))}
    if all(map(holds_only_numbers, lists.values())) or any(map(_is_data, values)):
        return False
    beside = {k: sample_shapes(call, k) for k in lists}
    are_cells = _stacks_rows(call) and not all(
        are_rows([len(items)], beside[k]) for k, items in lists.items()
    )
    if are_cells:
        call.set_result(position, as_one_cell_each(values))
        return True
    for sample, items in lists.items():
        call.leaves[sample][position] = with_inner_dims(Column(items), beside[sample])
    return False


def _has_cell(call: Call, position: int) -> bool:
    return any(call.has_cell(k, position) for k in range(len(call.operands)))


def _stack_beside_cell(call: Call, position: int) -> bool:
    """Beside a row's cell, the plain values of other samples are cells too."""
    if not _has_cell(call, position) or not _stacks_rows(call):
        return False
    values = call.values_at(position)
    if any(walk.tag(value) in (TENSOR, COLUMN) for value in values):
        return False
    call.set_result(position, as_one_cell_each(values))
    return True


def _is_data(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in NUMERIC_KINDS
    return walk.tag(value) == TENSOR


def _fill_in_empty_lists(call: Call, position: int, given: list[Any]) -> None:
    """An empty list was converted to floats, but is whatever the other samples are."""
    values = call.values_at(position)
    # In `cat`, an empty list is that of each row; beside a Column it may also be a batch of none.
    ranks_in_cat = [1, 2] if Column in map(type, values) else [2]
    ranks = [1] if call.op.title == "stack" else ranks_in_cat
    empty = [k for k, x in enumerate(values) if _was_empty_list(x, ranks)]
    if all(isinstance(x, torch.Tensor) for x in values):
        empty += [k for k, x in enumerate(given) if type(x) is list and not x and k not in empty]
    others = [value for k, value in enumerate(values) if k not in empty]
    for k in empty if others else ():
        like, rows = others[0], values[k].shape[:-1]
        if isinstance(like, Column):
            cells = as_cells([] for _ in range(rows[0])) if rows else as_cells(())
            call.leaves[k][position] = from_array(cells)
        elif isinstance(like, (torch.Tensor, NestedTensor)) and like.ndim > len(rows):
            shape = (*rows, 0, *like.shape[len(rows) + 1 :])
            call.leaves[k][position] = torch.empty(shape, dtype=like.dtype, device=like.device)


def _was_empty_list(value: Any, ranks: list[int]) -> bool:
    is_plain = type(value) in (torch.Tensor, NestedTensor) and value.dtype.is_floating_point
    return is_plain and value.ndim in ranks and value.shape[-1] == 0


def _numbers_in_objects(call: Call, position: int) -> list[int]:
    """The samples that are trees of plain values, as `item()` gives, with a number here."""
    return [
        k
        for k, value in enumerate(call.values_at(position))
        if isinstance(call.operands[k], call.op.library.values)
        and walk.tag(value) in (NUMBER, ARRAY)
    ]


def _convert_samples(call: Call) -> None:
    positions = sorted(set(call.irregular) & set(call.pending_positions()))
    plain = raw_operands(call) if positions else []
    for position in positions:
        raw = [k for k in plain if not call.has_cell(k, position)]
        if raw and _stack_beside_cell(call, position):
            continue
        if raw and _stack_lists_of_objects(call, position, raw):
            continue
        given = call.values_at(position)
        convert_at(call, [*raw, *_numbers_in_objects(call, position)], position)
        _fill_in_empty_lists(call, position, given)
        values = call.values_at(position)
        is_data = [isinstance(value, call.op.library.data_types) for value in values]
        if not any(is_data):
            set_label(call, position, values[0])
        elif not all(is_data):
            sample = is_data.index(not is_data[0])
            is_optional = _stacks_rows(call) and (values[0] is None or values[sample] is None)
            raise TypeError(
                f"cannot {call.op.title} {where_is(call, position)}: sample {sample} has "
                f"{type(values[sample]).__name__}, sample 0 has {type(values[0]).__name__}"
                + "; for optional values use stack_union"
                * is_optional
            )


def _named_ragged(call: Call) -> list[int]:
    """The positions under the keys or paths that `ragged=` lists."""
    is_named = paths.under_any(call.operands[0], paths.named_by(call.options["ragged"]))
    return [position for position, path in enumerate(call.structure.paths()) if is_named(path)]


def _join_ragged(call: Call) -> None:
    if _dim(call) != 0 or call.op.library.is_numpy:
        raise ValueError("ragged= is for tensors that are joined along dim 0")
    named, pending = set(_named_ragged(call)), set(call.pending_positions())
    call.open()
    for position in sorted(named if named else pending if call.options["ragged"] is True else ()):
        if position not in named and _has_cell(call, position):
            continue
        leaves = call.values_at(position)
        if position in pending and not all(map(_is_data, leaves)):
            is_named_stack = position in named and call.op.title == "stack" and not call.is_traced
            joined = join_integer_lists(leaves) if is_named_stack else None
            if joined is not None:
                call.set_result(
                    position, NestedTensor._from_parts(joined[0], with_lengths(joined[1]), 0)
                )
            continue
        with errors.at_path(call.structure, position):
            if position not in pending and isinstance(call.results[position], torch.Tensor):
                call.set_result(position, _as_ragged(call.results[position]))
            elif position not in pending:
                continue
            elif call.op.title == "stack":
                if position in named or any(x.shape != leaves[0].shape for x in leaves):
                    call.set_result(position, _as_ragged(NestedTensor(leaves)))
            elif position in named or any(x.shape[1:] != leaves[0].shape[1:] for x in leaves):
                call.set_result(position, torch.cat([_as_ragged(leaf) for leaf in leaves]))


def _as_ragged(batch: Any) -> Any:
    if batch.ndim < 2:
        raise ValueError("a ragged field needs a sequence in each row")
    return batch if isinstance(batch, NestedTensor) else NestedTensor._from_dense(batch)


def _explain_shapes(call: Call, position: int, dim: int) -> str | None:
    """Names the first sample whose shape keeps it from joining the others."""
    shapes = [list(getattr(leaf, "shape", ())) for leaf in call.values_at(position)]
    is_stack, compared = call.op.title == "stack", shapes
    if not is_stack and shapes[0] and -len(shapes[0]) <= dim < len(shapes[0]):
        at = dim % len(shapes[0])
        compared = [shape[:at] + shape[at + 1 :] + [len(shape)] for shape in shapes]
    for sample, shape in enumerate(compared):
        if shape != compared[0]:
            hint = "; pass ragged=True to keep each shape" if call.op.name == "stack" else ""
            return f"sample {sample} has shape {shapes[sample]}, sample 0 has {shapes[0]}{hint}"
    return None


class Join(Procedure):
    checks_pending = True

    def checks_labels(self, rule: Rule) -> bool:
        return True

    def prepare(self, call: Call) -> None:
        if call.argument_of(0) >= 0:
            return super().prepare(call)
        ragged = call.options.get("ragged")
        if ragged and call.op.title == "stack":
            _join_ragged(call)  # arrays need no converting for this
        if call.irregular:
            _convert_samples(call)
        if ragged and (call.op.title != "stack" or call.irregular and call.pending_positions()):
            _join_ragged(call)

    def stack_by_schema(self, executor: Any, schema: Any, args: Args, kwargs: Kwargs) -> Any:
        """For samples with a Schema, which knows the kinds of its fields better than the data."""

        def run(samples: Any, ragged: Any) -> Any:
            options = {**kwargs, "ragged": ragged} if ragged else kwargs
            return executor.run_builtin(executor.op.target, (samples, *args[1:]), options)

        if Site(None, args, kwargs).argument(1, DIM_NAMES, 0) != 0 or "out" in kwargs:
            return run(args[0], None)
        return schema._stack(run, args[0], kwargs.get("ragged"))

    def move_labels(self, call: Call) -> None:
        if not _joins_trees(call):
            return super().move_labels(call)

        def join(position: int, change: RowChange) -> None:
            labels = call.values_at(position)
            call.results[position] = label_kind(labels).join(labels, change)

        for_each_label(call, join)

    def recover(self, call: Call | None, error: Exception) -> Any:
        if call is not None and isinstance(error, (RuntimeError, ValueError)):
            pending, dim = call.pending_positions(), _dim(call)
            if pending and _joins_trees(call) and type(dim) is int:
                explanation = _explain_shapes(call, pending[0], dim)
                if explanation is not None:
                    errors.extend_message(error, explanation)
        raise error
