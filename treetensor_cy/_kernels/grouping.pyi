from typing import Any

from .._core.call import Call

def run_foreach(call: Call, foreach: tuple[Any, bool] | None, in_place: bool) -> None: ...
