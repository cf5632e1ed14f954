"""numpy's functions, methods and operators over trees of arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._core.containers import ARRAY, NUMBER
from .._facade import alignment, batches, names, native
from .._facade.assign import set_rows
from .._facade.classes import Tensor
from .._facade.column import Column
from .._facade.leafwise import described
from .._facade.members import named
from .._facade.op import Args, Call, Kwargs, Op, convert_at, where_is, without
from .._facade.results import PerOutput, assemble_as
from .._facade.tree import Tree, add_member
from .._kernels import rows, writes
from ._tree import ndarray, to_array

_REDUCTIONS = frozenset(
    "sum mean std var prod max min amax amin all any count_nonzero ptp median".split()
)
_FACTORIES = frozenset("zeros ones empty full eye arange linspace".split())
_SPLITS = frozenset("split array_split vsplit unstack".split())
# Besides ufuncs, these leave each row where it is.
_ROW_KEEPING = frozenset(
    "astype clip copy round around nan_to_num isclose zeros_like ones_like full_like empty_like "
    "ascontiguousarray real imag conj".split()
)
_ARRAYS = (np.ndarray, np.generic)


def _bind(args: Args, kwargs: Kwargs, convert_all: bool = False) -> tuple[Call, list[int]]:
    """The aligned call, and the positions that hold no arrays."""
    call = native.bind(args, kwargs, False, ARRAY)
    return call, _settle(call, convert_all) if call.odd else []


def _settle(call: Call, convert_all: bool) -> list[int]:
    carried, waiting = [], set(call.todo())
    for position in call.odd:
        if position not in waiting:
            continue
        for k, column in enumerate(call.columns):
            is_lead = k == 0 and not isinstance(call.operands[0], ndarray)
            if convert_all or is_lead or isinstance(column[position], torch.Tensor):
                convert_at(call, k, position, to_array)
        if not any(isinstance(value, _ARRAYS) for value in alignment.values_at(call, position)):
            call.put(position, call.columns[0][position])
            carried.append(position)
    return carried


def _carry(op: Op, call: Call, carried: list[int], kwargs: Kwargs) -> None:
    """Columns stay only through what plainly leaves the rows alone."""
    elementwise = op.kind is elementwise_kind or op.name in _ROW_KEEPING
    for position in alignment.columns_among(call, carried):
        column, axis = call.results[position], kwargs.get("axis")
        for leaf, result in zip(call.columns[0], call.results):
            result = result[0] if isinstance(result, (tuple, list)) and result else result
            if not isinstance(leaf, np.ndarray) or not isinstance(result, _ARRAYS):
                continue
            if leaf.shape[: column.ndim] != column.shape:
                continue
            within_rows = type(axis) is int and axis % leaf.ndim >= column.ndim
            kept = result.ndim == leaf.ndim if elementwise else within_rows
            if not kept or result.shape[: column.ndim] != column.shape:
                raise alignment.misaligned(op, call, position)
        call.results[position] = column.copy()


def general(op: Op, args: Args, kwargs: Kwargs) -> Any:
    out = kwargs.get("out")
    if out is not None and not native.has_tree((out,), {}):
        raise TypeError(f"{op.name} of a tree needs a tree as out=")
    call, carried = _bind(args, kwargs)
    call.run(op.target)
    if out is not None:
        return out[0] if type(out) is tuple and len(out) == 1 else out
    if call.uniform and not carried:
        return call.build(ndarray)
    if op.name in _SPLITS and kwargs.get("axis", args[2] if len(args) > 2 else 0) == 0:
        for position in alignment.columns_among(call, carried):
            column = call.results[position]
            parts = op.target(*call.arguments(position, [np.arange(len(column))])[0])
            slices = [
                slice(p[0], p[-1] + 1) if p.ndim and p.size else p for p in map(np.asarray, parts)
            ]
            call.results[position] = PerOutput(column[part] for part in slices)
    _carry(op, call, carried, kwargs)
    return assemble_as(call, carried, ndarray, _ARRAYS)


def elementwise_kind(op: Op, args: Args, kwargs: Kwargs) -> Any:
    return general(op, args, kwargs)


def in_place(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Computed on copies first, so a failure writes nothing and a tied leaf changes once."""
    call, _ = _bind(args, kwargs)
    positions = call.todo()
    if call.grown:
        raise KeyError(f"{op.name} cannot write a subtree into a leaf")
    _check_writable(call, positions)
    call.run(lambda leaf, *rest: op.target(leaf.copy(), *rest))
    for position in positions:
        call.columns[0][position][...] = call.results[position]
    return args[0]


