"""The tree of tensors."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Literal

import torch
from typing_extensions import Self

from .._kernels.converting import convert_tree
from .._leaves.column import Column
from .._leaves.convert import add_inner_dims, convert_leaves, to_leaf
from .._leaves.labels import convert_with_labels
from .._ops import traced
from .._ops.entry import speed_up_construction
from .._ops.executor import Executor
from .._ops.functions import speed_up_torch_function
from .._table.declarations import TABLE, declaration_of, table_name
from .._table.members import named
from .._table.operation import Action, Args, Function, Library, Operation
from .._table.registry import TorchFuncRegistry
from .._walk import paths, walk
from .._walk.containers import ARRAY, TENSOR, TensorLike, as_dataclass
from .base import yield_to_keys
from .batches import Batch
from .members import builtin_for, function_for, mirrors
from .padding import pad_tree
from .setters import SETTERS
from .values import Object, Size

if TYPE_CHECKING:
    from .._stubs.generated.members import Members
    from ..numpy._tree import ndarray

    class _Base(Members, Batch): ...

else:
    _Base = Batch

tree_functions = TorchFuncRegistry("tree_functions")
_TENSOR_WHERE = torch.Tensor.where


def _torch_library(cls: type) -> Library:
    data_types = (torch.Tensor, TensorLike)
    overrides = tree_functions.custom
    return Library(
        False, TENSOR, data_types, to_leaf, declaration_of, overrides, cls, Size, Object, Column
    )


def _method(library: Library, name: str, target: Any) -> Operation:
    """An override of `torch.Tensor.<name>` or of `torch.<name>` replaces the method."""
    aliases = (getattr(torch.Tensor, name, None), vars(torch).get(name))
    return Operation(name, target, library, tuple(filter(callable, aliases)))


def _accepting_children(init: Any) -> Any:
    """A subclass's own `__init__` does not know the keyword that `dataclasses.replace` passes."""

    @functools.wraps(init)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        if "__children__" not in kwargs:
            return init(self, *args, **kwargs)
        Tensor.__init__(self, __children__=kwargs.pop("__children__"))
        for key, value in kwargs.items():
            self[key] = value

    return initialise


@mirrors(torch.Tensor, _torch_library, _method, SETTERS)
@yield_to_keys
class Tensor(_Base):
    """A tree of tensors that behaves like one tensor.

    Builds new nodes and shares the tensors. Given no tree, it returns a `torch.Tensor`.

    >>> batch = Tensor({"obs": {"speed": [1.0, 2.0]}, "name": ["a", "b"]})
    >>> (batch * 2)[1].obs.speed, batch[1].name
    (tensor(4.), 'b')
    """

    __slots__ = ()
    # Makes `ndarray + tree` come here rather than treat the tree as a sequence.
    __array_ufunc__ = None
    _ready = torch.Tensor
    _walks_to_arrays = False
    __dataclass_fields__, __dataclass_params__ = as_dataclass("__children__")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _accepting_children(cls.__init__)  # type: ignore[method-assign]

    def __new__(cls, data: Any = None, *args: Any, **kwargs: Any) -> Self:
        if type(data) is dict or data is None or cls is not Tensor or walk.is_tree(data):
            return object.__new__(cls)
        if isinstance(data, tuple) and any(
            walk.tag(part) in (ARRAY, TENSOR) and part.ndim for part in data
        ):
            raise TypeError("a tuple of arrays has no keys; write Tensor({'state': (h, c)})")
        return torch.as_tensor(data, *args, **kwargs)  # type: ignore[return-value]

    def __init__(
        self, data: Any = None, dtype: Any = None, device: Any = None, *, __children__: Any = None
    ) -> None:
        if __children__ is not None:
            return walk.set_children(self, dict(__children__))
        data = {} if data is None else data
        if dtype is None and device is None:
            tree = Tensor._convert(data)
        else:
            convert = functools.partial(to_leaf, dtype=dtype, device=device)
            tree = convert_with_labels(data, Tensor, convert)
        walk.set_children(self, walk.children(tree))

    @classmethod
    def _convert(cls, value: Any) -> Any:
        if walk.is_traced() or not walk.is_tree(value):
            return convert_leaves(value, Tensor, to_leaf)
        return convert_tree(value, Tensor, to_leaf, add_inner_dims)

    @classmethod
    def _from_tree(cls, data: Any, is_loaded: bool) -> Any:
        return walk.new_tree(cls, walk.children(Tensor._convert(data)))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if func is _TENSOR_WHERE:
            return _where_method(*args, **(kwargs or {}))
        if walk.is_dynamo_compiling():
            return traced.run(operation_for(func), args, kwargs or {})
        return _executor_for(func).run(args, kwargs or {})

    def where(self, condition: Any, other: Any) -> Self:
        """`torch.where(condition, self, other)`."""
        return _where_method(self, condition, other)

    if TYPE_CHECKING:

        def cat_leaves(self, batch_dims: int = 1) -> torch.Tensor: ...

    def floats(self) -> Tensor:
        """New nodes over only the floating leaves.

        >>> list(Tensor({"id": 1, "x": 0.5}).floats())
        ['x']
        """
        return paths.select(self, lambda _, x: walk.tag(x) == TENSOR and x.dtype.is_floating_point)

    def to_padded(
        self, value: Any = 0, side: Literal["left", "right"] = "right", multiple_of: int = 1
    ) -> tuple[Self, Tensor]:
        """The tree with its ragged leaves padded, and a tree of their masks.

        `value` may be a dict by key or path, which gives 0 to the leaves that it leaves out.

        >>> batch, masks = Tensor({"ids": NestedTensor([[1, 2], [3]])}).to_padded(-1, "left")
        >>> batch.ids.tolist(), masks.ids.tolist()
        ([[1, 2], [-1, 3]], [[True, True], [False, True]])
        """
        return pad_tree(self, Tensor, value, side, multiple_of)

    def numpy(self, *, force: bool = False) -> ndarray:
        """A `treetensor_cy.numpy.ndarray` tree over the same memory."""
        from ..numpy._tree import from_tensors  # numpy trees load on first use

        return from_tensors(self, force=force)


speed_up_construction(Tensor, to_leaf, add_inner_dims)


def operation_for(function: Any) -> Operation:
    name = table_name(function)
    is_method = function is getattr(torch.Tensor, name, None) and name in vars(torch)
    aliases = (function, getattr(torch, name)) if is_method else (function,)
    return Operation(name, function, Tensor._library, aliases)


@functools.lru_cache(maxsize=4096)
def _executor_for(function: Any) -> Executor:
    return Executor(operation_for(function))


speed_up_torch_function(vars(Tensor)["__torch_function__"].__func__, _executor_for, _TENSOR_WHERE)


def wrap_function(function: Any) -> Function:
    return function_for(operation_for(function))


_where = wrap_function(torch.where)


def _where_method(input: Any, condition: Any, other: Any) -> Any:
    """The method has its arguments in another order than the function."""
    return _where(condition, input, other)


def _builtin(function: Any) -> Function:
    run = builtin_for(operation_for(function))
    return named(lambda *args, **kwargs: run(function, args, kwargs), function.__name__, function)


def _has_meaning_for_the_tree(name: str) -> bool:
    whole = (Action.JOIN, Action.EQUAL, Action.CLOSE, Action.COUNT)
    return name in vars(torch) and (f"{name}:whole" in TABLE or TABLE[name].action in whole)


tree_functions.fallback = _builtin
tree_functions.builtin.update(
    {
        vars(torch)[name]: _builtin(vars(torch)[name])
        for name in filter(_has_meaning_for_the_tree, TABLE)
    }
)
