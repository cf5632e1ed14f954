from typing import Any, TypeVar

import numpy as np

from .._walk.containers import PerRow

_C = TypeVar("_C", bound=ColumnBase)

class Sealed:
    array: np.ndarray

class Process:
    current: Process

class Store:
    cells: Sealed
    numbers: Sealed | None
    is_lent: bool
    source: Store | None
    process: Process | None
    pins: Any

class ColumnBase(PerRow):
    _store: Store
    _slots: Sealed
    _shape: tuple[int, ...]
    _covers_more: bool

def take_over(column: _C, values: np.ndarray) -> _C: ...
def view_column(column: _C, slots: np.ndarray, covers_more: bool) -> _C: ...
def view_cell(column: ColumnBase, number: int) -> object: ...
def copy_column(column: _C) -> _C: ...
def read_cells(column: ColumnBase, slots: np.ndarray) -> np.ndarray: ...
def write_cells(column: ColumnBase, slots: np.ndarray, values: Any) -> None: ...
def is_entangled(column: ColumnBase) -> bool: ...
