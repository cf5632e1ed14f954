"""`torch.nn`: torch's own modules, with `functional` mirrored over trees."""

import torch

from .._tree.namespace import mirror
from . import functional

__all__ = ["functional"]
__getattr__, __dir__ = mirror(globals(), [torch.nn])
