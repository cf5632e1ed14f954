"""Trees in and out of a DataLoader."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, overload

import torch.utils.data
from typing_extensions import TypeVar

from .._tree.batches import Batch, batch_size
from .._tree.rows import Rows
from .._tree.schema.schema import Schema
from .._tree.schema.stacking import Plan
from .._tree.tensor import Tensor
from .._tree.union import stack
from .._walk import errors, paths, walk
from .._walk.containers import Fields, TensorLike
from .._walk.errors import Path
from .._walk.paths import Keys
from .._walk.specs import tree_leaves

_S = TypeVar("_S", bound=Schema)
_T = TypeVar("_T", bound=Tensor, default=Tensor)


class Dataset(torch.utils.data.Dataset[_T]):
    """The rows of a tree, as a dataset. A batch of them is one gather.

    >>> loader = torch.utils.data.DataLoader(Dataset({"x": [1, 2, 3]}), 2, collate_fn=collate)
    >>> [batch.x for batch in loader]
    [tensor([1, 2]), tensor([3])]
    """

    def __init__(self, tree: _T | Mapping[str, Any]) -> None:
        if not walk.is_tree(tree):
            raise TypeError(f"a Dataset needs a tree, got {type(tree).__name__}")
        self.tree = tree if isinstance(tree, Tensor) else Tensor(tree)
        batch_size(self.tree)  # the leaves must agree on it

    def __len__(self) -> int:
        return batch_size(self.tree)

    def __getitem__(self, index: Any) -> _T:
        return Tensor._index(self.tree, index)

    def __getitems__(self, indices: Sequence[Any]) -> Rows:
        return Rows(self.tree, [int(index) for index in indices])


@overload
def collate(samples: Sequence[Any], ragged: Keys = False, *, schema: type[_S]) -> _S: ...
@overload
def collate(samples: Sequence[_T], ragged: Keys = False) -> _T: ...
@overload
def collate(samples: Sequence[Mapping[str, Any]], ragged: Keys = False) -> Tensor: ...
@overload
def collate(samples: Sequence[Any], ragged: Keys = False) -> Any: ...
def collate(samples: Sequence[Any], ragged: Keys = False, *, schema: Any = None) -> Any:
    """Stack dicts or trees into one tree: a `collate_fn` that stands in for `default_collate`.

    Arrays and numbers become tensors, Python's floats float64, and strings or lists of objects a
    Column. Tuples are split into their fields. `ragged` is as for `stack`. With a `schema`, its
    annotations decide each field's kind.

    >>> batch = collate([{"ids": [1, 2], "src": "web"}, {"ids": [3], "src": "book"}], ["ids"])
    >>> batch.ids.lengths, batch.src
    (tensor([2, 1]), Column(['web', 'book']))
    """
    if isinstance(samples, Rows):
        batch = samples.source[samples.indices]
        return batch if schema is None else schema.from_dict(batch)
    samples = list(samples)
    if not samples:
        raise ValueError("cannot collate no samples")
    if schema is not None or isinstance(samples[0], Schema):
        plan = Plan(samples[0], schema)
        batch = plan.stack(collate, samples, ragged, plan.columns)
        return batch if schema is None else schema.from_dict(batch)
    if isinstance(samples[0], Tensor) or tuple not in map(type, walk.leaves_of(samples[0])):
        return _stack_samples(samples, ragged)
    # Samples are matched against the first, so its tuples decide what is a node.
    samples[0] = _with_tuples_as_nodes(samples[0], (), paths.named_by(ragged))
    try:
        return _stack_samples(samples, ragged)
    except KeyError as error:
        errors.extend_message(error, "a tuple is split into fields, unless ragged=[...] names it")
        raise


def _stack_samples(samples: list[Any], ragged: Keys) -> Any:
    if {*map(type, samples)} == {dict} or all(map(walk.is_tree, samples)):
        return stack(samples, _collating=True, ragged=ragged)
    ragged = [("sample", *path) for path in paths.named_by(ragged)] or ragged
    batch = stack([{"sample": x} for x in samples], _collating=True, ragged=ragged)["sample"]
    if torch.utils.data.get_worker_info() is not None:
        _share_loose_tensors(batch)
    return batch


def _with_tuples_as_nodes(sample: Any, path: Path, ragged: list[Path]) -> Any:
    """But for those that are named as ragged, which are sequences, and for a row's cells."""
    if isinstance(sample, Batch) or any(path[: len(named)] == named for named in ragged):
        return sample
    parts = paths.parts_of(sample) if type(sample) is tuple or walk.has_nodes(sample) else None
    if parts is None:
        return sample
    parts = {key: _with_tuples_as_nodes(x, (*path, key), ragged) for key, x in parts.items()}
    if type(sample) is tuple:
        return Fields(parts.values())
    return parts if walk.is_tree(sample) else paths.like(sample, parts)


def _share_loose_tensors(batch: Any) -> None:
    """Now, while running out of shared memory can still be reported. Trees see to their own."""
    for leaf in tree_leaves(batch, walk.is_tree):
        if isinstance(leaf, (torch.Tensor, TensorLike)):
            leaf.share_memory_()  # type: ignore[union-attr]


def collate_trees(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    return collate(batch)
