"""`Schema`: a tree whose fields are declared."""

from __future__ import annotations

import dataclasses
import re
import sys
import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from typing_extensions import Format, Self, dataclass_transform, get_annotations

from ..._leaves.column import Column, are_rows
from ..._leaves.convert import NUMERIC_KINDS
from ..._leaves.labels import data_shapes
from ..._leaves.ragged.tensor import NestedTensor
from ..._ops.entry import speed_up_fields
from ..._walk import errors, paths, walk
from ..._walk.containers import is_namedtuple
from ..._walk.errors import Path
from ..base import copy_nodes
from ..tensor import Tensor
from .fields import Field, check_array_types, field_for, no_value
from .stacking import stack_declared


class _Declaration:
    """The annotations of one class. They are read on first use, when all their names exist."""

    def __init__(self, cls: type, scope: dict[str, Any]) -> None:
        self.cls, self.annotations = cls, get_annotations(cls, format=Format.FORWARDREF)
        # Only what the annotations name, since a function's other variables must not live on.
        words = re.findall(r"\w+", str(self.annotations))
        self.scope = {**{word: scope[word] for word in words if word in scope}, cls.__name__: cls}
        self.defaults: dict[str, Any] = {}
        for name, annotation in list(self.annotations.items()):
            if re.match(r"(\w+\.)?ClassVar\b", str(annotation)):
                del self.annotations[name]
            elif name in ("keys", "items") or name.startswith("_"):
                raise TypeError(f"{cls.__name__} cannot have a field named {name!r}")
            elif name in vars(cls):
                self.defaults[name] = vars(cls)[name]
                delattr(cls, name)  # which would hide the key from torch.compile

    def fields(self) -> dict[str, Field]:
        holder = type(self.cls.__name__, (), {"__annotations__": self.annotations})
        names = getattr(sys.modules.get(self.cls.__module__), "__dict__", {})
        hints = typing.get_type_hints(holder, names, self.scope)
        return {
            name: field_for(name, hint, self.defaults.get(name, dataclasses.MISSING))
            for name, hint in hints.items()
        }


