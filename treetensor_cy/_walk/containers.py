"""Which Python types are nodes, and how those without C support come apart."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, UserString, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from .node import Node
from .tags import Rules, Tag

CONSTANT, NUMBER, ARRAY, COLUMN, TENSOR, TREE, DICT, LIST, TUPLE, OTHER = map(int, Tag)


@dataclasses.dataclass(frozen=True)
class Container:
    """One family of container types.

    `take` gives the children, as a dict (paired by key) or a sequence (paired by position),
    and a context. `rebuild(cls, children, context)` is its inverse.
    """

    take: Callable[[Any], tuple[Any, Any]]
    rebuild: Callable[[Any, Any, Any], Any]
    is_mapping: bool = False
    has_context: bool = False  # operands must have the same class and context
    is_always_node: bool = False  # even with no tensor inside
    is_list: bool = False  # with no tensor inside, its items are rows


class TensorLike:
    """Base of the leaves that are not a `torch.Tensor` but take part in its operations."""

    __slots__ = ()


class PerRow:
    """Base of the leaves that hold one Python value per row."""

    __slots__ = ()


class PerBatch:
    """Base of the constants that may hold tensors, which follow a move to another device."""

    __slots__ = ()

    def to(self, device: Any, non_blocking: bool = False) -> Any:
        raise NotImplementedError


class PerOutput(tuple):
    """A label for each output of an operation that has several."""


class Leading:
    """An operand that lines up with the first dimensions of each leaf."""

    __slots__ = ("value",)
    __array_ufunc__ = None

    def __init__(self, value: Any) -> None:
        self.value = value

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        # Lets torch's argument parser pass it on to the tree beside it.
        return NotImplemented


class Fields(tuple):
    """A tuple that is a node whatever it holds, and is rebuilt as a plain one."""

    _fields, _make = (), tuple


Fields.__name__ = "tuple"  # in messages


def is_tuple_of_parts(leaf: Any, node: Any) -> bool:
    """Whether a tuple of plain values pairs with a node by position."""
    return type(leaf) is tuple and isinstance(node, tuple) and len(leaf) == len(node)


def rebuild_dataclass(cls: Any, fields: Mapping[str, Any], context: Any = None) -> Any:
    # Skips __init__: __post_init__ has already run on the original.
    instance = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def _take_dataclass(instance: Any) -> tuple[dict[str, Any], None]:
    names = [field.name for field in dataclasses.fields(instance)]
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)}, None


def _take_mapping(mapping: Any) -> tuple[dict[Any, Any], None]:
    return dict(mapping.items()), None


def _take_sequence(sequence: Any) -> tuple[list[Any], None]:
    return list(sequence), None


def _take_torch_node(node: Any) -> tuple[list[Any], Any]:
    items, context = _pytree.SUPPORTED_NODES[type(node)].flatten_fn(node)
    return list(items), context


MAPPING = Container(_take_mapping, lambda cls, items, _: cls(items), is_mapping=True)
DEFAULTDICT = Container(
    lambda mapping: (dict(mapping), mapping.default_factory),
    lambda cls, items, factory: cls(factory, items),
    is_mapping=True,
)
SEQUENCE = Container(_take_sequence, lambda cls, items, _: cls(items))
NAMEDTUPLE = Container(_take_sequence, lambda cls, items, _: cls._make(items), is_always_node=True)
LIST_SUBCLASS = dataclasses.replace(SEQUENCE, is_list=True)
OTHER_SEQUENCE = Container(_take_sequence, lambda cls, items, _: items, is_list=True)
DEQUE = Container(
    lambda queue: (list(queue), queue.maxlen), lambda cls, items, n: cls(items, n), is_list=True
)
DATACLASS = Container(_take_dataclass, rebuild_dataclass)
TORCH_NODE = Container(
    _take_torch_node,
    lambda cls, items, context: _pytree.SUPPORTED_NODES[cls].unflatten_fn(items, context),
    has_context=True,
)

_EXACT: dict[type, int] = {dict: DICT, list: LIST, tuple: TUPLE}
_registered: dict[type, Container] = {}


def is_return_type(cls: type) -> bool:
    return issubclass(cls, tuple) and cls.__module__ == "torch.return_types"


def is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_make")


def like_outputs(example: Any, trees: Sequence[Any]) -> Any:
    """In a tuple of the type that torch or numpy gave for a leaf."""
    cls = type(example)
    if is_return_type(cls):
        return cls(trees)
    return cls(*trees) if cls is not tuple and is_namedtuple(cls) else tuple(trees)


def have_same_fields(left: Any, right: Any) -> bool:
    """In two named types that differ otherwise, a position may mean another field."""
    return is_namedtuple(left) and is_namedtuple(right) and left._fields == right._fields


def is_sequence(cls: type) -> bool:
    """Whether its items are values of their own, unlike those of a string."""
    whole = (str, bytes, bytearray, memoryview, UserString, PerRow)
    return issubclass(cls, Sequence) and not issubclass(cls, whole)


def leaf_tag(cls: type) -> int:
    if cls is type(None):  # torch 2.9 cannot trace `hasattr` on it
        return CONSTANT
    if issubclass(cls, (torch.Tensor, TensorLike)) or hasattr(cls, "is_tensor_stand_in"):
        return TENSOR
    if issubclass(cls, PerRow):
        return COLUMN
    if issubclass(cls, np.ndarray):
        return ARRAY
    if issubclass(cls, (int, float, complex, np.number, np.bool_)):
        return CONSTANT if issubclass(cls, np.timedelta64) else NUMBER
    return CONSTANT


def classify_plain(cls: type) -> int | Container:
    """The nodes of `ttorch.pytree`: exact container types, as in torch."""
    if cls is dict or cls is list or cls is tuple:
        return _EXACT[cls]
    if issubclass(cls, Node):
        return TREE
    if issubclass(cls, torch.Tensor):
        return TENSOR
    if cls in _registered:
        return _registered[cls]
    if is_return_type(cls):
        return SEQUENCE
    if is_namedtuple(cls):
        return NAMEDTUPLE
    if cls is OrderedDict:
        return MAPPING
    if cls is defaultdict:
        return DEFAULTDICT
    if cls is deque:
        return DEQUE
    return leaf_tag(cls)


def classify_tree(cls: type) -> int | Container:
    """The nodes of a tree tensor: also subclasses, any mapping and any dataclass."""
    answer = classify_plain(cls)
    if not isinstance(answer, int) or answer != CONSTANT or cls in (torch.Size, str, type(None)):
        return answer
    # DI-treetensor's trees have a mapping's methods, but not its base class.
    is_di_tree = hasattr(cls, "_detach") and hasattr(cls, "items")
    if issubclass(cls, Mapping) or is_di_tree:
        return MAPPING
    if issubclass(cls, (list, tuple)):
        return LIST_SUBCLASS if issubclass(cls, list) else SEQUENCE
    if hasattr(cls, "__dataclass_fields__"):
        return DATACLASS
    is_torch_node = cls in _pytree.SUPPORTED_NODES and cls.__module__ != "builtins"
    if is_torch_node:
        return TORCH_NODE
    return OTHER_SEQUENCE if is_sequence(cls) else CONSTANT


PLAIN_RULES = Rules(classify_plain)
TREE_RULES = Rules(classify_tree, for_tensors=True, lists_need_data=True)
# In a tree of Python values, `(True, False)` is what the node `(h, c)` has become.
VALUE_RULES = Rules(classify_tree, for_tensors=True)


def register(cls: type, take: Callable[[Any], Any], rebuild: Callable[..., Any]) -> None:
    """Make `cls` a node, for torch's transforms too."""
    if not isinstance(cls, type):
        raise TypeError(f"only a class can be registered, got {cls!r}")
    answer = classify_plain(cls)
    if answer is not NAMEDTUPLE and answer != CONSTANT:
        raise ValueError(f"{cls.__qualname__} is already registered as a node or a leaf")
    _registered[cls] = Container(take, rebuild, has_context=True, is_always_node=True)
    if cls not in _pytree.SUPPORTED_NODES:
        _register_with_torch(cls, take, rebuild)
    for rules in (PLAIN_RULES, TREE_RULES, VALUE_RULES):
        rules.forget()


