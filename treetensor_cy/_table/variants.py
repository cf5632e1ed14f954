"""Names whose meaning depends on their arguments. Each function picks another row of the table."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._walk import walk
from .operation import Args, Kwargs

_PLACE_OF_INPLACE = {
    "elu": 2,
    "celu": 2,
    "leaky_relu": 2,
    "hardtanh": 3,
    "_threshold": 3,
    "rrelu": 4,
}


def _dim(name: str, args: Args, kwargs: Kwargs) -> Any:
    at = 2 if name == "norm" else 1
    if name in ("std", "var") and len(args) > 1 and isinstance(args[1], bool):
        at = 2
    return args[at] if len(args) > at else kwargs.get("dim", kwargs.get("axis"))


def whole_or_each(name: str, args: Args, kwargs: Kwargs) -> str | None:
    """With no dim a reduction covers the whole tree, except that `norm` must be asked to."""
    if not kwargs and name != "norm" and (len(args) == 1 or type(args[1]) is int):
        return f"{name}:whole" if len(args) == 1 else None
    dim, reduce = _dim(name, args, kwargs), kwargs.get("reduce")
    if dim is None and "other" not in kwargs:
        return f"{name}:whole" if (name != "norm" if reduce is None else reduce) else None
    if reduce:
        title = name.rpartition("/")[2]
        raise ValueError(f"{title}(reduce=True) reduces the whole tree, so it takes no dim or axis")
    is_pair = name in ("max", "min") and not isinstance(dim, (int, np.integer))
    return f"{name}:pair" if is_pair and not _is_tree_of_dims(dim) else None


def _is_tree_of_dims(value: Any) -> bool:
    return walk.is_tree(value) and all(type(leaf) is int for leaf in walk.leaves_of(value))


def whole_if_asked(name: str, args: Args, kwargs: Kwargs) -> str | None:
    return f"{name}:whole" if kwargs.get("reduce") else None


def whole_unless_told(name: str, args: Args, kwargs: Kwargs) -> str | None:
    is_each = kwargs.get("reduce") is False or kwargs.get("out") is not None
    return None if is_each else f"{name}:whole"


def in_place_if_asked(name: str, args: Args, kwargs: Kwargs) -> str | None:
    """For an activation or a dropout, whose last parameter is `inplace`."""
    if len(args) == 1:
        return f"{name}:inplace" if kwargs.get("inplace") else None
    at = 3 if "dropout" in name else _PLACE_OF_INPLACE.get(name, 1)
    is_last = len(args) > at and args[-1] is True
    return f"{name}:inplace" if kwargs.get("inplace") or is_last else None


def nonzero_if_alone(name: str, args: Args, kwargs: Kwargs) -> str | None:
    return f"{name}:nonzero" if len(args) + len(kwargs) == 1 else None


def reinterpret_if_dtype(name: str, args: Args, kwargs: Kwargs) -> str | None:
    return f"{name}:dtype" if "dtype" in kwargs or isinstance(args[-1], torch.dtype) else None


def shape_if_no_dim(name: str, args: Args, kwargs: Kwargs) -> str | None:
    return "shape" if len(args) + len(kwargs) == 1 else None
