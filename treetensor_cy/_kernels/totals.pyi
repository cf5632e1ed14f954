from .kernel import Kernel

class JoinSmall(Kernel):
    def __init__(self, name: str | None = None, pairs: bool = False) -> None: ...

class SumAlong(Kernel):
    def __init__(self, is_mean: bool) -> None: ...
