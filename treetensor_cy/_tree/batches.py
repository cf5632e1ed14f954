"""What trees of tensors and trees of arrays share: tools for batches that torch has no name for."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from .._leaves.column import Column, are_rows
from .._leaves.convert import convert_leaves
from .._leaves.kinds import data_kind, kind_of
from .._leaves.labels import data_shapes
from .._table.operation import Function, Library
from .._walk import errors, paths, walk
from .._walk.containers import TREE, TensorLike
from .base import Tree, yield_to_keys

if TYPE_CHECKING:
    from typing_extensions import Self


def batch_size(tree: Any, dim: int = 0) -> int:
    """The first dimension, on which all leaves must agree.

    >>> Tensor({"x": [1, 2], "name": ["a", "b"]}).batch_size
    2
    """
    leaves, structure = walk.flatten(tree)
    # A Column that ends before `dim` is the same all along it.
    shapes = [
        None if isinstance(x, Column) and x.ndim <= dim else kind_of(x).row_shape(x) for x in leaves
    ]
    sizes = {i: x[dim] if len(x) > dim else None for i, x in enumerate(shapes) if x is not None}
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
        which = f"dimension {dim}" if dim else "first dimension"
        raise ValueError(f"the leaves have no common {which}: {'; '.join(listed)}")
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

    if TYPE_CHECKING:

        def map(self, function: Function, *others: Any) -> Self: ...

        @property
        def batch_size(self) -> int: ...

    else:
        batch_size = property(batch_size)

    @classmethod
    def _family(cls) -> type[Batch]:
        return cls._library.tree

    @classmethod
    def _convert(cls, value: Any) -> Any:
        return convert_leaves(value, cls._library.tree, cls._library.convert)

    @classmethod
    def _is_cell(cls, value: Any) -> bool:
        return not isinstance(value, cls._library.data_types)

    def _convert_beside(self, value: Any) -> Any:
        if not any(walk.tag(leaf) > TREE for leaf in walk.leaves_of(value)):  # no lists
            return self._convert(value)
        return convert_leaves(value, self._family(), self._library.convert, walk.leaves_of(self))

    def __bool__(self) -> bool:
        if len(self) == 0:
            return False
        raise RuntimeError("the truth of a tree of tensors is ambiguous; use .all() or .any()")

    def minibatches(
        self,
        size: int,
        shuffle: bool = False,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        dim: int = 0,
    ) -> Iterator[Self]:
        """Batches of `size` rows along `dim`: views in order, or copies if shuffled.

        >>> [part.x.tolist() for part in ttorch.Tensor({"x": [1, 2, 3]}).minibatches(2)]
        [[1, 2], [3]]
        """
        if size < 1:
            raise ValueError(f"the size of a minibatch must be at least 1, got {size}")
        if dim < 0:
            raise ValueError("count dim from the front: the leaves' last dimensions differ")
        rows = batch_size(self, dim)
        parts: Any = (
            slice(start, start + size)
            for start in range(0, rows - size + 1 if drop_last else rows, size)
        )
        if shuffle:
            device = "cpu" if generator is None else generator.device
            order = torch.randperm(rows, generator=generator, device=device)
            parts = (order[part] for part in parts)
        return (self._index((*[slice(None)] * dim, part) if dim else part) for part in parts)

    def new_batch(self, rows: int | Sequence[int], device: Any = None) -> Self:
        """Zeroed storage for so many rows like this one. Strings get a Column of None.

        >>> ttorch.Tensor({"obs": [0.5, 1.0]}).new_batch((8, 4)).obs.shape
        torch.Size([8, 4, 2])
        """
        shape = tuple(map(operator.index, rows if isinstance(rows, Sequence) else [rows]))
        if not shape or min(shape) < 0:
            raise ValueError(f"the number of rows cannot be negative or missing, got {rows}")
        leaves, structure = walk.flatten(self)
        beside, cells = data_shapes(leaves), structure.cells(leaves)
        for position, (path, leaf) in enumerate(zip(structure.paths(), leaves)):
            parent = paths.get(self, path[:-1])
            owner = type(parent) if isinstance(parent, Batch) else self._family()
            is_list = isinstance(leaf, Column) and not are_rows(leaf.shape[:1], beside)
            is_cell = is_list or position in cells
            with errors.at_path(structure, position):
                leaves[position] = owner._blank(path[-1], "" if is_cell else leaf, shape, device)
        return structure.build(leaves, self._family())

    @classmethod
    def _blank(cls, key: Any, row: Any, shape: tuple[int, ...], device: Any) -> Any:
        """Storage for one field."""
        return kind_of(row).blank(row, shape, device)

    def cat_leaves(self, batch_dims: int = 1) -> Any:
        """Each leaf's features, flattened and joined in key order. Strings are left out.

        >>> ttorch.Tensor({"at": [[1, 2], [3, 4]], "speed": [5, 6]}).cat_leaves().tolist()
        [[1, 2, 5], [3, 4, 6]]
        """
        leaves, structure = walk.flatten(self)
        parts: list[Any] = []
        for position, leaf in enumerate(leaves):
            if data_kind(leaf) is None:
                continue
            rows = tuple((parts[0] if parts else leaf).shape[:batch_dims])
            is_dense = not isinstance(leaf, TensorLike)
            if not is_dense or len(rows) != batch_dims or tuple(leaf.shape[:batch_dims]) != rows:
                raise ValueError(
                    f"cat_leaves needs dense leaves that share their first {batch_dims} dimensions;"
                    f" {errors.format_path(structure.path(position))} has {list(leaf.shape)}"
                )
            parts.append(leaf.reshape((*rows, math.prod(leaf.shape[batch_dims:]))))
        if not parts:
            raise ValueError("a tree with no tensors has no leaves to join")
        return np.concatenate(parts, -1) if self._library.is_numpy else torch.cat(parts, -1)
