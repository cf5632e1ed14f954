"""Trees in and out of a DataLoader."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.utils.data

from .._tree.batches import batch_size
from .._tree.rows import Rows
from .._tree.tensor import Tensor
from .._tree.union import stack
from .._walk import paths, walk
from .._walk.containers import Fields, TensorLike
from .._walk.errors import Path
from .._walk.specs import tree_leaves


class Dataset(torch.utils.data.Dataset):
    """The rows of a tree, as a dataset. A batch of them is one gather."""

    def __init__(self, tree: Any) -> None:
        if not walk.is_tree(tree):
            raise TypeError(f"a Dataset needs a tree, got {type(tree).__name__}")
        self.tree = tree if isinstance(tree, Tensor) else Tensor(tree)
        batch_size(self.tree)  # the leaves must agree on it

    def __len__(self) -> int:
        return batch_size(self.tree)

    def __getitem__(self, index: Any) -> Any:
        return Tensor._index(self.tree, index)

    def __getitems__(self, indices: Sequence[Any]) -> Rows:
        return Rows(self.tree, [int(index) for index in indices])


def collate(samples: Sequence[Any], ragged: Any = False) -> Any:
    """Stack dicts or trees into one tree: a `collate_fn` that stands in for `default_collate`.

    Arrays and numbers become tensors, Python's floats float64, and strings or lists of objects a
    Column. Tuples are split into their fields. `ragged` is as for `stack`.
    """
    if isinstance(samples, Rows):
        return samples.source[samples.indices]
    samples = list(samples)
    if not samples:
        raise ValueError("cannot collate no samples")
    are_trees = {*map(type, samples)} == {dict} or all(map(walk.is_tree, samples))
    named = paths.named_by(ragged)
    if tuple in map(type, walk.leaves_of(samples[0])):
        # Samples are matched against the first, so its tuples decide what is a node.
        samples[0] = _with_tuples_as_nodes(samples[0], (), named)
    if are_trees:
        return stack(samples, _collating=True, ragged=ragged)
    ragged = [("sample", *path) for path in named] or ragged
    batch = stack([{"sample": x} for x in samples], _collating=True, ragged=ragged)["sample"]
    if torch.utils.data.get_worker_info() is not None:
        _share_loose_tensors(batch)
    return batch


def _with_tuples_as_nodes(sample: Any, path: Path, ragged: list[Path]) -> Any:
    """But for those that are named as ragged, which are sequences."""
    leaves, structure = walk.flatten(sample)
    for position, inner in enumerate(structure.paths()):
        where = (*path, *inner)
        if type(leaves[position]) is tuple and not any(where[: len(p)] == p for p in ragged):
            parts = enumerate(leaves[position])
            leaves[position] = Fields(
                _with_tuples_as_nodes(x, (*where, i), ragged) for i, x in parts
            )
    return structure.build(leaves, dict)


def _share_loose_tensors(batch: Any) -> None:
    """Now, while running out of shared memory can still be reported. Trees see to their own."""
    for leaf in tree_leaves(batch, walk.is_tree):
        if isinstance(leaf, (torch.Tensor, TensorLike)):
            leaf.share_memory_()  # type: ignore[union-attr]


def collate_trees(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    return collate(batch)
