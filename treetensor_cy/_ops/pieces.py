"""A tree's elements as a few tensors, and reductions over such pieces.

Each function gives what torch would give for the concatenation, without making it.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from .._leaves import sharded
from .._leaves.kinds import data_kind
from .._walk import walk
from . import blocks

Pieces = list[torch.Tensor]

_SMALL_NUMEL = 1024
_NATIVE_FLOATS = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def from_leaves(leaves: list[Any]) -> Pieces:
    """Small leaves joined by dtype and device, large ones as they are."""
    pieces: Pieces = []
    small: dict[Any, Pieces] = {}
    for leaf in leaves:
        if type(leaf) is not torch.Tensor:
            kind = data_kind(leaf)
            leaf = torch.as_tensor(leaf) if kind is None else kind.elements(leaf)
        if len(leaves) > 3 and leaf.numel() <= _SMALL_NUMEL and blocks.is_ordinary(leaf):
            small.setdefault((leaf.dtype, leaf.device), []).append(leaf)
        else:
            pieces.append(leaf)
    return pieces + [_flattened(group) for group in small.values()]


def _flattened(group: Pieces) -> torch.Tensor:
    if walk.is_traced() or torch._C._are_functorch_transforms_active():
        return torch.cat([leaf.flatten() for leaf in group])
    return torch._utils._flatten_dense_tensors(group)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def joint_dtype(pieces: Pieces) -> torch.dtype:
    dtypes = list({piece.dtype: None for piece in pieces})
    dtype = functools.reduce(torch.promote_types, dtypes)
    if _is_inexact(dtype) and not all(_is_inexact(other) for other in dtypes):
        return torch.promote_types(dtype, torch.float32)
    return dtype


def _wide(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if not _is_inexact(dtype):
        return torch.int64
    return torch.promote_types(dtype, torch.float32 if device.type == "mps" else torch.float64)


def _stack(partials: Pieces, dtype: torch.dtype) -> torch.Tensor:
    partials = sharded.collect(partials)
    if len({(partial.dtype, partial.get_device()) for partial in partials}) == 1:
        return torch.stack(partials).to(dtype)
    return torch.stack([partial.to(partials[0].device, dtype) for partial in partials])


def _accumulate(name: str, pieces: Pieces, dtype: torch.dtype, cast: bool) -> torch.Tensor:
    """`sum` or `prod`, in the wide form of `dtype`; with `cast`, of the values as `dtype`."""
    reduce, wide = getattr(torch, name), _wide(dtype, pieces[0].device)
    is_float_sum = name == "sum" and dtype in _NATIVE_FLOATS
    partials = []
    for piece in pieces:
        # torch sums floats in a cascade, so widening is worth it only for a few small pieces.
        if (
            is_float_sum
            and piece.dtype == dtype
            and (len(pieces) > 3 or piece.numel() > _SMALL_NUMEL)
        ):
            partials.append(piece.sum())
        else:
            parts = blocks.cast(
                piece if name == "sum" else sharded.whole(piece), wide, dtype if cast else None
            )
            each = (reduce(part, dtype=wide) for part in parts)
            partials.append(functools.reduce(torch.add if name == "sum" else torch.mul, each))
    return sharded.whole(partials[0]) if len(partials) == 1 else reduce(_stack(partials, wide))


def total(name: str, pieces: Pieces, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    joint = joint_dtype(pieces)
    result_dtype = dtype or (joint if _is_inexact(joint) else torch.int64)
    return _accumulate(name, pieces, result_dtype, dtype is not None).to(result_dtype)


def _inexact_dtype(name: str, pieces: Pieces, dtype: torch.dtype | None = None) -> torch.dtype:
    dtype = dtype or joint_dtype(pieces)
    if not _is_inexact(dtype):
        raise RuntimeError(f"{name}() needs floating or complex leaves, got {dtype}; use float()")
    return dtype


def _count(pieces: Pieces) -> int:
    return sum(piece.numel() for piece in pieces)


def mean(name: str, pieces: Pieces, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    result_dtype = _inexact_dtype(name, pieces, dtype)
    summed = _accumulate("sum", pieces, result_dtype, dtype is not None)
    return (summed / _count(pieces)).to(result_dtype)


def _real(dtype: torch.dtype) -> torch.dtype:
    return {torch.complex64: torch.float32, torch.complex128: torch.float64}.get(dtype, dtype)


def _root(total: torch.Tensor, order: float) -> torch.Tensor:
    """At zero the slope is zero, as that of torch's `norm` and `std` is."""
    zero = total == 0
    return total.masked_fill(zero, 1).pow(1 / order).masked_fill(zero, 0)


def _squared(values: torch.Tensor) -> torch.Tensor:
    return (values * values.conj()).real if values.is_complex() else values * values


