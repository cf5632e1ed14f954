from collections.abc import Callable
from typing import Any

from .executor import Executor

def speed_up_function(function: Callable[..., Any]) -> None: ...
def speed_up_torch_function(
    function: Callable[..., Any], executor_for: Callable[[Any], Executor], exception: Any
) -> None: ...
def speed_up_array_ufunc(
    function: Callable[..., Any], wrapper_for: Callable[[Any, str], Callable[..., Any]]
) -> None: ...
