"""The kinds of operation that give one new result per leaf."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._core.containers import TENSOR, VALUE_RULES, Leading
from .._core.traced import invoke
from .._kernels import grouping, packing, routes
from . import alignment, names
from .classes import Object, Size, Tensor, is_inert
from .column import Column
from .convert import to_leaf
from .engine import Engine, native
from .op import Args, Call, Kwargs, Op, settle
from .results import assemble


def leading(operand: Any) -> Leading:
    """Align a tensor or a tree with the first dimensions of each leaf, not the last.

    >>> import treetensor_cy as ttorch
    >>> batch = ttorch.Tensor({"x": torch.ones(2, 3)})
    >>> (batch * leading(torch.tensor([0.0, 2.0]))).x
    tensor([[0., 0., 0.],
            [2., 2., 2.]])
    """
    return Leading(to_leaf(operand) if isinstance(operand, (np.ndarray, list)) else operand)


_WRAPPED = (Leading, np.ndarray)


def _padded(value: Any, ndim: int) -> Any:
    if not isinstance(value, torch.Tensor) or value.ndim >= ndim:
        return value
    return value.reshape((*value.shape, *[1] * (ndim - value.ndim)))


def _pad_leading(args: Args, kwargs: Kwargs, marked: list[Any]) -> tuple[Args, Kwargs]:
    ndim = max([getattr(value, "ndim", 0) for value in (*args, *kwargs.values())])
    padded = tuple([_padded(v, ndim) if i in marked else v for i, v in enumerate(args)])
    return padded, {key: _padded(v, ndim) if key in marked else v for key, v in kwargs.items()}


def _run_by_rank(call: Call, target: Any, args: Args, marked: list[Any]) -> None:
    """With one tree, a `leading` tensor needs reshaping only once for each number of dimensions."""
    by_rank: dict[int, list[int]] = {}
    least = max([value.ndim for value in args if isinstance(value, torch.Tensor)])
    for position in call.todo():
        by_rank.setdefault(getattr(call.columns[0][position], "ndim", 0), []).append(position)
    for ndim, positions in by_rank.items():
        for argument in marked:
            call.set_argument(argument, _padded(args[argument], max(ndim, least)))
        call.run(target, positions)


def unwrap_operands(target: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs, list[Any]]:
    """Turn arrays into tensors and take off `leading`, whose places come back in a list."""
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, _WRAPPED):
            break
    else:
        return target, args, kwargs, []
    places = [*enumerate(args), *kwargs.items()]
    marked = [key for key, value in places if isinstance(value, Leading)]

    def unwrap(value: Any) -> Any:
        if isinstance(value, Leading):
            return value.value
        return to_leaf(value) if isinstance(value, np.ndarray) else value

    def aligned(*leaves: Any, **named: Any) -> Any:
        return invoke(target, *_pad_leading(leaves, named, marked))

    kwargs = {key: unwrap(value) for key, value in kwargs.items()}
    return aligned if marked else target, tuple(unwrap(value) for value in args), kwargs, marked


def can_pack(op: Op, kwargs: Kwargs) -> bool:
    if op.name in names.RANDOM or op.name in names.NEVER_PACKED:
        return False
    return not kwargs or routes.PLAIN_KEYWORDS.issuperset(kwargs)


def finish(op: Op, engine: Engine, call: Call, carried: list[int], elementwise: bool = True) -> Any:
    if carried:
        alignment.carry(op, engine, call, carried, elementwise)
    return packing.seal(call, Tensor) if call.has_packed_results else assemble(call, carried)


def _complete_route(op: Op, engine: Engine, call: Call) -> Any:
    return finish(op, engine, call, call.odd, op.route != GENERAL_ROUTE)


GENERAL_ROUTE = int(routes.Route.GENERAL)
run_native = routes.Router(Tensor, _complete_route).run


def run_general(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    """For a kind that finds its call to be an ordinary one after all."""
    if engine is not native:
        return general(op, engine, args, kwargs)
    return run_native(_as_general(op.name, op.target), engine, args, kwargs)


@functools.lru_cache(maxsize=256)
def _as_general(name: str, target: Any) -> Op:
    return Op(name, target, general, GENERAL_ROUTE)


def _into(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    out = kwargs["out"]
    if not engine.has_tree((out,), {}):
        raise TypeError(f"{op.name} of a tree needs a tree as out=, got {type(out).__name__}")
    call = engine.bind(args, kwargs)
    for position in settle(engine, call):
        values = alignment.values_at(call, position)
        moves_column = isinstance(values[0], Column) and op.name not in names.ELEMENTWISE
        if moves_column or not alignment.all_same(values):
            raise alignment.misaligned(op, call, position)
    fixed = [(x, x.shape, x.stride()) for x in engine.leaves_of(out) if _is_fixed(engine, x)]
    try:
        call.run(op.target)
    except RuntimeError:
        # torch sets the new shape before it finds that it cannot grow the memory.
        for leaf, shape, strides in fixed:
            if leaf.shape != shape:
                leaf.as_strided_(shape, strides)
        raise
    return out


def _is_fixed(engine: Engine, leaf: Any) -> bool:
    has_memory = engine is native and type(leaf) is torch.Tensor and torch._C._has_storage(leaf)
    return has_memory and not leaf.untyped_storage().resizable()


def general(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    """Call torch on each leaf. Any name that the table does not know comes here."""
    if kwargs and kwargs.get("out") is not None:
        return _into(op, engine, args, kwargs)
    call = engine.bind(args, kwargs)
    carried = settle(engine, call) if call.odd else []
    call.run(op.target)
    return finish(op, engine, call, carried, elementwise=False)


def compute(
    op: Op, engine: Engine, args: Args, kwargs: Kwargs
) -> tuple[Call, list[int], list[Any]]:
    target, args, kwargs, marked = unwrap_operands(op.target, args, kwargs)
    fast = engine is native and not marked and can_pack(op, kwargs)
    call = engine.bind(args, kwargs, fast)
    carried = settle(engine, call, lists_are_data=True) if call.odd else []
    if fast:
        packing.compute(call, target)
        grouping.run_foreach(call, names.FOREACH.get(op.name), False)
    one_tree = marked and len(call.operands) == 1 and not kwargs
    if one_tree and all(isinstance(args[argument], torch.Tensor) for argument in marked):
        _run_by_rank(call, op.target, args, marked)
    else:
        call.run(target)
    return call, carried, marked


def elementwise(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    if kwargs and kwargs.get("out") is not None:
        target, args, kwargs, _ = unwrap_operands(op.target, args, kwargs)
        return _into(Op(op.name, target, op.kind), engine, args, kwargs)
    call, carried, _ = compute(op, engine, args, kwargs)
    return finish(op, engine, call, carried)


def where(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    """Elementwise, but it also chooses between the operands' Columns and constants."""
    if len(args) + len(kwargs) == 1 or kwargs.get("out") is not None:
        return (general if len(args) + len(kwargs) == 1 else elementwise)(op, engine, args, kwargs)
    args = (*args, *(kwargs[key] for key in ("condition", "input", "other")[len(args) :]))
    call, carried, marked = compute(op, engine, args, {})
    choosing = engine.is_tree(args[1]) and engine.is_tree(args[2])
    for position in carried:
        pair = alignment.values_at(call, position)[-2 if choosing else -1 :]
        call.results[position] = pair[0]
        if not alignment.all_same(pair):
            call.open()
            rows = [call.arguments(i)[0] for i in _computed(call, carried)]
            rows = [_pad_leading(row, {}, marked)[0] for row in rows]
            masks = [torch.broadcast_tensors(*map(torch.as_tensor, row))[0] for row in rows]
            call.results[position] = alignment.choose_values(op, call, position, masks, pair)
    return finish(op, engine, call, carried)


