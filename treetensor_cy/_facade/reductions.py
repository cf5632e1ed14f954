"""The kinds of operation that give one answer for the whole tree."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._core import errors
from .._core.containers import TENSOR, TREE_RULES
from .._kernels import packing, totals
from . import alignment, blocks, pieces
from .column import same_value
from .convert import to_leaf
from .engine import Engine, native
from .leafwise import elementwise, general, run_general
from .op import Args, Call, Kwargs, Op, convert_at, first_argument, is_raw, settle, without
from .results import TENSORS
from .sharded import replicated_like

WHOLE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": pieces.total,
    "prod": pieces.total,
    "mean": pieces.mean,
    "std": pieces.spread,
    "var": pieces.spread,
    "max": pieces.extreme,
    "min": pieces.extreme,
    "all": pieces.truth,
    "any": pieces.truth,
    "count_nonzero": pieces.count_nonzero,
    "norm": pieces.norm,
}


def _whole(name: str, engine: Engine, tree: Any, args: Args, kwargs: Kwargs) -> torch.Tensor:
    if engine is native and not args and not kwargs and name in ("sum", "mean", "norm"):
        result = totals.reduce_floats(name, tree)
        if result is not None:
            return result
    call = engine.bind((tree,), {}, True)
    if call.odd:
        settle(engine, call)
    if len(call.results) == 1 and not call.odd and name != "norm":
        leaf = call.columns[0][0]
        if type(leaf) is torch.Tensor and leaf.dtype == torch.float32:
            return getattr(leaf, name)(*args, **kwargs)
    found = pieces.gather_pieces(engine, call)
    return replicated_like(found, WHOLE[name](name, found, *args, **kwargs))


def _split_at_dim(name: str, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Args]:
    """The dim, and the positional arguments before and after it."""
    at = 2 if name == "norm" else 1
    if name in ("std", "var") and len(args) > 1 and isinstance(args[1], bool):
        at = 2
    dim = args[at] if len(args) > at else kwargs.get("dim", kwargs.get("axis"))
    return dim, args[1:at], args[at + 1 :]


def reduction(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    if len(args) == 1 and not kwargs and op.name != "norm":
        return _whole(op.name, engine, args[0], (), kwargs)
    if len(args) == 2 and type(args[1]) is int and not kwargs and op.name != "norm":
        return run_general(op, engine, args, kwargs)
    args, kwargs = first_argument(args, kwargs)
    reduce, kwargs = kwargs.get("reduce"), without(kwargs, "reduce")
    dim, before, after = _split_at_dim(op.name, args, kwargs)
    if dim is not None or "other" in kwargs:
        if reduce:
            raise ValueError(f"{op.name}(reduce=True) reduces the whole tree, so it takes no dim")
        pairwise = "other" in kwargs or isinstance(dim, torch.Tensor) and op.name in ("max", "min")
        return (elementwise if pairwise else general)(op, engine, args, kwargs)
    if not (op.name != "norm" if reduce is None else reduce):
        return general(op, engine, args, kwargs)
    if op.name in ("std", "var") and after:
        before, after = after[:1], after[1:]
    if kwargs.get("keepdim") or any(after) or kwargs.get("out") is not None:
        raise ValueError(f"{op.name} of a whole tree takes no keepdim or out; pass reduce=False")
    return _whole(
        op.name, engine, args[0], before, without(kwargs, "dim", "axis", "keepdim", "out")
    )


def dist(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    args, kwargs = first_argument(args, kwargs)
    reduce, kwargs = kwargs.get("reduce"), without(kwargs, "reduce")
    if not reduce:
        return general(op, engine, args, kwargs)
    other = args[1] if len(args) > 1 else kwargs["other"]
    order = args[2] if len(args) > 2 else kwargs.get("p", 2)
    call = engine.bind((args[0], other), {})
    settle(engine, call, lists_are_data=True)
    positions = call.todo()
    call.run(functools.partial(_difference, order=order))
    differences = {str(position): call.results[position] for position in positions}
    return _whole("norm", engine, differences, (order,), {})


def _difference(left: Any, right: Any, order: float) -> Any:
    """Something with the norm of `left - right`: for large leaves, each block's own norm."""
    is_pair = all(isinstance(x, torch.Tensor) and blocks.is_large(x) for x in (left, right))
    if not is_pair or left.shape != right.shape or order == 0 or torch.compiler.is_compiling():
        return left - right
    if blocks.is_differentiated(left) or blocks.is_differentiated(right):
        return left - right
    dtype = torch.result_type(left, right)
    inner = torch.promote_types(dtype, torch.float32)
    pairs = zip(blocks.split(left), blocks.split(right))
    # As Python numbers, which do not pin the memory of the blocks between them.
    norms = [torch.linalg.vector_norm((a - b).to(inner), order).item() for a, b in pairs]
    whole = torch.linalg.vector_norm(left.new_tensor(norms, dtype=torch.float64), order)
    return whole.to(dtype if dtype.is_floating_point else inner)


