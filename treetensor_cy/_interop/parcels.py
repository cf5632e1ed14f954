"""A tree made ready for a collective: its leaves in an agreed order, joined into few buffers."""

from __future__ import annotations

import dataclasses
import hashlib
import pickle
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from .._kernels import hazards
from .._leaves.column import Column
from .._leaves.convert import holds_only_numbers, to_leaf
from .._leaves.dense import check_not_expanded, check_writable
from .._leaves.kinds import identity
from .._leaves.protocol import Commit
from .._leaves.ragged.tensor import NestedTensor
from .._leaves.sharded import is_sharded
from .._ops.assign import plan_label_writes
from .._table.operation import Operation
from .._tree.tensor import Tensor
from .._walk import errors, paths, walk
from .._walk.containers import TREE_RULES, Container, classify_tree
from .._walk.node import Node
from .._walk.tags import Rules

_MAX_JOINED_BYTES = 1 << 18


def _classify(cls: type) -> int | Container:
    """Metrics in a dataclass, a namedtuple or a deque are numbers to reduce, not one constant."""
    answer = classify_tree(cls)
    return answer if isinstance(answer, int) else dataclasses.replace(answer, is_always_node=True)


_PLAIN_VALUE_RULES = Rules(_classify, for_tensors=True, lists_need_data=True)


def _to_leaf(value: Any) -> Any:
    """The usual rule, but a Python float keeps all its digits."""
    is_list = isinstance(value, (list, tuple)) and holds_only_numbers(value)
    return to_leaf(np.asarray(value) if is_list or type(value) in (float, complex) else value)


def _like(original: Any, leaf: Any) -> Any:
    """A received leaf, as the kind of value that the caller's container held."""
    if isinstance(leaf, Column) and isinstance(original, np.ndarray):
        return np.array(leaf.tolist()) if original.dtype.kind in "SU" else leaf.to_array()
    if isinstance(original, (np.ndarray, np.generic)) and isinstance(leaf, torch.Tensor):
        return leaf.numpy()[()] if isinstance(original, np.generic) else leaf.numpy()
    if not isinstance(leaf, (torch.Tensor, Column)) or isinstance(original, Column):
        return leaf
    return tuple(leaf.tolist()) if isinstance(original, tuple) else leaf.tolist()


def into_buckets(leaves: Sequence[torch.Tensor], numels: Sequence[int]) -> list[list[int]]:
    """The numbers of the leaves that travel together: the small ones of each dtype and device."""
    alone: list[list[int]] = []
    joined: dict[Any, list[int]] = {}
    for number, (leaf, numel) in enumerate(zip(leaves, numels)):
        if numel * leaf.itemsize > _MAX_JOINED_BYTES:
            alone.append([number])
        elif numel:
            joined.setdefault((leaf.dtype, leaf.device), []).append(number)
    return [*alone, *joined.values()]


