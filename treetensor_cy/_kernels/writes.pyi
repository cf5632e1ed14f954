from typing import Any

import torch

from .kernel import Kernel

class RowWrite(Kernel): ...

def scatter_rows(target: torch.Tensor, index: Any, source: torch.Tensor) -> bool: ...
