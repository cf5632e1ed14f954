"""The one description of a stored tree, which pickles hold as it is and files as JSON.

In a skeleton, a node is `(class or its name, children, context)`, with the children in a dict or a
list. A leaf is its number among the stored leaves, and tied leaves have one number.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._leaves.kinds import identity
from .._tree.tensor import Tensor
from .._tree.values import Object, Size
from .._walk import containers, errors
from .._walk.node import Node
from .._walk.structure import Structure

# By name, so that torch.load has nothing to allow.
CLASSES: dict[str, Any] = {
    "Tensor": Tensor,
    "Size": Size,
    "Object": Object,
    "list": list,
    "tuple": tuple,
}
_NAMES = {cls: name for name, cls in CLASSES.items()}


def distinct(leaves: list[Any]) -> tuple[list[Any], list[int]]:
    """Each leaf once, and each position's number among them."""
    numbers: dict[Any, int] = {}
    unique: list[Any] = []
    chosen = []
    for leaf in leaves:
        key = identity(leaf), type(leaf), getattr(leaf, "requires_grad", None) is True
        chosen.append(numbers.setdefault(key, len(unique)))
        if chosen[-1] == len(unique):
            unique.append(leaf)
    return unique, chosen


def describe(structure: Structure, numbers: Sequence[int]) -> Any:
    return structure.fold(
        numbers.__getitem__,
        lambda cls, children, context: (_NAMES.get(cls, cls), children, context),
    )


def build(node: Any, leaves: Sequence[Any], depth: int = 0) -> Any:
    if type(node) is int:
        return leaves[node]
    if depth >= errors.MAX_DEPTH:
        raise errors.too_deep()
    cls, parts, context = node
    cls = CLASSES[cls] if isinstance(cls, str) else cls
    children: Any
    if isinstance(parts, dict):
        children = {
            str.__str__(key): leaves[part] if type(part) is int else build(part, leaves, depth + 1)
            for key, part in parts.items()
        }
    else:
        children = [build(part, leaves, depth + 1) for part in parts]
    if issubclass(cls, Node):
        return cls._with_children(children)  # type: ignore[attr-defined]
    answer = containers.classify_tree(cls)
    if not isinstance(answer, int):
        return answer.rebuild(cls, children, context)
    if answer < containers.TREE:
        raise ValueError(f"{cls.__qualname__} is not a tree node here; register it before loading")
    return cls(children)
