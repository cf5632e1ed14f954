"""torch.distributed's collectives, for trees. Other names are torch's own.

Each call first compares a digest of the paths, shapes and dtypes, so that ranks that disagree
all raise instead of hanging or mixing fields. Small leaves then travel in one buffer per dtype.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from ._core import errors
from ._core.containers import TensorLike
from ._facade import native
from ._facade.assign import plan_values
from ._facade.classes import Tensor
from ._facade.column import Column
from ._facade.namespace import mirror
from ._facade.sharing import identity

__all__ = ["all_gather", "all_reduce", "broadcast", "recv", "scatter", "send"]

_MAX_JOINED_BYTES = 1 << 18


class _Parcel:
    """A tree's leaves, in an order that does not depend on the order of its keys."""

    def __init__(self, tree: Any, ties_travel_once: bool = True) -> None:
        self.tree = tree
        self.facts: list[str] = []
        self.objects: list[int] = []
        self.buckets: list[list[int]] = []
        self.error: Exception | None = None
        try:
            self._sort(ties_travel_once)
        except Exception as error:  # raised later, once the other ranks know of it
            self.error, self.facts = error, [f"{type(error).__name__}: {error}"]

    def _sort(self, ties_travel_once: bool) -> None:
        if not native.is_tree(self.tree):
            raise TypeError(f"expected a tree, got {type(self.tree).__name__}")
        self.leaves, self.structure = native.flatten(Tensor(self.tree))
        paths = self.structure.paths()
        joined: dict[Any, list[int]] = {}
        first_at: dict[Any, int] = {}
        for position in sorted(range(len(paths)), key=paths.__getitem__):
            leaf, path = self.leaves[position], paths[position]
            if isinstance(leaf, TensorLike):
                raise TypeError(f"the ragged leaf at {errors.format_path(path)} has no fixed shape")
            if not isinstance(leaf, torch.Tensor):
                self.objects.append(position)
                self.facts.append(
                    f"{path}: {tuple(leaf.shape) if isinstance(leaf, Column) else ()}"
                )
                continue
            first = first_at.setdefault(identity(leaf), position) if ties_travel_once else position
            tie = f" tied to {paths[first]}" if first != position else ""
            self.facts.append(f"{path}: {leaf.dtype} {tuple(leaf.shape)} {leaf.device.type}{tie}")
            if tie or leaf.numel() == 0:
                continue
            if leaf.nbytes > _MAX_JOINED_BYTES:
                self.buckets.append([position])
            else:
                joined.setdefault((leaf.dtype, leaf.device), []).append(position)
        self.buckets += joined.values()

    def buffer(self, bucket: list[int]) -> torch.Tensor:
        """A lone contiguous leaf is its own buffer."""
        return _flatten_dense_tensors([self.leaves[i].resolve_conj().resolve_neg() for i in bucket])

    def split(self, bucket: list[int], buffer: torch.Tensor) -> Sequence[torch.Tensor]:
        return _unflatten_dense_tensors(buffer, [self.leaves[i] for i in bucket])

    def exchange(self, collective: Callable[[int, torch.Tensor], Any], receive: bool) -> None:
        for number, bucket in enumerate(self.buckets):
            buffer = self.buffer(bucket)
            collective(number, buffer)
            leaves = [self.leaves[i] for i in bucket]
            if receive and buffer.data_ptr() == leaves[0].data_ptr():
                torch.autograd.graph.increment_version(leaves[0])
            elif receive:
                torch._foreach_copy_(leaves, list(self.split(bucket, buffer)))

    def values(self) -> list[Any]:
        return [self.leaves[position] for position in self.objects]

    def with_values(self, leaves: list[Any], values: list[Any]) -> Tensor:
        for position, value in zip(self.objects, values):
            leaves[position] = value
        return self.structure.build(leaves, Tensor)

    def set_values(self, values: list[Any]) -> None:
        call = native.bind((self.tree, ..., self.with_values(list(self.leaves), values)), {})
        for commit in plan_values(native, call, ..., self.objects):
            commit()


