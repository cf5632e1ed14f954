"""`stack`, `cat` and their like."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._leaves.convert import NUMERIC_KINDS
from .._leaves.kinds import label_kind
from .._leaves.ragged.tensor import NestedTensor
from .._leaves.rows import RowChange
from .._table.rules import DIM_NAMES, Rule, Site
from .._walk import errors
from .._walk.call import Call
from .procedure import Procedure, convert_at, for_each_label, raw_operands, set_label, where_is


def _joins_trees(call: Call) -> bool:
    """False for a list that also holds plain tensors, and for one tree of lists."""
    samples = call.given()[0][:1]
    return call.argument_of(0) < 0 and len(samples) == 1 and len(samples[0]) == len(call.operands)


def _dim(call: Call) -> Any:
    return Site(None, *call.given()).argument(1, DIM_NAMES, 0)


def _convert_samples(call: Call) -> None:
    raw, pending = set(raw_operands(call)), set(call.pending_positions())
    for position in [position for position in call.irregular if position in pending]:
        values = call.values_at(position)
        values = [convert_at(call, k, position) if k in raw else x for k, x in enumerate(values)]
        is_data = [isinstance(value, call.op.library.data_types) for value in values]
        if not any(is_data):
            set_label(call, position, values[0])
        elif not all(is_data):
            sample = is_data.index(not is_data[0])
            raise TypeError(
                f"cannot {call.op.title} {where_is(call, position)}: sample {sample} has "
                f"{type(values[sample]).__name__}, sample 0 has {type(values[0]).__name__}"
            )


def _stack_ragged(call: Call) -> None:
    if call.op.name != "stack" or _dim(call) != 0:
        raise ValueError("ragged=True is for stack along dim 0")
    for position in call.pending_positions():
        leaves = call.values_at(position)
        has_shapes = all(isinstance(leaf, (np.ndarray, torch.Tensor)) for leaf in leaves)
        is_numeric = not isinstance(leaves[0], np.ndarray) or leaves[0].dtype.kind in NUMERIC_KINDS
        if has_shapes and is_numeric and any(leaf.shape != leaves[0].shape for leaf in leaves):
            with errors.at_path(call.structure, position):
                call.set_result(position, NestedTensor(leaves))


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
        if ragged:
            _stack_ragged(call)  # arrays need no converting for this
        if call.irregular:
            _convert_samples(call)
        if ragged and call.irregular:
            _stack_ragged(call)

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
