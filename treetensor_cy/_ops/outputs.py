"""Operations into `out=`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._kernels import hazards
from .._leaves import array
from .._leaves.dense import check_writable, has_memory
from .._table.operation import Args, Kwargs
from .._table.rules import ELEMENTWISE, Rule
from .._walk import walk
from .._walk.call import Call
from .._walk.traced import invoke
from .procedure import Procedure, check_label_stays, check_labels_agree, for_each_label, without
from .ties import copy_inputs
from .update import is_fixed, rehearse


class FillOut(Procedure):
    checks_pending = True
    builds_tree = False

    def checks_labels(self, rule: Rule) -> bool:
        return True

    def prepare(self, call: Call) -> None:
        out = _given_out(call)
        if not walk.has_tree((out,), {}):
            found = type(out).__name__
            raise TypeError(f"{call.op.title} of a tree needs a tree as out=, got {found}")
        super().prepare(call)
        for_each_label(call, check_labels_agree)
        for_each_label(call, check_label_stays)
        if len(call.results) > 1:
            _protect_inputs(call)
        if call.is_traced:
            return
        if len(call.results) > 1 and call.op.declaration.rows is ELEMENTWISE and not call.leading:
            rehearse(call, call.pending_positions(), _rehearse_one)
        fixed = [leaf for leaf in walk.leaves_of(out) if is_fixed(leaf)]
        call.options = {"fixed": [(leaf, leaf.shape, leaf.stride()) for leaf in fixed]}

    def finish(self, call: Call) -> Any:
        return _given_out(call)

    def recover(self, call: Call | None, error: Exception) -> Any:
        if call is None or "fixed" not in call.options:
            raise error
        # As in `resize_`, torch has already changed the shape of a tensor that could not grow.
        for leaf, shape, strides in call.options["fixed"]:
            if leaf.shape != shape:
                leaf.as_strided_(shape, strides)
        self.report_written(call, error)
        raise error


def _given_out(call: Call) -> Any:
    out = call.given()[1]["out"]
    return out[0] if call.op.library.is_numpy and type(out) is tuple and len(out) == 1 else out


def _as_tuple(out: Any) -> tuple[Any, ...]:
    return tuple(out) if isinstance(out, (list, tuple)) else (out,)


def _protect_inputs(call: Call) -> None:
    """No leaf may read what another has written. A compiler removes needless copies."""
    args, kwargs = call.given()
    names = list(kwargs)
    earlier = [*args, *[kwargs[name] for name in names[: names.index("out")]]]
    first = sum([_count_trees(value) for value in earlier])
    outputs = list(range(first, first + _count_trees(kwargs["out"])))
    if call.is_traced or hazards.outputs_overlap(call, outputs):
        inputs = [k for k in range(len(call.operands)) if k not in outputs]
        copy_inputs(call, inputs, call.pending_positions())


def _count_trees(argument: Any) -> int:
    return len([item for item in _as_tuple(argument) if walk.is_tree(item)])


def _is_dense(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and has_memory(value))


def _rehearse_one(call: Call, args: Args, kwargs: Kwargs, seen: set[Any]) -> None:
    outputs, others = _as_tuple(kwargs["out"]), without(kwargs, "out")
    inputs = [x for x in (*args, *others.values()) if hasattr(x, "shape") and x.shape != ()]
    if not all(map(_is_dense, (*inputs, *outputs))):
        return
    shapes = {tuple(x.shape) for x in inputs}
    if call.op.library.is_numpy:
        for leaf in outputs:
            array.check_writable(leaf)
            if np.broadcast_shapes(leaf.shape, *shapes) != leaf.shape:
                raise ValueError(f"the result does not fit an output of shape {leaf.shape}")
    else:
        for leaf in outputs:
            check_writable(leaf)
        if len(shapes) > 1:
            torch.broadcast_tensors(*inputs)
    traits = tuple(map(_traits, (*args, *others.values(), *outputs)))
    if traits in seen:
        return
    seen.add(traits)

    def small(value: Any) -> Any:
        return _ones_like(value, (1,)) if _is_dense(value) and value.ndim else value

    scratch = [_ones_like(leaf, (1,) if inputs else ()) for leaf in outputs]
    out = tuple(scratch) if isinstance(kwargs["out"], (list, tuple)) else scratch[0]
    named = {name: small(value) for name, value in others.items()}
    with np.errstate(all="ignore"):
        invoke(call.target, tuple(map(small, args)), {**named, "out": out})


def _traits(value: Any) -> Any:
    if not _is_dense(value):
        return type(value)
    place = (value.device, value.requires_grad) if isinstance(value, torch.Tensor) else None
    return value.dtype, value.ndim == 0, place


def _ones_like(leaf: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(leaf, np.ndarray):
        return np.ones(shape, leaf.dtype)
    return leaf.new_ones(shape, requires_grad=leaf.requires_grad)