def _bytes(buffer: torch.Tensor) -> torch.Tensor:
    """Backends move every dtype as bytes, though they do not know them all."""
    return buffer.view(torch.uint8)


def _digest(facts: list[str], group: Any) -> torch.Tensor:
    number = int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=7).digest(), "big")
    device = dist.distributed_c10d._get_object_coll_device(group)
    return torch.tensor([number, -number], device=device)


def _disagreement(name: str, facts: dict[int, list[str]]) -> RuntimeError:
    common = set.intersection(*map(set, facts.values()))
    details = [
        f"rank {rank} has {errors.list_some([fact for fact in mine if fact not in common])}"
        for rank, mine in facts.items()
        if set(mine) - common
    ]
    return RuntimeError(f"the ranks' trees differ in {name}: {'; '.join(details)}")


def _agree(name: str, parcel: _Parcel, group: Any, extra: Sequence[str] = ()) -> None:
    facts = [name, *parcel.facts, *extra]
    digest = _digest(facts, group)
    dist.all_reduce(digest, dist.ReduceOp.MAX, group)
    highest, lowest = digest.tolist()
    everyone: list[Any] = [None] * dist.get_world_size(group)
    if highest != -lowest:
        dist.all_gather_object(everyone, facts, group)
    if parcel.error is not None:
        raise parcel.error
    if highest != -lowest:
        raise _disagreement(name, dict(enumerate(everyone)))


def _is_outside(group: Any) -> bool:
    return dist.get_rank(group) < 0


@torch.no_grad()
def all_reduce(tree: Any, op: Any = dist.ReduceOp.SUM, group: Any = None) -> Any:
    """Reduce each leaf across the ranks, in place. Returns the tree."""
    if isinstance(tree, torch.Tensor) or _is_outside(group):
        return dist.all_reduce(tree, op, group) if isinstance(tree, torch.Tensor) else tree
    parcel = _Parcel(tree)
    _agree("all_reduce", parcel, group)
    parcel.exchange(lambda _, buffer: dist.all_reduce(buffer, op, group), receive=True)
    return tree


@torch.no_grad()
def broadcast(tree: Any, src: int = 0, group: Any = None) -> Any:
    """Overwrite each rank's tree with that of rank `src`, strings too. Returns the tree."""
    if isinstance(tree, torch.Tensor) or _is_outside(group):
        return dist.broadcast(tree, src, group) if isinstance(tree, torch.Tensor) else tree
    parcel, receives = _Parcel(tree), dist.get_rank() != src
    _agree(f"broadcast from {src}", parcel, group)
    parcel.exchange(lambda _, buffer: dist.broadcast(_bytes(buffer), src, group), receives)
    if parcel.objects:
        values = parcel.values()
        dist.broadcast_object_list(values, src, group)
        if receives:
            parcel.set_values(values)
    return tree


@torch.no_grad()
def all_gather(tree_list: Any, tree: Any = None, group: Any = None) -> Any:
    """Every rank's tree, in a list: `all_gather(tree)`.

    As in torch, `all_gather(tree_list, tree)` fills the given list.
    """
    if isinstance(tree, torch.Tensor):
        return dist.all_gather(tree_list, tree, group)
    if not isinstance(tree_list, list):
        tree_list, tree, group = None, tree_list, group if tree is None else tree
    if _is_outside(group):
        return tree_list
    parcel, size = _Parcel(tree, ties_travel_once=False), dist.get_world_size(group)
    if tree_list is not None and len(tree_list) != size:
        parcel.error = ValueError(f"the list has {len(tree_list)} places for {size} ranks")
    _agree("all_gather", parcel, group, [str(parcel.error)])
    gathered = [
        [x.clone() if isinstance(x, torch.Tensor) and not x.numel() else x for x in parcel.leaves]
        for _ in range(size)
    ]
    for bucket in parcel.buckets:
        buffer = parcel.buffer(bucket)
        received = [torch.empty_like(buffer) for _ in range(size)]
        dist.all_gather([_bytes(part) for part in received], _bytes(buffer), group)
        for leaves, part in zip(gathered, received):
            for position, view in zip(bucket, parcel.split(bucket, part)):
                leaves[position] = view.clone() if len(bucket) > 1 else view
    values: list[Any] = [[]] * size
    if parcel.objects:
        dist.all_gather_object(values, parcel.values(), group)
    trees = [parcel.with_values(leaves, mine) for leaves, mine in zip(gathered, values)]
    for rank, place in enumerate(tree_list or ()):
        tree_list[rank] = Tensor.copy_(place, trees[rank]) if native.is_tree(place) else trees[rank]
    return trees if tree_list is None else tree_list


