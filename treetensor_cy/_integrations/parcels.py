"""A tree made ready for a collective: its leaves in an agreed order, joined into few buffers."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from .._core import errors
from .._core.node import Node
from .._facade import native, paths
from .._facade.assign import plan_values
from .._facade.classes import Tensor
from .._facade.column import Column
from .._facade.convert import holds_only_numbers, to_leaf
from .._facade.nested import NestedTensor
from .._facade.sharded import is_sharded
from .._facade.sharing import check_not_expanded, check_writable, identity

_MAX_JOINED_BYTES = 1 << 18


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
    ) -> None:
        self.tree = tree
        self.group: Any = dist.group.WORLD if group is None else group
        self.facts: list[str] = []  # what all ranks must agree on
        self.leaves: list[Any] = []
        self.tensors: list[int] = []  # positions
        self.objects: list[int] = []
        self.error: Exception | None = None
        try:
            self._sort(ties_once, uneven)
            if receives:
                self._check_can_receive()
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.error, self.facts = error, [f"{type(error).__name__}: {error}"]

    def _sort(self, ties_once: bool, uneven: bool) -> None:
        if not native.is_tree(self.tree):
            raise TypeError(f"expected a tree, got {type(self.tree).__name__}")
        self.originals, self.structure = native.flatten(self.tree)
        convert = to_leaf if uneven else _to_leaf
        self.leaves = native.leaves_of(native.convert(self.tree, Tensor, convert, torch.Tensor))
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
                    holder = paths.get(native, self.tree, path)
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

    def exchange(self, collective: Callable[[int, torch.Tensor], Any], receive: bool) -> None:
        for number, bucket in enumerate(self.buckets()):
            buffer = self.buffer(bucket)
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
            paths.replace(native, self.tree, self.paths[position], _like(original, leaf))

    def values(self) -> list[Any]:
        return [self.leaves[position] for position in self.objects]

    def with_values(self, leaves: list[Any], values: list[Any]) -> Tensor:
        for position, value in zip(self.objects, values):
            leaves[position] = value
        return self.structure.build(leaves, Tensor)

    def set_values(self, values: list[Any]) -> None:
        if not isinstance(self.tree, Node):
            for position, value in zip(self.objects, values):
                self._put_back(position, value)
            return
        call = native.bind((self.tree, ..., self.with_values(list(self.leaves), values)), {})
        for commit in plan_values(native, call, ..., self.objects):
            commit()


def _copy_all(targets: list[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets[0].dtype in (torch.uint16, torch.uint32, torch.uint64):  # not in CUDA's foreach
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
