"""Flatten, rebuild and map plain containers, with the interface of `torch.utils._pytree`."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch.utils._pytree import GetAttrKey, MappingKey, SequenceKey, keystr

from ._walk import containers
from ._walk.specs import (
    LeafSpec,
    TreeSpec,
    broadcast_to_and_flatten,
    tree_flatten,
    tree_leaves,
    tree_map,
)

__all__ = [
    "GetAttrKey",
    "LeafSpec",
    "MappingKey",
    "SequenceKey",
    "TreeSpec",
    "broadcast_to_and_flatten",
    "keystr",
    "register_dataclass",
    "register_pytree_node",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_map_with_path",
    "tree_structure",
    "tree_transpose",
    "tree_unflatten",
]

IsLeaf = Callable[[Any], bool] | None
KeyPath = tuple[Any, ...]


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> Any:
    """The inverse of `tree_flatten`.

    >>> ttorch.pytree.tree_unflatten([1, 2], ttorch.pytree.tree_structure({"a": (0, 0)}))
    {'a': (1, 2)}
    """
    if not isinstance(treespec, TreeSpec):
        raise TypeError(f"expected (leaves, treespec), got a {type(treespec).__name__} second")
    return treespec.unflatten(leaves)


def tree_structure(tree: Any, is_leaf: IsLeaf = None) -> TreeSpec:
    """The `TreeSpec` of `tree`.

    >>> ttorch.pytree.tree_structure([1, {"a": 2}]).num_leaves
    2
    """
    return tree_flatten(tree, is_leaf)[1]


def tree_map_only(
    type_or_types_or_pred: Any, /, func: Callable[[Any], Any], tree: Any, is_leaf: IsLeaf = None
) -> Any:
    """`tree_map` on the leaves of some types, or that a predicate accepts.

    >>> ttorch.pytree.tree_map_only(int, abs, [-1, "a"])
    [1, 'a']
    """
    wanted = type_or_types_or_pred
    if isinstance(wanted, (type, tuple, types.UnionType)):
        return tree_map(lambda x: func(x) if isinstance(x, wanted) else x, tree, is_leaf=is_leaf)
    if not callable(wanted):
        raise TypeError("expected a type, a tuple of types or a predicate")
    return tree_map(lambda x: func(x) if wanted(x) else x, tree, is_leaf=is_leaf)


def _key_paths(spec: TreeSpec) -> list[KeyPath]:
    def on_node(cls: type, children: Any, context: Any) -> list[KeyPath]:
        keys: Iterable[Any]
        if isinstance(children, dict):
            keys = map(MappingKey if issubclass(cls, Mapping) else GetAttrKey, children)
            children = children.values()
        elif containers.is_namedtuple(cls):
            keys = map(GetAttrKey, cls._fields)  # type: ignore[attr-defined]
        else:
            keys = map(SequenceKey, range(len(children)))
        return [(key, *path) for key, paths in zip(keys, children) for path in paths]

    return spec.fold(lambda position: [()], on_node)


def tree_flatten_with_path(
    tree: Any, is_leaf: IsLeaf = None
) -> tuple[list[tuple[KeyPath, Any]], TreeSpec]:
    """Like `tree_flatten`, with each leaf as `(path, leaf)`.

    >>> [(path, leaf)], _ = ttorch.pytree.tree_flatten_with_path({"a": [7]})
    >>> ttorch.pytree.keystr(path), leaf
    ("['a'][0]", 7)
    """
    leaves, spec = tree_flatten(tree, is_leaf)
    return list(zip(_key_paths(spec), leaves)), spec


def tree_map_with_path(
    func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: IsLeaf = None
) -> Any:
    """Like `tree_map`, with each leaf's path as the first argument.

    >>> ttorch.pytree.tree_map_with_path(lambda path, _: len(path), [0, [0]])
    [1, [2]]
    """
    leaves, spec = tree_flatten(tree, is_leaf)
    return spec.unflatten(map(func, _key_paths(spec), leaves, *map(spec.flatten_up_to, rests)))


def tree_transpose(outer_treespec: TreeSpec, inner_treespec: TreeSpec, tree: Any) -> Any:
    """Turn an outer tree of inner trees inside out: a list of dicts into a dict of lists.

    >>> outer, inner = map(ttorch.pytree.tree_structure, ([0, 0], {"a": 0}))
    >>> ttorch.pytree.tree_transpose(outer, inner, [{"a": 1}, {"a": 2}])
    {'a': [1, 2]}
    """
    rows = [inner_treespec.flatten_up_to(row) for row in outer_treespec.flatten_up_to(tree)]
    columns = ([row[i] for row in rows] for i in range(inner_treespec.num_leaves))
    return inner_treespec.unflatten(map(outer_treespec.unflatten, columns))


def register_pytree_node(
    cls: type,
    flatten_fn: Callable[[Any], tuple[Iterable[Any], Any]],
    unflatten_fn: Callable[[Iterable[Any], Any], Any],
) -> None:
    """Make `cls` a node, here and inside a `Tensor`.

    `flatten_fn(obj)` returns `(children, context)`; `unflatten_fn(children, context)` undoes it.

    >>> class Box(list): ...
    >>> ttorch.pytree.register_pytree_node(Box, lambda x: (x, None), lambda x, _: Box(x))
    >>> ttorch.pytree.tree_map(abs, Box([-1]))
    [1]
    """

    def take(obj: Any) -> tuple[list[Any], Any]:
        flat = flatten_fn(obj)
        is_pair = isinstance(flat, (tuple, list)) and len(flat) == 2
        if not is_pair or not isinstance(flat[0], Iterable) or isinstance(flat[0], (str, dict)):
            raise TypeError(
                f"the flatten function of {cls.__qualname__} must return (children, context), "
                f"got {flat!r:.80}"
            )
        return list(flat[0]), flat[1]

    def rebuild(_: type, children: list[Any], context: Any) -> Any:
        return unflatten_fn(children, context)

    containers.register(cls, take, rebuild)


def register_dataclass(cls: type, *, field_names: Sequence[str] | None = None) -> type:
    """Make a dataclass a node. Fields left out of `field_names` are carried as context.

    >>> import dataclasses
    >>> Pair = dataclasses.make_dataclass("Pair", ["x", "y"])
    >>> ttorch.pytree.tree_leaves(ttorch.pytree.register_dataclass(Pair)(1, 2))
    [1, 2]
    """
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        raise ValueError(f"{cls!r} is not a dataclass")
    every = [field.name for field in dataclasses.fields(cls)]
    walked = every if field_names is None else list(field_names)
    if not set(walked) <= set(every):
        raise ValueError(f"{cls.__qualname__} has no fields {sorted(set(walked) - set(every))}")
    carried = [name for name in every if name not in walked]

    def take(obj: Any) -> tuple[dict[str, Any], Any]:
        children = {name: getattr(obj, name) for name in walked}
        return children, tuple(getattr(obj, name) for name in carried)

    def rebuild(_: type, children: dict[str, Any], context: Any) -> Any:
        return containers.rebuild_dataclass(cls, {**children, **dict(zip(carried, context))})

    containers.register(cls, take, rebuild)
    return cls