def _check_writable(call: Call, positions: list[int]) -> None:
    for position in positions:
        leaf = call.columns[0][position]
        if not isinstance(leaf, np.ndarray) or not leaf.flags.writeable:
            raise ValueError(f"the leaf at {where_is(call, position)} is read-only")


def reduction(op: Op, args: Args, kwargs: Kwargs) -> Any:
    reduce, kwargs = kwargs.get("reduce"), without(kwargs, "reduce")
    axis = args[1] if len(args) > 1 else kwargs.get("axis")
    if axis is not None and reduce:
        raise ValueError(f"{op.name}(reduce=True) reduces the whole tree, so it takes no axis")
    if axis is not None or reduce is False:
        return (
            general(op, args[:1], {**kwargs, "axis": axis})
            if len(args) <= 2
            else general(op, args, kwargs)
        )
    call, _ = _bind(args[:1], {})
    leaves = [np.ravel(call.columns[0][position]) for position in call.todo()]
    whole = leaves[0] if len(leaves) == 1 else np.concatenate(leaves or [np.empty(0)])
    return getattr(np, op.name)(whole, *args[1:], **kwargs)


def join(op: Op, args: Args, kwargs: Kwargs) -> Any:
    axis = args[1] if len(args) > 1 else kwargs.get("axis", 0)
    call = native.bind(args, kwargs, False, ARRAY)
    only_trees = len(call.operands) == len(args[0])
    if only_trees and type(axis) is int and len(args) <= 2 and not without(kwargs, "axis"):
        rows.join(call, axis, op.name == "stack", True)
        call.results[:] = [to_array(r) if isinstance(r, torch.Tensor) else r for r in call.results]
    carried = _settle(call, True)
    for position in call.todo():
        if not all(isinstance(value, _ARRAYS) for value in alignment.values_at(call, position)):
            raise TypeError(f"only some samples have an array at {where_is(call, position)}")
    call.run(op.target)
    for position in carried:
        values = alignment.values_at(call, position)
        if not (only_trees and axis == 0) and (
            not alignment.all_same(values) or isinstance(values[0], Column)
        ):
            raise alignment.misaligned(op, call, position)
        if only_trees and axis == 0:
            call.results[position] = _join_first_axis(op, call, position)
    return call.build(ndarray)


def _join_first_axis(op: Op, call: Call, position: int) -> Any:
    values = alignment.values_at(call, position)
    if op.name != "stack" and not alignment.all_same(values):
        for k, value in enumerate(values):
            if not isinstance(value, Column):
                rows = next(len(leaf) for leaf in call.columns[k] if isinstance(leaf, np.ndarray))
                call.columns[k][position] = Column(np.fromiter([value] * rows, dtype=object))
    return alignment.join_values(op, call, position, True)


def factory(op: Op, args: Args, kwargs: Kwargs) -> Any:
    call = native.bind(args, kwargs, False, ARRAY)
    for position, value in enumerate(call.columns[0]):
        if not isinstance(value, (tuple, list)) and native.kind(value) not in (NUMBER, ARRAY):
            call.put(position, value)
    call.run(op.target)
    return call.build(ndarray)


def _holds_everywhere(op: Op, args: Args, kwargs: Kwargs) -> bool:
    try:
        call, carried = _bind(args, kwargs, True)
    except KeyError:
        if op.name == "allclose":
            raise
        return False
    positions = call.todo()
    call.run(op.target)
    same = all(alignment.all_same(alignment.values_at(call, position)) for position in carried)
    return same and all(call.results[position] for position in positions)


_KINDS: dict[str, Any] = {
    **dict.fromkeys(_REDUCTIONS, reduction),
    **dict.fromkeys(_FACTORIES, factory),
    **dict.fromkeys(("stack", "concatenate", "concat"), join),
    **dict.fromkeys(("array_equal", "allclose"), _holds_everywhere),
}


