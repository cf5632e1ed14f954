"""The engine outside torch.compile: the Cython walk, with the kernels."""

from .._core.call import bind, has_tree, is_tree
from .._core.containers import TREE_RULES
from .._core.node import children, set_children
from .._core.structure import convert, flatten, leaves_of

__all__ = [
    "bind",
    "children",
    "convert",
    "flatten",
    "has_tree",
    "is_tree",
    "kind",
    "leaves_of",
    "set_children",
]

kind = TREE_RULES.kind
