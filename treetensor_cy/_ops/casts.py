"""`to`, `cpu` and `cuda`."""

from __future__ import annotations

from typing import Any

import torch

from .._leaves.convert import to_leaf
from .._table.operation import Args, Kwargs
from .._walk.call import Call
from .._walk.containers import PerBatch
from . import transfer
from .procedure import Procedure, without


def _to_floats_only(leaf: Any, **options: Any) -> Any:
    is_floating = leaf.dtype.is_floating_point or leaf.dtype.is_complex
    return leaf.to(**(options if is_floating else without(options, "dtype")))


def _parse(name: str, args: Args, kwargs: Kwargs) -> Kwargs:
    """The arguments of `to`, `cuda` or `cpu`, as keywords of `to`."""
    options = dict(kwargs)
    flags = ["non_blocking", "copy"]
    for value in args:
        if isinstance(value, torch.Tensor):
            options.update(device=value.device, dtype=value.dtype)
        elif isinstance(value, bool) and flags:
            options[flags.pop(0)] = value
        elif isinstance(value, torch.dtype) or value is float or value is int or value is bool:
            options["dtype"] = value
        elif value is not None:
            options["device"] = value
    device = options.get("device")
    if name != "to":
        device = torch.device(name, device) if type(device) is int else device or name
    if device is not None:
        options["device"] = device = torch.device(device)
        if name != "to" and device.type != name:
            raise RuntimeError(f"{name}() cannot move a tree to {device}")
        if device.type == "cpu":  # the host may read the result at once, so it must have arrived
            options.pop("non_blocking", None)
    return options


class Convert(Procedure):
    checks_pending = moves_constants = True

    def prepare(self, call: Call) -> None:
        super().prepare(call)
        if len(call.operands) > 1 or call.argument_of(0) != 0:
            return
        (tree, *args), kwargs = call.given()
        options = _parse(call.op.name, tuple(args), kwargs)
        call.set_given((tree,), options)
        call.target = _to_floats_only if call.options.get("floats_only") else "to"

        device: Any = options.get("device")
        is_plain_move = device is not None and not without(options, "device", "non_blocking")
        if is_plain_move and not call.is_traced and transfer.is_staged(device):
            leaves = call.leaves[0]
            positions = [i for i in call.pending_positions() if isinstance(leaves[i], torch.Tensor)]
            tensors = [leaves[position] for position in positions]
            moved = transfer.move_small(tensors, device, options.get("non_blocking", False))
            for number, tensor in moved.items():
                call.set_result(positions[number], tensor)

    def move_labels(self, call: Call) -> None:
        super().move_labels(call)
        (_, *args), kwargs = call.given()
        for position in call.labels:
            if isinstance(call.results[position], PerBatch):
                device = _parse(call.op.name, tuple(args), kwargs).get("device")
                call.results[position] = to_leaf(call.results[position], device=device)
