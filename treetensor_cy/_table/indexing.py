"""The rule of `leaf[index]`, under torch's or numpy's rules for indices."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .moves import Move, Outputs, padded, without_last
from .rules import Replay, Site

EVERYTHING = slice(None)
SEQUENCES = (list, tuple, range)


def _is_integer(part: Any) -> bool:
    if isinstance(part, (torch.Tensor, np.ndarray)):
        return part.ndim == 0 and not _is_mask(part)
    return isinstance(part, (int, np.integer)) and not isinstance(part, bool)


def _is_mask(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return part.dtype in (torch.bool, torch.uint8)
    return isinstance(part, (bool, np.bool_)) or isinstance(part, np.ndarray) and part.dtype == bool


def _dims_used(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return getattr(part, "ndim", 0) if _is_mask(part) else 1


def is_everything(part: Any) -> bool:
    return (
        isinstance(part, slice) and part.start is None and part.stop is None and part.step is None
    )


def parts_of(index: Any, ndim: int) -> list[Any]:
    """One part per entry, with lists as arrays and `...` written out."""
    parts = [
        np.asarray(part, None if len(part) else np.int64) if isinstance(part, SEQUENCES) else part
        for part in (index if isinstance(index, tuple) else (index,))
    ]
    missing = [EVERYTHING] * (ndim - sum([_dims_used(part) for part in parts]))
    return [each for part in parts for each in (missing if part is Ellipsis else [part])]


def dims_used_by(index: Any) -> int | None:
    """How many leading dimensions an index consumes; None if that depends on the leaf."""
    given = index if isinstance(index, tuple) else (index,)
    if any(part is Ellipsis or isinstance(part, SEQUENCES) for part in given):
        return None
    return sum([_dims_used(part) for part in given])


def split_index(index: Any, rank: int, ndim: int) -> tuple[list[Any], list[Any]]:
    """The parts that choose among the first `rank` dimensions, and those for the features."""
    head: list[Any] = []
    tail: list[Any] = []
    used = 0
    for whole in parts_of(index, ndim):
        spans_both = used < rank < used + _dims_used(whole)
        for part in _nonzero(whole) if spans_both else [whole]:
            (head if used < rank else tail).append(part)
            used += _dims_used(part)
    return head, tail


def _nonzero(mask: Any) -> list[Any]:
    return list(mask.nonzero(as_tuple=True) if isinstance(mask, torch.Tensor) else mask.nonzero())


def _is_advanced(part: Any) -> bool:
    return not (part is None or isinstance(part, slice) or _is_integer(part))


def _features_stay_behind(head: list[Any], tail: list[Any], is_numpy: bool) -> bool:
    """Advanced indices put their dimensions first if a slice parts them, and else in place."""
    parts = [*head, *tail]
    if not any(_is_advanced(part) for part in parts):
        return True
    # numpy counts an integer among them, where torch applies it first.
    parts = [part for part in parts if is_numpy or not _is_integer(part)]
    marks = [_is_advanced(part) or _is_integer(part) for part in parts]
    in_tail = sum([_is_advanced(part) or (is_numpy and _is_integer(part)) for part in tail])
    first = marks.index(True)
    return in_tail == 0 or (in_tail == sum(marks) and all(marks[first : first + in_tail]))


def _on_one_feature(part: Any) -> list[Any]:
    """Parts that give the same dimensions, where each feature dimension has length 1."""
    if part is None or _dims_used(part) == 0:
        return [part]
    if not _is_advanced(part):
        return [EVERYTHING if isinstance(part, slice) else 0]
    return [
        np.zeros(each.shape, np.int64) for each in (_nonzero(part) if _is_mask(part) else [part])
    ]


class Indexing(Move):
    def independent_dims(self, site: Site) -> int:
        parts = parts_of(site.args[1], site.leaf.ndim)
        chosen = [at for at, part in enumerate(parts) if not is_everything(part)]
        if not chosen:
            return site.leaf.ndim
        return chosen[0] if _features_stay_behind([], parts, site.is_numpy) else 0

    def move_one(self, slots: np.ndarray, site: Site, replay: Replay) -> Outputs:
        head, tail = split_index(site.args[1], slots.ndim, site.leaf.ndim)
        if _features_stay_behind(head, tail, site.is_numpy):
            return [replay(site, slots, tuple(head))]
        index = (*head, *[each for part in tail for each in _on_one_feature(part)])
        moved = replay(site, padded(slots, site.leaf.ndim), index)
        unnamed = site.leaf.ndim - slots.ndim - sum([_dims_used(part) for part in tail])
        sliced = sum([part is None or isinstance(part, slice) for part in tail])
        rows = without_last(moved, unnamed + sliced)
        return None if rows is None else [rows]

    def takes_whole_rows(self, rank: int, site: Site) -> bool:
        _, tail = split_index(site.args[1], rank, site.leaf.ndim)
        sizes = site.leaf.shape[rank:]
        for part, size in zip([part for part in tail if part is not None], sizes):
            if not (range(size)[part] == range(size) if isinstance(part, slice) else size == 1):
                return False
        return True


INDEXING = Indexing()
