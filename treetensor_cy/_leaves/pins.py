"""When a write turns a constant into a Column, the views made before still hold the constant.

So each pins the cells of its rows, which cannot change for as long as it lives. A Column's store
has a dict of pins, from the `Alias` of each such view to the range of its slots.
"""

from __future__ import annotations

import bisect
import gc
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from .._kernels.cells import ColumnBase
from .._kernels.links import Alias

PINNED = "while a view still shows these rows with the constant that it was; clone() that view"


def pin_rows(column: ColumnBase, views: list[Alias], memory: Callable[[slice], list[Any]]) -> None:
    """`memory` gives that of the data in a slice of the Column's rows."""
    rows, cells_per_row = range(column._shape[0]), math.prod(column._shape[1:])
    pins: Any = weakref.WeakKeyDictionary()
    for view in views:
        first = bisect.bisect(rows, False, key=lambda k: view.overlaps(memory(slice(k + 1))))
        end = bisect.bisect(rows, False, key=lambda k: not view.overlaps(memory(slice(k, None))))
        pins[view] = range(first * cells_per_row, end * cells_per_row)
        view.pins = (*(view.pins or ()), pins)
        column._store.pins = pins


def has_pins(column: ColumnBase) -> bool:
    return bool(getattr(column._store, "pins", None))


def any_is_pinned(column: ColumnBase, slots: np.ndarray, source: Alias | None = None) -> bool:
    """The `source` of a write has the new value itself."""

    def look() -> bool:
        ranges = [pinned for view, pinned in column._store.pins.items() if view is not source]
        return any(((slots >= x.start) & (slots < x.stop)).any() for x in ranges)

    return holds_after_collecting(look)


def holds_after_collecting(condition: Callable[[], bool]) -> bool:
    """The frames of an earlier error may be all that keeps a view alive."""
    if not condition():
        return False
    gc.collect()
    return condition()
