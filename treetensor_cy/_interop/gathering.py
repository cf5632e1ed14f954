"""`all_gather` of trees whose ranks may hold different numbers of rows, or ragged leaves."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._leaves.ragged.tensor import NestedTensor, restore_nested
from .._tree.tensor import Tensor
from .parcels import Parcel, agree, disagreement, everyones, into_buckets


class _Extent(NamedTuple):
    """What another rank needs to rebuild a leaf from its elements."""

    shape: tuple[int, ...]
    ragged: tuple[Any, ...]  # the other arguments of `restore_nested`; empty for a dense leaf


def _take_apart(leaf: Any) -> tuple[torch.Tensor, _Extent]:
    elements, *ragged = leaf.__reduce__()[1] if isinstance(leaf, NestedTensor) else [leaf]
    return elements, _Extent(tuple(elements.shape), tuple(ragged))


def _check_features(parcel: Parcel, extents: list[list[_Extent]]) -> None:
    for position, by_rank in zip(parcel.tensors, zip(*extents)):
        dense = {rank: x.shape for rank, x in enumerate(by_rank) if not x.ragged}
        if len({shape[1:] for shape in dense.values()}) > 1:
            facts = {rank: [f"{parcel.paths[position]}: {shape}"] for rank, shape in dense.items()}
            raise disagreement("all_gather, beyond their number of rows", facts)


def gather_trees(parcel: Parcel) -> list[Tensor]:
    parts = [_take_apart(parcel.leaves[position]) for position in parcel.tensors]
    tensors, mine = [tensor for tensor, _ in parts], [extent for _, extent in parts]
    ranks = dist.get_world_size(parcel.group)
    is_even = agree("all_gather", parcel, free=mine)
    extents = [mine] * ranks if is_even else everyones(mine, parcel.group)
    _check_features(parcel, extents)

    received = [[x.new_empty(e.shape) for x, e in zip(tensors, theirs)] for theirs in extents]
    largest = [max(math.prod(e.shape) for e in by_rank) for by_rank in zip(*extents)]
    for bucket in into_buckets(tensors, largest):
        targets = [[theirs[number].view(-1) for number in bucket] for theirs in received]
        _gather_bucket(parcel, [tensors[number] for number in bucket], targets)

    values = everyones(parcel.values(), parcel.group) if parcel.objects else [[]] * ranks
    trees = []
    for rank in range(ranks):
        leaves = list(parcel.leaves)
        for position, tensor, extent in zip(parcel.tensors, received[rank], extents[rank]):
            leaves[position] = restore_nested(tensor, *extent.ragged) if extent.ragged else tensor
        trees.append(parcel.with_values(leaves, values[rank]))
    return trees


def _gather_bucket(
    parcel: Parcel, sources: list[torch.Tensor], targets: list[list[torch.Tensor]]
) -> None:
    """Every rank sends as many elements as the one with the most."""
    sizes = [[target.numel() for target in theirs] for theirs in targets]
    buffer, longest = parcel.buffer(sources), max(map(sum, sizes))
    if len(buffer) < longest:
        buffer = torch.cat([buffer, buffer.new_zeros(longest - len(buffer))])
    arrived = [
        theirs[0] if mine == [longest] and theirs[0].device == buffer.device else buffer.clone()
        for theirs, mine in zip(targets, sizes)
    ]
    dist.all_gather([x.view(torch.uint8) for x in arrived], buffer.view(torch.uint8), parcel.group)
    for flat, theirs, mine in zip(arrived, targets, sizes):
        if flat is not theirs[0]:
            torch.split_with_sizes_copy(flat[: sum(mine)].to(theirs[0].device), mine, out=theirs)
