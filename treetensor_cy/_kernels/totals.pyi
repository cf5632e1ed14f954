from typing import Any

import torch

def reduce_floats(name: str, tree: Any) -> torch.Tensor | None: ...
