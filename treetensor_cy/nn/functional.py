"""`torch.nn.functional`, over trees."""

import torch

from .._facade.namespace import mirror

__getattr__, __dir__ = mirror(globals(), [torch.nn.functional])
