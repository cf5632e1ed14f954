"""The one switch between the Cython walk and the one that torch.compile can trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from . import call, node, structure, traced
from .call import Call
from .containers import TENSOR, TREE, TREE_RULES
from .structure import Structure
from .tags import Rules

_F = TypeVar("_F")
_traced: Any = traced  # it has the interface of the three Cython modules


def is_traced() -> bool:
    return is_dynamo_compiling()


def constant_when_compiled(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def tag(obj: Any) -> int:
    return traced.tag(obj) if is_dynamo_compiling() else TREE_RULES.tag(obj)


def children(tree: Any) -> dict[str, Any]:
    """The node's own dict of children."""
    return (_traced if is_dynamo_compiling() else node).children(tree)


def set_children(tree: Any, items: dict[str, Any]) -> None:
    (_traced if is_dynamo_compiling() else node).set_children(tree, items)


def new_tree(cls: type[_F], items: dict[str, Any]) -> _F:
    tree = object.__new__(cls)
    set_children(tree, items)
    return tree


def flatten(obj: Any, rules: Rules = TREE_RULES) -> tuple[list[Any], Structure]:
    return (_traced if is_dynamo_compiling() else structure).flatten(obj, rules)


def leaves_of(obj: Any) -> list[Any]:
    return (_traced if is_dynamo_compiling() else structure).leaves_of(obj)


def convert(obj: Any, family: type, function: Callable[[Any], Any], ready: type | None) -> Any:
    """New nodes over `function(leaf)`. A row's cells, and leaves of the type `ready`, stay."""
    return (_traced if is_dynamo_compiling() else structure).convert(obj, family, function, ready)


def is_tree(obj: Any) -> bool:
    """Whether `obj` is a tree or any other mapping."""
    return (_traced if is_dynamo_compiling() else call).is_tree(obj)


def has_tree(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return (_traced if is_dynamo_compiling() else call).has_tree(args, kwargs)


def bind(
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    data_tag: int = TENSOR,
    rules: Rules = TREE_RULES,
    strict: bool = False,
) -> Call:
    """Align the trees among the arguments.

    With `strict`, as always among the trees of a list, a leaf does not spread over a subtree.
    """
    binder = _traced if is_dynamo_compiling() else call
    return binder.bind(args, kwargs or {}, data_tag, rules, strict)


def has_nodes(obj: Any) -> bool:
    """Whether the walk descends into `obj`, as it does not into a list of numbers."""
    return tag(obj) >= TREE and flatten(obj)[1].paths(True) != [()] or is_tree(obj)
