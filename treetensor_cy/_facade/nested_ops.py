"""torch's operations on a NestedTensor. A `dim` counts the batch dimension, as in `.tensor`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from .._core.node import Node
from .._core.traced import invoke
from . import names
from .convert import to_leaf
from .nested import NestedTensor, join_results, nested_functions
from .ragged_layout import RaggedLayout

_REDUCTIONS = "sum mean prod std var max min amax amin all any count_nonzero norm nansum nanmean"
_REDUCTIONS += " logsumexp argmax argmin median"
_BUFFER_METHODS = "to cpu cuda clone detach contiguous pin_memory type_as requires_grad_ detach_"
_BUFFER_METHODS += " share_memory_"
_BUFFER_FACTS = "dtype device layout requires_grad is_cuda is_cpu is_meta is_leaf nbytes itemsize"
_BUFFER_QUERIES = "numel nelement element_size is_floating_point is_complex is_pinned is_shared"


def _first_nested(values: Sequence[Any]) -> NestedTensor:
    for value in values:
        for item in value if isinstance(value, (list, tuple)) else (value,):
            if isinstance(item, NestedTensor):
                return item
    raise TypeError("expected a NestedTensor among the arguments")


def _join_outputs(results: list[Any], like: NestedTensor) -> Any:
    state = {"padding_value": like.padding_value}
    if results and isinstance(results[0], tuple) and not isinstance(results[0], torch.Size):
        return type(results[0])([join_results(list(part), state) for part in zip(*results)])
    return join_results(results, state)


def _item_by_item(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    values = [*args, *kwargs.values()]
    count = len(_first_nested(values))
    if any(isinstance(value, NestedTensor) and len(value) != count for value in values):
        raise RuntimeError("the NestedTensors have different numbers of items")
    columns = [list(v) if isinstance(v, NestedTensor) else [v] * count for v in values]
    rows = [(row[: len(args)], dict(zip(kwargs, row[len(args) :]))) for row in zip(*columns)]
    return [invoke(target, *row) for row in rows]


def _as_rows(value: Any, like: NestedTensor) -> Any:
    """An operand, lined up with the buffer of `like`."""
    if isinstance(value, NestedTensor):
        return value.concat
    value = to_leaf(value) if isinstance(value, np.ndarray) else value
    if not isinstance(value, torch.Tensor) or value.ndim < like.concat.ndim:
        return value
    if value.ndim > like.ndim:
        raise RuntimeError(
            f"a tensor of {list(value.shape)} would add dimensions to a ragged batch"
        )
    tail = value.shape[value.ndim - len(like._tail) :]
    return value.expand(*like._layout.padded, *tail)[like.mask]


def _lines_up(value: Any, like: NestedTensor) -> bool:
    if not isinstance(value, NestedTensor):
        return True
    return value._layout.same_as(like._layout) and value.concat.ndim == like.concat.ndim


def elementwise(target: Any, *args: Any, **kwargs: Any) -> Any:
    values = (*args, *kwargs.values())
    like = _first_nested(values)
    if not all(_lines_up(value, like) for value in values):
        return NestedTensor(_item_by_item(target, args, kwargs), like.padding_value)
    rows = tuple([_as_rows(value, like) for value in args])
    result = invoke(target, rows, {key: _as_rows(value, like) for key, value in kwargs.items()})
    return like if result is like.concat else like._like(result)


def _on_buffer(name: str, nested: NestedTensor, *args: Any, **kwargs: Any) -> Any:
    args = tuple(value.concat if isinstance(value, NestedTensor) else value for value in args)
    result = getattr(nested.concat, name)(*args, **kwargs)
    if result is nested.concat:
        return nested
    return nested._like(result) if isinstance(result, torch.Tensor) else result


class _Dims:
    """The `dim` argument of one call, and the same call with other dims."""

    def __init__(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = (
            list(args),
            {("dim" if k == "axis" else k): v for k, v in kwargs.items()},
        )
        self.at, default = names.dim_parameter(name)
        if not 0 <= self.at < len(args):
            self.at = -1
        given = args[self.at] if self.at >= 0 else self.kwargs.get("dim", default)
        self.single = type(given) is int
        dims = [given] if self.single else given if isinstance(given, (list, tuple)) else []
        ndim = _first_nested(args).ndim
        if any(not -ndim <= dim < ndim for dim in dims):
            raise IndexError(f"dim {given} is out of range for {ndim} dimensions")
        self.dims = sorted(dim % ndim for dim in dims)

    def with_dims(self, dims: list[int]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        dim = dims[0] if self.single else dims
        if self.at < 0:
            return tuple(self.args), {**self.kwargs, "dim": dim}
        return (*self.args[: self.at], dim, *self.args[self.at + 1 :]), self.kwargs


def within_items(name: str, target: Any, *args: Any, **kwargs: Any) -> Any:
    """Any other operation: on each item, with its dims counted without the batch."""
    like, call = _first_nested([*args, *kwargs.values()]), _Dims(name, args, kwargs)
    if 0 in call.dims or name in names.MOVES or name in names.JOINS:
        raise RuntimeError(f"{name} cannot work across the items of a ragged batch; use .tensor")
    if call.dims:
        args, kwargs = call.with_dims([dim - 1 for dim in call.dims])
    results = _item_by_item(target, args, kwargs)
    return args[0] if name.endswith("_") else _join_outputs(results, like)


def _along(name: str, nested: NestedTensor, *args: Any, **kwargs: Any) -> Any:
    """Reductions and softmax, which never see padding."""
    if name in ("max", "min") and args and isinstance(args[0], (torch.Tensor, NestedTensor)):
        return elementwise(getattr(torch, name), nested, *args)
    kwargs.pop("_stacklevel", None)
    call, rank = _Dims(name, (nested, *args), kwargs), nested._layout.rank
    if not call.dims:
        return getattr(nested.concat, name)(*args, **kwargs)
    if call.dims[0] > rank:
        (_, *args_), kwargs = call.with_dims([dim - rank for dim in call.dims])
        result = getattr(nested.concat, name)(*args_, **kwargs)
        if isinstance(result, tuple):
            return type(result)([nested._like(part) for part in result])
        return nested._like(result)
    if call.dims[: rank + 1] == list(range(rank + 1)) and not kwargs.get("keepdim"):
        (_, *args_), kwargs = call.with_dims([dim - rank for dim in call.dims[rank:]])
        return getattr(nested.concat, name)(*args_, **kwargs)
    is_softmax = name.endswith("softmax")
    if call.dims == [1] and rank == 1 and nested.dtype.is_floating_point and len(nested.concat):
        if is_softmax:
            padded = nested.padded_with(-math.inf)
            return nested._like(nested._unpad(getattr(padded, name)(*args, **kwargs)))
        if name == "sum":
            return nested.padded_with(0).sum(*args, **kwargs)
        if name == "mean" and nested.dtype.itemsize >= 4:
            sums = nested.padded_with(0).sum(*args, **kwargs)
            lengths = nested._on_device(nested._layout.lengths.copy())
            return sums / lengths.view(-1, *[1] * (sums.ndim - 1))
    result = within_items(name, name, nested, *args, **kwargs)
    if is_softmax and isinstance(result, torch.Tensor):
        return NestedTensor(result, nested.padding_value)
    return result


def _across_items(name: str, nested: NestedTensor, dim: Any) -> None:
    if dim not in (0, -nested.ndim):
        raise RuntimeError(f"{name} of a ragged batch works along dim 0 only; use .tensor")


def cat(tensors: Sequence[Any], dim: int = 0) -> NestedTensor:
    like = _first_nested(tensors)
    if dim not in (0, -like.ndim):
        inner = dim - 1 if dim > 0 else dim
        if any(len(part) != len(like) for part in tensors):
            raise RuntimeError("the batches have different numbers of items")
        return NestedTensor([torch.cat(row, inner) for row in zip(*tensors)], like.padding_value)
    layout = like._layout
    if all(
        isinstance(part, NestedTensor)
        and (part._layout.rank, part._tail) == (layout.rank, like._tail)
        for part in tensors
    ):
        sizes = np.concatenate([part._layout.sizes for part in tensors])
        return like._like(torch.cat([part.concat for part in tensors]), RaggedLayout(sizes))
    return NestedTensor([item for part in tensors for item in part], like.padding_value)


def _splitter(name: str) -> Callable[..., Any]:
    def split(nested: NestedTensor, *args: Any, dim: int = 0, **kwargs: Any) -> Any:
        _across_items(name, nested, args[1] if len(args) > 1 else dim)
        numbers = torch.arange(len(nested), device="cpu")
        parts = getattr(numbers, name)(*args[:1], *kwargs.values())
        return tuple(nested[int(p[0]) : int(p[-1]) + 1] if len(p) else nested[:0] for p in parts)

    return split


def unbind(nested: NestedTensor, dim: int = 0) -> tuple[torch.Tensor, ...]:
    _across_items("unbind", nested, dim)
    return tuple(nested)


def index_select(nested: NestedTensor, dim: int, index: torch.Tensor) -> NestedTensor:
    _across_items("index_select", nested, dim)
    return nested[index]


def equal(left: Any, right: Any) -> bool:
    if not isinstance(left, NestedTensor) or not isinstance(right, NestedTensor):
        return False
    return len(left) == len(right) and all(map(torch.equal, left, right))


def allclose(left: Any, right: Any, *args: Any, **kwargs: Any) -> bool:
    return bool(elementwise(torch.isclose, left, right, *args, **kwargs).concat.all())


def _on_rows(function: Callable[..., Any], needs: Callable[..., int]) -> Callable[..., Any]:
    """A layer that works on the last `needs(...)` dimensions runs once, on the buffer."""

    def layer(input: NestedTensor, *args: Any, **kwargs: Any) -> Any:
        others = (*args, *kwargs.values())
        alone = not any(isinstance(value, NestedTensor) for value in others)
        if alone and needs(*args, **kwargs) <= len(input._tail):
            return input._like(function(input.concat, *args, **kwargs))
        return _join_outputs(
            _item_by_item(function, (input, *args), kwargs), _first_nested([input, *others])
        )

    return layer


def _register() -> None:
    builtin = nested_functions.builtin
    for name in names.ELEMENTWISE | names.IN_PLACE_ELEMENTWISE | {"where", "dropout"}:
        for space in (torch, F, torch.Tensor, torch.special):
            function = getattr(space, name.removeprefix("special_"), None)
            if callable(function):
                builtin[function] = functools.partial(elementwise, function)
    for name in [*_REDUCTIONS.split(), "softmax", "log_softmax"]:
        builtin[getattr(torch, name)] = functools.partial(_along, name)
    for name in ("softmax", "log_softmax"):
        builtin[getattr(F, name)] = builtin[getattr(torch, name)]
    for name in ("split", "chunk", "tensor_split", "split_with_sizes"):
        builtin[getattr(torch, name)] = _splitter(name)
    for name in [*_BUFFER_METHODS.split(), *_BUFFER_QUERIES.split(), *names.CASTS]:
        function = vars(torch).get(name)
        key = (
            function
            if callable(function) and name not in names.CASTS
            else getattr(torch.Tensor, name)
        )
        builtin[key] = functools.partial(_on_buffer, name)
    builtin.update(dict.fromkeys((torch.cat, torch.concat, torch.concatenate), cat))
    builtin.update({torch.unbind: unbind, torch.index_select: index_select})
    builtin.update({torch.equal: equal, torch.allclose: allclose})
    builtin[F.linear] = _on_rows(F.linear, lambda *args, **kwargs: 1)
    builtin[F.embedding] = _on_rows(F.embedding, lambda *args, **kwargs: 0)
    builtin[F.layer_norm] = _on_rows(F.layer_norm, lambda shape, *args, **kwargs: len(shape))
    builtin[torch.matmul] = _on_rows(torch.matmul, lambda other: 1 if other.ndim <= 2 else 99)


def _implementation(name: str) -> Callable[..., Any] | None:
    """That of a method: a user's comes before a built-in one."""
    keys = [getattr(torch.Tensor, name, None)]
    keys += [vars(torch).get(name)] if name != "where" else []
    for table in (nested_functions.custom, nested_functions.builtin):
        for key in keys:
            if callable(key) and key in table:
                return table[key]
    return None


