"""Trees under torch's pytree, and so under vmap, grad, export and checkpointing."""

from __future__ import annotations

from typing import Any

from torch.utils import _pytree

from .._tree.base import Tree
from .._walk import walk


def _flatten(tree: Any) -> tuple[list[Any], list[str]]:
    items = walk.children(tree)
    return list(items.values()), list(items)


def _flatten_with_keys(tree: Any) -> tuple[list[tuple[Any, Any]], list[str]]:
    values, keys = _flatten(tree)
    return [(_pytree.MappingKey(key), value) for key, value in zip(keys, values)], keys


def register(cls: type[Tree], name: str) -> None:
    """As a dict is registered. Unflattening converts nothing: transforms use other leaves."""

    def unflatten(values: Any, keys: list[str]) -> Any:
        return walk.new_tree(cls, dict(zip(keys, values)))

    _pytree.register_pytree_node(
        cls, _flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=_flatten_with_keys
    )
