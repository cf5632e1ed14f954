"""DTensor leaves, without importing `torch.distributed.tensor`, which is slow to load."""

from __future__ import annotations

from typing import Any

import torch


def is_sharded(leaf: Any) -> bool:
    return hasattr(type(leaf), "full_tensor") and isinstance(leaf, torch.Tensor)


def whole(leaf: Any) -> torch.Tensor:
    return leaf.full_tensor() if is_sharded(leaf) else leaf


def collect(scalars: list[Any]) -> list[torch.Tensor]:
    """The scalars as plain tensors, in one collective for all that are placed alike."""
    groups: dict[Any, list[int]] = {}
    for number, scalar in enumerate(scalars):
        if is_sharded(scalar):
            key = scalar.device_mesh, scalar.placements, scalar.dtype
            groups.setdefault(key, []).append(number)
    scalars = list(scalars)
    for numbers in groups.values():
        # Not `stack`, whose backward fails for DTensor scalars on torch 2.9.
        values = whole(torch.cat([scalars[number].unsqueeze(0) for number in numbers]))
        for number, value in zip(numbers, values):
            scalars[number] = value
    return scalars


def replicated_like(leaves: list[Any], result: torch.Tensor) -> torch.Tensor:
    """A DTensor if all the leaves lie on one mesh, as torch would give; else the plain tensor."""
    if not all(is_sharded(leaf) and leaf.device_mesh == leaves[0].device_mesh for leaf in leaves):
        return result
    return type(leaves[0]).from_local(result, leaves[0].device_mesh, run_check=False)