def spread(
    name: str, pieces: Pieces, unbiased: bool = True, *, correction: float | None = None
) -> torch.Tensor:
    """`std` or `var`, from each block's own: a large mean must not swallow a small spread."""
    dtype = _inexact_dtype(name, pieces)
    wide = _wide(dtype, pieces[0].device)
    counts, sums, variances = [], [], []
    for piece in pieces:
        for part in blocks.cast(sharded.whole(piece), wide) if piece.numel() else ():
            # A widened copy of a large leaf would stay alive on its device, or in the graph.
            is_small = piece.numel() <= blocks.BLOCK_NUMEL or part.dtype == wide
            part = part.to(wide if is_small else torch.promote_types(dtype, torch.float32))
            counts.append(part.numel())
            sums.append(part.sum())
            variances.append(part.var(correction=0))
    if not counts:
        return torch.full((), math.nan, dtype=_real(dtype), device=pieces[0].device)
    totals = _stack(sums, wide)
    weights = torch.tensor(counts, dtype=_real(wide), device=totals.device)
    offsets = totals / weights - totals.sum() / sum(counts)
    squares = (weights * (_stack(variances, _real(wide)) + _squared(offsets))).sum()
    variance = squares / max(0, sum(counts) - (int(unbiased) if correction is None else correction))
    return (_root(variance, 2) if name == "std" else variance).to(_real(dtype))


def extreme(name: str, pieces: Pieces) -> torch.Tensor:
    """`max` or `min`."""
    # Unlike `max`, `amax` does not copy a strided tensor.
    reduce, dtype = getattr(torch, "a" + name), joint_dtype(pieces)
    filled = [piece for piece in pieces if piece.numel() > 0]
    if not filled:
        raise RuntimeError(f"{name}() of a tree with no elements")
    # Gathered one at a time: torch's `amax` of a DTensor fails on a rank whose shard is empty.
    partials = _stack([reduce(sharded.whole(piece)) for piece in filled], dtype)
    best = reduce(partials)
    if len(filled) == 1 or not blocks.is_differentiated(best):
        return best
    # torch shares the gradient equally among tied elements, wherever they are.
    equal = (sharded.whole(piece) == best.to(piece.device) for piece in filled)
    ties = _stack([found.count_nonzero() for found in equal], torch.float32)
    slopes = torch.where(ties > 0, partials - partials.detach(), 0)
    shared = best.detach() + (slopes * (ties / ties.sum().clamp(min=1))).sum().to(dtype)
    return torch.where(best.isfinite(), shared, best)


def truth(name: str, pieces: Pieces) -> torch.Tensor:
    """`all` or `any`."""
    reduce = getattr(torch, name)
    result = reduce(
        _stack([reduce(x) for p in pieces for x in blocks.cast(p, torch.bool)], torch.bool)
    )
    return result.to(torch.uint8) if all(p.dtype == torch.uint8 for p in pieces) else result


def count_nonzero(name: str, pieces: Pieces) -> torch.Tensor:
    counts = [x.bool().sum() if sharded.is_sharded(x) else x.count_nonzero() for x in pieces]
    return _stack(counts, torch.int64).sum()


def norm(
    name: str, pieces: Pieces, p: Any = "fro", *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    if p == "nuc":
        raise ValueError("the nuclear norm is for matrices, not for a whole tree")
    order = 2 if p is None or p == "fro" else p
    dtype = _inexact_dtype(name, pieces, dtype)
    inner = torch.promote_types(dtype, torch.float32)
    # An empty piece stays in the graph, if this order has a value for it.
    filled = [x for x in pieces if x.numel() > 0 or x.requires_grad and 0 <= order < math.inf]
    filled = filled or pieces[:1]
    if math.isinf(order) and any(blocks.is_differentiated(x) for x in filled):
        sizes = [
            (x if x.is_floating_point() or x.is_complex() else x.to(inner)).abs() for x in filled
        ]
        return extreme("max" if order > 0 else "min", sizes).to(_real(dtype))
    wide = _wide(_real(inner), filled[0].device)
    # These orders have no value on an empty shard, so a DTensor is gathered first.
    usable = filled if 0 <= order < math.inf else map(sharded.whole, filled)
    parts = (part.to(inner) for piece in usable for part in blocks.cast(piece, inner))
    if 0 < order < math.inf and order != 1 and any(map(blocks.is_differentiated, filled)):
        # A norm of norms has no second derivative where one leaf is all zeros.
        powers = [_sum_of_powers(part, order) for part in parts]
        return _root(_stack(powers, wide).sum(), order).to(_real(dtype))
    if order in (1, 2) and all(map(_suits_foreach, filled)):
        partials = list(torch._foreach_norm(list(parts), order))
    else:
        partials = [torch.linalg.vector_norm(part, order) for part in parts]
    joined = _stack(partials, wide)
    result = joined.sum() if order == 0 else torch.linalg.vector_norm(joined, order)
    return result.to(_real(dtype))


def _suits_foreach(piece: torch.Tensor) -> bool:
    """On a GPU, and needing no cast, whose copies would all be alive at once."""
    is_ready = piece.is_cuda and piece.dtype == torch.float32 and not piece.requires_grad
    return is_ready and type(piece) is torch.Tensor and blocks.is_ordinary(piece)


def _sum_of_powers(values: torch.Tensor, order: float) -> torch.Tensor:
    def of_block(block: torch.Tensor) -> torch.Tensor:
        if order == 2 and block.is_cpu and blocks.is_ordinary(block) and not block.is_complex():
            return block.flatten().dot(block.flatten())  # makes no temporary
        if order == 2:
            return _squared(block).sum()
        zero = block == 0
        return block.masked_fill(zero, 1).abs().pow(order).masked_fill(zero, 0).sum()

    return functools.reduce(torch.add, map(of_block, blocks.split(values)))
