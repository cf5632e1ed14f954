"""Operations along the one ragged dimension, with no loop over the items or their lengths.

Each function gives NotImplemented for a call that it leaves to the general way, which also has
torch's own errors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..._kernels import segments
from ..._table.indexing import EVERYTHING, is_everything
from ..._walk import walk
from .batch import RaggedBatch
from .buckets import Buckets, blocks_of, extreme_of
from .call import RaggedCall
from .groups import map_outputs
from .layout import RaggedLayout


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def _single(value: Any) -> Any:
    return value[0] if isinstance(value, (list, tuple)) and len(value) == 1 else value


def _rearranged(batch: RaggedBatch, places: np.ndarray, layout: RaggedLayout) -> RaggedBatch:
    """`places` says where in its own item each row of the result comes from."""
    rows = np.repeat(batch._item_starts, layout.lengths) + places
    return batch._like(batch._buffer.index_select(0, batch._on_device(rows)), layout)


def slice_items(batch: RaggedBatch, part: slice) -> RaggedBatch:
    """`batch[:, part]`, which is a view unless it has a step."""
    starts, sizes, offsets = segments.slice_runs(batch._item_starts, batch._layout.lengths, part)
    layout = RaggedLayout(sizes)
    layout.offsets = offsets
    view = batch._like(batch._buffer, layout, starts)
    return (
        view if part.step in (None, 1) else _rearranged(view, part.step * layout.positions, layout)
    )


def _select(batch: RaggedBatch, index: Any) -> torch.Tensor:
    return batch._buffer.index_select(0, batch._rows_at(np.arange(len(batch)), np.asarray(index)))


def index_items(batch: RaggedBatch, part: Any, rest: list[Any]) -> Any:
    """`batch[:, part, *rest]`."""
    if batch._layout.rank != 1 or any(getattr(x, "ndim", 0) for x in rest):
        return NotImplemented
    if isinstance(part, slice) and not is_everything(part):
        view: Any = slice_items(batch, part)
        return view[(EVERYTHING, EVERYTHING, *rest)] if rest else view
    return _select(batch, part)[(EVERYTHING, *rest)] if _is_integer(part) else NotImplemented


def _select_by_name(call: RaggedCall) -> Any:
    index = call.site.argument(2, ["index"])
    return _select(call.like, index) if _is_integer(index) else NotImplemented


def _narrow(call: RaggedCall) -> Any:
    start, length = call.site.argument(2, ["start"]), call.site.argument(3, ["length"])
    if not _is_integer(start) or not _is_integer(length) or length < 0:
        return NotImplemented
    view = slice_items(slice_items(call.like, slice(start, None)), slice(length))
    is_inside = abs(start) <= call.like._layout.lengths.min()
    return view if is_inside and (view._layout.lengths == length).all() else NotImplemented


def _roll(call: RaggedCall) -> Any:
    layout, shift = call.like._layout, _single(call.site.argument(1, ["shifts"]))
    if not _is_integer(shift):
        return NotImplemented
    places = (layout.positions - shift) % layout.lengths[layout.owners]
    return _rearranged(call.like, places, layout)


def _flip(call: RaggedCall) -> Any:
    layout = call.like._layout
    return _rearranged(call.like, layout.lengths[layout.owners] - 1 - layout.positions, layout)


def _gather(call: RaggedCall) -> Any:
    like, index = call.like, call.site.argument(2, ["index"])
    is_usable = getattr(index, "ndim", 0) == like.ndim and index.dtype == torch.int64
    if not is_usable or len(index) != len(like):
        return NotImplemented
    index = index if isinstance(index, RaggedBatch) else like._from_dense(index)
    if index._layout.rank != 1:
        return NotImplemented
    places, owners = index.concat, index._layout.owners
    per_row = (-1, *[1] * (places.ndim - 1))
    lengths = like._on_device(like._layout.lengths[owners]).view(per_row)
    if ((places < 0) | (places >= lengths)).any():
        raise RuntimeError("an index is out of bounds for its item of the ragged batch")
    rows = places + like._on_device(like._item_starts[owners]).view(per_row)
    return like._like(like._buffer.gather(0, rows), index._layout)


def _cumsum(call: RaggedCall) -> Any:
    like = call.like
    if len(call.values) == 2 and not walk.is_traced():
        sums = segments.cumsum_items(like.concat, like._layout.offsets)
        if sums is not None:
            return like._like(sums)
    return _in_buckets(call, 0)


def _sum(call: RaggedCall) -> Any:
    """Or the mean."""
    like, is_mean = call.like, call.name == "mean"
    keeps_dim = call.site.argument(2, ["keepdim"])
    if len(call.values) == 2 + (type(keeps_dim) is bool) and not walk.is_traced():
        sums = segments.sum_items(like.concat, like._layout.offsets, is_mean)
        if sums is not None:
            return sums.unsqueeze(1) if keeps_dim else sums
    if not is_mean:
        return _in_buckets(call, 0)
    if like._buffer.dtype not in (torch.float32, torch.float64) or "dtype" in call.kwargs:
        return NotImplemented
    call.target = torch.sum
    sums = _in_buckets(call, 0)
    return sums / like._on_device(like._layout.lengths).view(-1, *[1] * (sums.ndim - 1))


def _topk(call: RaggedCall) -> Any:
    count, is_largest = call.site.argument(1, ["k"]), call.site.argument(3, ["largest"], True)
    if not _is_integer(count) or not 0 < count <= call.like._layout.lengths.min():
        return NotImplemented
    return _by_order(call, -math.inf if is_largest else math.inf, count)


def _by_order(call: RaggedCall, sign: float, length: int | None = None) -> Any:
    """For an operation that compares values. None of them may tie with the padding, or be NaN."""
    values = call.like.concat
    if values.is_complex() or values.is_meta or call.like._layout.lengths.min() == 0:
        return NotImplemented
    padding = extreme_of(values.dtype, sign)
    is_clear = (values < padding if sign > 0 else values > padding).all()
    return _in_buckets(call, padding, length) if is_clear else NotImplemented


def _sort(call: RaggedCall) -> Any:
    is_descending = call.site.argument(2, ["descending"], False)
    return _by_order(call, -math.inf if is_descending else math.inf)


def _in_buckets(call: RaggedCall, padding: Any, length: int | None = None) -> Any:
    """`padding` must not change the results. Those have this `length`, or that of their items."""
    like, reduces = call.like, getattr(call.rule, "reduces", False)

    def layout_for(batch: RaggedBatch) -> RaggedLayout:
        own = batch._layout
        return own if length is None else RaggedLayout(np.full_like(own.sizes, length))

    def run(block: RaggedBatch) -> Any:
        buckets = Buckets(block._layout)
        parts = buckets.padded_parts(block, padding)
        results = [call.invoke([part, *call.values[1:]]) for part in parts]
        if reduces:
            return map_outputs(lambda outputs: buckets.as_dense(outputs, like), results)
        return map_outputs(lambda x: buckets.without_padding(x, like, layout_for(block)), results)

    def join(outputs: list[torch.Tensor]) -> Any:
        rows = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return rows if reduces else like._like(rows, layout_for(like))

    return map_outputs(join, [run(block) for block in blocks_of(like)])


def _of_exponentials(call: RaggedCall) -> Any:
    return _in_buckets(call, -math.inf) if call.like._buffer.is_floating_point() else NotImplemented


_WAYS: dict[str, Callable[[RaggedCall], Any]] = {
    "select": _select_by_name,
    "narrow": _narrow,
    "roll": _roll,
    "flip": _flip,
    "gather": _gather,
    "cumsum": _cumsum,
    **dict.fromkeys(["sum", "mean"], _sum),
    "topk": _topk,
    **dict.fromkeys(["sort", "argsort"], _sort),
    **dict.fromkeys(["softmax", "log_softmax", "logsumexp"], _of_exponentials),
    **dict.fromkeys(["max", "amax", "argmax"], lambda call: _by_order(call, -math.inf)),
    **dict.fromkeys(["min", "amin", "argmin"], lambda call: _by_order(call, math.inf)),
    **dict.fromkeys(["prod", "cumprod", "all"], lambda call: _in_buckets(call, 1)),
    **dict.fromkeys(
        ["nansum", "any", "count_nonzero", "cummax", "cummin", "logcumsumexp"],
        lambda call: _in_buckets(call, 0),
    ),
}


def along_items(call: RaggedCall) -> Any:
    """For a call that treats only the first dimension as a batch."""
    way = _WAYS.get(call.name)
    if way is None or call.rank != 1 or call.values[0] is not call.like or len(call.like) == 0:
        return NotImplemented
    is_along_items = call.rule.dims(call.site) == [1]  # type: ignore[attr-defined]
    return way(call) if is_along_items else NotImplemented