def call_method(nested: NestedTensor, name: str, *args: Any, **kwargs: Any) -> Any:
    """A tree's method on its ragged leaf: `dim` must mean what it means for the other leaves."""
    if hasattr(NestedTensor, name):
        return getattr(nested, name)(*args, **kwargs)
    return within_items(name, name, nested, *args, **kwargs)


def _torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if any(issubclass(other, Node) for other in types):
        return NotImplemented
    kwargs = kwargs or {}
    is_method = func is getattr(torch.Tensor, func.__name__, None)
    found = _implementation(func.__name__) if is_method else nested_functions.get(func)
    return found(*args, **kwargs) if found else within_items(func.__name__, func, *args, **kwargs)


def _method(name: str) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return _implementation(name)(*args, **kwargs)  # type: ignore[misc]

    method.__name__, method.__doc__ = name, getattr(torch.Tensor, name).__doc__
    return method


def _operator(function: Any, name: str, reflected: bool = False) -> Callable[..., Any]:
    key = getattr(torch, name, None) or getattr(torch.Tensor, name)

    def operator(*args: Any) -> Any:
        if isinstance(args[-1], Node):
            return NotImplemented
        args = args[::-1] if reflected else args
        if key in nested_functions.custom or name == "matmul":
            return nested_functions[key](*args)
        return elementwise(function, *args)

    return operator


def _add_members() -> None:
    members: dict[str, Any] = {"__torch_function__": classmethod(_torch_function)}
    members["call_method"] = call_method
    for name in vars(torch.Tensor).keys() | vars(torch._C.TensorBase).keys():
        if not name.startswith("_") and name not in vars(NestedTensor) and _implementation(name):
            members[name] = _method(name)
    for name in _BUFFER_FACTS.split():
        members[name] = property(lambda self, name=name: getattr(self.concat, name))  # type: ignore[misc]
    for dunder, function, name, reflected in names.all_operators():
        members[dunder] = _operator(function, name, reflected)
    for name, member in members.items():
        setattr(NestedTensor, name, member)


_register()
_add_members()
