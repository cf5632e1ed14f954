"""torch.distributed's collectives, for trees. Other names are torch's own.

Each call first compares a digest of the paths, shapes and dtypes, so that ranks that disagree
all raise instead of hanging or mixing fields. Small leaves then travel in one buffer per dtype.
"""

from __future__ import annotations

from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from ._interop.gathering import gather_trees
from ._interop.parcels import Parcel, agree, disagreement
from ._tree.batches import same_shapes
from ._tree.namespace import mirror
from ._tree.tensor import Tensor
from ._walk import walk

__all__ = ["all_gather", "all_reduce", "broadcast", "recv", "scatter", "send"]

_T = TypeVar("_T")


def _bytes(buffer: torch.Tensor) -> torch.Tensor:
    """Backends move every dtype as bytes, though they do not know them all."""
    return buffer.view(torch.uint8)


def _is_outside(group: Any) -> bool:
    return dist.get_rank(group) < 0


@torch.no_grad()
def all_reduce(tree: _T, op: Any = dist.ReduceOp.SUM, group: Any = None) -> _T:
    """Reduce each leaf across the ranks, in place. Returns the tree.

    In a plain dict, numbers are replaced by the reduced numbers.

    >>> ttorch.distributed.all_reduce({"loss": 0.5})  # on one rank
    {'loss': 0.5}
    """
    if isinstance(tree, torch.Tensor):
        return cast(Any, dist.all_reduce(tree, op, group))
    if _is_outside(group):
        return tree
    parcel = Parcel(tree, group, receives=True, ties_once=True, reduces=True)
    with parcel.on_own_device():
        agree("all_reduce", parcel)
        parcel.exchange(lambda _, buffer: dist.all_reduce(buffer, op, group), receive=True)
    return tree


@torch.no_grad()
def broadcast(tree: _T, src: int = 0, group: Any = None) -> _T:
    """Overwrite each rank's tree with that of rank `src`, strings too. Returns the tree.

    >>> ttorch.distributed.broadcast({"name": "run"}, src=0)
    {'name': 'run'}
    """
    if isinstance(tree, torch.Tensor):
        return cast(Any, dist.broadcast(tree, src, group))
    if _is_outside(group):
        return tree
    receives = dist.get_rank() != src
    parcel = Parcel(tree, group, receives=receives, ties_once=True)
    with parcel.on_own_device():
        agree(f"broadcast from {src}", parcel)
        values = parcel.values()
        if values:
            dist.broadcast_object_list(values, src, group)

        def collective(number: int, buffer: torch.Tensor) -> None:
            dist.broadcast(_bytes(buffer), src, group)

        if receives:
            parcel.receive(collective, values)
        else:
            parcel.exchange(collective, receive=False)
    return tree


@torch.no_grad()
def all_gather(tree_list: Any, tree: Any = None, group: Any = None) -> Any:
    """Every rank's tree, in a list: `all_gather(tree)`. Ranks may have different numbers of rows.

    As in torch, `all_gather(tree_list, tree)` fills the given list.

    >>> [tree.x for tree in ttorch.distributed.all_gather({"x": [1]})]  # on one rank
    [tensor([1])]
    """
    if isinstance(tree, torch.Tensor):
        return dist.all_gather(tree_list, tree, group)
    if not isinstance(tree_list, list):
        tree_list, tree, group = None, tree_list, group if tree is None else tree
    if _is_outside(group):
        return tree_list
    parcel, size = Parcel(tree, group, receives=False, uneven=True), dist.get_world_size(group)
    if tree_list is not None and len(tree_list) != size:
        parcel.fail(ValueError(f"the list has {len(tree_list)} places for {size} ranks"))
    with parcel.on_own_device():
        trees = gather_trees(parcel)
    for rank, place in enumerate(tree_list or ()):
        fits = walk.is_tree(place) and same_shapes(place, trees[rank])
        tree_list[rank] = Tensor.copy_(place, trees[rank]) if fits else trees[rank]
    return trees if tree_list is None else tree_list


