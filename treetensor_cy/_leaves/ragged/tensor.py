"""`NestedTensor`: a batch of tensors of different shapes, with torch's operations."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..._table.declarations import table_name
from ..._table.indexing import EVERYTHING, is_everything, parts_of
from ..._table.members import mirrored_members
from ..._table.operation import Args, Function, Kwargs
from ..._table.registry import TorchFuncRegistry
from ..._walk.containers import as_dataclass
from ..._walk.node import Node
from ..._walk.stored_names import stored_as
from ..convert import copy_array, to_leaf
from .along import index_items
from .batch import RaggedBatch
from .layout import RaggedLayout, from_mask, join_items, with_lengths
from .operations import apply

nested_functions = TorchFuncRegistry("nested_functions")


class NestedTensorFuncWrapper:
    """Calls one function per item and joins the results.

    Tensors are stacked if their shapes agree and nested if not; equal hashable results collapse
    to one; anything else comes back as a list.

    >>> NestedTensorFuncWrapper([item.sum for item in NestedTensor([[1, 2], [3]])])()
    tensor([3, 3])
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


def _builtin_for(function: Function) -> Function:
    return lambda *args, **kwargs: apply(table_name(function), function, args, kwargs)


nested_functions.fallback = _builtin_for
nested_functions.builtin.update(
    {f: _builtin_for(f) for f in (torch.cat, torch.equal, torch.allclose, torch.sum, torch.mean)}
)
# What these say is about one item, not about the buffer.
_PER_ITEM = ("data_ptr", "item", "storage_offset", "stride")


def _run(name: str, target: Any, aliases: Iterable[Any], args: Args, kwargs: Kwargs) -> Any:
    for alias in aliases if nested_functions.custom else ():
        if alias in nested_functions.custom:
            return nested_functions.custom[alias](*args, **kwargs)
    return apply(name, target, args, kwargs)


