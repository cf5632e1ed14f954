import torch

from .foreach import Foreach
from .kernel import Kernel

class Elementwise(Kernel):
    def __init__(self, foreach: Foreach | None = None) -> None: ...

class Cast(Kernel):
    def __init__(self, dtype: torch.dtype | None = None) -> None: ...

class Clone(Kernel):
    def __init__(self, foreach: Foreach) -> None: ...

class Update(Kernel):
    def __init__(self, foreach: Foreach | None = None, packs: bool = True) -> None: ...
