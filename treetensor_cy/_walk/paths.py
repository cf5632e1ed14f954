"""Reaching into a tree by path, and reshaping its keys."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from . import walk
from .containers import LIST, TREE, TUPLE, classify_tree
from .errors import Path, bad_key, format_path
from .node import Node

Key: TypeAlias = "str | tuple[str | int, ...]"  # or a path
Keys: TypeAlias = "bool | str | Sequence[Key]"

_DROPPED = object()
_MAX_COMPARED_KEYS = 1000


def is_path(key: Any) -> bool:
    if isinstance(key, tuple):
        return len(key) > 0 and isinstance(key[0], str)
    return isinstance(key, str)


def as_path(key: Any) -> Path:
    if not is_path(key):
        raise bad_key(key)
    return (key,) if isinstance(key, str) else key


def named_by(keys: Any) -> list[Path]:
    """For an option such as `ragged=`, which is a bool, a key, or a list of keys and paths."""
    if keys is None or isinstance(keys, (bool, np.bool_)):
        return []
    return [
        key if type(key) is tuple else (key,) for key in ([keys] if isinstance(keys, str) else keys)
    ]


def nearest_keys(name: str, keys: Iterable[Any]) -> str:
    names = [key for key, _ in zip(keys, range(_MAX_COMPARED_KEYS)) if isinstance(key, str)]
    nearest = difflib.get_close_matches(name, names, n=5, cutoff=0)
    return f"nearest keys: {', '.join(map(repr, nearest))}" if nearest else "it has no keys"


def parts_of(node: Any) -> dict[Any, Any] | None:
    """A node's children by key or index; None for a leaf."""
    if isinstance(node, Node):
        return walk.children(node)
    if walk.tag(node) < TREE:
        return None
    answer = classify_tree(type(node))
    items = node if isinstance(answer, int) else answer.take(node)[0]
    return items if isinstance(items, dict) else dict(enumerate(items))


def find(tree: Any, path: Path) -> tuple[Any, int]:
    """The deepest value on the way, and how many steps of `path` lead to it."""
    for depth, key in enumerate(path):
        parts = parts_of(tree)
        if parts is None or not isinstance(key, (str, int)) or key not in parts:
            return tree, depth
        tree = parts[key]
    return tree, len(path)


def get(tree: Any, path: Path) -> Any:
    value, depth = find(tree, path)
    if depth < len(path):
        parts = parts_of(value)
        hint = f"{format_path(path[:depth])} is a leaf"
        if parts is not None:
            hint = nearest_keys(str(path[depth]), parts)
        raise KeyError(f"no {format_path(path)} in the tree; {hint}")
    return value


def _writable(node: Any, path: Path) -> dict[str, Any]:
    if not isinstance(node, Node):
        where = format_path(path[:-1])
        raise TypeError(
            f"cannot change {format_path(path)}: {where} is a {type(node).__name__}, not a subtree"
        )
    return walk.children(node)


def put(tree: Any, path: Path, value: Any, wrap: Callable[[Any], Any]) -> None:
    """Set `path`, making missing parents with `wrap`."""
    parent, depth = find(tree, path[:-1])
    if type(parent) is list and depth == len(path) - 1:
        parent[path[-1]] = value
        return
    items = _writable(parent, path[: depth + 1])
    for step in range(len(path) - 1, depth - 1, -1):
        if not isinstance(path[step], str):
            raise bad_key(path[step], path[:step])
        if step > depth:
            value = wrap({path[step]: value})
    items[path[depth]] = value


def remove(tree: Any, path: Path) -> Any:
    get(tree, path)
    parent = get(tree, path[:-1])
    _writable(parent, path)
    return parent._remove(path[-1])


def move(tree: Any, moves: dict[Path, Path], wrap: Callable[[Any], Any]) -> None:
    """All at once, so keys can be swapped. A key that stays in its node keeps its place there."""
    values = {old: get(tree, old) for old in moves}
    parents = {old: _writable(get(tree, old[:-1]), old) for old in moves}
    orders = {old[:-1]: (items, list(items)) for old, items in parents.items()}
    for old, items in parents.items():
        del items[old[-1]]
    for old, new in sorted(moves.items(), key=lambda pair: len(pair[1])):
        if find(tree, new)[1] == len(new):
            raise ValueError(f"cannot rename {format_path(old)}: {format_path(new)} exists")
        put(tree, new, values[old], wrap)
    for parent, (items, order) in orders.items():
        renamed = [moves.get((*parent, key), (*parent, key)) for key in order]
        kept = [path[-1] for path in renamed if path[:-1] == parent and path[-1] in items]
        for key in dict.fromkeys([*kept, *items]):
            items[key] = items.pop(key)


def like(node: Any, parts: dict[Any, Any]) -> Any:
    """A node of the same type with other children."""
    if isinstance(node, Node):
        return type(node)._with_children(parts)  # type: ignore[attr-defined]
    answer = classify_tree(type(node))
    if isinstance(answer, int):
        return type(node)(parts.values()) if answer in (LIST, TUPLE) else parts
    items, context = answer.take(node)
    items = parts if isinstance(items, dict) else list(parts.values())
    return answer.rebuild(type(node), items, context)