@torch.no_grad()
def scatter(
    tree: Any, scatter_list: list[Any] | None = None, src: int = 0, group: Any = None
) -> Any:
    """Overwrite each rank's tree with its own of rank `src`'s `scatter_list`. Returns the tree.

    >>> ttorch.distributed.scatter(Tensor({"x": 0}), [Tensor({"x": 5})], src=0).x
    tensor(5)
    """
    if isinstance(tree, torch.Tensor):
        return dist.scatter(tree, scatter_list, src, group)
    if _is_outside(group):
        return tree
    parcel, is_source = Parcel(tree, group, receives=True), dist.get_rank() == src
    given = scatter_list if is_source and scatter_list else []
    parts = [Parcel(part, group, receives=False) for part in given]
    problems = [
        f"{fact} in tree {number} of scatter_list"
        for number, part in enumerate(parts)
        for fact in set(part.facts) ^ set(parcel.facts)
    ]
    if is_source and len(parts) != dist.get_world_size(group):
        problems.append(f"{len(parts)} trees to scatter")
    with parcel.on_own_device():
        agree(f"scatter from {src}", parcel, problems)
        if problems:  # a group of one rank agrees with itself
            raise disagreement("scatter", {src: problems, -1: []})
        buckets = [part.buckets() for part in parts]

        def scatter_bucket(number: int, buffer: torch.Tensor) -> None:
            sources = [_bytes(parcel.buffer(theirs[number])) for theirs in buckets]
            dist.scatter(_bytes(buffer), sources or None, src, group)

        mine: list[Any] = [[]]
        if parcel.objects:
            dist.scatter_object_list(mine, [part.values() for part in parts] or None, src, group)
        parcel.receive(scatter_bucket, mine[0])
    return tree


def _shake_hands(parcel: Parcel, peer: int | None, group: Any, tag: int, sends: bool) -> int:
    """Both ends learn whether their trees agree. Returns the peer's rank."""
    mine = parcel.digests(parcel.facts)
    if peer is None and not mine.is_cpu:
        raise ValueError(f"{dist.get_backend(group)} cannot receive from any rank; pass src")
    theirs = torch.empty_like(mine)
    if sends:
        dist.send(mine, peer, group, tag)
    peer = dist.recv(theirs, peer, group, tag)
    if not sends:
        dist.send(mine, peer, group, tag)
    if not torch.equal(mine, theirs):
        facts: list[Any] = [None]
        for is_my_turn in (sends, not sends):
            if is_my_turn:
                dist.send_object_list([parcel.facts], peer, group)
            else:
                dist.recv_object_list(facts, peer, group)
        raise parcel.error or disagreement("send", {dist.get_rank(): parcel.facts, peer: facts[0]})
    if parcel.error is not None:
        raise parcel.error
    return peer


@torch.no_grad()
def send(tree: Any, dst: int, group: Any = None, tag: int = 0) -> None:
    """Send a tree to rank `dst`, waiting until it is in `recv`.

    >>> ttorch.distributed.send(Tensor({"x": 5}), dst=1)  # doctest: +SKIP
    """
    if isinstance(tree, torch.Tensor):
        return dist.send(tree, dst, group, tag)
    parcel = Parcel(tree, group, receives=False)
    with parcel.on_own_device():
        _shake_hands(parcel, dst, group, tag, sends=True)
        if parcel.objects:
            dist.send_object_list(parcel.values(), dst, group)
        parcel.exchange(lambda _, buffer: dist.send(_bytes(buffer), dst, group, tag), False)


@torch.no_grad()
def recv(tree: Any, src: int | None = None, group: Any = None, tag: int = 0) -> Any:
    """Overwrite a tree with the one that rank `src`, or any rank, sends. Returns the tree.

    >>> ttorch.distributed.recv(Tensor({"x": 0}), src=0)  # doctest: +SKIP
    """
    if isinstance(tree, torch.Tensor):
        return dist.recv(tree, src, group, tag)
    parcel = Parcel(tree, group, receives=True)
    with parcel.on_own_device():
        peer = _shake_hands(parcel, src, group, tag, sends=False)
        values = parcel.values()
        if values:
            dist.recv_object_list(values, peer, group)
        parcel.receive(lambda _, buffer: dist.recv(_bytes(buffer), peer, group, tag), values)
    return tree


__getattr__, __dir__ = mirror(globals(), [dist])
