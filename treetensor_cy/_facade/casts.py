"""Changes of dtype and device."""

from __future__ import annotations

from typing import Any

import torch

from .._kernels import packing
from . import names, transfer
from .engine import Engine, native
from .leafwise import finish, general, run_general
from .op import Args, Call, Kwargs, Op, settle, without


def _cast(op: Op, engine: Engine, args: Args, dtype: torch.dtype, floats_only: bool) -> Any:
    call = engine.bind(args, {}, not floats_only)
    carried = settle(engine, call) if call.odd else []
    if floats_only:
        for position in call.todo():
            if not _is_floating(call.columns[0][position]):
                call.put(position, call.columns[0][position])
    if engine is native:
        packing.compute(call, op.target, dtype)
    call.run(op.target)
    return finish(op, engine, call, carried)


def cast(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    if kwargs or len(args) != 1:
        return general(op, engine, args, kwargs)
    return _cast(op, engine, args, names.CASTS[op.name], False)


def _is_floating(leaf: Any) -> bool:
    return leaf.dtype.is_floating_point or leaf.dtype.is_complex


def _to_floats_only(leaf: Any, device: Any, **options: Any) -> Any:
    return leaf.to(device, **(options if _is_floating(leaf) else without(options, "dtype")))


def _parse(name: str, args: Args, kwargs: Kwargs) -> Kwargs:
    """The arguments of `to`, `cuda` or `cpu`, as keywords of `to`."""
    options = dict(kwargs)
    flags = ["non_blocking", "copy"]
    for value in args:
        if isinstance(value, torch.Tensor):
            options.update(device=value.device, dtype=value.dtype)
        elif isinstance(value, bool) and flags:
            options[flags.pop(0)] = value
        elif isinstance(value, torch.dtype) or value in (float, int, bool):
            options["dtype"] = value
        elif value is not None:
            options["device"] = value
    if name != "to":
        device = options.get("device")
        options["device"] = torch.device(name, device) if type(device) is int else device or name
    return options


def _put_all(call: Call, positions: list[int], moved: dict[int, torch.Tensor]) -> None:
    for index, tensor in moved.items():
        call.put(positions[index], tensor)


def _pending_tensors(call: Call) -> tuple[list[int], list[torch.Tensor]]:
    positions = [i for i in call.todo() if isinstance(call.columns[0][i], torch.Tensor)]
    return positions, [call.columns[0][position] for position in positions]


def to(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    if op.name == "to" and len(args) == 2 and type(args[1]) in (str, torch.device) and not kwargs:
        place = torch.device(args[1])
        if engine is not native or not transfer.is_staged(place):
            return run_general(op, engine, (args[0], place), kwargs)
    floats_only = kwargs.get("floats_only", False)
    kwargs = without(kwargs, "floats_only") if kwargs else kwargs
    if not engine.is_tree(args[0]) or engine.has_tree(args[1:], kwargs):
        return general(op, engine, args, kwargs)
    options = _parse(op.name, args[1:], kwargs)
    if list(options) == ["dtype"] and isinstance(options["dtype"], torch.dtype):
        return _cast(op, engine, (args[0], options["dtype"]), options["dtype"], floats_only)

    device = None if options.get("device") is None else torch.device(options["device"])
    if op.name != "to" and device is not None and device.type != op.name:
        raise RuntimeError(f"{op.name}() cannot move a tree to {device}")
    if device is not None and device.type == "cpu":
        # The host may read the result at once, so it must have arrived.
        options.pop("non_blocking", None)
    call = engine.bind((args[0], device), without(options, "device"))
    carried = settle(engine, call) if call.odd else []
    plain_move = not without(options, "device", "non_blocking")
    if engine is native and device is not None and plain_move and transfer.is_staged(device):
        positions, tensors = _pending_tensors(call)
        moved = transfer.move_small(tensors, device, options.get("non_blocking", False))
        _put_all(call, positions, moved)
    if floats_only:
        call.run(_to_floats_only)
    else:
        call.run("to")
    return finish(op, engine, call, carried)
