# What the generated stubs name. They have functions called `int` and `dtype`, hence the prefix.

from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias

import torch
from typing_extensions import TypeVar

from .._leaves.ragged.tensor import NestedTensor
from .._tree.tensor import Tensor
from .._tree.values import Object, Size
from .._walk.paths import Keys

_int: TypeAlias = int
_float: TypeAlias = float
_bool: TypeAlias = bool
_str: TypeAlias = str
_dtype: TypeAlias = torch.dtype
_Device: TypeAlias = torch.device | str | int
_Ints: TypeAlias = Sequence[int]
_Keys: TypeAlias = Keys
_Dict: TypeAlias = Mapping[str, Any]
_TorchTensor: TypeAlias = torch.Tensor
_Tree: TypeAlias = Tensor
_Size: TypeAlias = Size
_Object: TypeAlias = Object

_X = TypeVar("_X", bound=torch.Tensor | Tensor | NestedTensor, default=Tensor)

class _ValuesIndices(NamedTuple, Generic[_X]):
    values: _X
    indices: _X
