"""The fields of a record: how each kind of value is checked, stored and read back."""

from __future__ import annotations

import json
import math
import re
from typing import Any

import numpy as np
import torch

from ..._kernels.records import MAX_RANK, Form, can_store
from ..._leaves.column import Column, as_cells, broadcast_cells, column_for, from_array, same_value
from ..._leaves.constant import WRAPPED_CONSTANT, Constant
from ..._leaves.convert import holds_only_numbers
from ..._leaves.dense import as_bytes, as_source, check_fit, is_plain, without_extra_dims
from ..._leaves.protocol import plain_value
from ..._leaves.ragged.tensor import NestedTensor

Shape = tuple[int, ...]
DEFAULT_TEXT_BYTES = 256
MAX_FIELD_BYTES = 2**31 - 1
HOW_TO_DECLARE = "declare the most that it may take, as in sizes={'key': 1000}"


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or not can_store(dtype):
        raise TypeError(f"a Buffer cannot store {name!s:.40}")
    return dtype


class Field:
    """`description` is what a file says about it. `Layout` gives it its offsets."""

    form: Form
    dtype = torch.uint8
    shape: Shape = ()
    size = unit = offset = length_offset = 0  # in bytes; a length counts units
    name = ""

    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description

    def encode(self, value: Any, rows: Shape) -> Any:
        """Checks what is to be written to rows of this shape. It gives one value for each row, or
        one for all: as a tensor if the field is dense, and else as a list of bytes or None.
        """
        raise NotImplementedError

    def blank(self, fill: Any) -> Any:
        """The value for a row that lacks the key."""
        return None

    def count_rows(self, value: Any) -> int | None:
        """In a batch; None if the value is one for all rows."""
        is_rows = isinstance(value, (Column, list)) or getattr(value, "ndim", 0) > 0
        return len(value) if is_rows else None

    def numpy_type(self) -> tuple[Any, Shape]:
        return f"S{self.size}", ()


class Dense(Field):
    form = Form.DENSE

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__(description)
        self.dtype, self.shape = _dtype_named(description["dtype"]), tuple(description["shape"])
        if len(self.shape) > MAX_RANK or not all(type(n) is int and n >= 0 for n in self.shape):
            raise ValueError(f"a field can have up to {MAX_RANK} dimensions, none negative")
        self.unit = self.dtype.itemsize
        self.size = self.unit * math.prod(self.shape)

    def _tensor(self, value: Any) -> torch.Tensor:
        is_list = isinstance(value, (list, tuple))
        is_uneven = is_list and holds_only_numbers(value) and len({np.size(x) for x in value}) > 1
        if isinstance(value, NestedTensor) or is_uneven:
            raise TypeError(
                f"this field has one shape in all rows. For a ragged one, {HOW_TO_DECLARE}"
            )
        if not is_plain(value):
            raise TypeError(f"cannot write a {type(value).__name__} into a Buffer")
        if is_list and value and not holds_only_numbers(value):
            return torch.stack([self._tensor(item) for item in value])
        if is_list and np.size(value) == 0:
            return torch.empty(np.shape(value), dtype=self.dtype, device="cpu")
        return as_source(value, self.dtype, getattr(value, "device", "cpu")).detach()

    def encode(self, value: Any, rows: Shape) -> Any:
        tensor, wanted = self._tensor(value), (*rows, *self.shape)
        check_fit(tensor.shape, wanted)
        tensor = without_extra_dims(tensor, wanted)
        return tensor.expand(wanted if tensor.ndim > len(self.shape) else self.shape)

    def blank(self, fill: Any) -> Any:
        if self.dtype == torch.bool:
            return fill == 1
        is_whole = not (self.dtype.is_floating_point or self.dtype.is_complex)
        return int(fill) if is_whole and float(fill).is_integer() else fill

    def count_rows(self, value: Any) -> int | None:
        shape = self._tensor(value).shape
        if len(shape) != 1 + len(self.shape) and shape != (0,):
            raise RuntimeError(f"a batch needs the shape {['n', *self.shape]}, got {list(shape)}")
        return shape[0]

    def numpy_type(self) -> tuple[Any, Shape]:
        return "uint16" if self.dtype == torch.bfloat16 else _name_of(self.dtype), self.shape


