"""A write whose index names a place twice.

torch lets either value win, by the strides, threads and device of each leaf, so a row could get
parts of both. Here the last value takes the place of the others before torch sees them.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch


def parts_of(index: Any) -> tuple[Any, ...]:
    """With each sequence in a tuple as the tensor that torch would make of it."""
    if not isinstance(index, tuple):
        return (index,)
    sequences = (list, tuple, range)
    return tuple(torch.tensor(x, device="cpu") if isinstance(x, sequences) else x for x in index)


def _may_repeat(parts: tuple[Any, ...]) -> bool:
    arrays = [np.from_dlpack(x) for x in parts if isinstance(x, torch.Tensor)]
    arrays = [x for x in arrays if x.dtype.kind == "i"]
    if all(x.size < 2 for x in arrays):
        return False
    if any(x.min() < 0 <= x.max() for x in arrays if x.size):
        return True
    places = np.stack([x.ravel() for x in np.broadcast_arrays(*arrays)])
    places = places[:, np.lexsort(places)]
    return bool((places[:, 1:] == places[:, :-1]).all(0).any())


def last_writers(leading: tuple[int, ...], index: tuple[Any, ...]) -> torch.Tensor | None:
    """For each chosen place, the last choice of it; None if all differ. The index is on the CPU."""
    if not _may_repeat(index):
        return None
    places = torch.arange(math.prod(leading), device="cpu").view(leading)[index].flatten()
    distinct, which = places.unique(return_inverse=True)
    if len(distinct) == len(places):
        return None
    order = torch.arange(len(places), device="cpu")
    return order.new_zeros(len(distinct)).scatter_reduce_(0, which, order, "amax")[which]


def with_last_values(value: torch.Tensor, shape: tuple[int, ...], last: torch.Tensor) -> Any:
    """A copy of `value` with the selected `shape`. Its gradient stays what torch would give."""
    copy = value.expand(shape).clone(memory_format=torch.contiguous_format)
    rows = copy.detach().view(len(last), -1)
    rows.copy_(rows[last])
    return copy
