"""A tree of tensors that behaves like one tensor. Use it as `import treetensor_cy as ttorch`."""

import importlib as _importlib
from typing import Any as _Any

import torch as _torch

from . import fft, linalg, nn, pytree, special
from ._core.registry import TorchFuncRegistry
from ._facade import nested_ops as _nested_ops  # noqa: F401
from ._facade.batches import stack_union
from ._facade.classes import Object, Size, Tensor
from ._facade.column import Column
from ._facade.handlers import dict_apply, recursive_dict_list_tuple_apply, tensor_to_str, to_device
from ._facade.leafwise import leading
from ._facade.namespace import as_tensor, from_numpy, is_tensor, tensor, vmap
from ._facade.namespace import mirror as _mirror
from ._facade.nested import NestedTensor, NestedTensorFuncWrapper, nested_functions
from ._facade.table import tree_functions
from ._facade.traits import TensorInfo, as_raw, as_raw_mut, common_dtype, info
from ._integrations import hooks as _hooks
from ._integrations.loading import Dataset, collate
from ._integrations.modules import from_module, to_module
from ._kernels.torch_state import fast_paths_available, general_path

__version__ = "0.1.0"
__all__ = [
    "Column",
    "Dataset",
    "NestedTensor",
    "NestedTensorFuncWrapper",
    "Object",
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
_from_torch, _torch_names = _mirror(
    globals(), [_torch, _torch.nn.functional, _torch.linalg, _torch.fft, _torch.special]
)


def __getattr__(name: str) -> _Any:
    if name in ("numpy", "distributed"):
        return _importlib.import_module(f".{name}", __name__)
    if name in ("save_file", "load_file"):
        return getattr(_importlib.import_module("._integrations.files", __name__), name)
    return _from_torch(name)


def __dir__() -> list[str]:
    return sorted({*_torch_names(), "numpy", "save_file", "load_file"})
