"""Before a write: leaves that torch would refuse, and leaves that share memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C import _autograd

from .._core.containers import TensorLike
from .._kernels import hazards
from .alignment import values_at
from .engine import Engine, native
from .op import Call, where_is
from .sharded import is_sharded, whole


def is_plain(value: Any) -> bool:
    """False for a tensor subclass that runs operators itself."""
    dispatch = getattr(type(value), "__torch_dispatch__", None)
    return dispatch is None or dispatch is torch.Tensor.__torch_dispatch__


def identity(leaf: Any) -> Any:
    """Equal for one tensor, or one view of the same memory."""
    if is_sharded(leaf):
        # By storage, not by address: a rank whose shard is empty must find the same ties.
        shard = leaf._local_tensor
        return shard.untyped_storage()._cdata, shard.storage_offset(), leaf.shape, leaf.stride()
    is_strided = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
    if not is_strided or leaf.is_nested or not torch._C._has_storage(leaf) or leaf.is_meta:
        return id(leaf)
    if not is_plain(leaf) or leaf.numel() == 0:
        return id(leaf)
    if torch._is_functional_tensor(leaf):
        return id(leaf)
    steps = tuple(step for step, size in zip(leaf.stride(), leaf.shape) if size > 1)
    return (
        leaf.data_ptr(),
        leaf.shape,
        steps,
        leaf.dtype,
        leaf.device,
        leaf.is_conj(),
        leaf.is_neg(),
    )


def check_writable(leaf: torch.Tensor, sources: Iterable[Any] = ()) -> None:
    if leaf.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("cannot write in place to an inference tensor outside inference mode")
    if not torch.is_grad_enabled():
        return
    base = leaf._base
    if leaf.requires_grad and (leaf.is_leaf or (base is not None and base.is_leaf)):
        raise RuntimeError(
            "a leaf Variable that requires grad cannot be written in place; use torch.no_grad()"
        )
    records = base is not None and any(getattr(x, "requires_grad", False) for x in (leaf, *sources))
    if records and _autograd._get_creation_meta(leaf) != _autograd.CreationMeta.DEFAULT:
        raise RuntimeError(
            "autograd cannot record a write to a view made by split, unbind or under no_grad"
        )


def check_can_hold(leaf: torch.Tensor, numel: int) -> None:
    storage = leaf.untyped_storage()
    if not storage.resizable() and (leaf.storage_offset() + numel) * leaf.itemsize > len(storage):
        raise RuntimeError(
            "this tensor's memory belongs to an array, a file or another process, and is not "
            "resizable; clone() it first"
        )


def check_not_expanded(leaf: torch.Tensor) -> None:
    if leaf.numel() and any(
        step == 0 and size > 1 for step, size in zip(leaf.stride(), leaf.shape)
    ):
        raise RuntimeError("cannot write to an expanded tensor; clone() it first")


def _same_operand(left: Any, right: Any) -> bool:
    if left is right:
        return True
    if isinstance(left, TensorLike) or isinstance(right, TensorLike):
        return bool((left == right).all())
    if not isinstance(left, torch.Tensor) and not isinstance(right, torch.Tensor):
        return bool(left == right)
    left, right = torch.as_tensor(left), torch.as_tensor(right)
    if left.is_meta or right.is_meta:
        return True
    try:
        return bool(whole(((left == right) | ((left != left) & (right != right))).all()))
    except RuntimeError:  # the shapes do not broadcast
        return False


def _copy(value: Any) -> Any:
    if isinstance(value, tuple) and any(isinstance(item, torch.Tensor) for item in value):
        return tuple(_copy(item) for item in value)
    return value.clone() if isinstance(value, (torch.Tensor, TensorLike)) else value


def check_ties(call: Call, positions: list[int], key: Callable[[Any], Any]) -> list[int]:
    """Keep the first of each set of tied leaves, which must all get the same operands."""
    first_at: dict[Any, int] = {}
    for position in positions:
        leaf = call.columns[0][position]
        first = first_at.setdefault(key(leaf), position)
        if first == position:
            continue
        pairs = zip(values_at(call, first)[1:], values_at(call, position)[1:])
        if not all(_same_operand(left, right) for left, right in pairs):
            raise RuntimeError(
                f"{where_is(call, first)} and {where_is(call, position)} are the same tensor, "
                "but would get different values; nothing was written"
            )
        call.put(position, leaf)
    return list(first_at.values())


def untangle(engine: Engine, call: Call, others: list[Any], same_place_is_safe: bool) -> list[int]:
    """Write each tied leaf once, from sources that no write can change.

    `others` are the call's arguments in order. Returns the positions that share memory.
    """
    shared = hazards.shared_positions(call, same_place_is_safe) if engine is native else call.todo()
    if not shared:
        return shared
    call.open()
    firsts = check_ties(call, shared, identity) if engine is native else shared
    for column in call.columns[1:]:
        for position in firsts:
            column[position] = _copy(column[position])
    for argument, value in enumerate(others):
        if not engine.has_tree((value,), {}):
            call.set_argument(argument, _copy(value))
    return shared