@walk.constant_when_compiled
def _resolve(cls: Any) -> bool:
    if cls._resolved is not None:
        return True
    fields: dict[str, Field] = {}
    for base in reversed(cls.__mro__):
        if "_declaration" in vars(base):
            fields.update(base._declaration.fields())
    cls._may_decide_stacking = any(f.kind in (NestedTensor, Column) for f in fields.values())
    cls._resolved = fields
    cls._has_array_types = any(field.array_type for field in fields.values())
    is_plain = not cls._has_array_types and not hasattr(cls, "__post_init__")
    if is_plain and cls.__init__ is Schema.__init__ and cls.__new__ is Schema.__new__:
        speed_up_fields(
            cls,
            [(f.name, f.kind, f.is_optional, f.new_default is no_value) for f in fields.values()],
        )
    return True


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class Schema(Tensor):
    """A tree whose fields are declared: checked when it is built, and known to editors.

    >>> class Step(Schema):
    ...     reward: torch.Tensor
    ...     tokens: NestedTensor
    ...     logp: torch.Tensor | None = None
    >>> batch = torch.stack([Step(reward=1.0, tokens=[4, 5]), Step(reward=0.0, tokens=[6])])
    >>> type(batch * 2).__name__, batch.tokens.lengths
    ('Step', tensor([2, 1]))
    >>> batch.rewrd = 0
    Traceback (most recent call last):
    AttributeError: Step has no field 'rewrd'; nearest keys: 'reward', ...
    """

    __slots__ = ()
    _declaration: ClassVar[_Declaration]
    _resolved: ClassVar[dict[str, Field] | None] = None
    _has_array_types: ClassVar[bool] = False
    _is_declared = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        frame: Any = sys._getframe(1)
        while frame.f_code.co_name in ("__init_subclass__", "__new__"):
            frame = frame.f_back
        cls._declaration, cls._resolved = _Declaration(cls, frame.f_locals), None
        cls._may_decide_stacking = True
        super().__init_subclass__(**kwargs)
        torch.serialization.add_safe_globals([cls])

    @classmethod
    def _fields_by_name(cls) -> dict[str, Field]:
        if walk.is_traced() or cls._resolved is None:  # Dynamo would remember the None
            _resolve(cls)
        return cls._resolved or {}

    def __new__(cls, /, *args: Any, **fields: Any) -> Self:
        return object.__new__(cls)

    def __init__(self, /, *args: Any, **fields: Any) -> None:
        cls = type(self)
        if args:
            raise TypeError(f"{cls.__name__} takes its fields as keywords; or use from_dict(data)")
        self._fill(fields, False)

    def _fill(self, fields: dict[Any, Any], is_loaded: bool, cells: Sequence[str] = ()) -> None:
        """What is loaded was built before, so it gets no new default and no `__post_init__`."""
        cls = type(self)
        declared, children = cls._fields_by_name(), {}
        given = cls._with_defaults(fields)
        for name, value in given.items():
            if is_loaded and name not in fields and value is not None:
                raise TypeError(f"{cls.__name__} is missing {name}")
            stays = name in cells and cls._takes_cell(name)
            children[name] = value if stays else cls._converted(declared[name], value, is_loaded)
        for name, field in declared.items():
            children[name] = _as_row_or_batch(field, given[name], children[name], children)
        cls._check_array_types(children)
        walk.set_children(self, children)
        if hasattr(cls, "__post_init__") and not is_loaded:
            cls.__post_init__(self)

    @classmethod
    def from_dict(cls, data: Any) -> Self:
        """From any mapping with the fields as its keys, nested ones too.

        >>> class Point(Schema):
        ...     x: torch.Tensor
        >>> Point.from_dict({"x": [1, 2]}).x
        tensor([1, 2])
        """
        return copy_nodes(data) if isinstance(data, cls) else cls._from_tree(data, False)

    @classmethod
    def _from_tree(cls, data: Any, is_loaded: bool) -> Self:
        if not walk.is_tree(data):
            raise TypeError(f"{cls.__name__} needs a mapping, got {type(data).__name__}")
        tree = object.__new__(cls)
        tree._fill(dict(data.items()), is_loaded, paths.cell_keys(data))
        return tree

    @classmethod
    def _unknown(cls, name: Any) -> str:
        hint = paths.nearest_keys(str(name), cls._fields_by_name())
        return f"{cls.__name__} has no field {name!r}; {hint}"

    @classmethod
    def _with_defaults(cls, given: dict[Any, Any]) -> dict[str, Any]:
        """A value for each field, in their order."""
        fields = cls._fields_by_name()
        for name in given:
            if name not in fields:
                raise TypeError(cls._unknown(name))
        missing = [name for name in fields if name not in given and not fields[name].new_default]
        if missing:
            raise TypeError(f"{cls.__name__} is missing {errors.list_some(missing)}")
        defaults: Any = {name: field.new_default for name, field in fields.items()}
        return {name: given[name] if name in given else defaults[name]() for name in fields}

    @classmethod
    def _converted(cls, field: Field, value: Any, is_loaded: bool = False) -> Any:
        try:
            return field.convert(value, is_loaded)
        except Exception as error:
            errors.extend_message(error, f"at {cls.__name__}.{field.name}")
            raise

    @classmethod
    def _check_array_types(cls, values: dict[str, Any]) -> None:
        if cls._has_array_types and not torch.compiler.is_compiling():
            fields = cls._fields_by_name()
            pairs = [(fields[name], x) for name, x in values.items() if fields[name].array_type]
            check_array_types(pairs, cls.__name__)

    # What trees ask of a node before they change its keys.

    def _adopt(self, path: Path, value: Any) -> Any:
        cls, (name, *inner) = type(self), path
        field = cls._fields_by_name().get(name)
        if field is None:
            raise KeyError(cls._unknown(name))
        if inner:
            raise TypeError(f"cannot set {errors.format_path(path)}: {name} is not a subtree")
        if paths.replaces_cell(self, path, value):
            return value
        value = _as_row_or_batch(field, value, cls._converted(field, value), walk.children(self))
        cls._check_array_types({name: value})
        return value

    @classmethod
    def _takes_cell(cls, key: str) -> bool:
        field = cls._fields_by_name().get(key)
        return field is not None and field.kind in (Column, object)

    def _remove(self, key: str) -> Any:
        if not type(self)._fields_by_name()[key].is_optional:
            raise TypeError(f"{type(self).__name__} cannot lose its field {key!r}; use omit()")
        children = walk.children(self)
        value, children[key] = children[key], None
        return value

    @classmethod
    def _with_children(cls, children: dict[str, Any]) -> Any:
        fields = cls._fields_by_name()

        def fits(field: Field) -> bool:
            child = children.get(field.name)
            if child is None:
                return field.is_optional or field.name in children
            return not issubclass(field.kind, Schema) or isinstance(child, field.kind)

        if not children.keys() <= fields.keys() or not all(map(fits, fields.values())):
            return walk.new_tree(Tensor, children)
        return walk.new_tree(cls, {**children, **{k: None for k in fields if k not in children}})

    @classmethod
    def _declare(cls, tree: Any) -> Self:
        """The same leaves, unconverted and in their order, under the declared classes."""
        fields, children = cls._fields_by_name(), dict(walk.children(tree))
        if children.keys() != fields.keys():
            raise TypeError(f"{cls.__name__} has the fields {list(fields)}, not {list(children)}")
        for name, field in fields.items():
            if issubclass(field.kind, Schema) and walk.is_tree(children[name]):
                children[name] = field.kind._declare(children[name])
        return walk.new_tree(cls, children)

    def _check_kinds(self) -> None:
        for name, field in type(self)._fields_by_name().items():
            value = walk.children(self)[name]
            if not isinstance(value, field.kind) and not (value is None and field.is_optional):
                raise TypeError(f"{type(self).__name__}.{name} is no {field.kind.__name__} here")
            if isinstance(value, Schema):
                value._check_kinds()

    @classmethod
    def _decides_stacking(cls) -> bool:
        """Whether it has a ragged field or a Column, whose kind a sample's values do not show."""
        cls._fields_by_name()
        return cls._may_decide_stacking

    @classmethod
    def _declares_column(cls, key: str) -> bool:
        field = cls._fields_by_name().get(key)
        return field is not None and field.kind is Column

    @classmethod
    def _blank(cls, key: Any, row: Any, shape: tuple[int, ...], device: Any) -> Any:
        field = cls._fields_by_name()[key]
        if row is None and field.is_optional:
            return None
        if field.kind is NestedTensor and len(shape) > 1:
            raise TypeError("a ragged field can be reserved along one dimension of rows only")
        if field.kind is NestedTensor and isinstance(row, NestedTensor):
            row = row._as_item()
        is_cell = field.kind is Column and not isinstance(row, Column)
        blank = Tensor._blank(key, "" if is_cell else row, shape, device)
        return NestedTensor._from_dense(blank) if field.kind is NestedTensor else blank

    _stack = staticmethod(stack_declared)

    if TYPE_CHECKING:
        # So that a checker knows no other attributes than the declared ones.
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]
        __setattr__: ClassVar[None]  # type: ignore[assignment, misc]

        def pick(self, *keys: Any) -> Tensor: ...  # type: ignore[override]
        def omit(self, *keys: Any, strict: bool = True) -> Tensor: ...  # type: ignore[override]
        def rename(self, *names: Any, **more: Any) -> Tensor: ...  # type: ignore[override]
        def floats(self) -> Tensor: ...
        def flatten_keys(self, sep: str = ".") -> Tensor: ...  # type: ignore[override]

    else:

        def __setattr__(self, name: str, value: Any) -> None:
            cls = type(self)
            field = cls._fields_by_name().get(name)
            if field is not None:
                is_ready = type(value) is field.kind and not cls._has_array_types
                walk.children(self)[name] = value if is_ready else self._adopt((name,), value)
            elif name[:2] == "__" or getattr(getattr(cls, name, None), "fset", None):
                Tensor.__setattr__(self, name, value)
            else:
                raise AttributeError(cls._unknown(name))


def _as_row_or_batch(field: Field, given: Any, value: Any, children: dict[str, Any]) -> Any:
    """For a converted value that may be one row's or many rows'. The data beside it tells."""
    if field.kind is NestedTensor and isinstance(value, torch.Tensor) and value.ndim > 1:
        beside = _shapes_beside(field, children)
        is_item = beside and not are_rows(value.shape[:1], beside)
        return value if is_item else NestedTensor._from_dense(value)
    if field.kind is Column and isinstance(given, np.ndarray) and given.dtype.kind in NUMERIC_KINDS:
        return given if () in map(tuple, _shapes_beside(field, children)) else value
    if field.kind is Column and isinstance(given, tuple):
        firsts = [tuple(shape[:1]) for shape in _shapes_beside(field, children)]
        may_be_rows = not firsts or ((len(given),) in firsts and () not in firsts)
        return value if may_be_rows and not is_namedtuple(type(given)) else given
    return value


def _shapes_beside(field: Field, children: dict[str, Any]) -> list[Any]:
    others = {key: child for key, child in children.items() if key != field.name}
    return data_shapes(walk.leaves_of(others))