class Ragged(Dense):
    """Its shape begins with the most that an item may have."""

    form = Form.ENCODED

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__(description)
        if not self.shape or self.size == 0:
            raise ValueError("a ragged field needs a first dimension, and some elements")
        self.unit = self.size // self.shape[0]

    def encode(self, value: Any, rows: Shape) -> Any:
        if len(rows) > 1 or (rows and len(value) != rows[0]):
            raise RuntimeError(f"expected one item for each of {list(rows)} rows")
        return [self._encode_item(item) for item in (value if rows else [value])]

    def _encode_item(self, item: Any) -> bytes:
        tensor = self._tensor(item._as_item() if isinstance(item, NestedTensor) else item)
        if tensor.shape != (0,) and (tensor.ndim == 0 or tensor.shape[1:] != self.shape[1:]):
            raise RuntimeError(f"an item of {list(tensor.shape)} does not fit {list(self.shape)}")
        if len(tensor) > self.shape[0]:
            raise ValueError(f"an item of length {len(tensor)} exceeds the size {self.shape[0]}")
        return as_bytes(tensor).cpu().numpy().tobytes()

    def decode(self, items: list[Any], rows: Shape) -> Any:
        if len(rows) > 1:
            raise IndexError(f"{self.name} is ragged, so its rows can have only one dimension")
        lengths = [len(item or b"") // self.unit for item in items]
        values = torch.empty((sum(lengths), *self.shape[1:]), dtype=self.dtype, device="cpu")
        as_bytes(values).numpy()[:] = np.frombuffer(b"".join(filter(None, items)), np.uint8)
        return NestedTensor.from_concat(values, lengths) if rows else values

    def blank(self, fill: Any) -> Any:
        return []

    def count_rows(self, value: Any) -> int | None:
        return len(value)


class Text(Field):
    form = Form.TEXT
    holds: type = str

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__(description)
        self.size, self.unit = description["size"], 1
        if type(self.size) is not int or self.size < 1:
            raise ValueError(f"a size must be a positive integer, got {self.size!r:.40}")

    def _as_bytes(self, cell: Any) -> bytes:
        if not isinstance(cell, self.holds):
            raise TypeError(
                f"cannot write {type(cell).__name__} into a field of {self.holds.__name__}"
            )
        if isinstance(cell, str) and re.search("[\ud800-\udfff]", cell):
            raise ValueError("UTF-8 cannot hold this string's surrogates")
        return cell.encode() if isinstance(cell, str) else bytes(cell)  # type: ignore[call-overload]

    def encode(self, value: Any, rows: Shape) -> Any:
        if rows and isinstance(value, (list, tuple, np.ndarray)):
            value = column_for(value, rows)
        is_each = rows and isinstance(value, Column)
        if is_each and value.ndim > len(rows):  # each row's value is a list
            value = column_for(value.tolist(), rows)
        cells = broadcast_cells(value, rows).ravel().tolist() if is_each else [value]
        items = [None if cell is None else self._as_bytes(cell) for cell in cells]
        longest = max((len(item) for item in items if item), default=0)
        if longest > self.size:
            raise ValueError(
                f"a value of {longest} bytes exceeds its size of {self.size}; {HOW_TO_DECLARE}"
            )
        return items


class Bytes(Text):
    form, holds = Form.BYTES, bytes


class Json(Text):
    """Not pickles, so that opening a file runs no code."""

    form = Form.ENCODED

    def _as_bytes(self, cell: Any) -> bytes:
        plain = plain_value(cell.tolist() if isinstance(cell, Column) else cell)
        return json.dumps(plain, ensure_ascii=False, separators=(",", ":")).encode()

    def encode(self, value: Any, rows: Shape) -> Any:
        is_numbers = isinstance(value, (torch.Tensor, NestedTensor))  # as empty lists become
        return super().encode(value.tolist() if is_numbers else value, rows)

    def decode(self, items: list[Any], rows: Shape) -> Any:
        return from_array(as_cells(item and json.loads(item) for item in items).reshape(rows))


class Fixed(Field):
    """None or a `Constant`."""

    form = Form.FIXED

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__(description)
        is_none = description["kind"] == "none"
        self.value = None if is_none else WRAPPED_CONSTANT.decode(description, _tensor_from_json)

    def encode(self, value: Any, rows: Shape) -> None:
        cells = value if rows and isinstance(value, (list, Column)) else [value]
        if self.value is not None and not same_value(self.value, value):
            raise ValueError("a Constant belongs to the whole buffer, so a row cannot change it")
        if self.value is None and any(cell is not None for cell in cells):
            raise ValueError(f"the example had None here. To store other values, {HOW_TO_DECLARE}")

    def blank(self, fill: Any) -> Any:
        return self.value

    def count_rows(self, value: Any) -> None:
        return None


def _tensor_to_json(tensor: torch.Tensor) -> list[Any]:
    return [
        _name_of(tensor.dtype),
        list(tensor.shape),
        as_bytes(tensor).cpu().numpy().tobytes().hex(),
    ]


def _tensor_from_json(node: list[Any]) -> torch.Tensor:
    data = torch.tensor(list(bytes.fromhex(node[2])), dtype=torch.uint8, device="cpu")
    return data.view(_dtype_named(node[0])).view(node[1])


_BY_KIND: dict[str, type[Field]] = {
    "tensor": Dense,
    "ragged": Ragged,
    "text": Text,
    "bytes": Bytes,
    "json": Json,
    "none": Fixed,
    WRAPPED_CONSTANT.name: Fixed,
}


def field_from(description: dict[str, Any]) -> Field:
    field = _BY_KIND[description["kind"]](description)
    if field.size > MAX_FIELD_BYTES:
        raise ValueError("a field can take up to 2 GB in each row")
    return field


def describe_field(example: Any, size: int | None, text_size: int) -> dict[str, Any]:
    """For a leaf of the example row, and the size that was declared for it."""
    if isinstance(example, NestedTensor):
        raise TypeError(f"a ragged field needs one item as its example; and {HOW_TO_DECLARE}")
    if isinstance(example, torch.Tensor):
        if size is not None and example.ndim == 0:
            raise ValueError("a number has no size to declare")
        if size is not None and example.shape == (0,) and example.is_floating_point():
            raise ValueError("an empty list does not say what the field holds; give it an item")
        shape = list(example.shape) if size is None else [size, *example.shape[1:]]
        kind = "tensor" if size is None else "ragged"
        return {"kind": kind, "dtype": _name_of(example.dtype), "shape": shape}
    if isinstance(example, Constant):
        return WRAPPED_CONSTANT.encode(example, _tensor_to_json)
    if isinstance(example, str):
        return {"kind": "text", "size": text_size if size is None else size}
    if size is not None:
        if not isinstance(example, bytes):
            plain_value(example.tolist() if isinstance(example, Column) else example)
        return {"kind": "bytes" if isinstance(example, bytes) else "json", "size": size}
    if example is None:
        return {"kind": "none"}
    kind = "list" if isinstance(example, Column) else type(example).__name__
    raise TypeError(f"a value of type {kind} has no fixed size; {HOW_TO_DECLARE}")
