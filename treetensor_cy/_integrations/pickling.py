"""The pickle format, which also serves torch.save and the way out of a DataLoader worker.

Version 1 is `restore_tree(1, skeleton, objects, layout, data, blocks)`. In the skeleton a node
is `(class or its name, children, context)`, and a leaf is its number among: the `objects`, then
the tensors in `data` as `layout` describes them, then those of each `(buffer, shapes)` block.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import get_worker_info

from .._core import containers
from .._core.node import Node
from .._facade import native, transfer
from .._facade.classes import Object, Size, Tensor
from .._facade.nested import NestedTensor, from_parts
from .._facade.sharing import identity
from .._facade.tree import new_tree
from .._kernels import staging

VERSION = 1
_MAX_INLINE_BYTES = 1 << 14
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


def _shared_block(size: int, dtype: torch.dtype) -> torch.Tensor:
    storage = torch.UntypedStorage._new_shared(size * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


def _reduce(tree: Any, inline: bool, in_blocks: bool = False) -> tuple[Any, ...]:
    leaves, structure = native.flatten(tree)
    unique, numbers = distinct(leaves)
    bare = [x if _is_bare(x) and not (in_blocks and x.is_shared()) else None for x in unique]
    small = staging.small_positions(bare, _MAX_INLINE_BYTES) if inline else []
    large = sorted(set(staging.small_positions(bare, 1 << 62)) - set(small)) if in_blocks else []
    blocks = transfer.into_blocks(unique, large, _shared_block)
    staged = small + [i for group, _ in blocks for i in group]
    others = sorted(set(range(len(unique))) - set(staged))
    number_of = {i: number for number, i in enumerate(others + staged)}

    skeleton = structure.fold(
        lambda position: number_of[numbers[position]],
        lambda cls, children, context: (_NAMES.get(cls, cls), children, context),
    )
    objects = [
        unique[i] if in_blocks and _is_shared(unique[i]) else compact(unique[i]) for i in others
    ]
    inlined = [unique[i] for i in small]
    data = staging.join_bytes(inlined) if inlined else None
    shaped = [(block, [tuple(unique[i].shape) for i in group]) for group, block in blocks]
    return restore_tree, (VERSION, skeleton, objects, staging.layout_of(inlined), data, shaped)


def _is_shared(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and leaf.is_shared()


def reduce_tree(tree: Any, protocol: int) -> tuple[Any, ...]:
    # torch.save uses protocol 2. It must see tensors, for map_location and mmap to apply.
    return _reduce(tree, inline=protocol > 2)


def reduce_between_processes(tree: Any) -> tuple[Any, ...]:
    if get_worker_info() is not None:
        return _reduce(tree, inline=True, in_blocks=True)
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
    skeleton, objects, layout, data, blocks = state
    leaves = list(objects) + (staging.split_bytes(data, layout) if layout else [])
    for block, shapes in blocks:
        leaves += transfer.carve(block, shapes)
    return _build(skeleton, leaves)
