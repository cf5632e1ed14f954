"""In-place operations: check everything that can be checked, then write."""

from __future__ import annotations

from typing import Any

import torch

from .._core import errors
from .._core.traced import invoke
from .._kernels import grouping, hazards, packing
from . import alignment, names
from .assign import plan_values
from .engine import Engine, native
from .leafwise import can_pack, unwrap_operands
from .op import Args, Call, Kwargs, Op, first_argument, is_raw, settle
from .sharing import check_can_hold, check_not_expanded, check_writable, is_plain, untangle


def _bind_destination(op: Op, engine: Engine, args: Args, kwargs: Kwargs, peek: bool) -> Call:
    if not args or not engine.is_tree(args[0]):
        raise TypeError(f"{op.name} cannot write a tree into one tensor")
    if not is_raw(args[0]):
        engine.children(args[0])  # a write needs the real leaves
    call = engine.bind(args, kwargs, peek)
    if call.grown:
        raise KeyError(f"{op.name} cannot write a subtree into a leaf")
    return call


def _traits(value: Any, with_shape: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return id(value) if with_shape else type(value)
    return value.dtype, value.device, value.shape if with_shape else value.ndim == 0


def _check_shapes(args: Args, kwargs: Kwargs, marked: list[Any]) -> None:
    shape = args[0].shape
    for key, value in [*enumerate(args), *kwargs.items()]:
        if isinstance(value, torch.Tensor) and value.shape != shape:
            facing = shape if key in marked else shape[len(shape) - value.ndim :]
            if value.ndim > len(shape) or any(n not in (1, m) for n, m in zip(value.shape, facing)):
                raise RuntimeError(
                    f"an operand of shape {list(value.shape)} does not fit a leaf of {list(shape)}"
                )


def _emptied(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.ndim == 0:
        return value
    return torch.empty(0, dtype=value.dtype, device=value.device)


def _rehearse(op: Op, call: Call, target: Any, positions: list[int], marked: list[Any]) -> None:
    """Raise what torch would raise at these positions, without writing."""
    elementwise = op.name in names.IN_PLACE_ELEMENTWISE
    seen = set()
    call.open()
    for position in positions:
        args, kwargs = call.arguments(position)
        if not isinstance(args[0], torch.Tensor) or args[0].layout != torch.strided:
            continue
        try:
            check_writable(args[0], [*args, *kwargs.values()])
            if elementwise:
                _check_shapes(args, kwargs, marked)
            if elementwise and op.name not in ("fill_", "zero_", "masked_fill_"):
                check_not_expanded(args[0])
            if not all(map(is_plain, [*args, *kwargs.values()])):
                continue  # scratch memory cannot stand in for a subclass, such as a DTensor
            traits = tuple(_traits(v, not elementwise) for v in alignment.values_at(call, position))
            if traits in seen:
                continue
            seen.add(traits)
            if not elementwise:
                scratch = torch.empty_like(args[0])
            else:
                scratch = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
                args, kwargs = (
                    tuple(map(_emptied, args)),
                    {k: _emptied(v) for k, v in kwargs.items()},
                )
            invoke(target, (scratch, *args[1:]), kwargs)
        except Exception as error:
            errors.add_path(error, call.structure.path(position))
            errors.extend_message(error, "nothing was written")
            raise


def _update_traced(call: Call, target: Any) -> None:
    # Addresses are unknown here. Computing on copies makes ties and overlaps harmless, and
    # the compiler removes the copies.
    def on_copy(leaf: Any, *args: Any, **kwargs: Any) -> Any:
        return invoke(target, (leaf.clone(), *args), kwargs)

    positions = call.todo()
    call.run(on_copy)
    for position in positions:
        call.columns[0][position].copy_(call.results[position])


def _update(
    op: Op, call: Call, target: Any, marked: list[Any], carried: list[int], packable: bool
) -> None:
    packed = packing.Update(call, target) if packable else None
    if packed is not None and packed.is_complete:
        return packed.commit()
    if op.name in names.IN_PLACE_ELEMENTWISE and not marked:
        doubtful = hazards.doubtful_positions(call, packed is not None and packed.takes_any)
    else:
        # A rehearsal of an unknown operation could draw random numbers.
        doubtful = call.todo() if marked or op.name in names.REHEARSED else []
    if doubtful:
        _rehearse(op, call, target, sorted(doubtful), marked)
    if packed is not None:
        packed.commit()
        grouping.run_foreach(call, names.FOREACH.get(op.name), True)
    call.run_writes(target, carried)


def in_place(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    args, kwargs = first_argument(args, kwargs)
    target, args, kwargs, marked = unwrap_operands(op.target, args, kwargs)
    elementwise = op.name in names.IN_PLACE_ELEMENTWISE
    call = _bind_destination(op, engine, args, kwargs, True)
    carried = settle(engine, call, lists_are_data=elementwise) if call.odd else []
    commits = plan_values(engine, call, ..., carried) if op.name == "copy_" and carried else []
    if carried and op.name.rstrip("_") in alignment.ROW_MIXING:
        alignment.refuse_mixing(op, call, carried)

    if engine is not native:
        _update_traced(call, target)
    elif len(call.results) == 1:
        call.run_writes(target, carried)
    else:
        shared = untangle(engine, call, [*args, *kwargs.values()], True)
        # Leaves that overlap in part are written one after the other, as the loop would.
        shared = shared and hazards.shared_positions(call, True)
        packable = elementwise and not marked and not shared and can_pack(op, kwargs)
        _update(op, call, target, marked, carried, packable)
    for commit in commits:
        commit()
    return args[0]


def _check_resizes(op: Op, call: Call) -> None:
    """torch sets the new shape before it finds that it cannot grow, then reads past the end."""
    for position in call.todo():
        (leaf, *rest), named = call.arguments(position)
        try:
            if not isinstance(leaf, torch.Tensor):
                raise TypeError("a ragged leaf cannot be resized")
            trial = torch.empty_like(leaf, device="meta").requires_grad_(leaf.requires_grad)
            rest = [x.to("meta") if isinstance(x, torch.Tensor) else x for x in rest]
            check_can_hold(leaf, invoke(op.target, (trial, *rest), named).numel())
        except Exception as error:
            errors.add_path(error, call.structure.path(position))
            raise


def redescribe(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    """`unsqueeze_`, `requires_grad_` and others that leave the values alone."""
    call = _bind_destination(op, engine, args, kwargs, False)
    carried = settle(engine, call) if call.odd else []
    if op.name in names.IN_PLACE_RESHAPES:
        for position in alignment.columns_among(call, carried):
            raise alignment.misaligned(op, call, position)
    if engine is native:
        first_at: dict[int, int] = {}
        for position in call.todo():
            leaf = call.columns[0][position]
            if first_at.setdefault(id(leaf), position) != position:
                call.put(position, leaf)
        if op.name in ("resize_", "resize_as_"):
            _check_resizes(op, call)
        if op.name in names.TRIED_ON_ALIAS:
            trial = engine.bind(args, kwargs)
            settle(engine, trial)
            trial.run(lambda leaf, *rest, **named: invoke(op.target, (leaf.detach(), *rest), named))
    call.run_writes(op.target, carried)
    return args[0]
