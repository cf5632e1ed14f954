"""The procedures that give one answer for the whole tree."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._leaves.column import same_value
from .._leaves.labels import all_same
from .._leaves.sharded import replicated_like
from .._table.operation import Args, Kwargs
from .._walk import errors, walk
from .._walk.call import Call
from .._walk.traced import invoke
from . import blocks, pieces
from .procedure import Procedure, convert_at, convert_raw, raw_operands, without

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


class WholeTree(Procedure):
    """`finish` reads the pending leaves itself, so torch is not called on each."""

    checks_pending = True
    builds_tree = False

    def prepare(self, call: Call) -> None:
        if call.irregular:
            convert_raw(call, lists_are_data=True)
        call.answer = self.finish(call)


def _reduce(name: str, found: list[torch.Tensor], args: Args, kwargs: Kwargs) -> torch.Tensor:
    return replicated_like(found, WHOLE[name](name, found, *args, **kwargs))


def _options(name: str, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments of a whole-tree reduction, without the dim that is None."""
    has_first = name == "norm" or (
        name in ("std", "var") and len(args) > 0 and type(args[0]) is bool
    )
    options, after = (args[:1], args[2:]) if has_first else ((), args[1:])
    if name in ("std", "var") and after:
        options, after = after[:1], after[1:]
    if kwargs.get("keepdim") or any(after) or kwargs.get("out") is not None:
        raise ValueError(f"{name} of a whole tree takes no keepdim or out; pass reduce=False")
    return options, without(kwargs, "dim", "axis", "keepdim", "out")


class Reduce(WholeTree):
    def finish(self, call: Call) -> Any:
        name, (args, kwargs) = call.op.title, call.given()
        leaves = [call.leaves[0][position] for position in call.pending_positions()]
        if call.op.library.is_numpy:
            flat = [np.ravel(leaf) for leaf in leaves] or [np.empty(0)]
            joined = flat[0] if len(flat) == 1 else np.concatenate(flat)
            return getattr(np, name)(joined, *args[1:], **kwargs)
        args, kwargs = _options(name, args[1:], kwargs)
        if isinstance(kwargs.get("dtype"), type):  # such as `float`
            kwargs["dtype"] = torch.empty(0, dtype=kwargs["dtype"]).dtype
        is_alone = len(call.results) == len(leaves) == 1 and type(leaves[0]) is torch.Tensor
        if is_alone and leaves[0].dtype == torch.float32 and name != "norm":
            return getattr(leaves[0], name)(*args, **kwargs)
        found = [joined[0] for joined in call.joined] + pieces.from_leaves(leaves)
        return _reduce(name, found or [torch.empty(0)], args, kwargs)


class Distance(WholeTree):
    def finish(self, call: Call) -> torch.Tensor:
        args, kwargs = call.given()
        order = args[2] if len(args) > 2 else kwargs.get("p", 2)

        def subtract(left: Any, *rest: Any, **named: Any) -> Any:
            return _difference(left, rest[0] if rest else named["other"], order)

        found = pieces.from_leaves(_run_pending(call, subtract))
        return _reduce("norm", found or [torch.empty(0)], (order,), {})


def _run_pending(call: Call, target: Any) -> list[Any]:
    positions = call.pending_positions()
    call.run(target)
    return [call.results[position] for position in positions]


def _difference(left: Any, right: Any, order: float) -> Any:
    """Something with the norm of `left - right`: for large leaves, that norm itself."""
    if getattr(left, "_layout", 0) is getattr(right, "_layout", None):  # ragged, and lined up
        left, right = left.concat, right.concat
    is_pair = all(isinstance(x, torch.Tensor) and blocks.is_large(x) for x in (left, right))
    if not is_pair or left.shape != right.shape or order == 0 or walk.is_traced():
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


class Select(WholeTree):
    def finish(self, call: Call) -> torch.Tensor:
        chosen = _run_pending(call, call.target) or [torch.empty(0)]
        dtype = pieces.joint_dtype(chosen)
        return torch.cat([part.to(dtype) for part in chosen])


class Close(WholeTree):
    """`allclose`: whether the labels agree, and every pair of data leaves passes."""

    def finish(self, call: Call) -> bool:
        if not all(all_same(call.values_at(position)) for position in call.labels):
            return False
        for joined in call.joined:
            if not self.holds(call, *call.arguments(0, list(joined))):
                return False
        for position in call.pending_positions():
            with errors.at_path(call.structure, position):
                if not self.holds(call, *call.arguments(position)):
                    return False
        return True

    def holds(self, call: Call, args: Args, kwargs: Kwargs) -> bool:
        if len(args) < 2:
            args, kwargs = (*args, kwargs["other"]), without(kwargs, "other")
        left, right = call.op.library.convert(args[0]), call.op.library.convert(args[1])
        pairs = [(left, right)]
        is_plain = type(left) is type(right) is torch.Tensor
        if is_plain and left.shape == right.shape and left.device == right.device:
            pairs = list(zip(blocks.split(left), blocks.split(right)))
        return all(invoke(call.target, (a, b, *args[2:]), kwargs) for a, b in pairs)


class Equal(Close):
    is_strict = True

    def prepare(self, call: Call) -> None:
        for position in call.irregular:
            convert_at(call, raw_operands(call), position)
        super().prepare(call)

    def finish(self, call: Call) -> bool:
        return len(call.operands) == 2 and super().finish(call)

    def holds(self, call: Call, args: Args, kwargs: Kwargs) -> bool:
        left, right = [*args, *kwargs.values()][:2]
        types = call.op.library.data_types
        if isinstance(left, types) and isinstance(right, types):
            return bool(invoke(call.target, args, kwargs))
        return same_value(left, right)

    def recover(self, call: Call | None, error: Exception) -> bool:
        if call is None and isinstance(error, KeyError):  # the trees differ in structure
            return False
        raise error
