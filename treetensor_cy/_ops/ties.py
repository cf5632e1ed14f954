"""Before a write: leaves that share memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._kernels import hazards
from .._leaves.kinds import data_kind, identity
from .._leaves.sharded import whole
from .._walk import walk
from .._walk.call import Call
from .._walk.containers import TensorLike
from .procedure import where_is


def _are_equal(left: Any, right: Any) -> Any:
    return ((left == right) | ((left != left) & (right != right))).all()


def _same_operand(left: Any, right: Any) -> bool:
    if left is right or getattr(left, "is_meta", False) or getattr(right, "is_meta", False):
        return True
    if not isinstance(left, TensorLike) and not isinstance(right, TensorLike):
        if not any(isinstance(x, (torch.Tensor, np.ndarray)) for x in (left, right)):
            return bool(left == right)
        left, right = (
            x if torch.is_tensor(x) else torch.tensor(np.array(x)) for x in (left, right)
        )
    try:
        return bool(_are_equal(whole(left), whole(right)))
    except RuntimeError:  # the shapes do not broadcast
        return False


def _copy(value: Any) -> Any:
    if isinstance(value, tuple) and any(isinstance(x, (torch.Tensor, np.ndarray)) for x in value):
        return tuple(_copy(item) for item in value)
    if isinstance(value, np.ndarray):
        return value.copy()
    return value if data_kind(value) is None or isinstance(value, np.generic) else value.clone()


def _conflict(first: str, second: str) -> str:
    return (
        f"{first} and {second} are the same tensor, but would get different values; "
        "nothing was written"
    )


def check_ties(call: Call, positions: list[int], key: Callable[[Any], Any] = identity) -> list[int]:
    """Keep the first of each set of tied leaves, which must all get the same operands."""
    first_at: dict[Any, int] = {}
    for position in positions:
        leaf = call.leaves[0][position]
        first = first_at.setdefault(key(leaf), position)
        if first == position:
            continue
        pairs = zip(call.values_at(first)[1:], call.values_at(position)[1:])
        if not all(_same_operand(left, right) for left, right in pairs):
            raise RuntimeError(_conflict(where_is(call, first), where_is(call, position)))
        call.set_result(position, leaf)
    return list(first_at.values())


def _check_ties_in_graph(rows: list[list[Any]], names: list[str]) -> None:
    """Dynamo sees no addresses, so it puts this call in its graph, where the tensors have them."""
    first_at: dict[Any, int] = {}
    for number, (leaf, *operands) in enumerate(rows):
        if not isinstance(leaf, torch.Tensor) or not torch._C._has_storage(leaf):
            continue
        place = str((leaf.storage_offset(), leaf.shape, leaf.stride(), leaf.dtype))
        first = first_at.setdefault((leaf.untyped_storage()._cdata, place), number)
        for left, right in zip(rows[first][1:], operands if first != number else ()):
            are_equal = _are_equal(torch.as_tensor(left), torch.as_tensor(right))
            torch._assert_async(are_equal, _conflict(names[first], names[number]))


@walk.constant_when_compiled
def _allow_check_in_graph() -> bool:
    torch.compiler.allow_in_graph(_check_ties_in_graph)
    return True


def untangle(call: Call, same_place_is_safe: bool, copies_sources: bool = True) -> None:
    """Write each tied leaf once, from sources that no write can change."""
    if call.is_traced:
        firsts = call.pending_positions()
        if len(call.operands) > 1 and len(firsts) > 1 and _allow_check_in_graph():
            rows = [call.values_at(position) for position in firsts]
            _check_ties_in_graph(rows, [where_is(call, position) for position in firsts])
    else:
        shared = hazards.shared_positions(call, same_place_is_safe)
        if not shared:
            return
        call.open()
        firsts = check_ties(call, shared)
    if copies_sources:
        copy_inputs(call, list(range(1, len(call.operands))), firsts)


def copy_inputs(call: Call, operands: list[int], positions: list[int]) -> None:
    """Copies take the place of these operands' leaves, and of the data outside the trees."""
    for k in operands:
        for position in positions:
            call.leaves[k][position] = _copy(call.leaves[k][position])
    args, kwargs = call.given()
    call.set_given(
        [_copy_unless_tree(x) for x in args], {k: _copy_unless_tree(x) for k, x in kwargs.items()}
    )


def _copy_unless_tree(value: Any) -> Any:
    return value if walk.has_tree((value,), {}) else _copy(value)
