"""Applying functions to the leaves of plain containers, by the leaves' types."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._ops import transfer
from .._walk import containers
from .._walk.containers import Container, PerBatch, PerRow, TensorLike
from .._walk.handlers import dispatch
from .._walk.node import Node
from .._walk.structure import flatten
from .._walk.tags import Rules


def _classifier(mapping_type: type, sequences: bool) -> Callable[[type], Any]:
    dict_subclass = Container(containers.MAPPING.take, lambda _, items, __: mapping_type(items))

    def classify(cls: type) -> Any:
        if cls is dict or issubclass(cls, Node):
            return containers.classify_plain(cls)
        if issubclass(cls, dict):
            return dict_subclass
        if not sequences or not issubclass(cls, (list, tuple)):
            return containers.CONSTANT
        if cls in (list, tuple) or containers.is_namedtuple(cls):
            return containers.classify_plain(cls)
        return containers.SEQUENCE

    return classify


_DICT_RULES = Rules(_classifier(dict, sequences=False))
_CONTAINER_RULES = Rules(_classifier(OrderedDict, sequences=True), ordered_dicts=True)


def dict_apply(data: Mapping[Any, Any], transform: Callable[[Any], Any]) -> Any:
    """`transform` of each value of nested dicts. Lists and tuples are leaves.

    >>> dict_apply({"a": "xy", "b": {"c": [0]}}, len)
    {'a': 2, 'b': {'c': 1}}
    """
    return dispatch(
        data if isinstance(data, (dict, Node)) else dict(data), {object: transform}, _DICT_RULES
    )


def recursive_dict_list_tuple_apply(
    data: Any, type_handler_map: Mapping[Any, Callable[[Any], Any]]
) -> Any:
    """Give each leaf of nested dicts, lists and tuples to the first handler that fits its type.

    Dicts come back as `OrderedDict`s. A container type as a handler raises `ValueError`, and a
    leaf with no handler `NotImplementedError`.

    >>> recursive_dict_list_tuple_apply([1, ("a", True)], {bool: str, int: float, str: len})
    [1.0, (1, 'True')]
    """
    for cls in type_handler_map:
        if isinstance(cls, type) and issubclass(cls, (dict, list, tuple, Node)):
            raise ValueError(f"{cls.__name__} is walked, so it cannot have a handler")
    return dispatch(data, type_handler_map, _CONTAINER_RULES)


def to_device(data: Any, device: torch.device | str | int) -> Any:
    """Move each tensor of nested containers, the small ones in one transfer.

    Strings, None and Columns pass through; any other leaf raises `NotImplementedError`.

    >>> to_device([torch.ones(1), "name"], "meta")[0].device
    device(type='meta')
    """
    device = torch.device(device)
    moved: dict[int, torch.Tensor] = {}
    if transfer.is_staged(device):
        leaves = flatten(data, _CONTAINER_RULES)[0]
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        moved = {id(tensors[i]): x for i, x in transfer.move_small(tensors, device, False).items()}

    def move(tensor: Any) -> Any:
        return moved.pop(id(tensor)) if id(tensor) in moved else tensor.to(device)

    handlers = {
        (torch.Tensor, TensorLike, PerBatch): move,
        (str, type(None), PerRow): lambda value: value,
    }
    return dispatch(data, handlers, _CONTAINER_RULES)


def tensor_to_str(tensor: torch.Tensor) -> str:
    """The values as a flat list with three significant digits, for logs.

    >>> tensor_to_str(torch.tensor([[1.2345, 1e-5], [1000, 0]]))
    '[1.23, 1e-05, 1e+03, 0]'
    """
    return f"[{', '.join(map('{:.3g}'.format, tensor.flatten().tolist()))}]"
