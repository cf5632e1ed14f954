"""What a row of a Buffer is: its tree, its fields, and their places in a record."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._kernels.records import Codec, Form
from ..._leaves.column import Column
from ..._tree.schema.stacking import Plan
from ..._tree.tensor import Tensor
from ..._walk import errors, paths, walk
from ..._walk.containers import VALUE_RULES
from ..._walk.structure import Structure
from .. import skeleton
from .fields import (
    DEFAULT_TEXT_BYTES,
    HOW_TO_DECLARE,
    Dense,
    Field,
    Shape,
    describe_field,
    field_from,
)

MISSING: Any = object()


class Layout:
    """`fill` is what a missing tensor gets, or None to refuse a row with a missing key."""

    def __init__(
        self, structure: Structure, descriptions: Sequence[Any], fill: Any, ignore_extra: bool
    ) -> None:
        self.structure, self.fill, self.ignore_extra = structure, fill, ignore_extra
        self.fields: list[Field] = []
        for position, description in enumerate(descriptions):
            with errors.at_path(structure, position):
                self.fields.append(field := field_from(description))
                field.name = errors.format_path(structure.path(position))
        try:
            self.encode([] if fill is None else [MISSING] * len(self.fields), ())
        except (TypeError, RuntimeError) as error:
            raise ValueError(f"fill={fill!r} does not suit every field: {error}") from None
        self.dtype = self._place_fields()
        self.codec = Codec(structure, self.fields, self.dtype.itemsize, Tensor, Column)
        self._example = structure.build([None] * len(self.fields), Tensor)
        nodes = {path[:end] for path in structure.paths() for end in range(len(path))}
        self.tuple_paths = [p for p in nodes if isinstance(paths.get(self._example, p), tuple)]
        self._positions = structure.fold(
            int, lambda _, parts, __: parts if isinstance(parts, dict) else dict(enumerate(parts))
        )

    @classmethod
    def of_example(cls, example: Any, sizes: Any, fill: Any, ignore_extra: bool) -> Layout:
        if not walk.is_tree(example):
            raise TypeError(
                f"a Buffer needs a tree as its example row, got {type(example).__name__}"
            )
        tree = example if isinstance(example, Tensor) else Tensor(example)
        leaves, structure = walk.flatten(tree)
        by_path = paths.flat_options(tree, sizes) if walk.is_tree(sizes) else {}
        text_size = (
            DEFAULT_TEXT_BYTES if sizes is None or walk.is_tree(sizes) else operator.index(sizes)
        )
        for path in Plan(tree).ragged:
            if path not in by_path:
                raise TypeError(f"{errors.format_path(path)} is ragged; {HOW_TO_DECLARE}")
        descriptions = []
        for position, path in enumerate(structure.paths()):
            with errors.at_path(structure, position):
                size = operator.index(by_path.pop(path)) if path in by_path else None
                descriptions.append(describe_field(leaves[position], size, text_size))
        if by_path:
            raise ValueError(f"a size is for one leaf, not for {errors.format_paths(by_path)}")
        fill = fill.item() if isinstance(fill, np.generic) else fill
        return cls(structure, descriptions, fill, bool(ignore_extra))

    @classmethod
    def of_skeleton(cls, nodes: Any, descriptions: Sequence[Any], *options: Any) -> Layout:
        """The inverse of `arguments`."""
        tree = skeleton.build(nodes, [None] * len(descriptions))
        return cls(walk.flatten(tree, VALUE_RULES)[1], descriptions, *options)

    def arguments(self) -> tuple[Any, ...]:
        nodes = skeleton.describe(self.structure, range(len(self.fields)))
        return nodes, [field.description for field in self.fields], self.fill, self.ignore_extra

    def declared_by(self, schema: Any) -> Layout:
        """The same records, read as trees of a Schema with these very keys."""
        structure = walk.flatten(schema._declare(self._example), VALUE_RULES)[1]
        return Layout(
            structure, [field.description for field in self.fields], self.fill, self.ignore_extra
        )

    def has_fields_of(self, other: Layout) -> bool:
        return self.dtype == other.dtype and self.structure.paths() == other.structure.paths()

    def _place_fields(self) -> np.dtype:
        """The widest types come first, so that each is aligned with no gap before it."""
        parts: list[tuple[Field, str, str, np.dtype]] = []
        for field in self.fields:
            name = field.name.encode("ascii", "backslashreplace").decode() or "''"
            if field.form != Form.FIXED:
                parts.append((field, "offset", name, np.dtype(field.numpy_type())))
            if field.form not in (Form.FIXED, Form.DENSE):
                parts.append((field, "length_offset", f"{name}.length", np.dtype(np.int32)))
        columns: dict[str, np.dtype] = {}
        size = 0
        for field, attribute, name, dtype in sorted(parts, key=lambda part: -part[3].alignment):
            while name in columns:
                name += "'"
            setattr(field, attribute, size)
            columns[name], size = dtype, size + dtype.itemsize
        if not 0 < size < 2**31:
            raise ValueError(f"a row must take between 1 byte and 2 GB, not {size} bytes")
        return np.dtype(list(columns.items()), align=True)

    def values_of(self, rows: Any, is_partial: bool = False) -> list[Any]:
        """The value for each field, or `MISSING`."""
        if not walk.is_tree(rows):
            raise TypeError(f"rows are a tree or a dict, got {type(rows).__name__}")
        values = [MISSING] * len(self.fields)
        extra: list[errors.Path] = []
        self._collect(self._positions, rows, (), values, extra)
        may_lack = is_partial or self.fill is not None
        missing = [
            self.structure.path(i)
            for i, x in enumerate(values)
            if x is MISSING and not may_lack and self.fields[i].description["kind"] != "none"
        ]
        extra = [] if self.ignore_extra and not is_partial else extra
        if missing or extra:
            raise KeyError(
                f"the row differs from the buffer's: {errors.Mismatch(missing, extra, [])}"
            )
        return values

    def _collect(
        self, positions: Any, value: Any, path: errors.Path, values: list[Any], extra: list[Any]
    ) -> None:
        if type(positions) is int:
            values[positions] = value
            return
        parts = paths.parts_of(value)
        if parts is None and (value is not None or self.fill is None):
            raise KeyError(
                f"{errors.format_path(path)} should be a node, not {type(value).__name__}"
            )
        is_keyed = isinstance(next(iter(positions), ""), str)
        if parts and is_keyed == isinstance(value, (list, tuple)):
            raise KeyError(f"{errors.format_path(path)} cannot be a {type(value).__name__}")
        names = getattr(value, "_fields", ())
        if names and names != getattr(paths.get(self._example, path), "_fields", names):
            raise KeyError(f"the namedtuple at {errors.format_path(path)} has other fields")
        for key, part in (parts or {}).items():
            if key in positions:
                self._collect(positions[key], part, (*path, key), values, extra)
            else:
                extra.append((*path, key))

    def check_tuples(self, batch: Any) -> None:
        """For several rows, where a list that faces a tuple may be meant as those rows."""
        for path in self.tuple_paths:
            value, depth = paths.find(batch, path)
            if depth == len(path) and isinstance(value, list):
                raise TypeError(
                    f"{errors.format_path(path)} must be a tuple of batches, not a list; "
                    "ttorch.collate(rows) makes one"
                )

    def count_rows(self, values: list[Any]) -> int:
        counts: dict[int, list[errors.Path]] = {}
        for position, (field, value) in enumerate(zip(self.fields, values)):
            with errors.at_path(self.structure, position):
                count = None if value is MISSING else field.count_rows(value)
            if count is not None:
                counts.setdefault(count, []).append(self.structure.path(position))
        if not counts:
            raise ValueError("nothing in the batch says how many rows it has")
        if len(counts) > 1:
            listed = [f"{count} at {errors.format_paths(where)}" for count, where in counts.items()]
            raise ValueError(f"the batch has no common first dimension: {'; '.join(listed)}")
        return min(counts)

    def encode(self, values: list[Any], rows: Shape, is_partial: bool = False) -> list[Any]:
        """See `Field.encode`. A field that a partial write leaves alone gets None."""
        encoded: list[Any] = []
        for position, (field, value) in enumerate(zip(self.fields, values)):
            is_absent = value is MISSING or (value is None and self.fill is not None)
            with errors.at_path(self.structure, position):
                if value is MISSING and is_partial:
                    encoded.append(None)
                elif is_absent:
                    encoded.append(field.encode(field.blank(self.fill), ()))
                else:
                    encoded.append(field.encode(value, rows) if math.prod(rows) else None)
        return encoded

    def flags_at(self, keys: Any) -> list[tuple[int, int, bool]]:
        """The offset and size of each field that marks an episode's end, and if it is a float."""
        flags = []
        for path in [keys] if type(keys) is tuple else paths.named_by(keys):
            position = paths.get(self._positions, path)
            field = self.fields[position] if type(position) is int else None
            if type(field) is not Dense or field.size != field.unit or field.dtype.is_complex:
                raise ValueError(
                    f"{errors.format_path(path)} is not one number or bool in each row"
                )
            flags.append((field.offset, field.size, field.dtype.is_floating_point))
        return flags
