"""The kinds of operation that move rows: indexing, reshaping, splitting, joining, cloning."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch

from .._core import errors
from .._core.containers import COLUMN, TENSOR
from .._kernels import grouping, packing, routes, rows
from . import alignment, names, transfer
from .classes import Tensor
from .convert import NUMERIC_KINDS, to_leaf
from .engine import Engine, current, native
from .leafwise import finish, general, run_native
from .nested import NestedTensor
from .op import (
    Args,
    Call,
    Kwargs,
    Op,
    convert_at,
    first_argument,
    is_raw,
    settle,
    where_is,
    without,
)
from .results import PerOutput, assemble


def move(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("out") is not None or isinstance(args[-1] if args else None, torch.dtype):
        return general(op, engine, args, kwargs)
    call = engine.bind(args, kwargs)
    carried = settle(engine, call) if call.odd else []
    call.run(op.target)
    if carried:
        alignment.follow(op, call, carried)
    return assemble(call, carried, op.name in names.SPLITS)


def split(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    """Gives torch the sizes of the pieces, with which it makes the same views in half the time."""
    if engine is native and len(args) == 2 and not kwargs and type(args[1]) is int and args[1] > 0:
        call = engine.bind(args, kwargs)
        carried = settle(engine, call) if call.odd else []
        length = rows.common_length(call)
        if length > 0:
            whole, rest = divmod(length, args[1])
            call.set_argument(1, [args[1]] * whole + [rest] * (rest > 0))
            call.run(torch.split_with_sizes)
            for position in alignment.columns_among(call, carried):
                column = call.results[position]
                starts = range(0, len(column), args[1])
                call.results[position] = PerOutput(column[at : at + args[1]] for at in starts)
            return assemble(call, carried, True)
    return move(op, engine, args, kwargs)


def dims_used_by(index: Any) -> int | None:
    """How many leading dimensions an index consumes; None if that depends on the leaf."""
    used = 0
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, torch.Tensor):
            used += part.ndim if part.dtype in (torch.bool, torch.uint8) else 1
        elif isinstance(part, (slice, int, np.integer)) and not isinstance(part, bool):
            used += 1
        elif part is not None and not isinstance(part, bool):
            return None
    return used


def clean_index(index: Any) -> Any:
    """Lists and arrays as tensors, made once for all leaves."""
    if isinstance(index, tuple):
        return tuple(clean_index(part) for part in index)
    if isinstance(index, np.ndarray):
        return to_leaf(index)
    if isinstance(index, list) and len(index) > 0:
        if isinstance(index[0], str):
            raise TypeError("a list indexes rows; to choose keys, use pick(*keys)")
        if all(isinstance(item, (int, np.integer, np.bool_)) for item in index):
            masks = all(isinstance(item, (bool, np.bool_)) for item in index)
            return torch.tensor(index, dtype=torch.bool if masks else torch.int64, device="cpu")
    return index


def _keeps_first_dim(index: Any) -> bool:
    """As in `t[:, 0]`, whose views share a Column of one dimension with the tree."""
    is_basic = type(index) is tuple and all(type(part) in (int, slice) for part in index)
    return is_basic and index[0] == slice(None)


def get_rows(tree: Any, index: Any) -> Any:
    engine = current()
    return (run_native if engine is native else _index)(INDEX, engine, (tree, index), {})


def _index(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    tree, index = args
    is_view = type(index) is int or type(index) is slice
    call = engine.bind((tree, index), {}, not is_view)
    if not is_view and len(call.operands) == 1:
        if engine is native:
            rows.gather(call, index)
        if not call.odd and not call.todo():
            return call.build(Tensor)
        index = clean_index(index)
        call.set_argument(1, transfer.index_for(index, call.results))
    if not call.odd:
        call.run(operator.getitem)
        return call.build(Tensor)

    carried = [i for i in call.odd if engine.kind(call.columns[0][i]) != TENSOR]
    for position in carried:
        call.put(position, call.columns[0][position])
    call.run(operator.getitem)
    used = dims_used_by(index)
    if used is not None and used > 1 and _keeps_first_dim(index):
        carried = [i for i in carried if getattr(call.results[i], "ndim", 0) > 1]
    for position in alignment.columns_among(call, carried):
        column = call.results[position]
        if used is None or used > column.ndim:
            alignment.follow(INDEX, call, [position])
            continue
        try:
            call.results[position] = column[index]
        except IndexError as error:
            errors.add_path(error, call.structure.path(position))
            raise
    return call.build(Tensor)


INDEX = Op("indexing", operator.getitem, _index, int(routes.Route.INDEX))


def clone(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    if engine is not native or kwargs or len(args) != 1:
        return general(op, engine, args, kwargs)
    call = engine.bind(args, kwargs, True)
    carried = settle(engine, call) if call.odd else []
    call.has_packed_results = packing.share(call)
    rows.clone(call)
    grouping.run_foreach(call, names.FOREACH["clone"], False)
    call.run(op.target)
    return finish(op, engine, call, carried)


def _explain_shapes(call: Call, position: int, op: Op, dim: int) -> str | None:
    """Names the first sample whose shape keeps it from joining the others."""
    shapes = [list(getattr(leaf, "shape", ())) for leaf in alignment.values_at(call, position)]
    if op.name != "stack" and shapes[0] and -len(shapes[0]) <= dim < len(shapes[0]):
        at = dim % len(shapes[0])
        compared = [shape[:at] + shape[at + 1 :] + [len(shape)] for shape in shapes]
    else:
        compared = shapes
    for sample, shape in enumerate(compared):
        if shape != compared[0]:
            hint = "; pass ragged=True to keep each shape" if op.name == "stack" else ""
            return f"sample {sample} has shape {shapes[sample]}, sample 0 has {shapes[0]}{hint}"
    return None


def _settle_samples(op: Op, engine: Engine, call: Call, waiting: set[int]) -> list[int]:
    """Convert the samples' raw values. Returns the positions that hold no tensors."""
    carried = []
    for position in call.odd:
        if position not in waiting:
            continue
        values = alignment.values_at(call, position)
        tensors = [False]
        if not {*map(type, values)} <= {str, type(None)}:
            values = [
                convert_at(call, k, position) if is_raw(call.operands[k]) else value
                for k, value in enumerate(values)
            ]
            tensors = [engine.kind(value) == TENSOR for value in values]
        if any(tensors) and not all(tensors):
            sample = tensors.index(not tensors[0])
            raise TypeError(
                f"cannot {op.name} {where_is(call, position)}: sample {sample} has "
                f"{type(values[sample]).__name__}, sample 0 has {type(values[0]).__name__}"
            )
        if not tensors[0]:
            call.put(position, values[0])
            carried.append(position)
    return carried


