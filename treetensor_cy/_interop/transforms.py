"""Trees under torch's pytree, and so under vmap, grad, export and checkpointing."""

from __future__ import annotations

from typing import Any

from torch.utils import _pytree

from .._tree.base import Tree
from .._walk import walk


def _flatten(tree: Any) -> tuple[list[Any], list[Any]]:
    """A Schema's unset fields go into the context, as `[key]`: `vmap` and `grad` refuse None."""
    items = walk.children(tree)
    if not type(tree)._is_declared:
        return list(items.values()), list(items)
    keys = [[key] if value is None else key for key, value in items.items()]
    return [value for value in items.values() if value is not None], keys


def _flatten_with_keys(tree: Any) -> tuple[list[tuple[Any, Any]], list[Any]]:
    values, keys = _flatten(tree)
    names = [key for key in keys if isinstance(key, str)]
    return [(_pytree.MappingKey(name), value) for name, value in zip(names, values)], keys


def register(cls: type[Tree], name: str) -> None:
    """As a dict is registered. Unflattening converts nothing: transforms use other leaves."""

    def unflatten(values: Any, keys: list[Any]) -> Any:
        rest = iter(values)
        pairs = [(key, next(rest)) if isinstance(key, str) else (key[0], None) for key in keys]
        return walk.new_tree(cls, dict(pairs))

    _pytree.register_pytree_node(
        cls, _flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=_flatten_with_keys
    )
