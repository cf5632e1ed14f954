"""The pickle format, which also serves torch.save and the way out of a DataLoader worker.

Version 1 is `restore_tree(1, skeleton, objects, layout, data, [])`. The skeleton's leaves are the
`objects`, then the tensors in `data` as `layout` describes them.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import get_worker_info

from .._kernels import staging
from .._leaves.column import Column
from .._leaves.ragged.tensor import NestedTensor
from .._walk.stored_names import stored_as
from .._walk.structure import flatten
from . import skeleton

VERSION = 1
_MAX_INLINE_BYTES = 1 << 14
# Up to this size, a worker's pipe is quicker than a new segment of shared memory.
_MAX_MESSAGE_BYTES = 1 << 17


def compact(leaf: Any) -> Any:
    """A view without the rest of its storage."""
    if isinstance(leaf, NestedTensor):
        return leaf._like(compact(leaf.concat))
    if type(leaf) not in (torch.Tensor, torch.nn.Parameter) or leaf.layout != torch.strided:
        return leaf
    if leaf.is_nested or leaf.untyped_storage().nbytes() <= leaf.nbytes:
        return leaf
    copy = leaf.detach().clone()
    copy = torch.nn.Parameter(copy, False) if isinstance(leaf, torch.nn.Parameter) else copy
    vars(copy).update(vars(leaf))
    return copy.requires_grad_() if leaf.requires_grad else copy


def _is_bare(leaf: Any) -> bool:
    return type(leaf) is torch.Tensor and not leaf.requires_grad and not vars(leaf)


def _reduce(tree: Any, max_inline_bytes: int, in_worker: bool = False) -> tuple[Any, ...]:
    leaves, structure = flatten(tree)
    numbers: Sequence[int]
    objects: list[Any]
    if not in_worker and staging.are_small_and_distinct(leaves, max_inline_bytes):
        objects, inlined, numbers = [], leaves, range(len(leaves))
    else:
        objects, inlined, numbers = _sort_leaves(leaves, max_inline_bytes, in_worker)
    nodes, layout = skeleton.describe(structure, numbers), staging.layout_of(inlined)
    data = staging.join_bytes(inlined) if inlined else None
    return restore_tree, (VERSION, nodes, objects, layout, data, [])


def _sort_leaves(
    leaves: list[Any], max_inline_bytes: int, in_worker: bool
) -> tuple[list[Any], list[Any], list[int]]:
    """Those to pickle as objects, those to inline, and each position's number among both."""
    unique, numbers = skeleton.distinct(leaves)
    bare = [x if _is_bare(x) and not (in_worker and x.is_shared()) else None for x in unique]
    small = staging.small_positions(bare, max_inline_bytes)
    others = sorted(set(range(len(unique))) - set(small))
    number_of = {i: number for number, i in enumerate(others + small)}
    objects = [_shared(unique[i]) if in_worker else compact(unique[i]) for i in others]
    return objects, [unique[i] for i in small], [number_of[number] for number in numbers]


def _shared(leaf: Any) -> Any:
    """The leaf in shared memory. torch would put it there later, and lose any error."""
    tensor = leaf._buffer if isinstance(leaf, NestedTensor) else leaf
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_shared():
        return leaf
    return compact(leaf).share_memory_() if tensor.is_cpu else compact(leaf)


def _is_in_torch_save() -> bool:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals is not vars(torch.serialization):
        frame = frame.f_back
    return frame is not None


def reduce_tree(tree: Any, protocol: int) -> tuple[Any, ...]:
    # torch.save must see every tensor, for map_location and mmap to apply.
    return _reduce(tree, _MAX_INLINE_BYTES if protocol > 2 and not _is_in_torch_save() else 0)


def raise_from_worker(message: str) -> None:
    raise RuntimeError(f"a DataLoader worker could not send its batch: {message}")


def reduce_between_processes(tree: Any) -> tuple[Any, ...]:
    if get_worker_info() is not None:
        try:
            return _reduce(tree, _MAX_MESSAGE_BYTES, in_worker=True)
        except (RuntimeError, OSError, MemoryError) as error:
            # The queue's thread would only print it, and the loader would wait for ever.
            return raise_from_worker, (str(error),)
    # Elsewhere, sending a tensor shares it with the sender, and so does sending a tree.
    leaves, structure = flatten(tree)
    nodes = skeleton.describe(structure, range(len(leaves)))
    return receive_shared, (nodes, leaves)


def receive_shared(nodes: Any, leaves: list[Any]) -> Any:
    for leaf in leaves:
        if isinstance(leaf, Column):
            leaf._store.process = None  # the sender keeps its own cells beside the same tensors
    return skeleton.build(nodes, leaves)


@stored_as("treetensor_cy._integrations.pickling")
def restore_tree(version: int, *state: Any) -> Any:
    """Named in pickles: keep reading every version."""
    if version != VERSION:
        raise ValueError(f"this tree has pickle format {version}; upgrade treetensor_cy to load it")
    nodes, objects, layout, data, _ = state
    leaves = list(objects) + (staging.split_bytes(data, layout) if layout else [])
    return skeleton.build(nodes, leaves)
