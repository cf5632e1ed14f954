"""`torch.fft`, over trees."""

import torch

from ._tree.namespace import mirror

__getattr__, __dir__ = mirror(globals(), [torch.fft])