def _register_with_torch(
    cls: type, take: Callable[[Any], Any], rebuild: Callable[..., Any]
) -> None:
    def flatten(node: Any) -> tuple[list[Any], Any]:
        items, context = take(node)
        keys = tuple(items) if isinstance(items, dict) else None
        return list(items if keys is None else items.values()), (keys, context)

    def flatten_with_keys(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
        values, (keys, context) = flatten(node)
        named: Any = map(_pytree.GetAttrKey if keys else _pytree.SequenceKey, keys or count())  # type: ignore[arg-type]
        return list(zip(named, values)), (keys, context)

    def unflatten(values: Any, state: Any) -> Any:
        keys, context = state
        return rebuild(cls, list(values) if keys is None else dict(zip(keys, values)), context)

    _pytree.register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)


def as_dataclass(field: str) -> tuple[dict[str, Any], Any]:
    """`__dataclass_fields__` and `__dataclass_params__` for a class with this one field.

    FSDP and DDP look for tensors in dicts and dataclasses only. They read the field, and rebuild
    an instance with `cls(field=value)`.
    """
    spec = (field, Any, dataclasses.field(default=None, kw_only=True))
    model: Any = dataclasses.make_dataclass("Model", [spec], init=False, repr=False, eq=False)
    return model.__dataclass_fields__, model.__dataclass_params__
