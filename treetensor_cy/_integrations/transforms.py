"""Trees under torch's pytree, and so under vmap, grad, export and checkpointing."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _pytree

from .._facade.classes import Tensor
from .._facade.engine import current
from .._facade.tree import Tree, new_tree


def _flatten(tree: Any) -> tuple[list[Any], list[str]]:
    items = current().children(tree)
    return list(items.values()), list(items)


def _flatten_with_keys(tree: Any) -> tuple[list[tuple[Any, Any]], list[str]]:
    values, keys = _flatten(tree)
    return [(_pytree.MappingKey(key), value) for key, value in zip(keys, values)], keys


def register(cls: type[Tree]) -> None:
    """As a dict is registered. Unflattening converts nothing: transforms use other leaves."""

    def unflatten(values: Any, keys: list[str]) -> Any:
        return new_tree(current(), cls, dict(zip(keys, values)))

    name = f"{cls.__module__}.{cls.__qualname__}"
    _pytree.register_pytree_node(
        cls, _flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=_flatten_with_keys
    )


def from_module(module: torch.nn.Module, buffers: bool = False) -> Tensor:
    """The module's own Parameters, and optionally its buffers, nested like its submodules.

    A tied Parameter appears under each of its names, as in `state_dict()`.
    """
    named: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    if buffers:
        named.update(module.named_buffers(remove_duplicate=False))
    return Tree.unflatten_keys(Tensor(named))
