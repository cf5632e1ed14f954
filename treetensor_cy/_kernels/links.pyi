from collections.abc import Iterable
from typing import Any

from .._walk.structure import Structure

class Alias:
    pins: tuple[Any, ...] | None
    def overlaps(self, memory: list[Any]) -> bool: ...
    def others(self) -> list[Alias]: ...

def build_rows(
    structure: Structure, leaves: list[Any], labels: Iterable[int], family: type
) -> Any: ...
def link_aliases(
    structure: Structure, positions: Iterable[int], source: Any, result: Any, shared_leaf: Any
) -> None: ...
def alias_at(structure: Structure, position: int, tree: Any) -> Alias | None: ...
