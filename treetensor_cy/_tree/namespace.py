"""A torch module, mirrored name by name on first use."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar, overload

import numpy as np
import torch
from typing_extensions import Unpack

from .._kernels.converting import copy_tree
from .._leaves.convert import convert_leaves, to_leaf
from .._leaves.labels import convert_with_labels, with_labels_of
from .._table.members import named
from .._table.operation import Operation
from .._walk import walk
from .._walk.containers import ARRAY
from .._walk.node import Node
from .base import Tree
from .members import function_for
from .tensor import Tensor, wrap_function

_T = TypeVar("_T", bound=Tensor)
_TENSOR_MODULES = (
    "torch.functional",
    "torch.nn.functional",
    "torch._C._nn",
    "torch._C._linalg",
    "torch._C._fft",
    "torch._C._special",
    "torch._lowrank",
    "torch._lobpcg",
    "torch._linalg_utils",
    "torch._jit_internal",
)
# Helpers that torch.nn.functional imports for its own use.
_NOT_TENSOR_FUNCTIONS = ("boolean_dispatch", "assert_int_or_pair")


def is_tensor_function(value: Any) -> bool:
    if not isinstance(value, (types.FunctionType, types.BuiltinFunctionType)):
        return False
    if value.__name__ in _NOT_TENSOR_FUNCTIONS:
        return False
    return value.__module__ in _TENSOR_MODULES or (
        value is getattr(torch._C._VariableFunctions, value.__name__, None)
    )


def mirror(
    namespace: dict[str, Any],
    sources: Sequence[types.ModuleType],
    wrap: Callable[[Any], Any] = wrap_function,
    is_mirrored: Callable[[Any], bool] = is_tensor_function,
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of the module whose globals are `namespace`."""

    def get(name: str) -> Any:
        for source in () if name.startswith("_") else sources:
            if hasattr(source, name):
                value = getattr(source, name)
                if is_mirrored(value):
                    original, value = value, named(wrap(value), name, value, "")
                    value.__module__, value.__wrapped__ = namespace["__name__"], original  # type: ignore[attr-defined]
                elif source is not sources[0]:
                    continue
                return namespace.setdefault(name, value)
        raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")

    def names() -> list[str]:
        found = {*dir(sources[0]), *namespace.get("__all__", ())}
        for source in sources[1:]:
            found.update(name for name, value in vars(source).items() if is_mirrored(value))
        return sorted(name for name in found if not name.startswith("_"))

    return get, names


@overload
def as_tensor(data: _T, dtype: Any = None, device: Any = None) -> _T: ...  # type: ignore[overload-overlap]
@overload
def as_tensor(data: Mapping[str, Any] | Tree, dtype: Any = None, device: Any = None) -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def as_tensor(data: object, dtype: Any = None, device: Any = None) -> torch.Tensor: ...
def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Any:
    """New nodes that share the tensors and arrays of `data`; a `torch.Tensor` given no tree.

    >>> array = np.zeros(2)
    >>> _ = as_tensor({"x": array}).add_(1)
    >>> array
    array([1., 1.])
    """
    if not walk.is_tree(data):
        return torch.as_tensor(data, dtype=dtype, device=device)
    if dtype is None and device is None:
        tree = Tensor._convert(data)
        return with_labels_of(data, tree, Tensor) if isinstance(data, Node) else tree
    convert = functools.partial(to_leaf, dtype=dtype, device=device)
    return convert_with_labels(data, Tensor, convert)


class _Options(TypedDict, total=False):
    dtype: torch.dtype | None
    device: torch.device | str | int | None
    requires_grad: bool
    pin_memory: bool


@overload
def tensor(data: _T, **options: Unpack[_Options]) -> _T: ...  # type: ignore[overload-overlap]
@overload
def tensor(data: Mapping[str, Any] | Tree, **options: Unpack[_Options]) -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def tensor(data: object, **options: Unpack[_Options]) -> torch.Tensor: ...
def tensor(
    data: Any,
    *,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Any:
    """A tree of copies of `data`'s leaves; a `torch.Tensor` given no tree.

    >>> tensor({"x": [1, 2]}, dtype=torch.float32).x
    tensor([1., 2.])
    """
    if not walk.is_tree(data):
        return torch.tensor(
            data, dtype=dtype, device=device, requires_grad=requires_grad, pin_memory=pin_memory
        )
    as_is = not walk.is_traced() and dtype is None and device is None
    tree = copy_tree(data, Tensor) if as_is else None
    if tree is None:
        tree = convert_leaves(data, Tensor, lambda leaf: to_leaf(leaf, dtype, device, True))
    tree = Tensor.pin_memory(tree) if pin_memory else tree
    return Tensor.requires_grad_(tree) if requires_grad else tree


@overload
def from_numpy(data: np.ndarray[Any, Any]) -> torch.Tensor: ...
@overload
def from_numpy(data: Mapping[str, Any] | Tree) -> Tensor: ...
def from_numpy(data: Any) -> Any:
    """Like `torch.from_numpy`, for a tree of arrays too.

    >>> from_numpy({"x": np.arange(2)}).x
    tensor([0, 1])
    """
    if isinstance(data, Tensor):  # such as `tree_map` gives; `as_tensor` takes its arrays for cells
        leaves, structure = walk.flatten(data)
        data = structure.build([to_leaf(x) if walk.tag(x) == ARRAY else x for x in leaves], Tensor)
    return as_tensor(data) if walk.is_tree(data) else torch.from_numpy(data)


def is_tensor(obj: Any) -> bool:
    """True for a tensor and for a tree of tensors.

    >>> is_tensor(Tensor({"x": 1})), is_tensor({"x": 1})
    (True, False)
    """
    return isinstance(obj, (torch.Tensor, Tensor))


def vmap(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """`torch.vmap(func)`, applied leaf by leaf. `torch.vmap` hands `func` the whole tree.

    >>> vmap(torch.sum)(Tensor({"x": [[1, 2], [3, 4]]})).x
    tensor([3, 7])
    """
    mapped = torch.vmap(func, *args, **kwargs)
    # With its default dims, each row's result stays in that row.
    name = "vmap" if args or {"in_dims", "out_dims"} & set(kwargs) else "map"
    return functools.wraps(func)(function_for(Operation(name, mapped, Tensor._library)))
