"""A large tensor in blocks. On the CPU torch casts all of a tensor before it reduces it."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from .._walk import walk

BLOCK_NUMEL = 1 << 17


def is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def is_differentiated(tensor: torch.Tensor) -> bool:
    records = tensor.requires_grad and torch.is_grad_enabled()
    return records or torch._C._are_functorch_transforms_active()


def is_large(tensor: torch.Tensor) -> bool:
    return tensor.numel() > BLOCK_NUMEL and tensor.is_cpu and is_ordinary(tensor)


def split(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that cover the tensor."""
    if not is_large(tensor):
        yield tensor
    elif tensor.shape[0] == 1:
        yield from split(tensor.squeeze(0))
    else:
        # In two rounds, so that few views of a huge tensor exist at once.
        rows = max(1, BLOCK_NUMEL * tensor.shape[0] // tensor.numel(), tensor.shape[0] // 128)
        for part in tensor.split(rows):
            yield from split(part)


def cast(
    tensor: torch.Tensor, dtype: torch.dtype, by_way_of: torch.dtype | None = None
) -> Iterator[torch.Tensor]:
    """Parts that cover the tensor, each cheap to reduce as `dtype`. Use one before the next.

    Blocks are cast into one scratch buffer: with a new one for each, the small results that lie
    between them would keep the allocator from ever reusing one.
    """
    steps = [step for step in (by_way_of, dtype) if step is not None]
    if all(step == tensor.dtype for step in steps):
        yield tensor
    elif not is_large(tensor) or is_differentiated(tensor) or walk.is_traced():
        for block in split(tensor):
            yield block if by_way_of is None else block.to(by_way_of)
    else:
        scratch = [tensor.new_empty(BLOCK_NUMEL, dtype=step) for step in steps]
        for block in split(tensor):
            for buffer in scratch:
                block = buffer[: block.numel()].view(block.shape).copy_(block)
            yield block
