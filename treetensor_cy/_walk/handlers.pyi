from collections.abc import Mapping
from typing import Any

from .tags import Rules

def dispatch(data: Any, handlers: Mapping[Any, Any], rules: Rules) -> Any: ...
