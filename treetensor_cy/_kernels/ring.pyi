from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .file_lock import FileLock
from .records import Codec

STATE_BYTES: int

def draw_seed(generator: torch.Generator | None) -> int: ...

class Ring:
    rows: np.ndarray
    added: int
    def __init__(
        self,
        codec: Codec,
        rows: np.ndarray,
        state: np.ndarray,
        lock: FileLock | None = None,
        reserve: Callable[[int], int] | None = None,
    ) -> None: ...
    def __len__(self) -> int: ...
    def restore(self, records: Any, added: int) -> None: ...
    def check(self, repairs: bool) -> None: ...
    def append(self, rows: Any, is_batch: bool) -> Any: ...
    def append_encoded(self, values: list[Any], count: int) -> torch.Tensor: ...
    def update(self, index: np.ndarray, values: list[Any]) -> None: ...
    def read(self, index: Any) -> Any: ...
    def read_all(self) -> Any: ...
    def sample(
        self,
        count: int,
        length: int | None,
        ends: Sequence[tuple[int, int, bool]],
        seed: int,
        with_slots: bool,
    ) -> Any: ...
