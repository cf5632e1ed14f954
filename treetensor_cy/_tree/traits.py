"""What a tensor is in memory: its description, its raw bytes and its place in type promotion."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._leaves.dense import check_writable
from .._leaves.ragged.tensor import NestedTensor
from .._walk import walk
from .._walk.containers import TENSOR
from .tensor import Tensor


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]


class TensorInfo:
    """A snapshot of one tensor. `size` counts elements, as `strides` do; `elsize` is in bytes.

    `parent` is the tensor that this one is a view of, or None.

    >>> TensorInfo(torch.ones(2, 3).T).strides
    (1, 3)
    """

    __slots__ = ("ptr", "size", "shape", "strides", "parent", "ndim", "is_contiguous", "elsize")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.ptr, self.size, self.elsize = tensor.data_ptr(), tensor.numel(), tensor.element_size()
        self.shape, self.strides, self.ndim = tensor.shape, tensor.stride(), tensor.ndim
        self.parent, self.is_contiguous = tensor._base, tensor.is_contiguous()

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.strides)

    def _facts(self) -> tuple[Any, ...]:
        return self.ptr, self.layout, self.elsize

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and self._facts() == other._facts()

    def __hash__(self) -> int:
        return hash(self._facts())

    def __repr__(self) -> str:
        return (
            f"TensorInfo(ptr={self.ptr:#x}, shape={tuple(self.shape)}, strides={self.strides}, "
            f"elsize={self.elsize}, is_contiguous={self.is_contiguous})"
        )


def _each(function: Callable[[torch.Tensor], Any], x: Any) -> Any:
    def on_leaf(leaf: Any) -> Any:
        if getattr(leaf, "_starts", None) is not None:
            raise ValueError("this ragged view is not one block of memory; clone() it first")
        leaf = leaf.concat if isinstance(leaf, NestedTensor) else leaf
        if not isinstance(leaf, torch.Tensor):
            raise TypeError(f"expected a tensor or a tree, got {type(leaf).__name__}")
        if leaf.layout != torch.strided:
            raise ValueError(f"a {leaf.layout} tensor is not one block of memory")
        return function(leaf)

    return Tensor.map(x, on_leaf) if walk.is_tree(x) else on_leaf(x)


def info(x: Any) -> Any:
    """The `TensorInfo` of a tensor, or a tree of them.

    >>> info({"x": torch.ones(2, 3)}).x.size
    6
    """
    return _each(TensorInfo, x)


def _memory(tensor: torch.Tensor) -> memoryview:
    if not tensor.is_cpu:
        raise ValueError(f"raw access needs a CPU tensor, got one on {tensor.device}")
    if not tensor.is_contiguous():
        raise ValueError("raw access needs a contiguous tensor; call contiguous() first")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("this view's memory differs from its values; call clone() first")
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    if flat.is_floating_point() and flat.dtype not in (torch.float16, torch.float32, torch.float64):
        flat = flat.view(torch.uint16 if flat.itemsize == 2 else torch.uint8)  # unknown to numpy
    return flat.numpy().data


def _writable_memory(tensor: torch.Tensor) -> memoryview:
    check_writable(tensor)
    memory = _memory(tensor)
    torch.autograd.graph.increment_version(tensor)
    return memory


def as_raw(x: Any) -> Any:
    """A flat, read-only memoryview of a contiguous CPU tensor, which keeps its memory alive.

    >>> as_raw(torch.tensor([1, 2])).tolist()
    [1, 2]
    """
    return _each(lambda tensor: _memory(tensor).toreadonly(), x)


def as_raw_mut(x: Any) -> Any:
    """Like `as_raw`, but writable. Autograd counts this call as the write.

    >>> tree = Tensor({"x": [1, 2]})
    >>> as_raw_mut(tree).x[0] = 9
    >>> tree.x
    tensor([9, 2])
    """
    return _each(_writable_memory, x)


def common_dtype(tree: Any) -> torch.dtype:
    """The dtype to which torch promotes all the leaves, as `torch.cat` would.

    >>> common_dtype({"a": 1, "b": 0.5})
    torch.float32
    """
    leaves = walk.flatten(Tensor._convert(tree))[0]
    dtypes = [leaf.dtype for leaf in leaves if walk.tag(leaf) == TENSOR]
    if not dtypes:
        raise ValueError("a tree with no tensors has no dtype")
    return functools.reduce(torch.promote_types, dtypes)
