"""A tree of tensors that behaves like one tensor. Use it as `import treetensor_cy as ttorch`."""

import torch as _torch

from . import fft, linalg, nn, special
from ._core.registry import TorchFuncRegistry
from ._facade.batches import stack_union
from ._facade.classes import Object, Size, Tensor
from ._facade.column import Column
from ._facade.leafwise import leading
from ._facade.namespace import as_tensor, from_numpy, is_tensor, tensor, vmap
from ._facade.namespace import mirror as _mirror
from ._facade.table import tree_functions
from ._kernels.torch_state import general_path

__version__ = "0.1.0"

__getattr__, __dir__ = _mirror(
    globals(), [_torch, _torch.nn.functional, _torch.linalg, _torch.fft, _torch.special]
)
