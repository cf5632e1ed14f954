"""The kinds of leaf. A new kind is a subclass of `DataKind` or `LabelKind`, and an entry here."""

from __future__ import annotations

from typing import Any

from .array import ARRAY
from .constant import WRAPPED_CONSTANT
from .dense import DENSE
from .labels import COLUMN, CONSTANT
from .protocol import DataKind, LabelKind, LeafKind
from .ragged.kind import RAGGED

# The last takes any object.
KINDS: tuple[LeafKind, ...] = (DENSE, COLUMN, RAGGED, ARRAY, WRAPPED_CONSTANT, CONSTANT)


def kind_of(leaf: Any) -> LeafKind:
    for kind in KINDS:
        if isinstance(leaf, kind.types):
            return kind
    raise AssertionError("a constant can be any object")


def data_kind(leaf: Any) -> DataKind | None:
    kind = kind_of(leaf)
    return kind if isinstance(kind, DataKind) else None


def label_kind(leaves: list[Any]) -> LabelKind:
    """The kind that can hold all these labels: a constant fits into any other."""
    kinds = [kind_of(leaf) for leaf in {type(leaf): leaf for leaf in leaves}.values()]
    for kind in (WRAPPED_CONSTANT, *kinds):
        if kind in kinds and isinstance(kind, LabelKind) and kind is not CONSTANT:
            return kind
    return CONSTANT


def identity(leaf: Any) -> Any:
    kind = data_kind(leaf)
    return id(leaf) if kind is None else kind.identity(leaf)