def masked_select(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    reduce, kwargs = kwargs.get("reduce", True), without(kwargs, "reduce")
    if reduce is False or kwargs.get("out") is not None:
        return general(op, engine, args, kwargs)
    call = engine.bind(args, kwargs)
    settle(engine, call, lists_are_data=True)
    positions = call.todo()
    call.run(op.target)
    chosen = [call.results[position] for position in positions] or [torch.empty(0)]
    dtype = pieces.joint_dtype(chosen)
    return torch.cat([part.to(dtype) for part in chosen])


def _holds_everywhere(engine: Engine, call: Call, test: Callable[..., Any]) -> bool:
    """Whether the constants agree and `test` accepts each pair of tensors."""
    for position in settle(engine, call, lists_are_data=True) if call.odd else ():
        if not alignment.all_same(alignment.values_at(call, position)):
            return False
    positions = call.todo()
    if engine is native and len(call.columns) == 2 and len(positions) > 3:
        try:
            for buffers in packing.coalesce(call):
                if not test(*buffers):
                    return False
            positions = call.todo()
        except RuntimeError:
            call.open()  # leaf by leaf, the same error comes with its path
    call.open_pending()
    position = 0
    try:
        for position in positions:
            if not test(*call.arguments(position)[0]):
                return False
    except Exception as error:
        errors.add_path(error, call.structure.path(position))
        raise
    return True


def _equal_leaves(left: Any, right: Any) -> bool:
    if isinstance(left, TENSORS) and isinstance(right, TENSORS):
        return torch.equal(left, right)
    return same_value(left, right)


def _pair(args: Args, kwargs: Kwargs) -> tuple[list[Any], Args, Kwargs]:
    args, kwargs = first_argument(args, kwargs)
    other = args[1] if len(args) > 1 else kwargs["other"]
    return [args[0], other], args[2:], without(kwargs, "other")


def equal(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> bool:
    pair = list(args) if len(args) == 2 else _pair(args, kwargs)[0]
    if not engine.is_tree(pair[0]) or not engine.is_tree(pair[1]):
        return False
    try:
        call = engine.bind(tuple(pair), {}, True, TENSOR, TREE_RULES, True)
    except KeyError:
        return False
    for position in call.odd:
        for k in (0, 1):
            if is_raw(pair[k]):
                convert_at(call, k, position)
    return _holds_everywhere(engine, call, _equal_leaves if call.odd else torch.equal)


def allclose(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> bool:
    pair, tolerances, named = _pair(args, kwargs)

    def close(left: Any, right: Any) -> bool:
        left, right = to_leaf(left), to_leaf(right)
        if type(left) is not torch.Tensor or type(right) is not torch.Tensor:
            return torch.allclose(left, right, *tolerances, **named)
        parts = [(left, right)]
        if left.shape == right.shape and left.device == right.device:
            parts = list(zip(blocks.split(left), blocks.split(right)))
        return all(torch.allclose(a, b, *tolerances, **named) for a, b in parts)

    return _holds_everywhere(engine, engine.bind(tuple(pair), {}, True), close)


def total_count(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> int:
    """`numel` and `nbytes`."""
    call = engine.bind(args, kwargs)
    settle(engine, call)
    positions = call.todo()
    call.run(op.target)
    return sum(call.results[position] for position in positions)
