"""The pickle format, which also serves torch.save and the way out of a DataLoader worker.

Version 1 is `restore_tree(1, skeleton, objects, layout, data, [])`. In the skeleton a node
is `(class or its name, children, context)`, and a leaf is its number among: the `objects`, then
the tensors in `data` as `layout` describes them.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.utils.data import get_worker_info

from .._core import containers
from .._core.node import Node
from .._facade import native
from .._facade.classes import Object, Size, Tensor
from .._facade.nested import NestedTensor, from_parts
from .._facade.sharing import identity
from .._facade.tree import new_tree
from .._kernels import staging

VERSION = 1
_MAX_INLINE_BYTES = 1 << 14
# Up to this size, a worker's pipe is quicker than a new segment of shared memory.
_MAX_MESSAGE_BYTES = 1 << 17
# By name, so that torch.load has nothing to allow.
_CLASSES = {"Tensor": Tensor, "Size": Size, "Object": Object, "list": list, "tuple": tuple}
_NAMES = {cls: name for name, cls in _CLASSES.items()}


def compact(leaf: Any) -> Any:
    """A view without the rest of its storage."""
    if isinstance(leaf, NestedTensor):
        return from_parts(compact(leaf.concat), leaf._layout, leaf.padding_value)
    if type(leaf) not in (torch.Tensor, torch.nn.Parameter) or leaf.layout != torch.strided:
        return leaf
    if leaf.is_nested or leaf.untyped_storage().nbytes() <= leaf.nbytes:
        return leaf
    copy = leaf.detach().clone()
    copy = torch.nn.Parameter(copy, False) if isinstance(leaf, torch.nn.Parameter) else copy
    vars(copy).update(vars(leaf))
    return copy.requires_grad_() if leaf.requires_grad else copy


def distinct(leaves: list[Any]) -> tuple[list[Any], list[int]]:
    """Each leaf once, and each position's number among them. Tied leaves get one number."""
    numbers: dict[Any, int] = {}
    unique: list[Any] = []
    chosen = []
    for leaf in leaves:
        key = identity(leaf), type(leaf), getattr(leaf, "requires_grad", None) is True
        chosen.append(numbers.setdefault(key, len(unique)))
        if chosen[-1] == len(unique):
            unique.append(leaf)
    return unique, chosen


def _is_bare(leaf: Any) -> bool:
    return type(leaf) is torch.Tensor and not leaf.requires_grad and not vars(leaf)


def _reduce(tree: Any, max_inline_bytes: int, in_worker: bool = False) -> tuple[Any, ...]:
    leaves, structure = native.flatten(tree)
    unique, numbers = distinct(leaves)
    bare = [x if _is_bare(x) and not (in_worker and x.is_shared()) else None for x in unique]
    small = staging.small_positions(bare, max_inline_bytes)
    others = sorted(set(range(len(unique))) - set(small))
    number_of = {i: number for number, i in enumerate(others + small)}

    skeleton = structure.fold(
        lambda position: number_of[numbers[position]],
        lambda cls, children, context: (_NAMES.get(cls, cls), children, context),
    )
    objects = [_shared(unique[i]) if in_worker else compact(unique[i]) for i in others]
    inlined = [unique[i] for i in small]
    data = staging.join_bytes(inlined) if inlined else None
    return restore_tree, (VERSION, skeleton, objects, staging.layout_of(inlined), data, [])


def _shared(leaf: Any) -> Any:
    """The leaf in shared memory. torch would put it there later, and lose any error."""
    tensor = leaf.concat if isinstance(leaf, NestedTensor) else leaf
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
    leaves, structure = native.flatten(tree)
    skeleton = structure.fold(lambda position: position, lambda *node: node)
    return restore_tree, (VERSION, skeleton, leaves, [], None, [])


def _build(node: Any, leaves: list[Any]) -> Any:
    if type(node) is int:
        return leaves[node]
    cls, parts, context = node
    cls = _CLASSES[cls] if isinstance(cls, str) else cls
    children: Any
    if isinstance(parts, dict):
        children = {str.__str__(key): _build(part, leaves) for key, part in parts.items()}
    else:
        children = [_build(part, leaves) for part in parts]
    if issubclass(cls, Node):
        return new_tree(native, cls, children)
    answer = containers.classify_tree(cls)
    if not isinstance(answer, int):
        return answer.rebuild(cls, children, context)
    if answer < containers.TREE:
        raise ValueError(f"{cls.__qualname__} is not a tree node here; register it before loading")
    return cls(children)


def restore_tree(version: int, *state: Any) -> Any:
    """Named in pickles: keep its place, and keep reading every version."""
    if version != VERSION:
        raise ValueError(f"this tree has pickle format {version}; upgrade treetensor_cy to load it")
    skeleton, objects, layout, data, _ = state
    leaves = list(objects) + (staging.split_bytes(data, layout) if layout else [])
    return _build(skeleton, leaves)
