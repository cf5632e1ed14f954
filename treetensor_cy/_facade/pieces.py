"""A tree's elements as a few tensors, and reductions over such pieces.

Each function gives what torch would give for the concatenation, without making it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from .._core.containers import TensorLike
from .._kernels import packing
from .engine import Engine, native
from .op import Call

Pieces = list[torch.Tensor]

_SMALL_NUMEL = 1024
# On the CPU torch casts a whole tensor before reducing it; blocks keep that copy small.
_BLOCK_NUMEL = 1 << 17
_NATIVE_FLOATS = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def gather_pieces(engine: Engine, call: Call) -> Pieces:
    """Small leaves joined by dtype, large ones as they are."""
    pieces = [buffers[0] for buffers in packing.coalesce(call)] if engine is native else []
    remaining = call.todo()
    if remaining:
        call.open_pending()
    small: dict[Any, Pieces] = {}
    for position in remaining:
        leaf = call.columns[0][position]
        if isinstance(leaf, TensorLike):
            leaf = leaf.elements()
        if (
            len(remaining) > 3
            and leaf.numel() <= _SMALL_NUMEL
            and _is_joinable(leaf)
            and not leaf.requires_grad
        ):
            small.setdefault((leaf.dtype, leaf.device), []).append(leaf.flatten())
        else:
            pieces.append(leaf)
    return pieces + [torch.cat(group) for group in small.values()] or [torch.empty(0)]


def _is_joinable(leaf: torch.Tensor) -> bool:
    return type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.layout == torch.strided


def blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.numel() <= _BLOCK_NUMEL or not tensor.is_cpu or not _is_joinable(tensor):
        yield tensor
    elif tensor.shape[0] == 1:
        yield from blocks(tensor[0])
    else:
        for part in tensor.split(max(1, _BLOCK_NUMEL * tensor.shape[0] // tensor.numel())):
            yield from blocks(part)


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
            partials += [reduce(b.to(dtype) if cast else b, dtype=wide) for b in blocks(piece)]
    return partials[0] if len(partials) == 1 else reduce(_stack(partials, wide))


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


def spread(
    name: str, pieces: Pieces, unbiased: bool = True, *, correction: float | None = None
) -> torch.Tensor:
    """`std` or `var`, in two passes: a large mean must not swallow a small spread."""
    dtype = _inexact_dtype(name, pieces)
    wide, count = _wide(dtype, pieces[0].device), _count(pieces)
    parts = [block for piece in pieces for block in blocks(piece)]
    centre = _stack([part.sum(dtype=wide) for part in parts], wide).sum() / count
    distances = [torch.linalg.vector_norm(part.to(wide) - centre.to(part.device)) for part in parts]
    freedom = max(0, count - (int(unbiased) if correction is None else correction))
    deviation = torch.linalg.vector_norm(_stack(distances, _real(wide))) / math.sqrt(freedom)
    return (deviation if name == "std" else deviation.square()).to(_real(dtype))


def extreme(name: str, pieces: Pieces) -> torch.Tensor:
    """`max` or `min`."""
    # Unlike `max`, `amax` does not copy a strided tensor.
    reduce, dtype = getattr(torch, "a" + name), joint_dtype(pieces)
    filled = [piece for piece in pieces if piece.numel() > 0]
    if not filled:
        raise RuntimeError(f"{name}() of a tree with no elements")
    if len(filled) == 1:
        return reduce(filled[0]).to(dtype)
    partials = _stack([reduce(piece) for piece in filled], dtype)
    best = reduce(partials)
    if not best.requires_grad:
        return best
    # torch shares the gradient equally among tied elements, wherever they are.
    ties = _stack([(piece == best.to(piece.device)).sum() for piece in filled], torch.float32)
    slopes = torch.where(ties > 0, partials - partials.detach(), 0)
    shared = best.detach() + (slopes * (ties / ties.sum().clamp(min=1))).sum().to(dtype)
    return torch.where(best.isfinite(), shared, best)


def truth(name: str, pieces: Pieces) -> torch.Tensor:
    """`all` or `any`."""
    reduce = getattr(torch, name)
    result = reduce(_stack([reduce(piece) for piece in pieces], torch.bool))
    return result.to(torch.uint8) if all(p.dtype == torch.uint8 for p in pieces) else result


def count_nonzero(name: str, pieces: Pieces) -> torch.Tensor:
    return _stack([torch.count_nonzero(piece) for piece in pieces], torch.int64).sum()


def norm(
    name: str, pieces: Pieces, p: Any = "fro", *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    if p == "nuc":
        raise ValueError("the nuclear norm is for matrices, not for a whole tree")
    order = 2 if p is None or p == "fro" else p
    dtype = _inexact_dtype(name, pieces, dtype)
    inner = torch.promote_types(dtype, torch.float32)
    filled = [piece for piece in pieces if piece.numel() > 0] or pieces[:1]
    if math.isinf(order) and torch.is_grad_enabled() and any(x.requires_grad for x in filled):
        return extreme("max" if order > 0 else "min", [x.abs() for x in filled]).to(_real(dtype))
    partials = [
        torch.linalg.vector_norm(block.to(inner), order)
        for piece in filled
        for block in ([piece] if piece.dtype == inner else blocks(piece))
    ]
    if len(partials) == 1:
        return partials[0].to(_real(dtype))
    joined = _stack(partials, _wide(_real(inner), partials[0].device))
    return (joined.sum() if order == 0 else torch.linalg.vector_norm(joined, order)).to(
        _real(dtype)
    )
