"""The types at the centre: a row of the table, a library, and one operation of that library."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from .._kernels.kernel import Kernel
from .rules import MIXES, Rule

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Function = Callable[..., Any]


class Action:
    """The classes of operation. `_ops/procedures.py` has the steps of each."""

    APPLY = "apply"  # one new result per leaf
    INDEX = "index"
    SPLIT = "split"
    JOIN = "join"
    CHOOSE = "choose"  # `where`
    CONVERT = "convert"  # `to`
    MAP = "map"  # a user's function
    CREATE = "create"  # from a tree of sizes
    UPDATE = "update"  # in place
    COPY = "copy"  # in place, labels too
    ASSIGN = "assign"  # `tree[index] = value`
    REDESCRIBE = "redescribe"  # in place, but it leaves the values alone
    FILL_OUT = "fill out"  # into `out=`
    REDUCE = "reduce"  # one value for the whole tree
    DISTANCE = "distance"
    SELECT = "select"  # `masked_select`
    EQUAL = "equal"
    CLOSE = "close"
    DESCRIBE = "describe"  # a Python value per leaf
    AGREE = "agree"  # one value if the leaves agree on it
    COUNT = "count"  # the total of a value per leaf
    PERFORM = "perform"  # for its effect alone
    BACKWARD = "backward"


@dataclasses.dataclass(frozen=True)
class Declaration:
    action: str = Action.APPLY
    rows: Rule = MIXES
    kernel: Kernel | None = None
    # For a name whose meaning depends on its arguments: the name of the row to use instead.
    choose: Callable[[str, Args, Kwargs], str | None] | None = None
    own_keywords: frozenset[str] = frozenset()  # ours, which torch must not see
    can_rehearse: bool = False  # a write that is safe to try on scratch memory first


@dataclasses.dataclass(frozen=True, eq=False)
class Library:
    """What differs between trees of tensors and trees of arrays."""

    is_numpy: bool
    data_tag: int
    data_types: tuple[type, ...]
    convert: Callable[[Any], Any]  # the rule that turns a user's value into a leaf
    declaration_of: Callable[[str], Declaration]
    overrides: dict[Function, Function]
    tree: type
    sizes: type
    values: type
    column: type


class Operation:
    """`target` is what each leaf gets: a function, or the name of a method.

    `aliases` are the library's functions under which a user may override it.
    """

    __slots__ = ("name", "target", "library", "aliases", "declaration")

    def __init__(
        self, name: str, target: Any, library: Library, aliases: tuple[Any, ...] = ()
    ) -> None:
        self.name, self.target, self.library, self.aliases = name, target, library, aliases
        self.declaration = library.declaration_of(name)

    @property
    def title(self) -> str:
        """The name as users know it, without the table's prefix and variant."""
        return self.name.partition(":")[0].rpartition("/")[2]

    def override(self) -> Function | None:
        for alias in self.aliases:
            if alias in self.library.overrides:
                return self.library.overrides[alias]
        return None

    def variant_name(self, args: Args, kwargs: Kwargs) -> str | None:
        choose = self.declaration.choose
        name = None if choose is None else choose(self.name, args, kwargs)
        return name if kwargs.get("out") is None else f"{name or self.name}:out"

    def variant(self, name: str) -> Operation:
        return Operation(name, self.target, self.library)
