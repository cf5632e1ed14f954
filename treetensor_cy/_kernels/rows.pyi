from typing import Any

from .kernel import Kernel

class Join(Kernel):
    def __init__(self, stacking: bool) -> None: ...

def cat_items(items: list[Any]) -> tuple[Any, list[int]] | None: ...