class Parcel:
    """A tree's leaves, in an order that does not depend on the order of its keys.

    An error is kept in `error`, and raised once the other ranks know of it.
    """

    def __init__(
        self,
        tree: Any,
        group: Any,
        *,
        receives: bool,
        ties_once: bool = False,
        uneven: bool = False,
        reduces: bool = False,
    ) -> None:
        self.tree = tree
        self.group: Any = dist.group.WORLD if group is None else group
        self.facts: list[str] = []  # what all ranks must agree on
        self.leaves: list[Any] = []
        self.tensors: list[int] = []  # positions
        self.objects: list[int] = []
        self.error: Exception | None = None
        try:
            self._sort(ties_once, uneven, reduces)
            if self.objects and not reduces:
                pickle.dumps(self.values())  # or the others would wait for them in vain
            if receives:
                self._check_can_receive()
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.error, self.facts = error, [f"{type(error).__name__}: {error}"]

    def _sort(self, ties_once: bool, uneven: bool, reduces: bool) -> None:
        if not walk.is_tree(self.tree):
            raise TypeError(f"expected a tree, got {type(self.tree).__name__}")
        rules = _PLAIN_VALUE_RULES if reduces and not isinstance(self.tree, Node) else TREE_RULES
        self.originals, self.structure = walk.flatten(self.tree, rules)
        # A receiver puts each value back as it was; only new trees would keep the tensors.
        cells = self.structure.cells(self.originals) if uneven else ()
        for position, value in enumerate(self.originals):
            with errors.at_path(self.structure, position):
                self.leaves.append(value if position in cells else _to_leaf(value))
        self.paths = self.structure.paths()
        first_at: dict[Any, int] = {}
        for position in sorted(range(len(self.paths)), key=self.paths.__getitem__):
            leaf, where = self.leaves[position], errors.format_path(self.paths[position])
            if is_sharded(leaf):
                raise TypeError(f"the DTensor at {where} already spans ranks; use its own methods")
            if isinstance(leaf, NestedTensor) and not uneven:
                raise TypeError(f"the ragged leaf at {where} has no fixed shape; use all_gather")
            if not isinstance(leaf, (torch.Tensor, NestedTensor)):
                shape = tuple(leaf.shape) if isinstance(leaf, Column) and not uneven else ()
                self.objects.append(position)
                self.facts.append(f"{self.paths[position]}: {shape}")
                continue
            first = first_at.setdefault(identity(leaf), position) if ties_once else position
            tie = f" tied to {self.paths[first]}" if first != position else ""
            size = f"{leaf.ndim}-d" if uneven else tuple(leaf.shape)
            self.facts.append(
                f"{self.paths[position]}: {leaf.dtype} {size} {leaf.device.type}{tie}"
            )
            if not tie:
                self.tensors.append(position)

    def _is_copy(self, position: int) -> bool:
        """Whether converting made a new leaf, so that writing to it does not reach the tree."""
        original, leaf = self.originals[position], self.leaves[position]
        if isinstance(original, np.ndarray) and isinstance(leaf, torch.Tensor):
            return leaf.numel() > 0 and leaf.data_ptr() != original.ctypes.data
        return original is not leaf

    def _check_can_receive(self) -> None:
        for position in self.tensors:
            try:
                check_writable(self.leaves[position])
                check_not_expanded(self.leaves[position])
                holders = [self.paths[position][:n] for n in range(len(self.paths[position]))]
                for path in holders if self._is_copy(position) else ():
                    holder = paths.get(self.tree, path)
                    if isinstance(holder, Mapping) and not isinstance(holder, MutableMapping):
                        raise TypeError(f"cannot replace a value in a {type(holder).__name__}")
            except Exception as error:
                errors.add_path(error, self.paths[position])
                raise

    def accelerator(self) -> torch.device | None:
        devices = (leaf.device for leaf in self.leaves if isinstance(leaf, torch.Tensor))
        return next((device for device in devices if device.type != "cpu"), None)

    def on_own_device(self) -> Any:
        """A context. NCCL works on the current device, which need not be the leaves'."""
        return torch.accelerator.device_index(getattr(self.accelerator(), "index", None))

    def for_backend(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor on a device that the group's backend can send from."""
        types = [device.type for device in self.group._device_types]
        if not types or tensor.device.type in types:
            return tensor
        own = self.accelerator()
        return tensor.to(own if own is not None and own.type in types else types[0])

    def digests(self, *facts: Any) -> torch.Tensor:
        """A number for each fact, then their negatives: one MAX finds the highest and lowest."""
        hashes = [hashlib.blake2b(repr(fact).encode(), digest_size=7).digest() for fact in facts]
        numbers = [int.from_bytes(digest, "big") for digest in hashes]
        return self.for_backend(torch.tensor(numbers + [-n for n in numbers], device="cpu"))

    def buckets(self) -> list[list[torch.Tensor]]:
        leaves = [self.leaves[position] for position in self.tensors]
        numbers = into_buckets(leaves, [leaf.numel() for leaf in leaves])
        return [[leaves[number] for number in bucket] for bucket in numbers]

    def buffer(self, bucket: Sequence[torch.Tensor]) -> torch.Tensor:
        """A lone contiguous leaf is its own buffer."""
        flat = _flatten_dense_tensors([leaf.resolve_conj().resolve_neg() for leaf in bucket])
        return self.for_backend(flat.as_strided(flat.shape, (1,)))

    def _leaves_overlap(self) -> bool:
        leaves = {str(position): self.leaves[position] for position in self.tensors}
        return bool(hazards.shared_positions(walk.bind((leaves,)), False))

    def exchange(self, collective: Callable[[int, torch.Tensor], Any], receive: bool) -> None:
        buckets = self.buckets()
        # Leaves that overlap, such as `w` and `w.T`, are all read before any is written.
        overlap = receive and self._leaves_overlap()
        early = [self.buffer(bucket).clone() for bucket in buckets] if overlap else []
        for number, bucket in enumerate(buckets):
            buffer = early[number] if early else self.buffer(bucket)
            collective(number, buffer)
            if receive and buffer.data_ptr() == bucket[0].data_ptr():
                torch.autograd.graph.increment_version(bucket[0])
            elif receive:
                _copy_all(bucket, _unflatten_dense_tensors(buffer.to(bucket[0].device), bucket))
        for position in self.tensors if receive else ():
            if self._is_copy(position):
                self._put_back(position, self.leaves[position])

    def _put_back(self, position: int, leaf: Any) -> None:
        original = self.originals[position]
        if isinstance(original, np.ndarray) and original.flags.writeable and torch.is_tensor(leaf):
            original[...] = leaf.numpy()
        else:
            paths.replace(self.tree, self.paths[position], _like(original, leaf))

    def values(self) -> list[Any]:
        return [self.leaves[position] for position in self.objects]

    def with_values(self, leaves: list[Any], values: list[Any]) -> Tensor:
        for position, value in zip(self.objects, values):
            leaves[position] = value
        return self.structure.build(leaves, Tensor)

    def receive(self, collective: Callable[[int, torch.Tensor], Any], values: list[Any]) -> None:
        """Take the labels in `values`, and the tensors from the collective: all or none."""
        try:
            commits = self._plan_values(values)
        except Exception:
            # The other ranks go on, so this one must take its part before it raises.
            for number, bucket in enumerate(self.buckets()):
                collective(number, self.buffer(bucket).clone())
            raise
        self.exchange(collective, receive=True)
        for commit in commits:
            commit()

    def _plan_values(self, values: list[Any]) -> list[Commit]:
        if not isinstance(self.tree, Node):
            new = {self.paths[i]: _like(self.originals[i], x) for i, x in zip(self.objects, values)}
            return paths.plan_replacing(self.tree, new)
        call = walk.bind((self.tree, self.with_values(list(self.leaves), values)))
        call.op, call.labels = Operation("copy_", None, Tensor._library), self.objects
        return plan_label_writes(call)


def _copy_all(targets: list[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    is_unsigned = targets[0].dtype in (torch.uint16, torch.uint32, torch.uint64)
    if is_unsigned or any(x.is_conj() or x.is_neg() for x in targets):  # foreach lacks these
        for target, source in zip(targets, sources):
            target.copy_(source)
    else:
        torch._foreach_copy_(targets, list(sources))


def disagreement(name: str, facts: dict[int, list[str]]) -> RuntimeError:
    common = set.intersection(*map(set, facts.values()))
    details = [
        f"rank {rank} has {errors.list_some([fact for fact in mine if fact not in common])}"
        for rank, mine in facts.items()
        if set(mine) - common
    ]
    return RuntimeError(f"the ranks' trees differ in {name}: {'; '.join(details)}")


def agree(name: str, parcel: Parcel, problems: Sequence[str] = (), free: Any = None) -> bool:
    """Raise on every rank unless their facts agree. Returns whether their `free` does too."""
    facts = [name, *parcel.facts, *problems]
    digests = parcel.digests(facts, free)
    dist.all_reduce(digests, dist.ReduceOp.MAX, parcel.group)
    highest, highest_free, lowest, lowest_free = digests.abs().tolist()
    everyone = everyones(facts, parcel.group) if highest != lowest else []
    if parcel.error is not None:
        raise parcel.error
    if everyone:
        raise disagreement(name, dict(enumerate(everyone)))
    return highest_free == lowest_free


def everyones(value: Any, group: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
