"""`tree[index] = value`, all or nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._core import errors
from .._core.containers import ARRAY, NUMBER, TENSOR
from .._kernels import grouping, writes
from . import alignment, paths, transfer
from .column import Column, broadcast_cells, from_array, on_cpu, same_value, to_cells
from .convert import holds_only_numbers, to_leaf
from .engine import Engine, current, native
from .moves import INDEX, clean_index, dims_used_by, get_rows
from .nested import NestedTensor
from .op import Call, tensor_positions, where_is
from .sharing import check_not_expanded, check_writable, untangle

Commit = Callable[[], Any]


def _host_stand_in(index: Any) -> Any:
    """An index that selects as many rows. Reading one from a device would stall its stream."""
    if isinstance(index, tuple):
        return tuple(_host_stand_in(part) for part in index)
    on_device = isinstance(index, torch.Tensor) and not index.is_cpu
    if on_device and index.dtype in (torch.int32, torch.int64):
        return torch.zeros(index.shape, dtype=index.dtype, device="cpu")
    return on_cpu(index)


def _selected_shape(shape: torch.Size, index: Any, known: dict[Any, Any]) -> tuple[int, ...]:
    """The shape of `leaf[index]`, with bounds checked, without reading the leaf."""
    used = 1 if type(index) is int else dims_used_by(index)
    leading = tuple(shape if used is None else shape[:used])
    if leading not in known:
        blank = torch.empty((), dtype=torch.bool, device="cpu").expand(leading)
        known[leading] = tuple(blank[_host_stand_in(clean_index(index))].shape)
    return (*known[leading], *shape[len(leading) :])


def _is_like(value: torch.Tensor, leaf: torch.Tensor) -> bool:
    return value.dtype is leaf.dtype and value.layout is leaf.layout and value.device == leaf.device


def _as_source(value: Any, leaf: torch.Tensor) -> torch.Tensor:
    if isinstance(value, (list, tuple)) and holds_only_numbers(value):
        value = np.asarray(value)  # keeps a Python float's precision
    if isinstance(value, (int, float, complex)) and not isinstance(value, np.generic):
        kind = torch.result_type(torch.zeros((), dtype=torch.bool), value)
    else:
        value = to_leaf(value)
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"cannot write {type(value).__name__} into a tensor")
        kind = value.dtype
    if (
        kind.is_complex
        and not leaf.is_complex()
        or (kind.is_floating_point and not (leaf.is_floating_point() or leaf.is_complex()))
    ):
        raise TypeError(f"writing {kind} into {leaf.dtype} would lose data; convert it first")
    if not isinstance(value, torch.Tensor):
        return torch.full((), value, dtype=leaf.dtype, device=leaf.device)
    if value.layout != torch.strided:
        raise TypeError(f"cannot write a {value.layout} tensor into a dense one")
    return value.to(device=leaf.device, dtype=leaf.dtype)


def _check_fit(source: torch.Tensor, selected: tuple[int, ...]) -> None:
    shape = tuple(source.shape)
    while len(shape) > len(selected) and shape[0] == 1:
        shape = shape[1:]
    pairs = zip(reversed(shape), reversed(selected))
    if len(shape) > len(selected) or any(n not in (1, m) for n, m in pairs):
        raise RuntimeError(
            f"a value of shape {list(source.shape)} does not fit the rows' {list(selected)}"
        )


def _prepare(
    engine: Engine, call: Call, position: int, known: dict[Any, Any], uploaded: Any
) -> Commit:
    """The write to one leaf, once it is certain that it cannot fail."""
    (leaf, index, value), _ = call.arguments(position)
    if isinstance(leaf, NestedTensor):
        index, value = leaf.plan_write(index, value)
        leaf, known, uploaded = leaf.concat, {}, None
    if engine is native:
        if leaf.layout != torch.strided:
            raise TypeError(f"cannot write rows of a {leaf.layout} tensor")
        check_writable(leaf, [value])
        if 0 in leaf.stride():
            check_not_expanded(leaf[index] if type(index) in (int, slice) else leaf)
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, torch.Tensor) and not part.is_cpu and part.device != leaf.device:
            raise RuntimeError(f"an index on {part.device} cannot write to a leaf on {leaf.device}")
    selected = _selected_shape(leaf.shape, index, known)
    source = value
    if type(value) is not torch.Tensor or not _is_like(value, leaf):
        source = _as_source(value, leaf)
    if source.shape != selected:
        _check_fit(source, selected)
    return functools.partial(_set_item, leaf, index if uploaded is None else uploaded, source)


def _promoted(call: Call, position: int, index: Any, incoming: Any) -> Column:
    """A constant as a Column, so that one row can hold another value."""
    leaves = [call.columns[0][i] for i in tensor_positions(call)]
    used = dims_used_by(index)
    shape = leaves[0].shape[: max(used or 1, 1)] if leaves else None
    if isinstance(incoming, Column) and index is Ellipsis:
        shape = incoming.shape
    whole = all(leaf.untyped_storage().nbytes() <= leaf.nbytes for leaf in leaves)
    if not shape or not whole or any(leaf.shape[: len(shape)] != shape for leaf in leaves):
        raise ValueError(
            f"cannot keep {incoming!r} at {where_is(call, position)}, which holds one constant for "
            "all rows; make it a Column first, as new_batch() does"
        )
    return from_array(np.array(np.broadcast_to(to_cells(call.columns[0][position]), shape)))


def _rebind(engine: Engine, call: Call, position: int, value: Any) -> Commit:
    path = call.structure.path(position)
    return functools.partial(paths.replace, engine, call.operands[0], path, value)


def _plan_value(engine: Engine, call: Call, index: Any, position: int) -> list[Commit]:
    held, incoming = call.columns[0][position], call.columns[-1][position]
    if not isinstance(held, Column) and same_value(held, incoming):
        return []
    if isinstance(held, Column) and held is incoming and index is Ellipsis:
        return []
    commits: list[Commit] = []
    if isinstance(held, Column):
        column = held
    elif isinstance(incoming, Column) and all(same_value(held, v) for v in to_cells(incoming).flat):
        return []
    elif engine.kind(incoming) in (TENSOR, ARRAY) and not isinstance(to_leaf(incoming), Column):
        raise TypeError(f"cannot write a tensor into the constant at {where_is(call, position)}")
    elif index is Ellipsis and not isinstance(incoming, Column):
        return [_rebind(engine, call, position, incoming)]
    else:
        column = _promoted(call, position, index, incoming)
        commits.append(_rebind(engine, call, position, column))

    used = 0 if index is Ellipsis else dims_used_by(index)
    whole_rows = used is not None and used <= column.ndim
    try:
        if whole_rows:
            slots = column.slots_at(index)
        else:
            slots = alignment.moved_slots(INDEX, call, position, [column.slots], _get_item)
        if slots.ndim and isinstance(incoming, (list, tuple, np.ndarray)):
            incoming = Column(incoming)
        elif not slots.ndim and isinstance(incoming, Column) and incoming.shape != (1,):
            incoming = incoming.tolist() if type(index) is int else incoming
        values = broadcast_cells(incoming, slots.shape)
    except (IndexError, RuntimeError) as error:
        errors.add_path(error, call.structure.path(position))
        raise
    return [*commits, functools.partial(column.store.write, slots, values)]


def _set_item(leaf: Any, index: Any, value: Any) -> None:
    leaf[index] = value


def _get_item(leaf: Any, index: Any, value: Any) -> Any:
    return leaf[index]


def plan_values(engine: Engine, call: Call, index: Any, positions: list[int]) -> list[Commit]:
    """The writes to Columns and constants, checked but not yet made."""
    if len(call.columns) == 1:
        return []
    return [commit for i in positions for commit in _plan_value(engine, call, index, i)]


def _given_directly(engine: Engine, value: Any, path: errors.Path) -> bool:
    """False where a scalar was spread over a subtree, which leaves its Columns alone."""
    return paths.find(engine, value, path)[1] == len(path)


def _copy_into_views(call: Call, index: Any) -> bool:
    """Rows that are not plain CPU memory, as on a GPU: one foreach kernel per dtype."""
    tree, value = call.operands
    if not call.results or call.results[0].requires_grad:
        return False
    return grouping.copy_all(native.bind((get_rows(tree, index), value), {}))


def set_rows(tree: Any, index: Any, value: Any) -> None:
    engine = current()
    if engine is not native:
        return _finish_write(engine, engine.bind((tree, index, value), {}), None, index, value)
    unfinished = writes.start_write(tree, index, value)
    if unfinished is not None:
        _finish_write(engine, *unfinished, index, value)


def _finish_write(engine: Engine, call: Call, planned: Any, index: Any, value: Any) -> None:
    if not engine.is_tree(value) and engine.kind(to_leaf(value)) not in (TENSOR, NUMBER):
        raise TypeError(f"rows take a tree, a dict or a number, got {type(value).__name__}")
    if call.grown:
        raise KeyError("the value has a subtree where the tree has a leaf")
    is_view = planned is not None and not call.odd and type(index) in (int, slice)
    if is_view and _copy_into_views(call, index):
        return

    index = clean_index(index)
    carried = [i for i in call.odd if engine.kind(call.columns[0][i]) != TENSOR]
    for position in carried:
        call.put(position, None)
    if not engine.is_tree(value):
        carried = []
    carried = [
        i
        for i in carried
        if call.columns[0][i] is not call.columns[-1][i]
        or _given_directly(engine, value, call.structure.path(i))
    ]
    commits = plan_values(engine, call, index, carried)
    if call.todo():
        commits = _plan_tensors(engine, call, index, value) + commits
    if planned is not None:
        planned.commit()
    for commit in commits:
        commit()


def _plan_tensors(engine: Engine, call: Call, index: Any, value: Any) -> list[Commit]:
    index_is_tree = engine.has_tree((index,), {})
    if not index_is_tree:
        call.set_argument(1, index)
    for position in call.todo() if engine.is_tree(value) else ():
        if engine.kind(call.columns[-1][position]) == ARRAY:
            call.columns[-1][position] = to_leaf(call.columns[-1][position])
    value = to_leaf(value) if engine.kind(value) == ARRAY else value
    untangle(engine, call, [call.operands[0], index, value], False)
    commits: list[Commit] = []
    known: dict[Any, Any] = {}
    uploaded = None
    if not index_is_tree and call.todo():
        uploaded = transfer.index_for(call.arguments(call.todo()[0])[0][1], call.columns[0])
    for position in call.todo():
        try:
            known = {} if index_is_tree else known
            commits.append(_prepare(engine, call, position, known, uploaded))
        except Exception as error:
            errors.add_path(error, call.structure.path(position))
            raise
    return commits
