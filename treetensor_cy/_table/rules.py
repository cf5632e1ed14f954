"""What an operation does to rows: the rules of those that keep or mix them.

A rule reads the call's arguments. It never judges by the shape of a result, since a sorted
tensor has the shape of an unsorted one. `moves.py` has the rules of operations that move rows.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

DIM_NAMES = ("dim", "axis", "dims", "dimension")
KEYWORD_ONLY = 99


class Site(NamedTuple):
    """One leaf in one call."""

    leaf: Any  # has `ndim` and `shape`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: int = 0  # the number of the argument that is the leaf
    result: Any = None  # once there is one
    is_numpy: bool = False

    def argument(self, at: int, names: Sequence[str], default: Any = None) -> Any:
        for name in names:
            if name in self.kwargs:
                return self.kwargs[name]
        return self.args[at] if at < len(self.args) else default

    def operands(self) -> list[Any]:
        """The tensors and arrays among the arguments."""
        values = [*self.args, *(value for key, value in self.kwargs.items() if key != "out")]
        return [value for value in values if hasattr(value, "ndim")]


# Calls the operation on an array of slots in place of the leaf, with the site's other arguments
# or with the given ones. Returns an array, or a tuple of them.
Replay = Callable[..., Any]


class Rule:
    """The base mixes rows, and is the rule of every operation that the table does not know."""

    pairs = False  # other operands line up with the leaf, row by row
    paired: int | None = None  # only this many operands do, if the rest are weights
    merges = False  # it puts one operand's data among another's, so their labels must agree
    keeps_shapes = False  # it is elementwise
    is_order_free = False  # it reads across rows, but each stays in its place whatever their order
    moves = False

    def independent_dims(self, site: Site) -> int:
        """How many leading dimensions it treats as a batch, and leaves in place."""
        return 0

    def keeps(self, rank: int, site: Site) -> bool:
        if site.place != 0 and not self.pairs:
            return False
        if self.is_order_free and site.place == 0:
            return True
        return rank <= self.independent_dims(site)

    def move(self, slots: np.ndarray, sites: list[Site], replay: Replay) -> list[np.ndarray] | None:
        """Where the rows went, for each output; None if they did not all go together."""
        return None


class Mixes(Rule):
    def __init__(self, merges: bool = False) -> None:
        self.merges = merges


class Pooled(Rule):
    """It mixes rows, and gives the same for the same elements in any shape."""


def _unbroadcast_dims(site: Site, most: int, operands: int | None = None) -> int:
    """Of the first `most` dimensions, how many broadcasting leaves as they are."""
    shape, kept = site.leaf.shape, max(0, most)
    for other in site.operands()[:operands]:
        offset = site.leaf.ndim - other.ndim
        if offset < 0:  # new dimensions in front of the rows
            return 0
        for dim in range(offset, kept if other is not site.leaf else 0):
            size = other.shape[dim - offset]
            if size != 1 and size != shape[dim]:  # one row becomes many, or only some are used
                kept = min(kept, dim)
    return kept


class Elementwise(Rule):
    pairs = keeps_shapes = True

    def independent_dims(self, site: Site) -> int:
        return _unbroadcast_dims(site, site.leaf.ndim)


class Unchanged(Rule):
    """It gives each leaf another form, whatever its other arguments, as `to` and `detach` do."""

    keeps_shapes = True

    def independent_dims(self, site: Site) -> int:
        return site.leaf.ndim


class Trusted(Unchanged):
    """A user's function. All that can be checked is that the rows are as many as before."""

    pairs = True


class Trailing(Rule):
    """It works on the last `count` dimensions, as `linear` does on one."""

    def __init__(self, count: int | Callable[[Site], int], paired: int = 0) -> None:
        self.count, self.pairs, self.paired = count, paired > 0, paired

    def independent_dims(self, site: Site) -> int:
        count = self.count if isinstance(self.count, int) else self.count(site)
        return _unbroadcast_dims(site, site.leaf.ndim - count, self.paired)


