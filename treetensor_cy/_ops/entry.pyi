from collections.abc import Callable
from typing import Any

from .executor import Executor

EXECUTORS: dict[Callable[..., Any], Executor]

def get_item(tree: Any, key: Any) -> Any: ...
def speed_up_construction(cls: type, convert_leaf: Any, convert_inner_lists: Any) -> None: ...
def speed_up_operators(cls: type, set_item_method: Callable[..., Any]) -> None: ...
