"""What all trees share: the mapping interface, attribute access and key tools."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, ItemsView, Iterator, KeysView, MutableMapping, ValuesView
from typing import Any, ClassVar, TypeVar

from .._core.containers import TREE_RULES
from .._core.errors import Path, bad_key, format_path
from .._core.node import Node, Shadowable, speed_up_attributes
from . import paths
from .engine import Engine, current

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
        self.getter = target.fget if isinstance(target, property) else None

    def __get__(self, tree: Any, owner: Any = None) -> Any:
        if tree is None:
            return self.target
        items = current().children(tree)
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


def copy_nodes(engine: Engine, tree: Any, family: Any = None) -> Any:
    leaves, structure = engine.flatten(tree, type(tree)._rules)
    return structure.build(leaves, family or type(tree)._family())


def new_tree(engine: Engine, cls: type[_T], items: dict[str, Any]) -> _T:
    tree = object.__new__(cls)
    engine.set_children(tree, items)
    return tree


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

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        speed_up_attributes(cls)
        for hook in subclass_hooks:
            hook(cls)

    def __init__(self, data: Any = None) -> None:
        engine = current()
        data = {} if data is None else data
        if not engine.is_tree(data):
            raise TypeError(f"{type(self).__name__} needs a mapping, got {type(data).__name__}")
        engine.set_children(self, engine.children(self._convert(engine, data)))

    @classmethod
    def _family(cls) -> type[Tree]:
        """The class that plain mappings become inside this tree."""
        raise NotImplementedError

    @classmethod
    def _convert(cls, engine: Engine, value: Any) -> Any:
        """New nodes over the converted leaves of `value`."""
        leaves, structure = engine.flatten(value)
        return structure.build(leaves, cls._family())

    @classmethod
    def _adopt(cls, engine: Engine, path: Path, value: Any) -> Any:
        if type(value) is cls._ready or isinstance(value, cls._family()):
            return value
        # Converted under its own path, so that an error names the whole of it.
        name = format_path(path)
        return engine.children(cls._convert(engine, {name: value}))[name]

    def _index(self, index: Any) -> Any:
        raise bad_key(index)

    def _write(self, index: Any, value: Any) -> None:
        raise bad_key(index)

    def __getitem__(self, key: Any) -> Any:
        if type(key) is str:
            items = current().children(self)
            if key in items:
                return items[key]
        elif type(key) is int or type(key) is slice or not paths.is_path(key):
            return self._index(key)
        return paths.get(current(), self, paths.as_path(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(key) is int or not paths.is_path(key):
            return self._write(key, value)
        engine, path = current(), paths.as_path(key)
        value = self._adopt(engine, path, value)
        if len(path) == 1:
            engine.children(self)[path[0]] = value
        else:
            paths.put(
                engine, self, path, value, functools.partial(new_tree, engine, self._family())
            )

    def __delitem__(self, key: Any) -> None:
        paths.remove(current(), self, paths.as_path(key))

    def __contains__(self, key: object) -> bool:
        if not paths.is_path(key):
            return False
        path = paths.as_path(key)
        return paths.find(current(), self, path)[1] == len(path)

    def __len__(self) -> int:
        return len(current().children(self))

    def __iter__(self) -> Iterator[str]:
        return iter(current().children(self))

    def __reversed__(self) -> Iterator[str]:
        return reversed(current().children(self))

    def __getattr__(self, name: str) -> Any:
        message = f"{type(self).__name__} has no key or attribute {name!r}"
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(message)
        engine = current()
        items = engine.children(self)
        if name in items:
            return items[name]
        raise AttributeError(f"{message}; {paths.nearest_keys(name, items)}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("keys", "items"):
            raise AttributeError(f"t.{name} is always the method; write t[{name!r}] = value")
        if name[:2] == "__" and name.endswith("__"):
            return object.__setattr__(self, name, value)
        engine = current()
        items = engine.children(self)
        if name not in items:
            declared = getattr(type(self), name, None)
            if isinstance(declared, property) and declared.fset is not None:
                return declared.fset(self, value)
        items[name] = value if type(value) is self._ready else self._adopt(engine, (name,), value)

    def __delattr__(self, name: str) -> None:
        items = current().children(self)
        if name not in items:
            raise AttributeError(f"no key {name!r} to delete; {paths.nearest_keys(name, items)}")
        del items[name]

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *(key for key in self if key.isidentifier())})

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        # numpy would otherwise make an array of the keys.
        raise TypeError("a tree is not one array; convert its leaves, as t.numpy() does")

    def __copy__(self: _T) -> _T:
        return copy_nodes(current(), self)

    def __deepcopy__(self: _T, memo: dict[int, Any]) -> _T:
        leaves, structure = current().flatten(self)
        return structure.build(copy.deepcopy(leaves, memo), self._family())

    def keys(self) -> KeysView[str]:
        return current().children(self).keys()

    def items(self) -> ItemsView[str, Any]:
        return current().children(self).items()

    def values(self) -> ValuesView[Any]:
        return current().children(self).values()

    def get(self, key: Any, default: Any = None) -> Any:
        """The value at a key or path, or `default`."""
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, default: Any = _REQUIRED) -> Any:
        """Remove and return the value at a key or path."""
        if default is not _REQUIRED and key not in self:
            return default
        return paths.remove(current(), self, paths.as_path(key))

    def popitem(self) -> tuple[str, Any]:
        return current().children(self).popitem()

    def clear(self) -> None:
        current().children(self).clear()

    def setdefault(self, key: Any, default: Any = None) -> Any:
        path = paths.as_path(key)
        if path not in self:
            self[path] = default
        return self[path]

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Merge nested keys. Nothing changes if any value is refused."""
        engine = current()
        updates = {**dict(other.items() if engine.is_tree(other) else other), **more}
        engine.flatten(updates)  # refuses bad keys and cycles
        adopted = {key: self._adopt(engine, (key,), value) for key, value in updates.items()}
        paths.merge(engine, self, adopted)

    def copy(self: _T) -> _T:
        """New nodes over the same leaves."""
        return copy_nodes(current(), self)

    def to_dict(self) -> dict[str, Any]:
        """Plain nested dicts over the same leaves."""
        return copy_nodes(current(), self, dict)

    json = to_dict

    def leaves(self) -> list[Any]:
        """Every leaf in key order, constants and Columns included."""
        return current().leaves_of(self)

    def paths(self) -> list[Path]:
        """The path of each of `leaves()`, as a tuple of keys and indices."""
        return current().flatten(self)[1].paths()

    def pick(self: _T, *keys: Any) -> _T:
        """New nodes with only these keys or paths."""
        engine = current()
        chosen = paths.under_any(engine, self, keys)
        return paths.select(engine, self, lambda path, _: chosen(path))

    def omit(self: _T, *keys: Any) -> _T:
        """New nodes without these keys or paths."""
        engine = current()
        chosen = paths.under_any(engine, self, keys)
        return paths.select(engine, self, lambda path, _: not chosen(path))

    def flatten_keys(self: _T, sep: str = ".") -> _T:
        """One level, with keys such as `"obs.image"`."""
        engine = current()
        flat: dict[str, Any] = {}
        paths.join_keys(engine, copy_nodes(engine, self), sep, "", flat)
        return new_tree(engine, type(self), flat)

    def unflatten_keys(self: _T, sep: str = ".") -> _T:
        """The inverse of `flatten_keys`."""
        engine = current()
        nested: dict[str, Any] = {}
        paths.split_keys(copy_nodes(engine, self, dict), sep, (), nested)
        leaves, structure = engine.flatten(nested)
        return new_tree(
            engine, type(self), engine.children(structure.build(leaves, self._family()))
        )


MutableMapping.register(Tree)
