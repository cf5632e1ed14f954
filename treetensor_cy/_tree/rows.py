"""What a dataset of ours hands to a DataLoader's `collate_fn`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class Rows(Sequence[Any]):
    """Of a tree or a Buffer. Our `collate` gathers them at once; any other sees a sequence."""

    def __init__(self, source: Any, indices: list[int]) -> None:
        self.source, self.indices = source, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, slice):
            return [self.source[index] for index in self.indices[which]]
        return self.source[self.indices[which]]