@functools.lru_cache(maxsize=4096)
def _op_for(name: str, target: Any) -> Op:
    is_ufunc = isinstance(target, np.ufunc) and target.signature is None
    return Op(name, target, elementwise_kind if is_ufunc else _KINDS.get(name, general))


def is_array_function(value: Any) -> bool:
    if isinstance(value, (np.ufunc, type(np.sum))):
        return True
    return callable(value) and getattr(value, "__name__", "") in _FACTORIES


def wrap_function(function: Any) -> Callable[..., Any]:
    op = _op_for(function.__name__, function)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not native.has_tree(args, kwargs):
            return function(*args, **kwargs)
        return op.kind(op, args, kwargs)

    for name in ("reduce", "accumulate", "outer", "at") if isinstance(function, np.ufunc) else ():
        setattr(wrapper, name, getattr(function, name))
    return wrapper


def _method(op: Op, reflected: bool = False) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return op.kind(op, args[::-1] if reflected else args, kwargs)

    return method


def _get_rows(tree: Any, index: Any) -> Any:
    call, carried = _bind((tree, index), {})
    call.run(operator.getitem)
    for position in alignment.columns_among(call, carried) if carried else ():
        column = call.results[position]
        parts = index if isinstance(index, tuple) else (index,)
        head, rest = parts[: column.ndim], parts[column.ndim :]
        is_basic = all(isinstance(part, (int, slice)) for part in rest)
        if not is_basic or any(part is None or part is Ellipsis for part in head):
            raise alignment.misaligned(Op("indexing", None, None), call, position)
        call.results[position] = column.take_numpy(head)
    return call.build(ndarray)


def _set_rows(tree: Any, index: Any, value: Any) -> None:
    """As row copies, or else through tensors over the same memory, with all their checks."""
    if writes.start_write(tree, index, value) is None:
        return
    call, _ = _bind((tree,), {})
    _check_writable(call, call.todo())
    call.run(torch.from_numpy)
    shadow = call.build(Tensor)
    set_rows(shadow, index, value)
    for path, before, after in zip(call.structure.paths(), call.results, Tree.leaves(shadow)):
        if before is not after:  # a constant has become a Column
            tree[path] = after


def _attribute(name: str) -> property:
    def read(tree: Any) -> Any:
        if name in ("T", "mT", "real", "imag"):
            return general(Op(name, operator.attrgetter(name), general), (tree,), {})
        call, carried = _bind((tree,), {})
        positions = call.todo()
        call.run(lambda leaf: torch.Size(leaf.shape) if name == "shape" else getattr(leaf, name))
        values = [call.results[position] for position in positions]
        if name in ("size", "nbytes"):
            return sum(values)
        if name == "dtype" and values and all(value == values[0] for value in values):
            return values[0]
        return described(name, call, carried)

    return property(read)


def _array_ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    op = _op_for(ufunc.__name__, ufunc if method == "__call__" else getattr(ufunc, method))
    return op.kind(op, inputs, kwargs)


def _array_function(self: Any, function: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
    op = _op_for(function.__name__, function)
    return op.kind(op, args, kwargs)


def _add_members() -> None:
    members: dict[str, Any] = {"_index": _get_rows, "_write": _set_rows}
    members.update(__array_ufunc__=_array_ufunc, __array_function__=_array_function)
    for name in dir(np.ndarray):
        original = getattr(np.ndarray, name)
        # `copy` copies the arrays, as numpy's does.
        if not name.startswith("_") and (name == "copy" or not hasattr(ndarray, name)):
            method = named(_method(_op_for(name, name)), name, original, "ndarray")
            members[name] = method if callable(original) else _attribute(name)
    for dunder, function, name, reflected in names.all_operators():
        kind = in_place if name.endswith("_") else general if name == "matmul" else elementwise_kind
        members[dunder] = _method(Op(name, function, kind), reflected)
    members["map"] = lambda tree, f, *others: general(
        Op("map", f, elementwise_kind), (tree, *others), {}
    )
    members["batch_size"] = property(batches.batch_size)
    for name, member in members.items():
        add_member(ndarray, name, member)


_add_members()
