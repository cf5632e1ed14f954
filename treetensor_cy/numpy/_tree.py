"""The tree of numpy arrays, and its bridge to tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._core.containers import NUMBER, TensorLike, leaf_kind
from .._facade import native
from .._facade.classes import Tensor
from .._facade.column import Column
from .._facade.convert import NUMERIC_KINDS, holds_only_numbers
from .._facade.engine import Engine
from .._facade.tree import Tree, yield_to_keys


def to_array(value: Any, dtype: Any = None, copy: bool = False, force: bool = False) -> Any:
    """The conversion rule of `Tensor`, with arrays in place of tensors."""
    if isinstance(value, TensorLike):
        raise TypeError("numpy has no ragged arrays; use the leaf's .tensor and .mask")
    if isinstance(value, torch.Tensor):
        value = value.numpy(force=force)
    if isinstance(value, np.ndarray) and value.dtype.kind not in NUMERIC_KINDS:
        return Column(value) if value.ndim else value[()]
    is_sequence = isinstance(value, (list, tuple))
    if isinstance(value, np.ndarray) or leaf_kind(type(value)) == NUMBER:
        return np.array(value, dtype, subok=True) if copy else np.asanyarray(value, dtype)
    if is_sequence and holds_only_numbers(value):
        return np.array(value, dtype)
    return Column(value) if is_sequence or isinstance(value, Column) and copy else value


@yield_to_keys
class ndarray(Tree):
    """A tree of arrays that behaves like one array. It shares the arrays that it is given."""

    __slots__ = ()

    @classmethod
    def _family(cls) -> type[Tree]:
        return ndarray

    @classmethod
    def _convert(cls, engine: Engine, value: Any) -> Any:
        return engine.convert(value, ndarray, to_array, None)

    __bool__ = Tensor.__bool__

    def tensor(self, dtype: Any = None, device: Any = None) -> Tensor:
        """A tree of tensors over the same memory, where torch can share it."""
        return Tensor(self, dtype, device)


def array(object: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """A tree of copies; a plain array given no tree."""
    if not native.is_tree(object):
        return np.array(object, dtype, **kwargs)
    copy = kwargs.pop("copy", True)
    if kwargs:
        raise TypeError(f"array() of a tree takes no {', '.join(kwargs)}")
    return native.convert(object, ndarray, lambda leaf: to_array(leaf, dtype, copy), None)


def asarray(a: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """A tree that shares the arrays of `a`; a plain array given no tree."""
    if not native.is_tree(a):
        return np.asarray(a, dtype, **kwargs)
    return array(a, dtype, **{"copy": False, **kwargs})


def from_tensors(tree: Any, *, force: bool = False) -> ndarray:
    return native.convert(tree, ndarray, lambda leaf: to_array(leaf, force=force), None)
