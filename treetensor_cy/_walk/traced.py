"""The walk again, in the Python that torch.compile can trace.

It has the interface of `structure` and `call`, and is used only while Dynamo traces.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from . import errors
from .containers import (
    ARRAY,
    COLUMN,
    CONSTANT,
    DICT,
    LIST,
    NAMEDTUPLE,
    OTHER,
    TENSOR,
    TREE,
    TREE_RULES,
    Fields,
    Leading,
    classify_tree,
    have_same_fields,
    is_tuple_of_parts,
)
from .errors import Path


def tag(obj: Any) -> int:
    answer = classify_tree(type(obj))
    return answer if isinstance(answer, int) else OTHER


def is_tree(obj: Any) -> bool:
    answer = classify_tree(type(obj))
    return answer in (TREE, DICT) if isinstance(answer, int) else answer.is_mapping


def children(node: Any) -> dict[str, Any]:
    assert node.__opened__
    return node.__children__


def set_children(node: Any, items: dict[str, Any]) -> None:
    object.__setattr__(node, "__children__", items)


def _take(obj: Any) -> tuple[Any, Any]:
    answer = classify_tree(type(obj))
    if not isinstance(answer, int):
        return answer.take(obj)
    return (children(obj) if answer == TREE else obj), None


def _pairs(items: Any) -> list[tuple[Any, Any]]:
    return list(items.items() if isinstance(items, dict) else enumerate(items))


def _holds_tensor(obj: Any, depth: int, or_array: bool = True) -> bool:
    if tag(obj) <= TREE:
        return tag(obj) > ARRAY or (tag(obj) == ARRAY and or_array)
    if depth >= errors.MAX_DEPTH:
        raise errors.too_deep()
    container = classify_tree(type(obj))
    if getattr(container, "is_always_node", False) and container is not NAMEDTUPLE:
        return True
    return any(_holds_tensor(child, depth + 1, or_array) for _, child in _pairs(_take(obj)[0]))


def _stays_whole(node: Any, key: str, child: Any) -> bool:
    cls = type(node)
    if tag(child) > TREE and cls._is_declared and cls._declares_column(key):
        return True
    return _is_dict_cell(node, child)


def _is_dict_cell(tree: Any, value: Any) -> bool:
    return type(value) is dict and not _holds_tensor(value, 0, type(tree)._walks_to_arrays)


def _is_cell(cls: Any, leaf: Any) -> bool:
    return tag(leaf) != TENSOR and not _is_label(leaf) and cls._is_cell(leaf)


def _tree_above(obj: Any, path: Path) -> Any:
    for key in path:
        if tag(obj) > TREE:
            obj = dict(_pairs(_take(obj)[0])).get(key)
    return obj if tag(obj) == TREE else None


class Structure:
    """One node, or a leaf if `parts` is None."""

    def __init__(self, obj: Any, leaves: list[Any], need_data: bool, at: Path = ()) -> None:
        self.parts: Any = None
        self.at = at
        self.holds_data = tag(obj) >= ARRAY
        found: list[Any] = []
        is_list = tag(obj) == LIST or getattr(classify_tree(type(obj)), "is_list", False)
        self.has_lists = False
        if tag(obj) >= TREE and not (need_data and is_list and not _holds_tensor(obj, len(at))):
            if len(at) >= errors.MAX_DEPTH:
                raise errors.too_deep()
            items, self.context = _take(obj)
            self.cls, self.mapping, self.keyed = type(obj), is_tree(obj), isinstance(items, dict)
            parts = {}
            for key, value in _pairs(items):
                if self.keyed and not isinstance(key, str):
                    raise errors.bad_key(key, at)
                is_cell = need_data and tag(obj) == TREE and _stays_whole(obj, key, value)
                parts[key] = Structure(None if is_cell else value, found, need_data, (*at, key))
                found[-1:] = [value] if is_cell else found[-1:]
            registered = getattr(classify_tree(self.cls), "is_always_node", False)
            self.holds_data = (
                self.mapping or registered or any(part.holds_data for part in parts.values())
            )
            if self.holds_data or not need_data:
                self.parts = parts
                self.has_lists = is_list or any(part.has_lists for part in parts.values())
        leaves.extend([obj] if self.parts is None else found)

    def paths(self, with_empty_nodes: bool = False) -> list[Path]:
        if self.parts is None or (with_empty_nodes and not self.parts):
            return [self.at]
        return [path for part in self.parts.values() for path in part.paths(with_empty_nodes)]

    def path(self, position: int) -> Path:
        return self.paths()[position]

    def cells(self, leaves: list[Any]) -> set[int]:
        above = enumerate(self._trees_above())
        return {k for k, cls in above if cls is not None and _is_cell(cls, leaves[k])}

    def _trees_above(self) -> list[Any]:
        if self.parts is None or classify_tree(self.cls) == TREE:
            return [None if self.parts is None else self.cls] * len(self.paths())
        return [cls for part in self.parts.values() for cls in part._trees_above()]

    def declared_cells(self, leaves: list[Any]) -> set[int]:
        declared = enumerate(self._are_declared_columns())
        return {k for k, is_declared in declared if is_declared and tag(leaves[k]) != COLUMN}

    def _are_declared_columns(self) -> list[bool]:
        if self.parts is None:
            return [False]
        answers = []
        for key, part in self.parts.items():
            if getattr(self.cls, "_is_declared", False) and part.parts is None:
                answers.append(self.cls._declares_column(key))
            else:
                answers += part._are_declared_columns()
        return answers

    def build(self, leaves: list[Any], family: Any) -> Any:
        return self._build(iter(leaves), family)

    def _build(self, leaves: Iterator[Any], family: Any) -> Any:
        if self.parts is None:
            return next(leaves)
        built = {key: part._build(leaves, family) for key, part in self.parts.items()}
        if self.mapping and family is dict:
            return built
        if self.mapping:
            node = object.__new__(self.cls if issubclass(self.cls, family) else family)
            set_children(node, built)
            return node
        items = built if self.keyed else list(built.values())
        answer = classify_tree(self.cls)
        if isinstance(answer, int):
            return self.cls(items)
        return answer.rebuild(self.cls, items, self.context)

    def _pairs_with(self, obj: Any) -> bool:
        """In two different named types, positions may mean other fields."""
        container: Any = classify_tree(type(obj))
        if container.has_context:
            return type(obj) is self.cls and _take(obj)[1] == self.context
        is_named = not isinstance(classify_tree(self.cls), int)
        is_alike = type(obj) is self.cls or have_same_fields(type(obj), self.cls)
        return is_alike or container.is_mapping or not is_named

    def match(self, obj: Any, broadcast: bool, own: list[Any], out: list[Any]) -> None:
        if self.parts is None:
            out.append(obj)
        elif tag(obj) < TREE and broadcast:
            for _ in self.paths():
                out.append(own[len(out)] if _is_label(own[len(out)]) else obj)
        else:
            items = dict(_pairs(_take(obj)[0])) if tag(obj) >= TREE else {}
            if tag(obj) == OTHER and not self._pairs_with(obj):
                where, wanted = errors.format_path(self.at), self.cls.__name__
                clash = f"{where} should be a node ({wanted}) but is {type(obj).__name__}"
                raise errors.Mismatch([], [], [clash])
            missing = [(*self.at, key) for key in self.parts if key not in items]
            extra = [(*self.at, key) for key in items if key not in self.parts]
            if missing or extra:
                raise errors.Mismatch(missing, extra, [])
            for key, part in self.parts.items():
                part.match(items[key], broadcast, own, out)


def _is_label(leaf: Any) -> bool:
    return tag(leaf) in (CONSTANT, COLUMN) and not isinstance(leaf, tuple)


def flatten(obj: Any, rules: Any = None) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, Structure(obj, leaves, rules is None or rules is TREE_RULES)


def leaves_of(obj: Any) -> list[Any]:
    return flatten(obj)[0]


def convert(obj: Any, family: Any, function: Any, ready: Any) -> Any:
    leaves, structure = flatten(obj)
    cells = structure.cells(leaves) if family._holds_data else set()
    leaves = [x if type(x) is ready or k in cells else function(x) for k, x in enumerate(leaves)]
    return structure.build(leaves, family)


def _places(values: list[Any]) -> list[tuple[int, int]]:
    places = []
    for argument, value in enumerate(values):
        if is_tree(value):
            places.append((argument, -1))
        elif isinstance(value, (list, tuple)):
            places += [(argument, item) for item, member in enumerate(value) if is_tree(member)]
    return places


def has_tree(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(_places([*args, *kwargs.values()])) > 0


class Call:
    is_traced = True
    has_packed_results = False
    planned = None

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], data_tag: int, rules: Any, strict: bool
    ) -> None:
        given = [*args, *kwargs.values()]
        self.leading = [number for number, value in enumerate(given) if type(value) is Leading]
        self.values = [value.value if type(value) is Leading else value for value in given]
        self.keywords, self.places = list(kwargs), _places(self.values)
        self.operands = [self.values[a] if i < 0 else self.values[a][i] for a, i in self.places]
        self.data_tag, self.strict = data_tag, strict
        self.results_are_data, self.was_spread = True, False
        self.answer, self.commits, self.joined = None, (), ()
        self._align(self.operands[0], rules)
        self.results = list(self.leaves[0])
        rows = list(enumerate(zip(*self.leaves)))
        self.pending = [not all(_is_label(leaf) for leaf in row) for _, row in rows]
        self.labels = [i for i, _ in rows if not self.pending[i]]
        self.irregular = [
            i for i, row in rows if self.pending[i] and any(tag(x) != data_tag for x in row)
        ]

    def _align(self, lead: Any, rules: Any) -> None:
        first, self.structure = flatten(lead, rules)
        self.leaves = [first]
        for k, (_, item) in list(enumerate(self.places))[1:]:
            other: list[Any] = []
            spreads = item < 0 and not self.strict
            try:
                self.structure.match(self.operands[k], spreads, first, other)
            except errors.Mismatch as mismatch:
                raise errors.differs(mismatch, k if item < 0 else item, item >= 0) from None
            nodes = [i for i, x in enumerate(other) if tag(x) >= TREE]
            cells = self.structure.declared_cells(first) if nodes else set()
            nodes = [i for i in nodes if i not in cells and _is_node_beside(first[i], other[i])]
            above = [(i, _tree_above(self.operands[k], self.structure.path(i))) for i in nodes]
            dict_cells = [i for i, x in above if x is not None and _is_dict_cell(x, other[i])]
            nodes = [i for i in nodes if i not in dict_cells or tag(first[i]) == TENSOR]
            clashes = [i for i in nodes if not is_tuple_of_parts(first[i], other[i])]
            if clashes and not spreads:
                clash = f"{errors.format_path(self.structure.path(clashes[0]))} should be a leaf"
                raise errors.differs(errors.Mismatch([], [], [clash]), k, True)
            if nodes:
                self.was_spread = True
                spread = [_spread(x, other[i]) if i in nodes else x for i, x in enumerate(first)]
                family = type(lead) if tag(lead) == TREE else dict
                return self._align(self.structure.build(spread, family), rules)
            self.leaves.append(other)
        return None

    def _split(self, values: list[Any]) -> tuple[Any, Any]:
        positional = len(values) - len(self.keywords)
        return tuple(values[:positional]), dict(zip(self.keywords, values[positional:]))

    def arguments(self, position: int, leaves: list[Any] | None = None) -> tuple[Any, Any]:
        values = [list(value) if type(value) is list else value for value in self.values]
        for k, (argument, item) in enumerate(self.places):
            leaf = self.leaves[k][position] if leaves is None else leaves[k]
            if item >= 0:
                leaf = [*values[argument][:item], leaf, *values[argument][item + 1 :]]
                leaf = leaf if type(self.values[argument]) is list else tuple(leaf)
            values[argument] = leaf
        return self._split(values)

    def given(self) -> tuple[Any, Any]:
        return self._split(self.values)

    def set_given(self, args: Any, kwargs: dict[str, Any]) -> None:
        self.values, self.keywords = [*args, *kwargs.values()], list(kwargs)

    def run(self, target: Any, only: list[int] | None = None) -> None:
        for position in self.pending_positions() if only is None else only:
            args, kwargs = self.arguments(position)
            try:
                result = invoke(target, args, kwargs)
            except Exception as error:
                errors.add_path(error, self.structure.path(position))
                raise
            self.results_are_data = self.results_are_data and tag(result) == self.data_tag
            self.set_result(position, result)

    def pending_positions(self) -> list[int]:
        return [position for position, waiting in enumerate(self.pending) if waiting]

    def set_result(self, position: int, result: Any) -> None:
        self.results[position], self.pending[position] = result, False

    def argument_of(self, operand: int) -> int:
        argument, item = self.places[operand]
        return argument if item < 0 else -1

    def has_cell(self, operand: int, position: int) -> bool:
        tree = _tree_above(self.operands[operand], self.structure.path(position))
        return tree is not None and _is_cell(type(tree), self.leaves[operand][position])

    def values_at(self, position: int) -> list[Any]:
        return [leaves[position] for leaves in self.leaves]

    def build(self, family: Any) -> Any:
        return self.structure.build(self.results, family)

    def build_each(self, family: Any) -> None:
        """The caller's own way of building several trees is as quick to trace."""

    def open(self) -> None:
        """Reading a tree has already opened it."""

    open_pending = open


def _is_node_beside(leaf: Any, other: Any) -> bool:
    takes_cells = type(leaf) is dict or tag(leaf) == COLUMN
    return not takes_cells and flatten(other)[1].parts is not None


def _spread(leaf: Any, other: Any) -> Any:
    values, structure = flatten(other)
    if is_tuple_of_parts(leaf, other):
        return Fields(leaf)
    return structure.build([value if _is_label(value) else leaf for value in values], dict)


def invoke(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function, or the method of that name."""
    if isinstance(target, str):
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


bind = Call