@torch.no_grad()
def scatter(
    tree: Any, scatter_list: list[Any] | None = None, src: int = 0, group: Any = None
) -> Any:
    """Overwrite each rank's tree with its own of rank `src`'s `scatter_list`. Returns the tree."""
    if isinstance(tree, torch.Tensor) or _is_outside(group):
        return (
            dist.scatter(tree, scatter_list, src, group) if isinstance(tree, torch.Tensor) else tree
        )
    parcel, is_source = _Parcel(tree, ties_travel_once=False), dist.get_rank() == src
    parts = (
        [_Parcel(part, ties_travel_once=False) for part in scatter_list or ()] if is_source else []
    )
    problems = [
        f"{fact} in tree {number} of scatter_list"
        for number, part in enumerate(parts)
        for fact in set(part.facts) ^ set(parcel.facts)
    ]
    if is_source and len(parts) != dist.get_world_size(group):
        problems.append(f"{len(parts)} trees to scatter")
    _agree(f"scatter from {src}", parcel, group, problems)
    if problems:  # a group of one rank agrees with itself
        raise _disagreement("scatter", {src: problems, -1: []})

    def scatter_bucket(number: int, buffer: torch.Tensor) -> None:
        sources = [_bytes(part.buffer(part.buckets[number])) for part in parts]
        dist.scatter(_bytes(buffer), sources or None, src, group)

    parcel.exchange(scatter_bucket, receive=True)
    if parcel.objects:
        mine: list[Any] = [None]
        dist.scatter_object_list(mine, [part.values() for part in parts] or None, src, group)
        parcel.set_values(mine[0])
    return tree


def _shake_hands(parcel: _Parcel, peer: int | None, group: Any, tag: int, sends: bool) -> int:
    """Both ends learn whether their trees agree. Returns the peer's rank."""
    mine = _digest(parcel.facts, group)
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
        raise parcel.error or _disagreement("send", {dist.get_rank(): parcel.facts, peer: facts[0]})
    if parcel.error is not None:
        raise parcel.error
    return peer


@torch.no_grad()
def send(tree: Any, dst: int, group: Any = None, tag: int = 0) -> None:
    """Send a tree to rank `dst`, waiting until it is in `recv`."""
    if isinstance(tree, torch.Tensor):
        return dist.send(tree, dst, group, tag)
    parcel = _Parcel(tree, ties_travel_once=False)
    _shake_hands(parcel, dst, group, tag, sends=True)
    parcel.exchange(lambda _, buffer: dist.send(_bytes(buffer), dst, group, tag), receive=False)
    if parcel.objects:
        dist.send_object_list(parcel.values(), dst, group)


@torch.no_grad()
def recv(tree: Any, src: int | None = None, group: Any = None, tag: int = 0) -> Any:
    """Overwrite a tree with the one that rank `src`, or any rank, sends. Returns the tree."""
    if isinstance(tree, torch.Tensor):
        return dist.recv(tree, src, group, tag)
    parcel = _Parcel(tree, ties_travel_once=False)
    peer = _shake_hands(parcel, src, group, tag, sends=False)
    parcel.exchange(lambda _, buffer: dist.recv(_bytes(buffer), peer, group, tag), receive=True)
    if parcel.objects:
        values = parcel.values()
        dist.recv_object_list(values, peer, group)
        parcel.set_values(values)
    return tree


__getattr__, __dir__ = mirror(globals(), [dist])