def select(tree: Any, keep: Callable[[Path, Any], bool]) -> Any:
    """New nodes over the leaves and empty subtrees that `keep` accepts.

    A tuple or a dataclass cannot lose a member, so what is dropped from one becomes None.
    """
    walk.flatten(tree)  # refuses cycles
    return _select(tree, keep, ())


# Recursive helpers stand at module level: a recursive closure is a cycle, and would keep the
# leaves alive until the collector runs.
def _select(node: Any, keep: Callable[[Path, Any], bool], path: Path) -> Any:
    parts = parts_of(node)
    if parts is None:
        return node if keep(path, node) else _DROPPED
    visited = {key: _select(child, keep, (*path, key)) for key, child in parts.items()}
    kept = {key: child for key, child in visited.items() if child is not _DROPPED}
    if path and not kept and not keep(path, node):
        return _DROPPED
    if not isinstance(node, Node):
        kept = {key: kept.get(key) for key in visited}
    return like(node, kept)


def plan_replacing(tree: Any, values: dict[Path, Any]) -> list[Callable[[], None]]:
    """The assignments that set these existing leaves. A tuple or a dataclass is rebuilt."""
    commits: list[Callable[[], None]] = []
    if values:
        _replaced(tree, values, commits)
    return commits


def _replaced(node: Any, values: dict[Path, Any], commits: list[Callable[[], None]]) -> Any:
    if () in values:
        return values[()]
    parts = parts_of(node) or {}
    by_key: dict[Any, dict[Path, Any]] = {}
    for path, value in values.items():
        by_key.setdefault(path[0], {})[path[1:]] = value
    changed = {key: _replaced(parts[key], inner, commits) for key, inner in by_key.items()}
    if not isinstance(node, (MutableMapping, list)):
        return like(node, {**parts, **changed})
    holder = parts if isinstance(node, Node) else node
    commits += [functools.partial(holder.__setitem__, key, changed[key]) for key in changed]
    return node


def replace(tree: Any, path: Path, value: Any) -> None:
    for commit in plan_replacing(tree, {path: value}):
        commit()


def flat_options(tree: Any, options: Any, prefix: Path = ()) -> dict[Path, Any]:
    """By path, from one value or a nested dict whose keys may be paths. All must be in `tree`."""
    if not walk.is_tree(options):
        get(tree, prefix)
        return {prefix: options}
    found: dict[Path, Any] = {}
    for key, value in options.items():
        found.update(flat_options(tree, value, (*prefix, *as_path(key))))
    return found


def under_any(tree: Any, keys: Iterable[Any]) -> Callable[[Path], bool]:
    """A test for paths at or below one of `keys`, which must all exist."""
    chosen = {as_path(key) for key in keys}
    for path in chosen:
        get(tree, path)
    return lambda path: any(path[: n + 1] in chosen for n in range(len(path)))


def join_keys(node: Any, sep: str, prefix: str, flat: dict[str, Any]) -> None:
    for key, child in walk.children(node).items():
        if isinstance(child, Node) and walk.children(child):
            join_keys(child, sep, prefix + key + sep, flat)
        elif prefix + key in flat:
            raise ValueError(f"two paths both become the key {prefix + key!r}; choose another sep")
        else:
            flat[prefix + key] = child


def split_keys(value: Any, sep: str, path: Path, nested: dict[str, Any], family: type) -> None:
    """Insert `value` into `nested`, with new nodes of the class `family` on the way."""
    items, is_node = nested, isinstance(value, Node)
    for depth, key in enumerate(path):
        descend = depth < len(path) - 1 or is_node
        if key in items and not (descend and isinstance(items[key], Node)):
            raise ValueError(f"two keys both lead to {format_path(path[: depth + 1])}")
        child = items.setdefault(key, walk.new_tree(family, {}) if descend else value)
        items = walk.children(child) if descend else items
    for key, child in walk.children(value).items() if is_node else ():
        split_keys(child, sep, (*path, *key.split(sep)), nested, family)


def cell_keys(node: Any) -> list[str]:
    """The keys at which a row has a value from a Column, or a tuple with some among its parts."""
    if not isinstance(node, Node):
        return []
    leaves, structure = walk.flatten(node)
    keys = [structure.path(position)[0] for position in structure.cells(leaves)]
    return [key for key in keys if not isinstance(walk.children(node)[key], Node)]


def replaces_cell(tree: Any, path: Path, value: Any) -> bool:
    """Whether `value` is to take the place of a row's cell of its own type, and so is one too."""
    parent, depth = find(tree, path[:-1])
    old = walk.children(parent).get(path[-1]) if isinstance(parent, Node) else None
    if type(old) is not type(value) or depth < len(path) - 1 or old is None:
        return False
    return all(_is_whole_cell(type(parent), path[-1], x) for x in (old, value))


def _is_whole_cell(cls: type, key: Any, value: Any) -> bool:
    leaves, structure = walk.flatten(walk.new_tree(cls, {key: value}))
    return structure.paths() == [(key,)] and len(structure.cells(leaves)) > 0
