"""Where the items of a ragged batch lie in its one buffer."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from ..._kernels import rows
from ..._kernels.segments import join_integer_lists
from ..._walk import walk
from ..convert import to_leaf


class RaggedLayout:
    """Item `i` has the shape `(*sizes[i], *tail)`, and is rows `offsets[i]:offsets[i + 1]` of a
    buffer of shape `(rows, *tail)`. Never changed, so results share it.
    """

    def __init__(self, sizes: np.ndarray) -> None:
        self.sizes = sizes
        self.count, self.rank = sizes.shape
        self.lengths = sizes[:, 0] if self.rank == 1 else sizes.prod(axis=1)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        offsets = np.zeros(self.count + 1, np.int64)
        np.add.accumulate(self.lengths, out=offsets[1:])
        return offsets

    @functools.cached_property
    def padded(self) -> tuple[int, ...]:
        return self.count, *self.sizes.max(axis=0, initial=0).tolist()

    def mask(self, width: int, on_left: bool = False) -> np.ndarray:
        """Over the padded tensor, whose first ragged dimension is `width` long."""
        if self.rank == 0:
            return np.ones(self.count, bool)
        kind = np.int16 if width < 2**15 else np.int64  # narrow numbers compare sooner
        places = np.arange(width, dtype=kind)[:: -1 if on_left else 1].copy()
        mask = places < self.sizes[:, :1].astype(kind)
        for dim in range(1, self.rank):
            inside = np.arange(self.padded[1 + dim]) < self.sizes[:, dim, None]
            mask = mask[..., None] & np.expand_dims(inside, tuple(range(1, 1 + dim)))
        return mask

    def same_as(self, other: RaggedLayout) -> bool:
        return self is other or (
            self.sizes.shape == other.sizes.shape and self.sizes.tobytes() == other.sizes.tobytes()
        )

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """Each buffer row's item."""
        return np.repeat(np.arange(self.count), self.lengths)

    @functools.cached_property
    def positions(self) -> np.ndarray:
        """Each buffer row's place within its item."""
        return self.rows_from(np.zeros(self.count, np.int64))

    def rows_from(self, starts: np.ndarray) -> np.ndarray:
        """Each row's place in a buffer where the items begin at `starts`."""
        return np.repeat(starts - self.offsets[:-1], self.lengths) + np.arange(self.offsets[-1])

    def coordinates(self) -> list[np.ndarray]:
        """Each buffer row's index in the padded tensor, by dimension."""
        rest, found = self.positions, []
        for dim in range(self.rank - 1, 0, -1):
            rest, place = np.divmod(rest, self.sizes[self.owners, dim])
            found.append(place)
        return [self.owners, rest, *found[::-1]][: 1 + self.rank]


def with_lengths(lengths: Any) -> RaggedLayout:
    return RaggedLayout(np.array(lengths, dtype=np.int64)[:, None])


def like_the_others(item: torch.Tensor, other: Any) -> torch.Tensor:
    """An empty list says nothing about its dtype or rank, though torch makes it floating."""
    if item.shape == (0,) and other.ndim > 1:
        item = item.view(0, *other.shape[1:])
    return item if item.numel() else item.to(other.dtype)


def join_items(items: list[Any]) -> tuple[torch.Tensor, RaggedLayout]:
    """The dimensions up to the last that differs are ragged; at least the first is."""
    if not items:
        raise ValueError("a NestedTensor needs at least one tensor")
    joined = None if walk.is_traced() else rows.cat_items(items) or join_integer_lists(items)
    if joined is not None:
        return joined[0], with_lengths(joined[1])
    items = [item if type(item) is torch.Tensor else to_leaf(item) for item in items]
    for number, item in enumerate(items):
        if not isinstance(item, torch.Tensor):
            raise TypeError(f"item {number} is not a tensor, an array or a list of numbers")
    filled = next((item for item in items if item.numel()), items[0])
    items = [like_the_others(item, filled) for item in items]
    shapes = [item.shape for item in items]
    if len(set(map(len, shapes))) > 1:
        odd = next(i for i, shape in enumerate(shapes) if len(shape) != len(shapes[0]))
        raise ValueError(
            f"item {odd} has {len(shapes[odd])} dimensions, item 0 has {len(shapes[0])}"
        )
    if not shapes[0]:
        return torch.stack(items), RaggedLayout(np.empty((len(items), 0), dtype=np.int64))
    by_dim = list(zip(*shapes))
    rank = 1 + max((dim for dim, sizes in enumerate(by_dim) if len(set(sizes)) > 1), default=0)
    layout = RaggedLayout(np.array(by_dim[:rank], dtype=np.int64).T)
    return torch.cat([item.flatten(0, rank - 1) for item in items]), layout


def from_mask(mask: np.ndarray) -> RaggedLayout:
    """For a mask that selects a block from each item."""
    dims = range(1, mask.ndim)
    sizes = [mask.any(axis=tuple(d for d in dims if d != dim)).sum(axis=1) for dim in dims]
    layout = RaggedLayout(np.stack(sizes, axis=1).astype(np.int64))
    wrong = np.flatnonzero(layout.lengths != mask.sum(axis=tuple(dims)))
    if wrong.size:
        raise ValueError(f"the mask of item {wrong[0]} does not select a rectangular block")
    return layout
