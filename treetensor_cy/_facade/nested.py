"""A batch of tensors of different shapes. `nested_ops` gives it torch's operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .._core.containers import TensorLike, as_dataclass
from .._core.registry import TorchFuncRegistry
from .._kernels import writes
from .column import on_cpu
from .convert import copy_array, to_leaf
from .engine import current, native
from .ragged_layout import RaggedLayout, from_mask, pack

nested_functions = TorchFuncRegistry("nested_functions")


class NestedTensorFuncWrapper:
    """Calls one function per item and joins the results.

    Tensors are stacked if their shapes agree and nested if not; equal hashable results collapse
    to one; anything else comes back as a list.
    """

    def __init__(self, *callables: Any, state: Mapping[str, Any] | None = None) -> None:
        if len(callables) == 1 and isinstance(callables[0], Iterable):
            callables = tuple(callables[0])
        if not callables or not all(map(callable, callables)):
            raise ValueError("expected one or more callables")
        self.callables, self.state = callables, dict(state or {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return join_results([call(*args, **kwargs) for call in self.callables], self.state)


def join_results(results: list[Any], state: Mapping[str, Any]) -> Any:
    if not results:
        raise ValueError("this operation works item by item, and the batch has no items")
    if all(isinstance(result, torch.Tensor) for result in results):
        if all(result.shape == results[0].shape for result in results):
            return torch.stack(results)
        if all(result.ndim == results[0].ndim for result in results):
            return NestedTensor(results, **state)
        return results
    try:
        return results[0] if len(set(results)) == 1 else results
    except TypeError:  # unhashable
        return results


class NestedTensor(TensorLike):
    """Tensors that differ in one or more dimensions, kept in one buffer.

    >>> nested = NestedTensor([torch.tensor([1, 2, 3]), torch.tensor([4])])
    >>> (nested * 2).tensor
    tensor([[2, 4, 6],
            [8, 0, 0]])
    """

    __slots__ = ("concat", "_layout", "padding_value")
    __array_ufunc__ = None
    concat: torch.Tensor  # the buffer: the items' ragged dimensions, flattened and joined

    __dataclass_fields__, __dataclass_params__ = as_dataclass("__parts__")

    @property
    def __parts__(self) -> tuple[torch.Tensor, RaggedLayout, Any]:
        return self.concat, self._layout, self.padding_value

    def __init__(
        self, tensors: Iterable[Any] = (), padding_value: Any = 0, *, __parts__: Any = None
    ) -> None:
        if __parts__ is not None:
            self.concat, self._layout, self.padding_value = __parts__
            return
        given = tensors.unbind() if isinstance(tensors, torch.Tensor) else tensors
        self.concat, self._layout = pack(list(given))
        self.padding_value = padding_value

    @classmethod
    def from_tensor_mask(
        cls, tensor: torch.Tensor, mask: torch.Tensor, padding_value: Any = 0
    ) -> NestedTensor:
        """The parts of a padded tensor where `mask`, which covers its first dimensions, is set."""
        if mask.ndim < 2 or mask.shape != tensor.shape[: mask.ndim]:
            raise ValueError(f"a mask of {list(mask.shape)} does not fit {list(tensor.shape)}")
        mask = mask.bool()
        return from_parts(tensor[mask], from_mask(mask.cpu().numpy()), padding_value)

    @classmethod
    def from_torch_nested(cls, nested: torch.Tensor, padding_value: Any = 0) -> NestedTensor:
        return cls(nested, padding_value)

    def to_torch_nested(self) -> torch.Tensor:
        """Jagged, over the same buffer, if only the first dimension is ragged; else strided."""
        if self._layout.rank != 1:
            return torch.nested.as_nested_tensor(list(self))
        offsets = copy_array(self._layout.offsets, self.concat.device)
        return torch.nested.nested_tensor_from_jagged(self.concat, offsets)

    def _like(self, values: torch.Tensor, layout: RaggedLayout | None = None) -> NestedTensor:
        padding = self.padding_value
        if values.dtype != self.concat.dtype and not _can_hold(values.dtype, padding):
            padding = 0
        return from_parts(values, layout or self._layout, padding)

    def _on_device(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.concat.device)

    def padded_with(self, value: Any) -> torch.Tensor:
        padded = self.concat.new_full((math.prod(self._layout.padded), *self._tail), value)
        planned = None
        if current() is native:
            call = native.bind(({"": padded}, {"": self.concat}), {})
            planned = writes.RowWrite(call, self._layout.places)
        if planned is not None and planned.is_complete:
            planned.commit()
        else:
            padded.index_copy_(0, self._on_device(self._layout.places), self.concat)
        return padded.view(self.shape)

    def _unpad(self, padded: torch.Tensor) -> torch.Tensor:
        rows = padded.flatten(0, self._layout.rank)
        return rows.index_select(0, self._on_device(self._layout.places))

    @property
    def tensor(self) -> torch.Tensor:
        """A new dense tensor, padded with `padding_value`."""
        return self.padded_with(self.padding_value)

    @property
    def mask(self) -> torch.Tensor:
        """True where `tensor` holds data. It covers the batch and the ragged dimensions."""
        return copy_array(self._layout.mask, self.concat.device)

    @property
    def _tail(self) -> torch.Size:
        return self.concat.shape[1:]

    @property
    def shape(self) -> torch.Size:
        """That of `tensor`."""
        return torch.Size((*self._layout.padded, *self._tail))

    @property
    def ndim(self) -> int:
        return self._layout.rank + self.concat.ndim

    @property
    def grad(self) -> NestedTensor | None:
        return None if self.concat.grad is None else self._like(self.concat.grad)

    @property
    def data(self) -> NestedTensor:
        return self._like(self.concat.data)

    @data.setter
    def data(self, value: NestedTensor) -> None:
        self.concat.data = value.concat
        self._layout = value._layout

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def tolist(self) -> list[Any]:
        return [item.tolist() for item in self]

    def elements(self) -> torch.Tensor:
        return self.concat

    def __len__(self) -> int:
        return self._layout.count

    def _item(self, rows: torch.Tensor, index: int) -> torch.Tensor:
        if self._layout.rank == 1:
            return rows
        return rows.view((*self._layout.sizes[index].tolist(), *self._tail))

    def __iter__(self) -> Iterator[torch.Tensor]:
        offsets = self._layout.offsets.tolist()
        return (self._item(self.concat[offsets[i] : offsets[i + 1]], i) for i in range(len(self)))

    def _items_at(self, index: Any) -> np.ndarray:
        if isinstance(index, (slice, int)):
            return np.asarray(range(len(self))[index], dtype=np.int64)
        items = torch.arange(len(self), device="cpu")[on_cpu(index)].numpy()
        if items.ndim > 1:
            raise IndexError("a ragged batch has one batch dimension, so its index must too")
        return items

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return self._index_within(index)
        items = self._items_at(index)
        offsets = self._layout.offsets
        if items.ndim == 0:
            return self._item(self.concat[offsets[items] : offsets[items + 1]], int(items))
        layout = RaggedLayout(self._layout.sizes[items])
        if isinstance(index, slice) and index.step in (None, 1) and items.size:
            return self._like(self.concat[offsets[items[0]] : offsets[items[-1] + 1]], layout)
        rows = self._on_device(self._layout.rows_of(items))
        return self._like(self.concat.index_select(0, rows), layout)

    def _index_within(self, index: tuple[Any, ...]) -> Any:
        if not index or index[0] is Ellipsis:
            index = (slice(None), *index)
        chosen, inner = self[index[0]], index[1:]
        if not isinstance(chosen, NestedTensor):
            return chosen[inner]
        if not all(part is None or isinstance(part, (int, slice, type(...))) for part in inner):
            raise IndexError("within the items of a ragged batch, index with ints and slices")
        items = [item[inner] for item in chosen]
        stays_ragged = not inner or not isinstance(inner[0], int)
        if stays_ragged and items and items[0].ndim:
            return NestedTensor(items, self.padding_value)
        return join_results(items, {"padding_value": self.padding_value})

    def plan_write(self, index: Any, value: Any) -> tuple[torch.Tensor, Any]:
        """The buffer rows that `self[index] = value` sets, and their new values."""
        if isinstance(index, tuple):
            raise IndexError("a ragged batch is written by whole items")
        items = self._items_at(index)
        rows = self._on_device(self._layout.rows_of(items.reshape(-1)))
        if isinstance(value, (int, float, complex)):
            return rows, value
        sources = [to_leaf(value)] if items.ndim == 0 else [to_leaf(item) for item in value]
        wanted = [[*sizes, *self._tail] for sizes in self._layout.sizes[items.reshape(-1)].tolist()]
        if [list(source.shape) for source in sources] != wanted:
            raise RuntimeError(f"ragged items keep their shapes, here {wanted}")
        flat = [source.reshape(-1, *self._tail) for source in sources if source.numel()]
        return rows, torch.cat(flat) if flat else 0

    def __setitem__(self, index: Any, value: Any) -> None:
        rows, values = self.plan_write(index, value)
        self.concat[rows] = values.to(self.concat) if isinstance(values, torch.Tensor) else values

    def __bool__(self) -> bool:
        return bool(self.concat)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__slots__ or not hasattr(torch.Tensor, name):
            raise AttributeError(f"NestedTensor has no attribute {name!r}")
        state = {"padding_value": self.padding_value}
        members = [getattr(item, name) for item in self]
        if callable(getattr(torch.Tensor, name)):
            return NestedTensorFuncWrapper(members, state=state)
        return join_results(members, state)

    def __repr__(self) -> str:
        shown = [repr(item).replace("\n", "\n  ") for item, _ in zip(self, range(6))]
        more = [f"... {len(self) - 6} more"] if len(self) > 6 else []
        return "NestedTensor([\n  " + ",\n  ".join(shown + more) + "\n])"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        sizes = self._layout.sizes
        padding = self.padding_value
        return restore_nested, (self.concat, sizes.ravel().tolist(), sizes.shape, padding)


def _can_hold(dtype: torch.dtype, value: Any) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not math.isfinite(abs(value)) or abs(value) <= torch.finfo(dtype).max
    return dtype != torch.bool and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


def from_parts(values: torch.Tensor, layout: RaggedLayout, padding_value: Any) -> NestedTensor:
    nested = NestedTensor.__new__(NestedTensor)
    nested.concat, nested._layout, nested.padding_value = values, layout, padding_value
    return nested


def restore_nested(
    values: torch.Tensor, sizes: Sequence[int], shape: Sequence[int], padding_value: Any
) -> NestedTensor:
    """Named in pickles: keep its place and its parameters."""
    layout = RaggedLayout(np.array(sizes, dtype=np.int64).reshape(shape))
    total = sum(map(math.prod, layout.sizes.tolist())) if layout.rank else layout.count
    if values.ndim == 0 or min(sizes, default=0) < 0 or total != values.shape[0]:
        raise ValueError("the sizes of a NestedTensor do not fit its values")
    return from_parts(values, layout, padding_value)