def _stack_ragged(op: Op, call: Call, dim: int) -> None:
    if op.name != "stack" or dim != 0:
        raise ValueError("ragged=True is for stack along dim 0")
    for position in call.todo():
        leaves = alignment.values_at(call, position)
        has_shapes = {*map(type, leaves)} <= {np.ndarray, torch.Tensor} or all(
            isinstance(leaf, torch.Tensor) for leaf in leaves
        )
        is_numeric = not isinstance(leaves[0], np.ndarray) or leaves[0].dtype.kind in NUMERIC_KINDS
        if has_shapes and is_numeric and any(leaf.shape != leaves[0].shape for leaf in leaves):
            try:
                call.put(position, NestedTensor(leaves))
            except Exception as error:
                errors.add_path(error, call.structure.path(position))
                raise


def join(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    args, kwargs = first_argument(args, kwargs)
    ragged = kwargs.get("ragged", False)
    if kwargs:
        kwargs = without(kwargs, "ragged")
        if kwargs.get("out") is not None:
            return general(op, engine, args, kwargs)
    if engine.is_tree(args[0]):
        return general(op, engine, args, kwargs)
    dim: Any = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
    call = engine.bind(args, kwargs, True)
    only_trees = len(call.operands) == len(args[0]) and type(dim) is int
    along_dim = op.name in ("stack", "cat", "concat", "concatenate")
    known = (
        len(args) + len(kwargs) == 1 or (len(args) == 2 and not kwargs) or list(kwargs) == ["dim"]
    )
    if engine is native and only_trees and along_dim and known:
        rows.join(call, dim, op.name == "stack")
    if not call.todo():
        return call.build(Tensor)

    call.open()
    if ragged:
        _stack_ragged(op, call, dim)  # arrays need no converting for this
    carried = _settle_samples(op, engine, call, set(call.todo())) if call.odd else []
    if ragged and call.odd:
        _stack_ragged(op, call, dim)
    try:
        call.run(op.target)
    except RuntimeError as error:
        explanation = _explain_shapes(call, call.todo()[0], op, dim) if only_trees else None
        if explanation is not None:
            errors.extend_message(error, explanation)
        raise
    for position in carried:
        if only_trees:
            call.results[position] = alignment.join_values(
                op, call, position, along_dim and dim == 0
            )
        elif engine.kind(call.results[position]) == COLUMN:
            raise alignment.misaligned(op, call, position)
    return call.build(Tensor)
