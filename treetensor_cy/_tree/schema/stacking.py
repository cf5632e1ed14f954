"""Stacking samples whose Schemas say which fields are ragged, and which have one cell per row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._leaves.column import Column, are_rows
from ..._leaves.constant import Constant
from ..._leaves.labels import as_one_cell_each, data_shapes
from ..._leaves.ragged.tensor import NestedTensor
from ..._walk import errors, paths, walk
from ..._walk.containers import TENSOR
from ..tensor import Tensor


def _is_schema(cls: Any) -> bool:
    return getattr(cls, "_is_declared", False)


class Plan:
    """What the first sample's Schemas, or a given one, declare: by path."""

    def __init__(self, sample: Any, schema: Any = None) -> None:
        self.schemas: dict[errors.Path, Any] = {}
        self.built: list[errors.Path] = []  # where the sample has an instance, not a plain mapping
        self.kinds: dict[errors.Path, Any] = {}
        self._visit(sample, schema, ())
        self.ragged = [path for path, kind in self.kinds.items() if kind is NestedTensor]
        self.columns = [path for path, kind in self.kinds.items() if kind is Column]

    def _visit(self, node: Any, declared: Any, path: errors.Path) -> None:
        parts = paths.parts_of(node) if walk.is_tree(node) or isinstance(node, tuple) else None
        if len(path) >= errors.MAX_DEPTH:
            raise errors.too_deep()
        schema, fields = type(node) if _is_schema(type(node)) else declared, {}
        if _is_schema(schema) and walk.is_tree(node):
            self.schemas[path], fields = schema, schema._fields_by_name()
            self.built += [path] * isinstance(node, schema)
            parts = schema._with_defaults(parts)
        for key, child in (parts or {}).items():
            kind = fields[key].kind if fields else None
            if kind is Column or (
                kind in (NestedTensor, Constant, torch.Tensor) and child is not None
            ):
                self.kinds[(*path, key)] = kind
            else:
                self._visit(child, kind, (*path, key))

    def is_optional(self, path: errors.Path) -> bool:
        return self.schemas[path[:-1]]._fields_by_name()[path[-1]].is_optional

    def single_cells(self, sample: Any) -> list[errors.Path]:
        """The Columns that hold one row's value. A sample that is a batch keeps their rows."""
        beside = data_shapes(walk.leaves_of(sample))

        def has_rows(value: Any) -> bool:
            return isinstance(value, Column) and are_rows(value.shape[:1], beside)

        return [p for p in self.columns if self.ragged or not has_rows(paths.get(sample, p))]

    def plain(self, node: Any, cells: dict[errors.Path, list[Any]], path: errors.Path = ()) -> Any:
        """A sample with defaults for its Schemas. Its values at the paths of `cells` go there."""
        kind = self.kinds.get(path)
        if path in cells:
            cells[path].append(node)
            return None
        if kind is Constant:
            return node if isinstance(node, Constant) else Constant(node)
        if kind is NestedTensor and isinstance(node, NestedTensor):
            return node._as_item()
        if kind is not None and isinstance(node, (list, tuple)):
            return NestedTensor([node])[0] if node and walk.tag(node[0]) == TENSOR else list(node)
        items = paths.parts_of(node) if any(p[: len(path)] == path for p in self.schemas) else None
        if items is None:
            return node
        items = self.schemas[path]._with_defaults(items) if path in self.schemas else items
        items = {key: self.plain(child, cells, (*path, key)) for key, child in items.items()}
        if isinstance(node, Tensor) and (path in self.built or path not in self.schemas):
            return walk.new_tree(Tensor, items)  # in which a row's cells stay unconverted
        return items if walk.is_tree(node) else paths.like(node, items)

    def stack(
        self, run: Callable[..., Any], samples: Sequence[Any], ragged: Any, columns: Any
    ) -> Any:
        """`run(samples, ragged)` stacks plain samples. Only `columns` get one cell from each."""
        cells: dict[errors.Path, list[Any]] = {path: [] for path in columns}
        rows = [self.plain(sample, cells) for sample in samples]
        batch = run(rows, [*self.ragged, *paths.named_by(ragged)] or ragged)
        for path, values in cells.items():
            is_absent = all(value is None for value in values)
            is_unset = is_absent and self.is_optional(path)
            paths.replace(batch, path, None if is_unset else as_one_cell_each(values))
        for path in reversed(self.built):
            node = walk.new_tree(self.schemas[path], walk.children(paths.get(batch, path)))
            if not path:
                return node
            paths.replace(batch, path, node)
        return batch


def stack_declared(run: Callable[..., Any], samples: Sequence[Any], ragged: Any) -> Tensor:
    """For `stack` along the first dimension."""
    plan = Plan(samples[0])
    cells = plan.single_cells(samples[0])
    # A list that is as long as the first sample's data is a cell after all, if another is one.
    for path in plan.columns:
        values = () if path in cells else [paths.find(sample, path)[0] for sample in samples]
        if any(
            isinstance(x, Tensor) and not isinstance(v, Column) for x, v in zip(samples, values)
        ):
            cells.append(path)
    return plan.stack(run, samples, ragged, cells)
