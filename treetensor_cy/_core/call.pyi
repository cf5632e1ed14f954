from typing import Any

from .kinds import Rules

class Call: ...

def is_tree(obj: Any) -> bool: ...
def has_tree(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool: ...
def bind(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    peek: bool = False,
    wanted: int = ...,
    rules: Rules = ...,
    strict: bool = False,
) -> Any: ...
