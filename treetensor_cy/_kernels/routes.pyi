from collections.abc import Callable
from typing import Any

Route: Any
PLAIN_KEYWORDS: frozenset[str]

class Router:
    def __init__(self, family: type, complete: Callable[..., Any]) -> None: ...
    def run(self, op: Any, engine: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
