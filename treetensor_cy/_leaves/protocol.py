"""What a kind of leaf can do.

*Data* (tensors, arrays, ragged tensors) is what torch or numpy is called on, which also moves and
joins it. A *label* (a Column, a constant) stands beside the data, and follows it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

if TYPE_CHECKING:
    from .rows import RowChange

Commit = Callable[[], Any]


class Facts(NamedTuple):
    shape: tuple[int, ...] | None
    dtype: str
    device: str = "-"
    nbytes: int = 0


class Replacement(NamedTuple):
    """A write that puts another leaf in the tree, since this one cannot hold the value."""

    leaf: Any


class LeafKind:
    name: str  # in stored files
    types: tuple[type, ...]
    file_version = 1  # the first that has it

    def describe(self, leaf: Any) -> Facts:
        raise NotImplementedError

    def row_shape(self, leaf: Any) -> Sequence[int] | None:
        """The dimensions that could count rows; None if it is the same for all rows."""
        return leaf.shape

    def blank(self, row: Any, shape: tuple[int, ...], device: Any) -> Any:
        """Storage for `shape` rows like this one; on its device if `device` is None."""
        raise NotImplementedError

    def plan_write(
        self, leaf: Any, index: Any, value: Any, change: RowChange
    ) -> Commit | Replacement | None:
        """Check `leaf[index] = value`, and return what makes the write, which must not fail."""
        raise NotImplementedError

    def encode(self, leaf: Any, store: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
        """The leaf as JSON. `store` puts a tensor in the file, and gives its JSON."""
        raise NotImplementedError

    def decode(self, node: dict[str, Any], read: Callable[[Any], torch.Tensor]) -> Any:
        """The inverse of `encode`. It raises on a damaged node."""
        raise NotImplementedError


class DataKind(LeafKind):
    def elements(self, leaf: Any) -> Any:
        """One tensor or array with all of the leaf's elements, in any arrangement."""
        return leaf

    def memory(self, leaf: Any) -> Any:
        """The tensor or array that a write to the leaf changes."""
        return leaf

    def count(self, leaf: Any) -> int:
        return leaf.numel()

    def shares_memory(self, leaf: Any, other: Any) -> bool:
        raise NotImplementedError

    def is_view(self, leaf: Any) -> bool:
        """Whether a write to it may also reach the leaf of another tree."""
        raise NotImplementedError

    def identity(self, leaf: Any) -> Any:
        """Equal for one leaf, or for equal views of one memory."""
        return id(leaf)


class LabelKind(LeafKind):
    def follow(self, leaf: Any, change: RowChange) -> Any:
        """The label of the operation's result, or a `PerOutput`. Raises if it cannot follow."""
        raise NotImplementedError

    def check_stays(self, leaf: Any, change: RowChange) -> None:
        """Before a write in place: raise unless the rows stay where they are."""

    def join(self, leaves: list[Any], change: RowChange) -> Any:
        """The label after a `stack` or `cat`."""
        raise NotImplementedError

    def choose(self, leaves: list[Any], masks: list[Any], change: RowChange) -> Any:
        """The label after `where` has picked between two leaves by each data leaf's mask."""
        raise NotImplementedError


def plain_value(value: Any) -> Any:
    """For `encode`: the value if JSON can hold it."""
    is_scalar = isinstance(value, (np.number, np.bool_, np.str_))
    # To numpy a duration is an integer, but without its unit it would mean something else.
    value = value.item() if is_scalar and not isinstance(value, np.timedelta64) else value
    if type(value) is list:
        return [plain_value(item) for item in value]
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: plain_value(item) for key, item in value.items()}
    if type(value) is dict:
        raise TypeError("cannot store a dict with a key that is no string; use torch.save")
    if value is None or type(value) in (str, bool, int, float):
        return value
    raise TypeError(f"cannot store an object of type {type(value).__name__}; use torch.save")
