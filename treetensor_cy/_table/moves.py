"""The rules of operations that move whole rows. Each works on a Column's slots alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .rules import DIM_NAMES, Along, Replay, Rule, Site, as_dims

Outputs = list[np.ndarray] | None


def padded(slots: np.ndarray, ndim: int) -> np.ndarray:
    return slots.reshape(slots.shape + (1,) * (ndim - slots.ndim))


def widened(slots: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Each slot repeated along the further dimensions of `shape`, at no cost in memory."""
    if len(shape) <= slots.ndim:
        return slots
    strides = slots.strides + (0,) * (len(shape) - slots.ndim)
    return np.lib.stride_tricks.as_strided(slots, tuple(shape), strides)


def without_last(moved: np.ndarray, count: int) -> np.ndarray | None:
    """Drops the dimensions of length 1 that stood in for the features."""
    rank = moved.ndim - count
    if rank < 0 or any(size != 1 for size in moved.shape[rank:]):
        return None
    return moved.reshape(moved.shape[:rank])


def as_outputs(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def agree(left: Outputs, right: Outputs) -> bool:
    if left is None or right is None or len(left) != len(right):
        return False
    return all(a is b or np.array_equal(a, b) for a, b in zip(left, right))


class Move(Rule):
    moves = True

    def move_one(self, slots: np.ndarray, site: Site, replay: Replay) -> Outputs:
        raise NotImplementedError

    def move(self, slots: np.ndarray, sites: list[Site], replay: Replay) -> Outputs:
        found = [
            [slots] * len(as_outputs(site.result))
            if self.keeps(slots.ndim, site)
            else self.move_one(slots, site, replay)
            for site in sites
        ]
        return found[0] if all(agree(found[0], other) for other in found) else None


class MoveAlong(Move, Along):
    """It moves slices along its dimensions. If it is `separable`, along each on its own."""

    def __init__(
        self, at: int, default: Any = None, *, separable: bool = False, pairs: bool = False
    ) -> None:
        Along.__init__(self, at, default, pairs=pairs)
        self.separable = separable

    def reach(self, site: Site) -> int:
        """How many dimensions of the leaf decide where a row goes."""
        return 0 if self.separable else max(self.dims(site)) + 1

    def move_one(self, slots: np.ndarray, site: Site, replay: Replay) -> Outputs:
        slots = widened(slots, site.leaf.shape[: self.reach(site)])
        moved = as_outputs(replay(site, padded(slots, site.leaf.ndim)))
        rows = [without_last(output, site.leaf.ndim - slots.ndim) for output in moved]
        return None if any(output is None for output in rows) else rows  # type: ignore[return-value]


class MoveDims(MoveAlong):
    """Its dimensions are `find(site)`, not one argument."""

    def __init__(self, find: Callable[[Site], Any], separable: bool = False) -> None:
        super().__init__(0, separable=separable)
        self.find = find

    def given_dims(self, site: Site) -> Any:
        return self.find(site)


class Roll(MoveAlong):
    def reach(self, site: Site) -> int:
        return 0 if self.given_dims(site) not in (None, (), []) else site.leaf.ndim  # or flattened


class Unsqueeze(MoveAlong):
    def dims(self, site: Site) -> list[int]:
        given = self.given_dims(site)
        added = len(given) if isinstance(given, (list, tuple)) else 1
        return as_dims(given, site.leaf.ndim + added) or [0]

    def reach(self, site: Site) -> int:
        return 0 if len(self.dims(site)) == 1 else site.leaf.ndim


class Squeeze(MoveAlong):
    def given_dims(self, site: Site) -> Any:
        return site.args[1:] if len(site.args) > 2 else super().given_dims(site)

    def move_one(self, slots: np.ndarray, site: Site, replay: Replay) -> Outputs:
        dims = self.dims(site)
        return [slots.reshape([n for d, n in enumerate(slots.shape) if n != 1 or d not in dims])]


class Gather(MoveAlong):
    """An index for each element: the rows stay whole only if it is the same all along each."""

    def move_one(self, slots: np.ndarray, site: Site, replay: Replay) -> Outputs:
        moved = replay(site, widened(slots, site.leaf.shape))
        if moved.ndim != site.leaf.ndim:  # it was flattened
            return [moved]
        if 0 in moved.shape[slots.ndim :]:
            return None
        first = moved[(..., *[0] * (moved.ndim - slots.ndim))]
        return [first.copy()] if (moved == padded(first, moved.ndim)).all() else None


class Permute(Move):
    """`order(site)` gives the leaf's dimensions in the order of the result's."""

    def __init__(self, order: Callable[[Site], list[int]]) -> None:
        self.order = order

    def independent_dims(self, site: Site) -> int:
        order = self.order(site)
        return [*[at for at, dim in enumerate(order) if at != dim], len(order)][0]

    def move_one(self, slots: np.ndarray, site: Site, replay: Replay) -> Outputs:
        order, rank = self.order(site), slots.ndim
        while rank < len(order) and max(order[:rank]) >= rank:
            rank += 1
        return [widened(slots, site.leaf.shape[:rank]).transpose(order[:rank])]


def swapped(site: Site) -> list[int]:
    given = [site.argument(1, ["dim0", "axis0"]), site.argument(2, ["dim1"])]
    named = [site.kwargs[key] for key in ("axis1", "axis2") if key in site.kwargs]
    dims = [dim for dim in given if dim is not None] + named
    return _swapping(as_dims(dims, site.leaf.ndim) or [0, 0], site.leaf.ndim)


def last_two_swapped(site: Site) -> list[int]:
    return _swapping(as_dims([-2, -1], site.leaf.ndim) or [0, 0], site.leaf.ndim)


def _swapping(pair: list[int], ndim: int) -> list[int]:
    return [
        pair[1] if dim == pair[0] else pair[0] if dim == pair[1] else dim for dim in range(ndim)
    ]


def listed_or_reversed(site: Site) -> list[int]:
    given = site.args[1:] if len(site.args) > 2 else site.argument(1, ["dims", "axes"])
    return as_dims(given, site.leaf.ndim) or list(range(site.leaf.ndim))[::-1]


def moved_dims(site: Site) -> list[int]:
    sources = as_dims(site.argument(1, ["source"]), site.leaf.ndim) or []
    places = as_dims(site.argument(2, ["destination"]), site.leaf.ndim) or []
    order = [dim for dim in range(site.leaf.ndim) if dim not in sources]
    for place, source in sorted(zip(places, sources)):
        order.insert(place, source)
    return order


class Reshape(Move):
    """It keeps the elements in row-major order, so the new shape says where each row went."""

    def move(self, slots: np.ndarray, sites: list[Site], replay: Replay) -> Outputs:
        first = sites[0]
        orders = [x for x in (*first.args, *first.kwargs.values()) if isinstance(x, str)]
        ranks = [_rank_of_rows(slots, site) for site in sites]
        if None in ranks or any(order != "C" for order in orders):  # numpy has other orders
            return None
        shape = tuple(first.result.shape[: min(ranks)])  # type: ignore[type-var]
        repeats = math.prod(shape) // max(1, slots.size)
        return [(slots if repeats <= 1 else slots.repeat(repeats)).reshape(shape)]


def _rank_of_rows(slots: np.ndarray, site: Site) -> int | None:
    """How many of the result's dimensions count rows, or equal parts of rows."""
    shape, features = tuple(site.result.shape), tuple(site.leaf.shape[slots.ndim :])
    counts = [math.prod(shape[:rank]) for rank in range(len(shape) + 1)]
    exact = [rank for rank, count in enumerate(counts) if count == slots.size]
    # A dimension of length 1 could belong to either side.
    for rank in exact:
        if shape[rank:] == features:
            return rank
    if exact:
        return min(exact, key=lambda rank: abs(rank - slots.ndim))
    parts = (rank for rank, n in enumerate(counts) if slots.size and n and n % slots.size == 0)
    return next(parts, None)


class Tile(Move):
    """It repeats the whole leaf, and may put new dimensions in front."""

    def move_one(self, slots: np.ndarray, site: Site, replay: Replay) -> Outputs:
        added = site.result.ndim - site.leaf.ndim
        before = (1,) * added + slots.shape
        times = [after // max(1, size) for after, size in zip(site.result.shape, before)]
        return [slots if not added and set(times) <= {1} else np.tile(slots, times)]


class Joins(Rule):
    """`how(ndim)` gives whether it stacks leaves of that rank, and along which dimension."""

    def __init__(self, how: Callable[[int, Any], tuple[bool, Any] | None]) -> None:
        self.how = how

    def along(self, ndim: int, site: Site) -> tuple[bool, int] | None:
        found = self.how(ndim, site.argument(1, DIM_NAMES, 0))
        dims = found and as_dims(found[1], ndim + found[0])
        return (found[0], dims[0]) if found and dims else None
