"""The tree of numpy arrays, and its bridge to tensors."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._kernels.converting import convert_small
from .._leaves.column import Column
from .._leaves.convert import NUMERIC_KINDS, holds_only_numbers
from .._leaves.labels import convert_with_labels
from .._ops.functions import speed_up_array_ufunc
from .._table.declarations import TABLE, declaration_of
from .._table.operation import Action, Args, Function, Kwargs, Library, Operation
from .._tree.base import yield_to_keys
from .._tree.batches import Batch
from .._tree.members import function_for, mirrors
from .._tree.namespace import as_tensor
from .._tree.tensor import Tensor
from .._tree.values import Object, Size
from .._walk import walk
from .._walk.containers import ARRAY, NUMBER, TENSOR, TensorLike, is_sequence, leaf_tag

if TYPE_CHECKING:
    from .._stubs.generated.operators import Operators

    class _Base(Operators, Batch): ...

else:
    _Base = Batch


def to_array(value: Any, dtype: Any = None, copy: bool = False, force: bool = False) -> Any:
    """The conversion rule of `Tensor`, with arrays in place of tensors."""
    if isinstance(value, TensorLike):
        raise TypeError("numpy has no ragged arrays; use the leaf's .tensor and .mask")
    if isinstance(value, torch.Tensor):
        value = value.numpy(force=force)
    if isinstance(value, np.ndarray) and value.dtype.kind not in NUMERIC_KINDS:
        return Column(value) if value.ndim else value[()]
    is_list = is_sequence(type(value))
    value = list(value) if is_list else value
    if isinstance(value, np.ndarray) or leaf_tag(type(value)) == NUMBER:
        return np.array(value, dtype, subok=True) if copy else np.asanyarray(value, dtype)
    if is_list and holds_only_numbers(value):
        return np.array(value, dtype)
    return Column(value) if is_list or isinstance(value, Column) and copy else value


def _numpy_library(cls: type) -> Library:
    data_types = (np.ndarray, np.number, np.bool_)
    return Library(True, ARRAY, data_types, to_array, declaration_of, {}, cls, Size, Object, Column)


def _method(library: Library, name: str, target: Any) -> Operation:
    is_operator = callable(target) and getattr(target, "__module__", None) == "_operator"
    if is_operator and name not in ("matmul", "__getitem__", "__setitem__"):
        name = "ufunc_" if name.endswith("_") else "ufunc"
    return Operation(f"ndarray/{name}", target, library)


# `copy` copies the arrays, as numpy's does.
@mirrors(np.ndarray, _numpy_library, _method, {}, replaced=["copy"])
@yield_to_keys
class ndarray(_Base):
    """A tree of arrays that behaves like one array. It shares the arrays that it is given.

    >>> (tnp.ndarray({"x": [1, 2]}) * 2).x
    array([2, 4])
    """

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _cached_wrapper(ufunc, method)(*inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
        if not walk.has_tree(args, kwargs):
            return NotImplemented
        return _cached_wrapper(function)(*args, **kwargs)

    def tensor(self, dtype: Any = None, device: Any = None) -> Tensor:
        """A tree of tensors over the same memory, where torch can share it.

        >>> tnp.ndarray({"x": [1, 2]}).tensor().x
        tensor([1, 2])
        """
        is_plain = dtype is None and device is None and not walk.is_dynamo_compiling()
        tree = convert_small(self, Tensor, False) if is_plain else None
        return as_tensor(self, dtype, device) if tree is None else tree


@functools.lru_cache(maxsize=4096)
def _cached_wrapper(function: Any, method: str = "__call__") -> Function:
    name, module = function.__name__, getattr(function, "__module__", None)
    if isinstance(function, np.ufunc) and function.signature is None:
        name = "ufunc" if method == "__call__" else f"ufunc.{method}"
    elif module not in (None, "numpy") and (module, name) != ("numpy.linalg", "norm"):
        name = f"{module}.{name}"
    target = function if method == "__call__" else getattr(function, method)
    return function_for(Operation(f"np/{name}", target, ndarray._library))


speed_up_array_ufunc(ndarray.__array_ufunc__, _cached_wrapper)


def is_array_function(value: Any) -> bool:
    if isinstance(value, (np.ufunc, type(np.sum))):
        return True
    declared = TABLE.get(f"np/{getattr(value, '__name__', '')}")
    return callable(value) and declared is not None and declared.action == Action.CREATE


def wrap_function(function: Any) -> Function:
    wrapper = _cached_wrapper.__wrapped__(function)
    for name in ("reduce", "accumulate", "outer", "at") if isinstance(function, np.ufunc) else ():
        setattr(wrapper, name, getattr(function, name))
    return wrapper


def array(object: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """A tree of copies; a plain array given no tree.

    >>> tnp.array({"x": [1, 2]}).x
    array([1, 2])
    """
    if not walk.is_tree(object):
        return np.array(object, dtype, **kwargs)
    copy = kwargs.pop("copy", True)
    if kwargs:
        raise TypeError(f"array() of a tree takes no {', '.join(kwargs)}")
    return convert_with_labels(object, ndarray, lambda leaf: to_array(leaf, dtype, copy))


def asarray(a: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """A tree that shares the arrays of `a`; a plain array given no tree.

    >>> array = np.zeros(2)
    >>> tnp.asarray({"x": array}).x is array
    True
    """
    if not walk.is_tree(a):
        return np.asarray(a, dtype, **kwargs)
    return array(a, dtype, **{"copy": False, **kwargs})


def from_tensors(tree: Any, *, force: bool = False) -> ndarray:
    def convert(leaf: Any) -> Any:
        return to_array(leaf, force=force) if walk.tag(leaf) == TENSOR else leaf

    return convert_with_labels(tree, ndarray, convert)
