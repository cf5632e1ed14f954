"""What all trees share: the mapping interface, attribute access and key tools."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, ItemsView, Iterator, KeysView, MutableMapping, ValuesView
from typing import Any, ClassVar, TypeVar, overload

from typing_extensions import Self, Unpack

from .._kernels.spares import keep_spares_of
from .._ops.entry import EXECUTORS, get_item, speed_up_operators
from .._walk import paths, walk
from .._walk.containers import TREE_RULES
from .._walk.errors import Path, bad_key, format_path
from .._walk.node import Node, Shadowable, speed_up_attributes
from .._walk.structure import leaves_of
from . import display

_T = TypeVar("_T", bound="Tree")
_REQUIRED: Any = object()

# Integrations that must hear of every tree class, users' subclasses included.
subclass_hooks: list[Callable[[type], None]] = []


class Member(Shadowable):
    """A method or property that yields to a key of the same name.

    The C attribute lookup unwraps it; `__get__` serves torch.compile, `super()` and the class.
    """

    __slots__ = ("name", "getter")

    def __init__(self, name: str, target: Any) -> None:
        self.name, self.target = name, target
        self.native = EXECUTORS.get(target) if callable(target) else None
        self.getter = target.fget if isinstance(target, property) else None

    def __get__(self, tree: Any, owner: Any = None) -> Any:
        if tree is None:
            return self.target
        items = walk.children(tree)
        if self.name in items:
            return items[self.name]
        if self.getter is not None:
            return self.getter(tree)
        return functools.partial(self.target, tree)


def add_member(cls: type, name: str, target: Any) -> None:
    setattr(cls, name, target if _is_reserved(name) else Member(name, target))


def _is_reserved(name: str) -> bool:
    return name.startswith("_") or name in ("keys", "items")


def yield_to_keys(cls: type[_T]) -> type[_T]:
    for name, target in list(vars(cls).items()):
        if not _is_reserved(name):
            add_member(cls, name, target)
    return cls


def copy_nodes(tree: Any, family: Any = None) -> Any:
    leaves, structure = walk.flatten(tree, type(tree)._rules)
    return structure.build(leaves, family or type(tree)._family())


@yield_to_keys
class Tree(Node):
    """A mutable mapping from strings to leaves and subtrees.

    Any public name can be a key and hide the method, so this library never calls a public
    method on a tree: it writes `Tree.get(tree, key)`.
    """

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    _rules: ClassVar[Any] = TREE_RULES
    # Leaves of exactly this type need no conversion.
    _ready: ClassVar[type | None] = None
    _is_declared: ClassVar[bool] = False  # its class says which keys it has
    _may_decide_stacking: ClassVar[bool] = False  # see `Schema._decides_stacking`
    _holds_data: ClassVar[bool] = False  # tensors or arrays, rather than Python values
    _walks_to_arrays: ClassVar[bool] = True  # else a plain dict of them is one row's cell

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        speed_up_attributes(cls)
        keep_spares_of(cls)
        speed_up_operators(cls, Tree.__setitem__)
        for hook in subclass_hooks:
            hook(cls)

    def __init__(self, data: Any = None) -> None:
        data = {} if data is None else data
        if not walk.is_tree(data):
            raise TypeError(f"{type(self).__name__} needs a mapping, got {type(data).__name__}")
        walk.set_children(self, walk.children(self._convert(data)))

    @classmethod
    def _family(cls) -> type[Tree]:
        """The class that plain mappings become inside this tree."""
        raise NotImplementedError

    @classmethod
    def _convert(cls, value: Any) -> Any:
        """New nodes over the converted leaves of `value`."""
        leaves, structure = walk.flatten(value)
        return structure.build(leaves, cls._family())

    @classmethod
    def _is_cell(cls, value: Any) -> bool:
        """For a number, an array or a container that is a leaf here: is it from a Column?"""
        return False

    @classmethod
    def _takes_cell(cls, key: str) -> bool:
        """Whether another row's cell may stand at this key unconverted."""
        return cls._holds_data

    def _adopt(self, path: Path, value: Any) -> Any:
        """The value as it is to stand in this tree."""
        if type(value) is self._ready or isinstance(value, self._family()):
            return value
        if paths.replaces_cell(self, path, value):
            return value
        # Converted under its own path, so that an error names the whole of it.
        name = format_path(path)
        return walk.children(self._convert_beside({name: value}))[name]

    def _adopt_below(self, path: Path, value: Any) -> Any:
        """As `_adopt`, but by the node that will hold the value, if that has rules of its own."""
        parent, depth = paths.find(self, path[:-1])
        if not isinstance(parent, Tree):  # a tuple, say, which the nearest tree node holds
            return Tree._adopt(self, path, value)
        return (
            parent._adopt(path[depth:], value)
            if parent._is_declared
            else Tree._adopt(self, path, value)
        )

    def _remove(self, key: str) -> Any:
        return walk.children(self).pop(key)

    @classmethod
    def _with_children(cls, children: dict[str, Any]) -> Any:
        """A node like one of this class, which may have other keys."""
        return walk.new_tree(cls, children)

    def _convert_beside(self, value: Any) -> Any:
        return self._convert(value)

    def _index(self, index: Any) -> Any:
        raise bad_key(index)

    def _write(self, index: Any, value: Any) -> None:
        raise bad_key(index)

    @overload
    def __getitem__(self, key: str | tuple[str, Unpack[tuple[str | int, ...]]]) -> Any: ...
    @overload
    def __getitem__(self, key: object) -> Self: ...
    def __getitem__(self, key: Any) -> Any:
        if not walk.is_dynamo_compiling():
            return get_item(self, key)
        return self._at_path(key) if paths.is_path(key) else self._index(key)

    def _at_path(self, key: Any) -> Any:
        return paths.get(self, paths.as_path(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(key) is int or not paths.is_path(key):
            return self._write(key, value)
        path = paths.as_path(key)
        if len(path) == 1:
            walk.children(self)[path[0]] = self._adopt(path, value)
        else:
            value = self._adopt_below(path, value)
            paths.put(self, path, value, functools.partial(walk.new_tree, self._family()))

    def __delitem__(self, key: Any) -> None:
        paths.remove(self, paths.as_path(key))

    def __contains__(self, key: object) -> bool:
        if not paths.is_path(key):
            return False
        path = paths.as_path(key)
        return paths.find(self, path)[1] == len(path)

    def __len__(self) -> int:
        return len(walk.children(self))

    def __iter__(self) -> Iterator[str]:
        return iter(walk.children(self))

    def __reversed__(self) -> Iterator[str]:
        return reversed(walk.children(self))

    def __getattr__(self, name: str) -> Any:
        message = f"{type(self).__name__} has no key or attribute {name!r}"
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(message)
        items = walk.children(self)
        if name in items:
            return items[name]
        raise AttributeError(f"{message}; {paths.nearest_keys(name, items)}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("keys", "items"):
            raise AttributeError(f"t.{name} is always the method; write t[{name!r}] = value")
        if name[:2] == "__" and name.endswith("__"):
            return object.__setattr__(self, name, value)
        items = walk.children(self)
        if name not in items:
            declared = getattr(type(self), name, None)
            if isinstance(declared, property) and declared.fset is not None:
                return declared.fset(self, value)
        items[name] = value if type(value) is self._ready else self._adopt((name,), value)

    def __delattr__(self, name: str) -> None:
        items = walk.children(self)
        if name not in items:
            raise AttributeError(f"no key {name!r} to delete; {paths.nearest_keys(name, items)}")
        self._remove(name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *(key for key in self if key.isidentifier())})

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        # numpy would otherwise make an array of the keys.
        raise TypeError("a tree is not one array; convert its leaves, as t.numpy() does")

    def __getitems__(self, indices: Any) -> None:
        # What a DataLoader calls on its dataset.
        raise TypeError("len() of a tree counts its keys, not its rows; use ttorch.Dataset(tree)")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        from .._storage.pickling import reduce_tree  # which builds on the tree classes

        return reduce_tree(self, protocol)

    __repr__ = display.draw
    _repr_html_ = display.to_html
    summary = display.summary

    def __copy__(self: _T) -> _T:
        return copy_nodes(self)

    def __deepcopy__(self: _T, memo: dict[int, Any]) -> _T:
        leaves, structure = walk.flatten(self)
        return structure.build(copy.deepcopy(leaves, memo), self._family())

    def keys(self) -> KeysView[str]:
        return walk.children(self).keys()

    def items(self) -> ItemsView[str, Any]:
        return walk.children(self).items()

    def values(self) -> ValuesView[Any]:
        return walk.children(self).values()

    def get(self, key: Any, default: Any = None) -> Any:
        """The value at a key or path, or `default`."""
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, default: Any = _REQUIRED) -> Any:
        """Remove and return the value at a key or path."""
        if default is not _REQUIRED and key not in self:
            return default
        return paths.remove(self, paths.as_path(key))

    def popitem(self) -> tuple[str, Any]:
        """Remove and return the last key and its value."""
        if len(self) == 0:
            raise KeyError("popitem() of an empty tree")
        key = next(reversed(self))
        return key, self._remove(key)

    def clear(self) -> None:
        if self._is_declared:
            raise TypeError(f"{type(self).__name__} cannot lose its fields")
        walk.children(self).clear()

    def setdefault(self, key: Any, default: Any = None) -> Any:
        path = paths.as_path(key)
        if path not in self:
            self[path] = default
        return self[path]

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Merge nested keys. Nothing changes if any value is refused."""
        updates = {**dict(other.items() if walk.is_tree(other) else other), **more}
        walk.flatten(updates)  # refuses bad keys and cycles
        cells = [key for key in paths.cell_keys(other) if key not in more]
        for items, key, value in list(self._plan_merge(self, updates, (), cells)):
            items[key] = value

    def _plan_merge(
        self, node: Any, updates: Any, path: Path, cells: list[str]
    ) -> Iterator[tuple[Any, str, Any]]:
        items = walk.children(node)
        for key, value in updates.items():
            if walk.is_tree(value) and isinstance(items.get(key), Node):
                yield from self._plan_merge(items[key], value, (*path, key), paths.cell_keys(value))
            elif key in cells and type(node)._takes_cell(key):
                yield items, key, value
            else:
                yield items, key, self._adopt_below((*path, key), value)

    def copy(self: _T) -> _T:
        """New nodes over the same leaves."""
        return copy_nodes(self)

    def to_dict(self) -> dict[str, Any]:
        """Plain nested dicts over the same leaves.

        >>> Tensor({"a": 1, "b": {"c": 2}}).to_dict()
        {'a': tensor(1), 'b': {'c': tensor(2)}}
        """
        return copy_nodes(self, dict)

    json = to_dict

    def leaves(self) -> list[Any]:
        """Every leaf in key order, constants and Columns included.

        >>> Tensor({"a": 1, "b": {"c": 2}}).leaves()
        [tensor(1), tensor(2)]
        """
        return walk.leaves_of(self)

    def paths(self) -> list[Path]:
        """The path of each of `leaves()`, as a tuple of keys and indices.

        >>> Tensor({"a": 1, "b": {"c": 2}}).paths()
        [('a',), ('b', 'c')]
        """
        return walk.flatten(self)[1].paths()

    def pick(self: _T, *keys: Any) -> _T:
        """New nodes with only these keys or paths.

        >>> Tensor({"a": 1, "b": {"c": 2}}).pick(("b", "c")).paths()
        [('b', 'c')]
        """
        chosen = paths.under_any(self, keys)
        return paths.select(self, lambda path, _: chosen(path))

    def omit(self: _T, *keys: Any, strict: bool = True) -> _T:
        """New nodes without these keys or paths. Unless `strict`, they need not exist.

        >>> Tensor({"a": 1, "b": {"c": 2}}).omit("b").paths()
        [('a',)]
        """
        chosen = paths.under_any(self, [key for key in keys if strict or key in self])
        return paths.select(self, lambda path, _: not chosen(path))

    def rename(self: _T, *names: Any, **more: Any) -> _T:
        """New nodes with other keys. Give `old, new`, a dict of those, or keywords; paths too.

        >>> ttorch.Tensor({"a": 1, "b": 2}).rename({"a": "c", "b": ("sub", "b")}).paths()
        [('c',), ('sub', 'b')]
        """
        pairs = {**dict([names] if len(names) == 2 else dict(*names)), **more}
        moves = {paths.as_path(old): paths.as_path(new) for old, new in pairs.items()}
        tree = copy_nodes(self)
        paths.move(tree, moves, functools.partial(walk.new_tree, self._family()))
        return paths.select(tree, lambda *_: True)  # which finds each node's class again

    def flatten_keys(self: _T, sep: str = ".") -> _T:
        """One level, with keys such as `"obs.image"`.

        >>> list(Tensor({"a": 1, "b": {"c": 2}}).flatten_keys())
        ['a', 'b.c']
        """
        flat: dict[str, Any] = {}
        paths.join_keys(copy_nodes(self), sep, "", flat)
        return self._with_children(flat)

    def unflatten_keys(self: _T, sep: str = ".") -> _T:
        """The inverse of `flatten_keys`.

        >>> Tensor({"b.c": 2}).unflatten_keys().b.c
        tensor(2)
        """
        nested: dict[str, Any] = {}
        paths.split_keys(copy_nodes(self), sep, (), nested, self._family())
        return self._with_children(nested)


vars(Tree)["leaves"].native = leaves_of
MutableMapping.register(Tree)
