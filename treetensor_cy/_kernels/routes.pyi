from collections.abc import Callable
from typing import Any

Route: Any
PLAIN_KEYWORDS: frozenset[str]
take: Callable[[int, Any, Any, type, tuple[Any, ...], dict[str, Any]], Any]