def _wrap(name: str, target: Any, is_reflected: bool) -> Function:
    aliases = getattr(torch.Tensor, name, None), vars(torch).get(name) if name != "where" else None

    def method(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(target, str) and isinstance(args[-1], Node):
            return NotImplemented  # an operator, which the tree will take
        if name in _PER_ITEM:
            return NestedTensorFuncWrapper([getattr(x, name) for x in args[0]])(*args[1:], **kwargs)
        return _run(name, target, aliases, args[::-1] if is_reflected else args, kwargs)

    return method


if TYPE_CHECKING:
    from ..._stubs.generated.operators import Operators

    class _Members(Operators, RaggedBatch):
        def __getattr__(self, name: str) -> Any: ...

else:
    _generated = mirrored_members(torch.Tensor, "NestedTensor", _wrap, dir(RaggedBatch))
    _Members = type("_Members", (RaggedBatch,), {**_generated, "__slots__": ()})


class NestedTensor(_Members):
    """Tensors that differ in one or more dimensions, kept in one buffer.

    >>> nested = NestedTensor([torch.tensor([1, 2, 3]), torch.tensor([4])])
    >>> (nested * 2).tensor
    tensor([[2, 4, 6],
            [8, 0, 0]])
    """

    __slots__ = ()
    __array_ufunc__ = None
    __hash__ = object.__hash__
    __dataclass_fields__, __dataclass_params__ = as_dataclass("__parts__")

    def __init__(
        self, tensors: Iterable[Any] = (), padding_value: Any = 0, *, __parts__: Any = None
    ) -> None:
        if __parts__ is None:
            items = tensors.unbind() if isinstance(tensors, torch.Tensor) else tensors
            __parts__ = (*join_items(list(items)), padding_value, None)
        self._buffer, self._layout, self.padding_value, self._starts = __parts__

    @property
    def __parts__(self) -> tuple[Any, ...]:
        return self._buffer, self._layout, self.padding_value, self._starts

    @classmethod
    def from_tensor_mask(
        cls, tensor: torch.Tensor, mask: torch.Tensor, padding_value: Any = 0
    ) -> NestedTensor:
        """The parts of a padded tensor where `mask`, which covers its first dimensions, is set.

        >>> padded = torch.tensor([[1, 2], [0, 3]])
        >>> NestedTensor.from_tensor_mask(padded, padded > 0).tolist()
        [[1, 2], [3]]
        """
        if mask.ndim < 2 or mask.shape != tensor.shape[: mask.ndim]:
            raise ValueError(f"a mask of {list(mask.shape)} does not fit {list(tensor.shape)}")
        mask = mask.bool()
        return cls._from_parts(tensor[mask], from_mask(mask.cpu().numpy()), padding_value)

    @classmethod
    def from_concat(
        cls, values: torch.Tensor, lengths: Any, padding_value: Any = 0
    ) -> NestedTensor:
        """Items of these lengths, over the very tensor that has them end to end.

        >>> NestedTensor.from_concat(torch.arange(3), [2, 1]).tolist()
        [[0, 1], [2]]
        """
        sizes = np.array(lengths.tolist() if isinstance(lengths, torch.Tensor) else lengths)
        if sizes.ndim != 1 or (sizes.size and (sizes.dtype.kind not in "iu" or sizes.min() < 0)):
            raise ValueError("lengths must be a sequence of integers, none below 0")
        if values.ndim == 0 or sizes.sum() != len(values):
            raise ValueError(
                f"the lengths add up to {sizes.sum()}, for {list(values.shape)} values"
            )
        return cls._from_parts(values, with_lengths(sizes), padding_value)

    @classmethod
    def from_torch_nested(cls, nested: torch.Tensor, padding_value: Any = 0) -> NestedTensor:
        """The items of one of `torch.nested`'s tensors.

        >>> NestedTensor.from_torch_nested(NestedTensor([[1, 2], [3]]).to_torch_nested()).lengths
        tensor([2, 1])
        """
        return cls(nested, padding_value)

    def to_torch_nested(self) -> torch.Tensor:
        """Jagged, over the same buffer, if only the first dimension is ragged; else strided.

        >>> NestedTensor([[1, 2], [3]]).to_torch_nested().layout
        torch.jagged
        """
        if self._layout.rank != 1:
            return torch.nested.as_nested_tensor(list(self))
        offsets = copy_array(self._layout.offsets, self._buffer.device)
        return torch.nested.nested_tensor_from_jagged(self.concat, offsets)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if any(issubclass(other, Node) for other in types):
            return NotImplemented
        name = table_name(func)
        is_method = func is getattr(torch.Tensor, name, None) and name != "where"
        aliases = (func, vars(torch).get(name) if is_method else None)
        return _run(name, func, aliases, args, kwargs or {})

    @property
    def dtype(self) -> torch.dtype:
        return self._buffer.dtype

    @property
    def device(self) -> torch.device:
        return self._buffer.device

    @property
    def grad(self) -> NestedTensor | None:
        grad = self._buffer.grad
        return None if grad is None else self._like(grad, None, self._starts)

    @grad.setter
    def grad(self, value: NestedTensor | None) -> None:
        self._buffer.grad = None if value is None else value.concat

    @property
    def data(self) -> NestedTensor:
        return self._like(self._buffer.data, None, self._starts)

    @data.setter
    def data(self, value: NestedTensor) -> None:
        self._buffer.data = value._buffer
        self._layout, self._starts = value._layout, value._starts

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    ndimension = dim

    def tolist(self) -> list[Any]:
        return [item.tolist() for item in self]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, NestedTensor):
            return self.concat[self._mask_rows(index)]
        if not isinstance(index, tuple) and index is not Ellipsis:
            return self._take(self._numbers_at(index), isinstance(index, slice))
        is_simple = type(index) is tuple and {*map(type, index)} == {slice}
        parts: Any = index if is_simple else parts_of(index, self.ndim)
        first, *rest = parts or [EVERYTHING]
        if bool in map(type, (first, *rest)):
            raise IndexError("a ragged batch takes no True or False as an index")
        if getattr(first, "ndim", 0) and any(getattr(part, "ndim", 0) for part in rest):
            return self._pick(first, rest)
        chosen = self if is_everything(first) else self[first]
        if not isinstance(chosen, NestedTensor):
            return chosen[tuple(rest)]
        result = index_items(chosen, rest[0], rest[1:]) if rest else NotImplemented
        if result is NotImplemented:
            return apply("__getitem__", operator.getitem, (chosen, (EVERYTHING, *rest)), {})
        return result

    def _mask_rows(self, mask: NestedTensor) -> torch.Tensor:
        if mask.dtype != torch.bool or not mask._layout.same_as(self._layout):
            raise IndexError("a ragged index must be a mask with the same lengths")
        return mask.concat

    def _pick(self, items: Any, rest: list[Any]) -> torch.Tensor:
        """`nested[items, places]`: one row from each of these items."""
        places = np.asarray(rest[0].cpu() if isinstance(rest[0], torch.Tensor) else rest[0])
        is_plain = places.dtype.kind == "i" and not any(getattr(x, "ndim", 0) for x in rest[1:])
        if self._layout.rank != 1 or not is_plain:
            raise IndexError("beside an index of items, a ragged batch takes one of integer places")
        rows = self._rows_at(*np.broadcast_arrays(self._numbers_at(items), places))
        return self._buffer[(rows, *rest[1:])]

    def _rows_to_write(self, index: Any, value: Any) -> tuple[Any, Any]:
        """The places in the buffer that `self[index] = value` sets, and their new values."""
        if isinstance(index, NestedTensor):
            rows, *features = self._mask_rows(index).nonzero(as_tuple=True)
            return (self._rows()[rows], *features), value
        first, *rest = parts_of(index, self.ndim) or [EVERYTHING]
        if not all(map(is_everything, rest)):
            return self._elements_to_write(index, value)
        numbers = self._numbers_at(first)
        chosen = self._view_of(numbers.reshape(-1) if numbers.ndim == 0 else numbers)
        if isinstance(value, (int, float, complex, np.number)) or getattr(value, "ndim", 1) == 0:
            return self._on_device(chosen._layout.rows_from(self._item_starts[numbers])), value
        if isinstance(value, NestedTensor) and numbers.ndim == 0 and value.ndim == self.ndim - 1:
            value = value._as_item()
        given = value if isinstance(value, NestedTensor) else None
        if given is None and len(chosen):
            is_one = numbers.ndim == 0 or getattr(value, "ndim", None) == self.ndim - 1
            given = NestedTensor([to_leaf(value)] * len(chosen) if is_one else value)
        wanted = [[*sizes, *self._tail] for sizes in chosen._layout.sizes.tolist()]
        found = (
            [[*s, *given._tail] for s in given._layout.sizes.tolist()] if given is not None else []
        )
        if found != wanted:
            raise RuntimeError(f"ragged items keep their shapes, here {wanted!s:.200}")
        rows = self._on_device(chosen._layout.rows_from(self._item_starts[numbers]))
        return rows, given.concat.reshape(-1, *self._tail) if given is not None and len(rows) else 0

    def _elements_to_write(self, index: Any, value: Any) -> tuple[Any, Any]:
        """For a part of each item. The index is run on the numbers of the buffer's elements."""
        shape = self._buffer.shape
        numbers = torch.arange(shape.numel(), device=self.device).view(shape)
        chosen: Any = self._like(numbers, None, self._starts)[index]
        if isinstance(chosen, NestedTensor):
            value = value if isinstance(value, (int, float, complex)) else to_leaf(value)
            if getattr(value, "ndim", 0):
                value = chosen.to(value.dtype, copy=True).copy_(value).concat
            chosen = chosen.concat
        return torch.unravel_index(chosen, shape), value

    def __setitem__(self, index: Any, value: Any) -> None:
        rows, values = self._rows_to_write(index, value)
        self._buffer[rows] = values.to(self._buffer) if torch.is_tensor(values) else values

    def __bool__(self) -> bool:
        return bool(self.concat)

    def __repr__(self) -> str:
        shown = [repr(item).replace("\n", "\n  ") for item, _ in zip(self, range(6))]
        more = [f"... {len(self) - 6} more"] if len(self) > 6 else []
        return "NestedTensor([\n  " + ",\n  ".join(shown + more) + "\n])"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        sizes, padding = self._layout.sizes, self.padding_value
        return restore_nested, (self.concat, sizes.ravel().tolist(), sizes.shape, padding)


@stored_as("treetensor_cy._facade.nested")
def restore_nested(
    values: torch.Tensor, sizes: Sequence[int], shape: Sequence[int], padding_value: Any
) -> NestedTensor:
    """Named in pickles: keep its parameters."""
    layout = RaggedLayout(np.array(sizes, dtype=np.int64).reshape(shape))
    total = sum(map(math.prod, layout.sizes.tolist())) if layout.rank else layout.count
    if values.ndim == 0 or min(sizes, default=0) < 0 or total != values.shape[0]:
        raise ValueError("the sizes of a NestedTensor do not fit its values")
    return NestedTensor._from_parts(values, layout, padding_value)
