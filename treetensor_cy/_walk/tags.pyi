from collections.abc import Callable, Iterable
from typing import Any

Tag: Iterable[int]

class Rules:
    def __init__(
        self,
        classify: Callable[[type], Any],
        for_tensors: bool = False,
        lists_need_data: bool = False,
        ordered_dicts: bool = False,
    ) -> None: ...
    def tag(self, obj: Any) -> int: ...
    def forget(self) -> None: ...
