"""The tree classes. `members` gives `Tensor` the methods that it takes from torch."""

from __future__ import annotations

import functools
import numbers
from typing import TYPE_CHECKING, Any

import torch

from .._core.containers import VALUE_RULES, as_dataclass
from . import paths
from .column import Column
from .convert import to_leaf
from .engine import Engine, current
from .tree import Tree, yield_to_keys

if TYPE_CHECKING:
    from .generated_members import GeneratedMembers

    class _Base(GeneratedMembers, Tree): ...

else:
    _Base = Tree


def _accepting_children(init: Any) -> Any:
    """A subclass's own `__init__` does not know the keyword that `dataclasses.replace` passes."""

    @functools.wraps(init)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        (Tensor.__init__ if "__children__" in kwargs else init)(self, *args, **kwargs)

    return initialise


class Tensor(_Base):
    """A tree of tensors that behaves like one tensor.

    Builds new nodes and shares the tensors. Given no tree, it returns a `torch.Tensor`.

    >>> batch = Tensor({"obs": {"speed": [1.0, 2.0]}, "name": ["a", "b"]})
    >>> (batch * 2)[1].obs.speed, batch[1].name
    (tensor(4.), 'b')
    """

    __slots__ = ()
    # Makes `ndarray + tree` come here rather than treat the tree as a sequence.
    __array_ufunc__ = None
    _ready = torch.Tensor
    __dataclass_fields__, __dataclass_params__ = as_dataclass("__children__")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _accepting_children(cls.__init__)  # type: ignore[method-assign]

    def __new__(cls, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        if type(data) is dict or data is None or cls is not Tensor or current().is_tree(data):
            return object.__new__(cls)
        return torch.as_tensor(data, *args, **kwargs)

    def __init__(
        self, data: Any = None, dtype: Any = None, device: Any = None, *, __children__: Any = None
    ) -> None:
        engine, data = current(), {} if data is None else data
        if __children__ is not None:
            return engine.set_children(self, dict(__children__))
        if dtype is None and device is None:
            tree = engine.convert(data, Tensor, to_leaf, torch.Tensor)
        else:
            convert = functools.partial(to_leaf, dtype=dtype, device=device)
            tree = engine.convert(data, Tensor, convert, None)
        engine.set_children(self, engine.children(tree))

    @classmethod
    def _family(cls) -> type[Tree]:
        return Tensor

    @classmethod
    def _convert(cls, engine: Engine, value: Any) -> Any:
        return engine.convert(value, Tensor, to_leaf, torch.Tensor)

    def __bool__(self) -> bool:
        if len(self) == 0:
            return False
        raise RuntimeError("the truth of a tree of tensors is ambiguous; use .all() or .any()")


def is_inert(value: Any) -> bool:
    """Whether a leaf of a tree of values was only carried along from the tensor tree."""
    return value is None or isinstance(value, (str, Column))


def _equals(engine: Engine, left: Any, right: Any) -> bool:
    """Part by part where `right` has the same parts; else `right` must equal every leaf."""
    mine = paths.parts_of(engine, left)
    if mine is None:
        right = tuple(right) if _is_size(left) and isinstance(right, list) else right
        return not engine.is_tree(right) and bool(left == right)
    theirs = paths.parts_of(engine, right)
    alike = theirs is not None and engine.is_tree(left) == engine.is_tree(right)
    paired = alike and set(mine) == set(theirs or ())
    if paired and all(_equals(engine, mine[key], (theirs or {})[key]) for key in mine):
        return True
    if engine.is_tree(right) or (alike and not any(map(_is_size, mine.values()))):
        return False
    compared = [part for part in mine.values() if is_inert(right) or not is_inert(part)]
    return all(_equals(engine, part, right) for part in compared)


def _is_size(value: Any) -> bool:
    return isinstance(value, torch.Size)


class Values(Tree):
    """A tree of Python values. `==` gives one bool; a single value is compared with each leaf."""

    __slots__ = ()
    __hash__ = None
    _rules = VALUE_RULES

    def __eq__(self, other: object) -> bool:
        engine = current()
        engine.flatten(self, VALUE_RULES)  # refuses cycles
        return _equals(engine, self, other)

    def _each(self, function: Any, family: type[Tree]) -> Any:
        leaves, structure = current().flatten(self, VALUE_RULES)
        return structure.build([v if is_inert(v) else function(v) for v in leaves], family)

    def _present(self) -> list[Any]:
        return [leaf for leaf in current().flatten(self, VALUE_RULES)[0] if not is_inert(leaf)]


@yield_to_keys
class Object(Values):
    """What a tree gives where a tensor would give a Python value: `t.ndim`, `t.tolist()`."""

    __slots__ = ()

    @classmethod
    def _family(cls) -> type[Tree]:
        return Object

    def _truths(self) -> list[bool]:
        # An object carried along from the tensor tree says nothing about the tensors.
        values = self._present()
        answers = [value for value in values if isinstance(value, numbers.Number)]
        return [bool(value) for value in answers or values]

    def all(self) -> bool:
        return all(self._truths())

    def any(self) -> bool:
        return any(self._truths())

    def __bool__(self) -> bool:
        truths = self._truths()
        if any(truths) and not all(truths):
            raise RuntimeError("some leaves are true and some false; use .all() or .any()")
        return any(truths)


@yield_to_keys
class Size(Values):
    """A tree of `torch.Size`. Indexing and slicing apply to each size."""

    __slots__ = ()

    @classmethod
    def _family(cls) -> type[Tree]:
        return Size

    @classmethod
    def _convert(cls, engine: Engine, value: Any) -> Any:
        return engine.convert(value, Size, _to_size, torch.Size)

    def _index(self, index: Any) -> Any:
        call = current().bind((self, index), {}, False, 0, VALUE_RULES)
        for position, size in enumerate(call.results):
            if not _is_size(size):
                call.put(position, size)
        call.run("__getitem__")
        return call.build(Size if isinstance(index, slice) else Object)

    def numel(self) -> int:
        """The number of elements in all leaves."""
        return sum(size.numel() for size in self._present() if _is_size(size))

    def count(self, value: int) -> int:
        """How many dimensions, in all leaves, have this length."""
        return sum(size.count(value) for size in self._present() if _is_size(size))

    def index(self, value: int) -> Object:
        """Each leaf's first dimension of this length, or None. Raises if no leaf has one."""
        if Size.count(self, value) == 0:
            raise ValueError(f"no leaf has a dimension of length {value}")
        return self._each(lambda s: s.index(value) if _is_size(s) and value in s else None, Object)


def _to_size(value: Any) -> Any:
    if isinstance(value, int):
        return torch.Size([value])
    if not isinstance(value, (list, tuple)):
        return value
    if any(isinstance(item, (list, tuple)) for item in value):
        return tuple(_to_size(item) for item in value)
    return torch.Size(value)
