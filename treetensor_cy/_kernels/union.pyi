from collections.abc import Callable
from typing import Any

from .._walk.errors import Path

_Step = Callable[[list[Any], Path], Any]

class Union:
    def __init__(
        self, family: type, fill: Any, convert: _Step, stack_leaf: _Step, may_copy: bool
    ) -> None: ...
    def stack(self, values: list[Any], path: Path = ()) -> tuple[Any, Any]: ...
