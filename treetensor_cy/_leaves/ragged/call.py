"""One call with a ragged batch among its arguments."""

from __future__ import annotations

from typing import Any

from ..._table.declarations import declaration_of
from ..._table.operation import Args, Declaration, Kwargs
from ..._table.rules import Site
from ..._walk.traced import invoke
from .batch import RaggedBatch


class RaggedCall:
    """`like` is the first ragged batch, and `place` its argument's number, or -1 if in a list."""

    like: RaggedBatch

    def __init__(self, name: str, target: Any, args: Args, kwargs: Kwargs) -> None:
        if "_stacklevel" in kwargs:
            kwargs = {key: value for key, value in kwargs.items() if key != "_stacklevel"}
        self.name, self.target, self.args, self.kwargs = name, target, args, kwargs
        self.values = values = [*args, *kwargs.values()]
        self.declaration = _declaration(name, args, kwargs)
        self.rule = self.declaration.rows
        self.batches = [value for value in values if isinstance(value, RaggedBatch)]
        is_first = self.batches and self.batches[0] is values[0]
        self.place, self.like = (0, values[0]) if is_first else _first_batch(values)

    @property
    def rank(self) -> int:
        return self.like._layout.rank

    @property
    def site(self) -> Site:
        return Site(self.like, self.args, self.kwargs, self.place)

    def invoke(self, values: list[Any]) -> Any:
        count = len(self.args)
        named = dict(zip(self.kwargs, values[count:])) if self.kwargs else self.kwargs
        return invoke(self.target, tuple(values[:count]), named)

    def refusal(self) -> RuntimeError:
        return RuntimeError(
            f"{self.name.rpartition('/')[2]} cannot work across the items of a ragged batch; "
            "use .tensor, .concat or a loop over the items"
        )

    def paired(self) -> list[Any]:
        """The operands that line up with the batch; not, for example, a layer's weights."""
        return self.site.operands()[: self.rule.paired] if self.rule.pairs else []

    def lines_up(self) -> bool:
        """Whether all the ragged operands have their rows in the same places."""
        layout, ndim, are_alike = self.like._layout, self.like._buffer.ndim, True
        for batch in self.batches:
            if batch._layout.count != layout.count:
                raise RuntimeError("the NestedTensors have different numbers of items")
            are_alike = are_alike and batch._buffer.ndim == ndim and batch._layout.same_as(layout)
        return are_alike


def _declaration(name: str, args: Args, kwargs: Kwargs) -> Declaration:
    declaration = declaration_of(name)
    variant = declaration.choose(name, args, kwargs) if declaration.choose else None
    return declaration if variant is None or variant.endswith(":whole") else declaration_of(variant)


def _first_batch(values: list[Any]) -> tuple[int, RaggedBatch]:
    for place, value in enumerate(values):
        for item in value if isinstance(value, (list, tuple)) else (value,):
            if isinstance(item, RaggedBatch):
                return (place if item is value else -1), item
    raise TypeError("expected a NestedTensor among the arguments")
