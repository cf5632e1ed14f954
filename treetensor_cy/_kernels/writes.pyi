from .kernel import Kernel

class RowWrite(Kernel):
    def __init__(self, data_tag: int) -> None: ...
