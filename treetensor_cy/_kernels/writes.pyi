from typing import Any

from .._core.call import Call

class RowWrite:
    is_complete: bool
    def __init__(self, call: Call, index: Any) -> None: ...
    def commit(self) -> None: ...

def start_write(tree: Any, index: Any, value: Any) -> tuple[Any, RowWrite | None] | None: ...
