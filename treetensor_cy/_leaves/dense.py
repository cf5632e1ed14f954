"""Tensors as leaves."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch._C import _autograd

from .._table.indexing import dims_used_by
from .._walk import walk
from . import repeats
from .column import Column, on_cpu
from .convert import holds_only_numbers, to_leaf
from .protocol import Commit, DataKind, Facts
from .rows import RowChange
from .sharded import is_sharded

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def is_plain(value: Any) -> bool:
    """False for a tensor subclass that runs operators itself."""
    dispatch = getattr(type(value), "__torch_dispatch__", None)
    return dispatch is None or dispatch is torch.Tensor.__torch_dispatch__


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether it has an address of its own."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or not is_plain(tensor):
        return False
    return torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Flat, and over the same memory if that is contiguous."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # `view` alone minds the stride of a dimension of length 1.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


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


def check_not_expanded(leaf: torch.Tensor) -> None:
    repeats = any(step == 0 and size > 1 for step, size in zip(leaf.stride(), leaf.shape))
    if repeats and leaf.numel():
        raise RuntimeError("cannot write to an expanded tensor; clone() it first")


def check_fit(shape: Sequence[int], selected: Sequence[int]) -> None:
    """Whether a value of this shape broadcasts to the selected rows."""
    extra = max(0, len(shape) - len(selected))
    pairs = zip(reversed(shape), reversed(selected))
    if any(n != 1 for n in shape[:extra]) or any(n not in (1, m) for n, m in pairs):
        raise RuntimeError(
            f"a value of shape {list(shape)} does not fit the rows' {list(selected)}"
        )


def without_extra_dims(value: Any, selected: Sequence[int]) -> Any:
    """For a tensor or an array that fits: drops the dimensions of length 1 in front of the rows."""
    return value.reshape(value.shape[max(0, value.ndim - len(selected)) :])


def _host_stand_in(index: Any) -> Any:
    """An index that selects as many rows. Reading one from a device would stall its stream."""
    if isinstance(index, tuple):
        return tuple(_host_stand_in(part) for part in index)
    on_device = isinstance(index, torch.Tensor) and not index.is_cpu
    if on_device and index.dtype in (torch.int32, torch.int64):
        return torch.zeros(index.shape, dtype=index.dtype, device="cpu")
    return on_cpu(index)


def _indexed_dims(shape: torch.Size, index: Any) -> tuple[int, ...]:
    used = 1 if type(index) is int else dims_used_by(index)
    return tuple(shape if used is None else shape[:used])


def _last_writers(leaf: torch.Tensor, index: Any, change: RowChange) -> torch.Tensor | None:
    """An index on a device is read only for a Column, which has to wait for it anyway."""
    if walk.is_traced() or torch._C._are_functorch_transforms_active():
        return None
    known, key = change.memo_for(index), ("last", _indexed_dims(leaf.shape, index))
    if key not in known:
        parts = repeats.parts_of(index)
        tensors = [part for part in parts if torch.is_tensor(part)]
        has_column = any(isinstance(change.call.leaves[0][i], Column) for i in change.call.labels)
        can_read = all(has_memory(x) and (x.is_cpu or has_column) for x in tensors)
        known[key] = repeats.last_writers(key[1], on_cpu(parts)) if can_read else None
    return known[key]


def selected_shape(shape: torch.Size, index: Any, known: dict[Any, Any]) -> tuple[int, ...]:
    """The shape of `leaf[index]`, with bounds checked, without reading the leaf."""
    leading = _indexed_dims(shape, index)
    if leading not in known:
        blank = torch.empty((), dtype=torch.bool, device="cpu").expand(leading)
        known[leading] = tuple(blank[_host_stand_in(index)].shape)
    return (*known[leading], *shape[len(leading) :])


def _range_of(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def check_integers_fit(value: Any, dtype: torch.dtype) -> None:
    """For a number or a tensor of integers. torch would wrap most of those that do not."""
    (low, high), message = _range_of(dtype), f"an integer would overflow {dtype}"
    if not isinstance(value, torch.Tensor):
        fits = low <= value <= high
    elif low <= _range_of(value.dtype)[0] and _range_of(value.dtype)[1] <= high or value.is_meta:
        fits = True
    else:
        wide = value.long()  # torch cannot compare wide unsigned types; beyond int64 these wrap
        low = max(low, _range_of(value.dtype)[0])
        fits = ((wide >= low) & (wide <= min(high, 2**63 - 1))).all()
        if torch.compiler.is_compiling():
            return torch._assert_async(fits, message)
    if not fits:
        raise RuntimeError(message)


def as_source(value: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
    """The value as a tensor that can be copied into a leaf without loss."""
    if isinstance(value, (list, tuple)) and holds_only_numbers(value):
        value = np.asarray(value)  # keeps a Python float's precision
    if isinstance(value, (int, float, complex)) and not isinstance(value, np.generic):
        given = torch.int64 if isinstance(value, int) else torch.tensor(type(value)()).dtype
    else:
        value = to_leaf(value)
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"cannot write {type(value).__name__} into a tensor")
        given = value.dtype
    is_inexact = dtype.is_floating_point or dtype.is_complex
    if (given.is_complex and not dtype.is_complex) or (given.is_floating_point and not is_inexact):
        raise TypeError(f"writing {given} into {dtype} would lose data; convert it first")
    if isinstance(value, torch.Tensor) and value.layout != torch.strided:
        raise TypeError(f"cannot write a {value.layout} tensor into a dense one")
    if not is_inexact:
        check_integers_fit(value, dtype)
    if not isinstance(value, torch.Tensor):
        return torch.full((), value, dtype=dtype, device=device)
    return value.to(device=device, dtype=dtype)


def _holders_of_base(view: torch.Tensor) -> int:
    return sys.getrefcount(view._base)


class Dense(DataKind):
    name, types = "tensor", (torch.Tensor,)

    def describe(self, leaf: torch.Tensor) -> Facts:
        dtype = str(leaf.dtype).removeprefix("torch.")
        return Facts(tuple(leaf.shape), dtype, str(leaf.device), leaf.numel() * leaf.itemsize)

    def row_shape(self, leaf: torch.Tensor) -> Sequence[int]:
        return (leaf.size(0),) if leaf.is_nested else leaf.shape

    def blank(self, row: torch.Tensor, shape: tuple[int, ...], device: Any) -> torch.Tensor:
        device = row.device if device is None else device
        return torch.zeros((*shape, *row.shape), dtype=row.dtype, device=device)

    def shares_memory(self, leaf: torch.Tensor, other: Any) -> bool:
        if leaf is other or not isinstance(other, torch.Tensor):
            return leaf is other
        if walk.is_traced() or leaf.is_nested:  # no addresses to compare
            return other._base is not None and other._base is (
                leaf if leaf._base is None else leaf._base
            )
        return torch._C._is_alias_of(leaf, other)  # type: ignore[attr-defined]

    def is_view(self, leaf: torch.Tensor) -> bool:
        if has_memory(leaf) and leaf.untyped_storage().nbytes() > leaf.nbytes:
            return True
        # `torch.arange(6).view(2, 3)` is a view too, but of a tensor that no one else has.
        return leaf._is_view() and _holders_of_base(leaf) > _holders_of_unshared_base()

    def identity(self, leaf: torch.Tensor) -> Any:
        if is_sharded(leaf):
            # By storage, not by address: a rank whose shard is empty must find the same ties.
            shard = leaf._local_tensor  # type: ignore[attr-defined]
            return shard.untyped_storage()._cdata, shard.storage_offset(), leaf.shape, leaf.stride()
        if not has_memory(leaf) or leaf.numel() == 0:
            return id(leaf)
        steps = tuple(step for step, size in zip(leaf.stride(), leaf.shape) if size > 1)
        flags = leaf.is_conj(), leaf.is_neg()
        return leaf.data_ptr(), leaf.shape, steps, leaf.dtype, leaf.device, flags

    def plan_write(self, leaf: torch.Tensor, index: Any, value: Any, change: RowChange) -> Commit:
        if not walk.is_traced():
            if leaf.layout != torch.strided:
                raise TypeError(f"cannot write rows of a {leaf.layout} tensor")
            check_writable(leaf, [value])
            if 0 in leaf.stride():
                check_not_expanded(leaf[index] if type(index) in (int, slice) else leaf)
        for part in index if isinstance(index, tuple) else (index,):
            if isinstance(part, torch.Tensor) and not part.is_cpu and part.device != leaf.device:
                raise RuntimeError(f"an index on {part.device} cannot write to {leaf.device}")
        selected = selected_shape(leaf.shape, index, change.memo_for(index))
        is_ready = type(value) is torch.Tensor and value.dtype is leaf.dtype
        if not (is_ready and value.layout is leaf.layout and value.device == leaf.device):
            value = as_source(value, leaf.dtype, leaf.device)
        if value.shape != selected:
            check_fit(value.shape, selected)
        if leaf.dtype in _SIGNED:  # some releases of torch cannot index these
            leaf, value = leaf.view(_SIGNED[leaf.dtype]), value.view(_SIGNED[leaf.dtype])
        if value.numel() > 1 and is_plain(value) and 0 not in selected:
            last = _last_writers(leaf, index, change)
            if last is not None:
                value = repeats.with_last_values(
                    without_extra_dims(value, selected), selected, last
                )
        return functools.partial(leaf.__setitem__, change.index_on(leaf.device, index), value)

    def encode(self, leaf: torch.Tensor, store: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
        return store(leaf)

    def decode(self, node: dict[str, Any], read: Callable[[Any], torch.Tensor]) -> torch.Tensor:
        return read(node)


@functools.cache
def _holders_of_unshared_base() -> int:
    with torch.inference_mode(False):
        leaf = torch.empty(1, device="cpu").view(1, 1)
    return _holders_of_base(leaf)


DENSE = Dense()
