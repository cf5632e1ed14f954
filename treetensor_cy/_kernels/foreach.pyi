from collections.abc import Callable
from typing import Any

class Foreach:
    def __init__(
        self, function: Callable[..., Any], takes_tensor_scalar: bool = ..., any_dtype: bool = ...
    ) -> None: ...
