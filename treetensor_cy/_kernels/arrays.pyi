from .kernel import Kernel

UFUNCS: dict[int, int]

class Arithmetic(Kernel): ...