def _computed(call: Call, carried: list[int]) -> list[int]:
    return sorted(set(range(len(call.results))) - set(carried))


def factory(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    """`randn`, `full` and the like, whose trees hold sizes and numbers rather than data."""
    if kwargs.get("out") is not None:
        return _into(op, engine, args, kwargs)
    call = engine.bind(args, kwargs)
    # A pair of sizes, as for the state `(h, c)`, is a node.
    if any(_holds_sizes(value) for value in call.columns[0]):
        sizes = Size(call.operands[0])
        args = tuple(sizes if value is call.operands[0] else value for value in args)
        call = engine.bind(args, kwargs, False, TENSOR, VALUE_RULES)
    for position, value in enumerate(call.columns[0]):
        if not isinstance(value, (int, float, tuple, list, torch.Tensor, np.ndarray, np.number)):
            call.put(position, value)
    call.run(op.target)
    return call.build(Tensor)


def _holds_sizes(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and any(isinstance(x, (list, tuple)) for x in value)


def described(name: str, call: Call, carried: list[int]) -> Any:
    """The tree of answers. A Column gives its shape or its list, and None for anything else."""
    for position in alignment.columns_among(call, carried) if carried else ():
        column = call.results[position]
        call.results[position] = column.shape if name == "shape" else None
        if name == "tolist":
            call.results[position] = column.tolist()
    return call.build(Size if name == "shape" else Object)


def inspect(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    """`shape`, `tolist` and others that describe each leaf."""
    call = engine.bind(args, kwargs)
    carried = settle(engine, call) if call.odd else []
    call.run(op.target)
    is_shape = op.name == "size" and len(args) + len(kwargs) == 1
    return described("shape" if is_shape else op.name, call, carried)


def apply_to_values(function: Callable[..., Any], engine: Engine, args: Args) -> Call:
    call = engine.bind(args, {}, False, TENSOR, VALUE_RULES)
    for position, value in enumerate(call.columns[0]):
        if is_inert(value):
            call.put(position, value)
    call.run(function)
    return call
