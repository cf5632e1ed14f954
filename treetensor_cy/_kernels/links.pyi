from collections.abc import Iterable
from typing import Any

from .._walk.structure import Structure

def build_rows(
    structure: Structure, leaves: list[Any], labels: Iterable[int], family: type
) -> Any: ...
def link_aliases(
    structure: Structure, positions: Iterable[int], source: Any, result: Any, shared_leaf: Any
) -> None: ...
def has_alias(
    structure: Structure, position: int, tree: Any, source: Any, written: list[Any]
) -> bool: ...
