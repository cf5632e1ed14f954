"""Moving many small tensors between the host and a device in one copy."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .._kernels import staging
from .._leaves.dense import as_bytes

MAX_STAGED_BYTES = 1 << 16
MIN_STAGED_LEAVES = 3
# The devices that gain from staging. Tests put "cpu" here to run the logic without one.
STAGED_DEVICE_TYPES = {"cuda"}


def by_dtype(tensors: Sequence[torch.Tensor], positions: Sequence[int]) -> list[list[int]]:
    """Widest first, so that laid end to end every dtype starts at an aligned offset."""
    groups: dict[torch.dtype, list[int]] = {}
    for position in positions:
        groups.setdefault(tensors[position].dtype, []).append(position)
    return [groups[dtype] for dtype in sorted(groups, key=lambda dtype: -dtype.itemsize)]


def _host_buffer(size: int) -> torch.Tensor:
    # torch's pinned allocator does not hand a block out again while a copy from it is in flight.
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=torch.cuda.is_available())


def upload(
    tensors: list[torch.Tensor], device: torch.device, non_blocking: bool
) -> dict[int, torch.Tensor]:
    positions = staging.small_positions(tensors, MAX_STAGED_BYTES)
    # torch reads a pinned source in stream order: a copy into it may still be on its way.
    positions = [i for i in positions if not tensors[i].is_pinned()]
    if len(positions) < MIN_STAGED_LEAVES:
        return {}
    groups = by_dtype(tensors, positions)
    ordered = [tensors[position] for group in groups for position in group]
    host = _host_buffer(sum(tensor.nbytes for tensor in ordered))
    arrived = staging.join_bytes(ordered, host).to(device, non_blocking=non_blocking)
    moved, offset = {}, 0
    for group in groups:
        sizes, dtype = [tensors[position].numel() for position in group], tensors[group[0]].dtype
        flat = arrived[offset : offset + sum(sizes) * dtype.itemsize].view(dtype)
        offset += flat.nbytes
        # Copies, so that each leaf owns its storage. Only the `out=` form is one kernel.
        pieces = [flat.new_empty(size) for size in sizes]
        torch.split_with_sizes_copy(flat, sizes, out=pieces)
        for position, piece in zip(group, pieces):
            moved[position] = piece.resize_(tensors[position].shape)
    return moved


def _is_stageable(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.device.type in STAGED_DEVICE_TYPES
        and tensor.layout == torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
        and 0 < tensor.nbytes <= MAX_STAGED_BYTES
        and staging.can_split(tensor)
    )


def download(tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    positions = [i for i, tensor in enumerate(tensors) if _is_stageable(tensor)]
    positions = [i for i in positions if tensors[i].device == tensors[positions[0]].device]
    if len(positions) < MIN_STAGED_LEAVES or not staging.is_allowed():
        return {}
    groups = by_dtype(tensors, positions)
    flats = [torch._utils._flatten_dense_tensors([tensors[i] for i in group]) for group in groups]
    host = torch.cat([as_bytes(flat) for flat in flats]).cpu()
    order = [position for group in groups for position in group]
    layout = staging.layout_of([tensors[position] for position in order])
    return dict(zip(order, staging.split_bytes(host.numpy(), layout)))


def is_staged(device: torch.device) -> bool:
    """Whether any tensor could gain from staging on its way to `device`."""
    if device.type == "cpu" and torch.cuda.is_initialized():
        return True
    return device.type in STAGED_DEVICE_TYPES


def move_small(
    tensors: list[torch.Tensor], device: torch.device, non_blocking: bool
) -> dict[int, torch.Tensor]:
    """The tensors that could travel together, by position. The caller moves the others."""
    # A captured graph would replay the copy from a staging buffer that is long gone.
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return {}
    if device.type in STAGED_DEVICE_TYPES:
        return upload(tensors, device, non_blocking)
    return download(tensors) if device.type == "cpu" else {}
