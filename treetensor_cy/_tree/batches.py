"""What trees of tensors and trees of arrays share: tools for batches that torch has no name for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from .._leaves.column import Column
from .._leaves.convert import convert_leaves
from .._leaves.kinds import data_kind, kind_of
from .._leaves.labels import CONSTANT
from .._table.operation import Function, Library
from .._walk import errors, walk
from .._walk.containers import TREE, TensorLike
from .base import Tree, yield_to_keys


def batch_size(tree: Any) -> int:
    """The first dimension, on which all leaves must agree."""
    leaves, structure = walk.flatten(tree)
    shapes = [kind_of(leaf).row_shape(leaf) for leaf in leaves]
    sizes = {i: rows[0] if len(rows) else None for i, rows in enumerate(shapes) if rows is not None}
    found = list(sizes.values())
    if not found:
        raise ValueError("a tree with no tensors has no batch size")
    if found[0] is None or any(size != found[0] for size in found):
        all_paths = structure.paths()
        by_size: dict[int | None, list[errors.Path]] = {}
        for position, size in sizes.items():
            by_size.setdefault(size, []).append(all_paths[position])
        listed = [
            f"{'no dimensions' if size is None else size} at {errors.format_paths(where)}"
            for size, where in by_size.items()
        ]
        raise ValueError(f"the leaves have no common first dimension: {'; '.join(listed)}")
    return found[0]


def same_shapes(left: Any, right: Any) -> bool:
    """Whether one tree can be copied into the other without broadcasting."""

    def shapes(tree: Any) -> dict[errors.Path, Any]:
        leaves, structure = walk.flatten(tree)
        found = [
            [item.shape for item in x] if isinstance(x, TensorLike) else kind_of(x).row_shape(x)  # type: ignore[attr-defined]
            for x in leaves
        ]
        return dict(zip(structure.paths(), found))

    return shapes(left) == shapes(right)


@yield_to_keys
class Batch(Tree):
    """`members.mirrors` fills in the class variables."""

    __slots__ = ()
    _holds_data = True
    _library: ClassVar[Library]
    map: ClassVar[Function]

    @classmethod
    def _family(cls) -> type[Tree]:
        return cls._library.tree

    @classmethod
    def _convert(cls, value: Any) -> Any:
        return convert_leaves(value, cls._library.tree, cls._library.convert)

    def _convert_beside(self, value: Any) -> Any:
        if not any(walk.tag(leaf) > TREE for leaf in walk.leaves_of(value)):  # no lists
            return self._convert(value)
        return convert_leaves(value, self._family(), self._library.convert, walk.leaves_of(self))

    def __bool__(self) -> bool:
        if len(self) == 0:
            return False
        raise RuntimeError("the truth of a tree of tensors is ambiguous; use .all() or .any()")

    batch_size = property(batch_size)

    def minibatches(
        self,
        size: int,
        shuffle: bool = False,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
    ) -> Iterator[Any]:
        """Batches of `size` rows: views in order, or copies if shuffled."""
        if size < 1:
            raise ValueError(f"the size of a minibatch must be at least 1, got {size}")
        rows = batch_size(self)
        starts = range(0, rows - size + 1 if drop_last else rows, size)
        if not shuffle:
            return (self._index(slice(start, start + size)) for start in starts)
        device = "cpu" if generator is None else generator.device
        order = torch.randperm(rows, generator=generator, device=device)
        return (self._index(order[start : start + size]) for start in starts)

    def new_batch(self, rows: int) -> Any:
        """Zeroed storage for `rows` rows like this one. Strings get a Column of None."""
        if rows < 0:
            raise ValueError(f"the number of rows cannot be negative, got {rows}")
        lengths = [tuple(x.shape[:1]) for x in walk.leaves_of(self) if data_kind(x) is not None]

        def blank(leaf: Any) -> Any:
            # A list whose length no tensor shares, such as a chat, gets one cell in each row.
            is_cell = isinstance(leaf, Column) and (len(leaf),) not in lengths
            return (CONSTANT if is_cell else kind_of(leaf)).blank(leaf, (rows,))

        return walk.convert(self, self._family(), blank, None)
