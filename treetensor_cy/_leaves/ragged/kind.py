"""Ragged tensors as leaves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..dense import DENSE
from ..protocol import Commit, DataKind, Facts, plain_value
from ..rows import RowChange
from .tensor import NestedTensor, restore_nested


class Ragged(DataKind):
    name, types = "ragged", (NestedTensor,)

    def describe(self, leaf: NestedTensor) -> Facts:
        _, dtype, device, nbytes = DENSE.describe(leaf.concat)
        return Facts(tuple(leaf.shape), f"{dtype} (ragged)", device, nbytes)

    def row_shape(self, leaf: NestedTensor) -> Sequence[int]:
        return (len(leaf),)

    def blank(self, row: NestedTensor, shape: tuple[int, ...], device: Any) -> Any:
        raise TypeError("a ragged leaf has no fixed size to reserve")

    def elements(self, leaf: NestedTensor) -> torch.Tensor:
        return leaf.concat

    def memory(self, leaf: NestedTensor) -> torch.Tensor:
        return leaf._buffer

    def count(self, leaf: NestedTensor) -> int:
        return int(leaf._layout.offsets[-1]) * leaf._tail.numel()

    def shares_memory(self, leaf: NestedTensor, other: Any) -> bool:
        return DENSE.shares_memory(leaf._buffer, getattr(other, "_buffer", other))

    def is_view(self, leaf: NestedTensor) -> bool:
        return leaf._starts is not None or DENSE.is_view(leaf._buffer)

    def identity(self, leaf: NestedTensor) -> Any:
        places = leaf._item_starts.tobytes(), leaf._layout.sizes.tobytes()
        return DENSE.identity(leaf._buffer), places, repr(leaf.padding_value)

    def plan_write(self, leaf: NestedTensor, index: Any, value: Any, change: RowChange) -> Commit:
        return DENSE.plan_write(leaf._buffer, *leaf._rows_to_write(index, value), change)

    def encode(self, leaf: NestedTensor, store: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
        _, (values, sizes, shape, padding) = leaf.__reduce__()
        node = {"kind": self.name, "values": store(values), "sizes": sizes}
        return {**node, "shape": shape, "padding": plain_value(padding)}

    def decode(self, node: dict[str, Any], read: Callable[[Any], torch.Tensor]) -> NestedTensor:
        values = read(node["values"])
        if node["shape"][0] > len(node["sizes"]) + values.numel():
            raise ValueError("a ragged leaf's sizes do not fit its values")
        return restore_nested(values, node["sizes"], node["shape"], node["padding"])


RAGGED = Ragged()
