import torch

from .aten import Operator
from .direct import Loop
from .foreach import Foreach
from .kernel import Kernel

class Elementwise(Kernel):
    def __init__(
        self, foreach: Foreach | None = None, loop: Loop | None = None, aten: Operator | None = None
    ) -> None: ...

class Cast(Kernel):
    def __init__(self, dtype: torch.dtype | None = None, to_cpu: bool = False) -> None: ...

class Clone(Kernel):
    def __init__(self, foreach: Foreach) -> None: ...

class Update(Kernel):
    def __init__(
        self,
        foreach: Foreach | None = None,
        loop: Loop | None = None,
        aten: Operator | None = None,
        packs: bool = True,
    ) -> None: ...