class Batched(Rule):
    """Its first dimension is the batch, and its second holds channels."""

    def __init__(self, is_order_free: bool = False) -> None:
        self.is_order_free = is_order_free

    def independent_dims(self, site: Site) -> int:
        return 1 if site.leaf.ndim > 1 and not self.is_order_free else 0

    def keeps(self, rank: int, site: Site) -> bool:
        return rank == 1 and super().keeps(rank, site)


class Matmul(Rule):
    pairs = True

    def independent_dims(self, site: Site) -> int:
        batch = site.leaf.ndim - 2
        if any(other.ndim > site.leaf.ndim for other in site.operands()) or batch < 0:
            return 0
        kept = _unbroadcast_dims(site, batch)
        return kept + (kept == batch and site.place == 0)  # the left matrix's rows stay too


class Loss(Rule):
    """It keeps rows only with `reduction="none"`. With `classes`, it sums over dimension 1."""

    pairs = True

    def __init__(self, classes: bool = False) -> None:
        self.classes = classes

    def reduction(self, site: Site) -> Any:
        is_legacy = any(site.kwargs.get(key) is not None for key in ("size_average", "reduce"))
        given = [value for value in site.args if isinstance(value, str)]
        return None if is_legacy else site.kwargs.get("reduction", given[0] if given else "mean")

    def independent_dims(self, site: Site) -> int:
        if self.reduction(site) != "none":
            return 0
        if self.classes:
            return 1 if site.args[0].ndim > 1 and site.place < 2 else 0
        return ELEMENTWISE.independent_dims(site)


def as_dims(given: Any, ndim: int) -> list[int] | None:
    """Non-negative dimensions; None for anything that is not a valid one."""
    dims = []
    for dim in given if isinstance(given, (list, tuple)) else [given]:
        if (
            isinstance(dim, bool)
            or not hasattr(dim, "__index__")
            or hasattr(dim, "ndim")
            and dim.ndim
        ):
            return None
        dim = dim if isinstance(dim, int) else operator.index(dim)
        if not -ndim <= dim < ndim:
            return None
        dims.append(dim % ndim)
    return dims


class Along(Rule):
    """It works along the dimensions in argument `at`; None, the usual default, means all."""

    def __init__(
        self,
        at: int,
        default: Any = None,
        *,
        reduces: bool = False,
        pairs: bool = False,
        merges: bool = False,
        is_order_free: bool = False,
    ) -> None:
        self.at, self.default, self.reduces = at, default, reduces
        self.pairs, self.merges, self.is_order_free = pairs, merges, is_order_free

    def given_dims(self, site: Site) -> Any:
        return site.argument(self.at, DIM_NAMES, self.default)

    def dims(self, site: Site) -> list[int]:
        """All of them, if the argument names none."""
        return as_dims(self.given_dims(site), site.leaf.ndim) or list(range(site.leaf.ndim))

    def independent_dims(self, site: Site) -> int:
        return _unbroadcast_dims(site, min(self.dims(site) or [0]), None if self.pairs else 0)

    def pools(self, site: Site) -> bool:
        """Whether it reduces the elements along its dimensions, in whatever shape they are."""
        return self.reduces and not self.pairs


class Norm(Along):
    """With `of_matrices`, any order but Frobenius's is a matrix norm; else only the nuclear one."""

    def __init__(self, default: Any = None, of_matrices: bool = False) -> None:
        super().__init__(2, default, reduces=True)
        self.of_matrices = of_matrices

    def pools(self, site: Site) -> bool:
        order = site.argument(1, ["ord", "p"])
        return order in (None, "fro") if self.of_matrices else order != "nuc"


class Quantile(Along):
    def independent_dims(self, site: Site) -> int:
        levels = site.argument(1, ["q"])  # several of them make a new first dimension
        several = isinstance(levels, (list, tuple)) or getattr(levels, "ndim", 0) > 0
        return 0 if several else super().independent_dims(site)


MIXES, POOLED = Mixes(), Pooled()
ELEMENTWISE, UNCHANGED, TRUSTED = Elementwise(), Unchanged(), Trusted()
RANDOM = Elementwise()  # and it draws random numbers
