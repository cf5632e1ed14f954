"""Moving many small tensors between the host and a device in one copy."""

from __future__ import annotations

import torch

from .._kernels import devices, staging

MAX_STAGED_BYTES = 1 << 16
MIN_STAGED_LEAVES = 3
# The devices that gain from staging. Tests put "cpu" here to run the logic without one.
STAGED_DEVICE_TYPES = {"cuda"}


def _host_buffer(size: int) -> torch.Tensor:
    # torch's pinned allocator does not hand a block out again while a copy from it is in flight.
    is_pinned = torch.cuda.is_initialized()
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)


def upload(
    tensors: list[torch.Tensor], device: torch.device, non_blocking: bool
) -> dict[int, torch.Tensor]:
    positions = staging.small_positions(tensors, MAX_STAGED_BYTES)
    # torch reads a pinned source in stream order: a copy into it may still be on its way.
    positions = [i for i in positions if not tensors[i].is_pinned()]
    if len(positions) < MIN_STAGED_LEAVES:
        return {}
    small = [tensors[position] for position in positions]
    sizes = [tensor.nbytes for tensor in small]
    host = staging.join_bytes(small, _host_buffer(sum(sizes)))
    arrived = host.to(device, non_blocking=non_blocking)
    # Copies, so that each leaf owns its storage. Only the `out=` form is one kernel.
    moved = devices.allocate(arrived, staging.layout_of(small))
    torch.split_with_sizes_copy(arrived, sizes, out=devices.byte_views(moved))
    return dict(zip(positions, moved))


def download(tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    positions = staging.small_on_device(tensors, MAX_STAGED_BYTES)
    if len(positions) < MIN_STAGED_LEAVES:
        return {}
    small = [tensors[position] for position in positions]
    host = torch.cat(devices.byte_views(small)).cpu()
    return dict(zip(positions, staging.split_bytes(host.numpy(), staging.layout_of(small))))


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
