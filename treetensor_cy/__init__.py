"""A tree of tensors that behaves like one tensor. Use it as `import treetensor_cy as ttorch`."""

import gc as _gc
import importlib as _importlib
from typing import Any as _Any

import torch as _torch

# Thousands of generated functions would set off a full collection of torch's large heap.
_was_collecting = _gc.isenabled()
_gc.disable()

# ruff: noqa: E402
from . import fft, linalg, nn, pytree, special
from ._interop import hooks as _hooks
from ._interop.loading import Dataset, collate
from ._interop.modules import from_module, to_module
from ._kernels.torch_state import fast_paths_available, general_path
from ._leaves.column import Column
from ._leaves.constant import Constant
from ._leaves.ragged.tensor import NestedTensor, NestedTensorFuncWrapper, nested_functions
from ._ops.apply import leading
from ._storage.buffer.buffer import Buffer
from ._table.registry import TorchFuncRegistry
from ._tree.handlers import dict_apply, recursive_dict_list_tuple_apply, tensor_to_str, to_device
from ._tree.namespace import as_tensor, from_numpy, is_tensor, tensor, vmap
from ._tree.namespace import mirror as _mirror
from ._tree.schema.schema import Schema
from ._tree.tensor import Tensor, tree_functions
from ._tree.traits import TensorInfo, as_raw, as_raw_mut, common_dtype, info
from ._tree.union import stack_union
from ._tree.values import Object, Size

__version__ = "0.1.0"
__all__ = [
    "Buffer",
    "Column",
    "Constant",
    "Dataset",
    "NestedTensor",
    "NestedTensorFuncWrapper",
    "Object",
    "Schema",
    "Size",
    "Tensor",
    "TensorInfo",
    "TorchFuncRegistry",
    "as_raw",
    "as_raw_mut",
    "as_tensor",
    "collate",
    "common_dtype",
    "dict_apply",
    "fast_paths_available",
    "fft",
    "from_module",
    "from_numpy",
    "general_path",
    "info",
    "is_tensor",
    "leading",
    "linalg",
    "nested_functions",
    "nn",
    "pytree",
    "recursive_dict_list_tuple_apply",
    "special",
    "stack_union",
    "tensor",
    "tensor_to_str",
    "to_device",
    "to_module",
    "tree_functions",
    "vmap",
]

_hooks.install()
if _was_collecting:
    _gc.enable()
_from_torch, _torch_names = _mirror(
    globals(), [_torch, _torch.nn.functional, _torch.linalg, _torch.fft, _torch.special]
)


def __getattr__(name: str) -> _Any:
    if name in ("numpy", "distributed"):
        return _importlib.import_module(f".{name}", __name__)
    if name in ("save_file", "load_file"):
        return getattr(_importlib.import_module("._storage.files", __name__), name)
    return _from_torch(name)


def __dir__() -> list[str]:
    return sorted({*_torch_names(), "numpy", "save_file", "load_file"})
