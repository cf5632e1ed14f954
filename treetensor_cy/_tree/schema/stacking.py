"""Stacking samples whose Schemas say which fields are ragged, and which have one cell per row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..._leaves.column import Column, are_rows
from ..._leaves.labels import as_one_cell_each, data_shapes
from ..._leaves.ragged.tensor import NestedTensor
from ..._walk import errors, paths, walk
from ..._walk.containers import TENSOR
from ..tensor import Tensor


def _is_schema(cls: Any) -> bool:
    return getattr(cls, "_is_declared", False)


class Plan:
    """The paths that the first sample's Schemas declare, and the class at each of those nodes."""

    def __init__(self, sample: Any, schema: Any = None) -> None:
        self.schemas: dict[errors.Path, Any] = {}
        self.ragged: list[errors.Path] = []
        self.columns: list[errors.Path] = []
        self._visit(sample, schema, ())

    def _visit(self, node: Any, declared: Any, path: errors.Path) -> None:
        if not walk.is_tree(node):
            return
        if len(path) >= errors.MAX_DEPTH:
            raise errors.too_deep()
        schema = type(node) if _is_schema(type(node)) else declared
        fields = schema._fields_by_name() if _is_schema(schema) else {}
        if _is_schema(schema):
            self.schemas[path] = schema
        for key, child in (schema._with_defaults(dict(node.items())) if fields else node).items():
            kind = fields[key].kind if fields else None
            if kind is Column:
                self.columns.append((*path, key))
            elif kind is NestedTensor and child is not None:
                self.ragged.append((*path, key))
            else:
                self._visit(child, kind, (*path, key))

    def plain(self, node: Any, cells: dict[errors.Path, list[Any]], path: errors.Path = ()) -> Any:
        """A sample as dicts, with its defaults. Its values for the keys of `cells` go there."""
        if path in cells:
            cells[path].append(node)
            return None
        if path in self.ragged and isinstance(node, (list, tuple)):
            return NestedTensor([node])[0] if node and walk.tag(node[0]) == TENSOR else list(node)
        if not walk.is_tree(node) or not any(p[: len(path)] == path for p in self.schemas):
            return node
        items = dict(node.items())
        items = self.schemas[path]._with_defaults(items) if path in self.schemas else items
        return {key: self.plain(child, cells, (*path, key)) for key, child in items.items()}

    def stack(
        self, run: Callable[..., Any], samples: Sequence[Any], ragged: Any, columns: Any
    ) -> Any:
        """`run(samples, ragged)` stacks plain samples. Only `columns` get one cell from each."""
        cells: dict[errors.Path, list[Any]] = {path: [] for path in columns}
        rows = [self.plain(sample, cells) for sample in samples]
        batch = run(rows, [*self.ragged, *paths.named_by(ragged)] or ragged)
        for path, values in cells.items():
            is_absent = all(value is None for value in values)
            is_optional = self.schemas[path[:-1]]._fields_by_name()[path[-1]].is_optional
            paths.replace(
                batch, path, None if is_absent and is_optional else as_one_cell_each(values)
            )
        for path, schema in reversed(self.schemas.items()):
            node = walk.new_tree(schema, walk.children(paths.get(batch, path)))
            if not path:
                return node
            paths.replace(batch, path, node)
        return batch


def stack_declared(run: Callable[..., Any], samples: Sequence[Any], ragged: Any) -> Tensor:
    """For `stack` along the first dimension. Samples that are batches keep their Columns' rows."""
    plan, beside = Plan(samples[0]), data_shapes(walk.leaves_of(samples[0]))

    def is_one_cell(path: errors.Path) -> bool:
        value = paths.get(samples[0], path)
        return bool(plan.ragged) or not (
            isinstance(value, Column) and are_rows(value.shape[:1], beside)
        )

    return plan.stack(run, samples, ragged, list(filter(is_one_cell, plan.columns)))
