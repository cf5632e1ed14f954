from collections.abc import Sequence

class FileLock:
    def __init__(self, path: str, may_write: bool, watched: Sequence[int]) -> None: ...
