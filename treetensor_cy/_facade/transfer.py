"""Moving many small tensors between the host and a device in one copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from .._kernels import staging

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


def carve(flat: torch.Tensor, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """Tensors over consecutive stretches of `flat`. Unlike views, each has its own version."""
    tensors, storage, offset = [], flat.untyped_storage(), flat.storage_offset()
    for shape in shapes:
        tensors.append(flat.new_empty(0).set_(storage, offset, shape))  # type: ignore[call-overload]
        offset += tensors[-1].numel()
    return tensors


def _host_buffer(size: int, dtype: torch.dtype) -> torch.Tensor:
    # torch's pinned allocator does not hand a block out again while a copy from it is in flight.
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=torch.cuda.is_available())


def upload(
    tensors: list[torch.Tensor], device: torch.device, non_blocking: bool
) -> dict[int, torch.Tensor]:
    positions = staging.small_positions(tensors, MAX_STAGED_BYTES)
    if len(positions) < MIN_STAGED_LEAVES:
        return {}
    groups = by_dtype(tensors, positions)
    ordered = [tensors[position] for group in groups for position in group]
    host = _host_buffer(sum(tensor.nbytes for tensor in ordered), torch.uint8)
    arrived = staging.join_bytes(ordered, host).to(device, non_blocking=non_blocking)
    moved, offset = {}, 0
    for group in groups:
        sizes, dtype = [tensors[position].numel() for position in group], tensors[group[0]].dtype
        flat = arrived[offset : offset + sum(sizes) * dtype.itemsize].view(dtype)
        offset += flat.nbytes
        # Copies, so that each leaf owns its storage and `record_stream` means what it says.
        for position, piece in zip(group, torch.ops.aten.split_with_sizes_copy(flat, sizes)):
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
    host = torch.cat([flat.view(torch.uint8) for flat in flats]).cpu()
    order = [position for group in groups for position in group]
    layout = staging.layout_of([tensors[position] for position in order])
    return dict(zip(order, staging.split_bytes(host.numpy(), layout)))


def into_blocks(
    tensors: list[torch.Tensor],
    positions: list[int],
    allocate: Callable[[int, torch.dtype], torch.Tensor],
) -> list[tuple[list[int], torch.Tensor]]:
    """Copy the tensors at `positions` into one block per dtype: `(its positions, block)`."""
    blocks = []
    for group in by_dtype(tensors, positions):
        members = [tensors[position] for position in group]
        block = allocate(sum(tensor.numel() for tensor in members), members[0].dtype)
        blocks.append((group, staging.join_bytes(members, block)))
    return blocks


def pin(tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """One pinned block per dtype for the small leaves."""
    small = staging.small_positions(tensors, MAX_STAGED_BYTES)
    pinned: dict[int, torch.Tensor] = {}
    for group, block in into_blocks(
        tensors, [i for i in small if not tensors[i].is_pinned()], _host_buffer
    ):
        pinned.update(zip(group, carve(block, [tensors[position].shape for position in group])))
    return pinned


def is_staged(device: torch.device) -> bool:
    """Whether any tensor could gain from staging on its way to `device`."""
    if device.type == "cpu" and torch.cuda.is_initialized():
        return True
    return device.type in STAGED_DEVICE_TYPES


def move_small(
    tensors: list[torch.Tensor], device: torch.device, non_blocking: bool
) -> dict[int, torch.Tensor]:
    """The tensors that could travel together, by position. The caller moves the others."""
    if device.type in STAGED_DEVICE_TYPES:
        return upload(tensors, device, non_blocking)
    return download(tensors) if device.type == "cpu" else {}
