from typing import Any

LOOPS: dict[str, Any]

class Loop:
    def __init__(self, name: str) -> None: ...
