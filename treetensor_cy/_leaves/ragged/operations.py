"""torch's operations on a ragged batch, by their rules in the table.

A call gives what it would give on the dense batch if the lengths were equal, or it raises. So
`dim` counts the batch dimension.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from ..._kernels import segments
from ..._table.declarations import TABLE
from ..._table.indexing import parts_of
from ..._table.moves import Joins, MoveAlong, Reshape
from ..._table.operation import Action, Args, Kwargs
from ..._table.rules import ELEMENTWISE, POOLED, Along, Loss, Matmul, as_dims
from ..._walk import walk
from ..._walk.traced import invoke
from ..column import on_cpu
from ..convert import to_leaf
from .along import along_items
from .batch import RaggedBatch
from .call import RaggedCall
from .groups import Groups, map_outputs
from .layout import RaggedLayout

_WRITES = (Action.UPDATE, Action.COPY)


def _buffers_if_alike(args: Args) -> list[Any] | None:
    """For numbers, and whole batches that share the first one's layout: these need no lining up."""
    first, found = args[0], []
    for x in args if isinstance(first, RaggedBatch) else ():
        if isinstance(x, RaggedBatch) and x._layout is first._layout and x._starts is None:
            if x._buffer.ndim != first._buffer.ndim:
                return None
            x = x._buffer
        elif type(x) is not float and type(x) is not int:
            return None
        found.append(x)
    return found


def _with_number_per_item(name: str, like: Any, other: Any) -> Any:
    if not isinstance(like, RaggedBatch) or walk.is_traced():
        return None
    if other.shape != (like._layout.count, *[1] * (like.ndim - 1)):
        return None
    result = segments.combine_items(name, like.concat, other, like._layout.offsets)
    return None if result is None else like._like(result)


def _without_lining_up(name: str, target: Any, args: Args) -> Any:
    """The commonest elementwise calls, sooner than a `RaggedCall` is made. None for others."""
    row = TABLE.get(name)
    if not row or row.rows is not ELEMENTWISE or row.action != Action.APPLY or row.choose:
        return None
    if len(args) == 2 and type(args[1]) is torch.Tensor:
        return _with_number_per_item(name, *args)
    buffers = _buffers_if_alike(args)
    if not buffers:
        return None
    result = invoke(target, tuple(buffers), {})
    return args[0] if result is buffers[0] else _as_batches(args[0], result)


def apply(name: str, target: Any, args: Args, kwargs: Kwargs) -> Any:
    result = _without_lining_up(name, target, args) if args and not kwargs else None
    if result is not None:
        return result
    call = RaggedCall(name, target, args, kwargs)
    rule, action = call.rule, call.declaration.action
    if rule.keeps_shapes and action != Action.REDESCRIBE:
        return _elementwise(call) if call.lines_up() else _by_groups(call, 1)
    if isinstance(rule, Joins):
        return _join(call, rule)
    if action == Action.EQUAL:
        return _equal(*call.values[:2])
    if action == Action.REDESCRIBE and rule.keeps_shapes:
        call.invoke([call.like._buffer, *call.values[1:]])
        return call.like
    if action in (Action.DESCRIBE, Action.AGREE, Action.COUNT, Action.PERFORM, Action.BACKWARD):
        return call.invoke([_as_rows(value, call.like) for value in call.values])
    if kwargs.get("out") is not None:
        raise TypeError(f"{name} of a ragged batch takes no out=")
    if isinstance(rule, Loss) and rule.classes:
        return _class_loss(call, rule)
    if rule is POOLED or isinstance(rule, Loss):
        return _pooled(call)
    site = call.site
    if isinstance(rule, Along):
        given = rule.given_dims(site)
        if type(given) is int and as_dims(given, call.like.ndim + 1) is None:
            raise IndexError(f"dim {given} is out of range for {call.like.ndim} dimensions")

    is_alone = call.place == 0 and len(call.batches) == 1
    independent = rule.independent_dims(site) if is_alone or rule.pairs else 0
    if independent > call.rank and _suits_buffer(call):
        return _on_buffer(call)
    if independent == 0:
        return _across_items(call)
    result = along_items(call) if independent == 1 else NotImplemented
    return _by_groups(call, independent) if result is NotImplemented else result


def _as_rows(value: Any, like: RaggedBatch) -> Any:
    """An elementwise operand, lined up with `like.concat`."""
    if isinstance(value, RaggedBatch):
        return value.concat
    value = to_leaf(value) if isinstance(value, np.ndarray) else value
    if not isinstance(value, torch.Tensor) or value.ndim < like._buffer.ndim:
        return value
    layout, missing = like._layout, like.ndim - value.ndim
    if missing < 0:
        raise RuntimeError(
            f"a tensor of {list(value.shape)} would add dimensions to a ragged batch"
        )
    if value.requires_grad and value.dtype in (torch.float16, torch.bfloat16):
        # The gradient of a gather is summed in its own dtype, where 256 + 1 may be 256.
        return _as_rows(value.float(), like).to(value.dtype)
    value = value[(None,) * missing] if missing else value
    sizes = tuple(value.shape)[: 1 + layout.rank]
    if math.prod(sizes[1:]) == 1 and sizes[0] in (1, layout.count):  # one value for each item
        per_item = value.flatten(0, layout.rank)
        return per_item if sizes[0] == 1 else like._for_each_row(per_item)
    if any(size not in (1, padded) for size, padded in zip(sizes, layout.padded)):
        raise RuntimeError(f"a tensor of {list(value.shape)} does not fit {list(like.shape)}")
    pairs = zip(sizes, layout.coordinates())
    return value[tuple(like._on_device(at * (size > 1)) for size, at in pairs)]


def _elementwise(call: RaggedCall) -> Any:
    like = call.like
    if call.rule.pairs:
        rows = [_as_rows(value, like) for value in call.values]
    else:
        rows = [x.concat if isinstance(x, RaggedBatch) else x for x in call.values]
    result = call.invoke(rows)
    for batch, concat in zip(call.values, rows):
        if result is concat and isinstance(batch, RaggedBatch):
            if call.declaration.action in _WRITES or batch is call.kwargs.get("out"):
                batch._write_back(concat)
            return batch
    if call.declaration.action in _WRITES:
        raise TypeError(f"{call.name} cannot write a ragged batch into a dense tensor")
    if like._starts is not None and call.name in ("detach", "data"):  # still a view
        return like._like(call.invoke([like._buffer]), None, like._starts)
    if getattr(result, "layout", torch.strided) != torch.strided:
        raise call.refusal()
    return _as_batches(like, result)


def _as_batches(like: RaggedBatch, result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return like._like(result)
    return map_outputs(lambda x: like._like(x[0]) if torch.is_tensor(x[0]) else x[0], [result])


def _pooled(call: RaggedCall) -> Any:
    """Over all elements. A loss with no reduction is elementwise."""
    if not call.lines_up():
        raise RuntimeError("the NestedTensors have items of different shapes")
    values = call.values
    if call.name == "gaussian_nll_loss":  # a variance without the last dimension is for all of it
        variance = call.site.argument(2, ["var"])
        is_per_row = getattr(variance, "shape", None) == call.like.shape[:-1]
        values = [x[..., None] if x is variance and is_per_row else x for x in values]
    result = call.invoke([_as_rows(value, call.like) for value in values])
    is_unreduced = isinstance(call.rule, Loss) and result.ndim > 0
    if isinstance(call.rule, Loss) and call.rule.reduction(call.site) == "batchmean":
        return result * len(call.like.concat) / len(call.like)
    return call.like._like(result) if is_unreduced else result


def _class_loss(call: RaggedCall, rule: Loss) -> Any:
    """The classes are dimension 1, as in torch, or the last one of `(batch, length, classes)`."""
    site = call.site
    scores, targets = given = site.argument(0, ["input"]), site.argument(1, ["target"])
    if not isinstance(scores, RaggedBatch) or scores.ndim < 3:
        raise call.refusal()
    is_ragged = isinstance(targets, RaggedBatch)
    same_rows = is_ragged and scores._layout.rank == 1 and scores._layout.same_as(targets._layout)
    if same_rows and scores.ndim == 3 and targets.ndim == 2:
        lengths, classes = scores._layout.lengths, scores._buffer.shape[1]
        if len(lengths) and lengths[0] == classes and (lengths == classes).all():
            raise RuntimeError(
                "every length equals the number of classes, so either dimension could hold them; "
                "pass scores.concat and targets.concat"
            )
    elif scores._layout.rank == 1 and scores.ndim == targets.ndim == 3:
        raise RuntimeError(
            "with probabilities as targets, either dimension could hold the classes; "
            "pass scores.concat and targets.concat"
        )
    else:
        has_classes = targets.ndim == scores.ndim  # probabilities
        targets = _classes_last(targets) if has_classes else targets
        scores = _classes_last(scores)
        if isinstance(targets, RaggedBatch):
            targets = _with_rank(targets, scores._layout.rank)
            if not scores._layout.same_as(targets._layout):
                raise RuntimeError("the scores and the targets have items of different shapes")
    is_dense_index = not is_ragged and targets.ndim < scores.ndim
    like = scores._like(scores.concat[:, 0].detach()) if is_dense_index else scores
    replaced = {id(given[0]): scores.concat, id(given[1]): _as_rows(targets, like)}
    result = call.invoke([replaced.get(id(value), value) for value in call.values])
    return scores._like(result) if result.ndim else result


def _classes_last(batch: Any) -> Any:
    moved = (
        apply("movedim", "movedim", (batch, 1, -1), {}) if isinstance(batch, RaggedBatch) else None
    )
    return batch.movedim(1, -1) if moved is None else _with_rank(moved, batch.ndim - 2)


def _with_rank(batch: RaggedBatch, rank: int) -> RaggedBatch:
    """The same items, with exactly their first `rank` dimensions counted as ragged."""
    tail = np.broadcast_to(np.array(batch._tail, np.int64), (len(batch), len(batch._tail)))
    shapes = np.concatenate([batch._layout.sizes, tail], 1)
    if (shapes[:, rank:] != shapes[:1, rank:]).any():
        raise RuntimeError("the items differ in a dimension that must be the same for all")
    layout = RaggedLayout(shapes[:, :rank])
    features = shapes[0, rank:].tolist() if len(batch) else batch.shape[1 + rank :]
    return batch._like(batch.concat.reshape(int(layout.offsets[-1]), *features), layout)


def _suits_buffer(call: RaggedCall) -> bool:
    """Whether no dense operand reaches into the batch or the ragged dimensions."""
    reach = max(2, len(call.like._tail)) if isinstance(call.rule, Matmul) else len(call.like._tail)
    dense = [value for value in call.paired() if isinstance(value, torch.Tensor)]
    others_keep = all(
        call.rule.pairs and call.rule.independent_dims(call.site._replace(place=place)) > call.rank
        for place, value in enumerate(call.values)
        if isinstance(value, RaggedBatch) and place != call.place
    )
    return call.lines_up() and others_keep and all(value.ndim <= reach for value in dense)


def _lifted(call: RaggedCall) -> tuple[list[Any], torch.Tensor]:
    """The arguments with each buffer as a batch of one item, so that every dim means the same."""
    concat, front = call.like.concat, (None,) * call.rank
    values = [
        (concat if x is call.like else x.concat)[front] if isinstance(x, RaggedBatch) else x
        for x in call.values
    ]
    return values, concat


def _on_buffer(call: RaggedCall) -> Any:
    values, concat = _lifted(call)
    result = call.invoke(values)
    if call.declaration.action in _WRITES:
        call.like._write_back(concat)
        return call.like
    if call.like._starts is not None and len(call.batches) == 1 and call.rule.moves:
        # A view of the features of a view stays one.
        values[call.place] = call.like._buffer[(None,) * call.rank]
        if torch.is_tensor(result) and torch._C._is_alias_of(result, concat):  # type: ignore[attr-defined]
            return call.like._like(
                _lowered(call.invoke(values), call.rank), None, call.like._starts
            )
    return map_outputs(lambda x: call.like._like(_lowered(x[0], call.rank)), [result])


def _lowered(result: torch.Tensor, rank: int) -> torch.Tensor:
    return result.reshape(result.shape[rank:])


def _for_group(call: RaggedCall, value: Any, members: np.ndarray, shape: Any, kept: int) -> Any:
    """A dense operand that has the batch dimension pairs with the items."""
    if not any(value is paired for paired in call.paired()):
        return value
    value = to_leaf(value)
    offset = call.like.ndim - value.ndim
    if offset == 0 and value.shape[0] != 1:
        if value.shape[0] != len(call.like):
            raise RuntimeError(
                f"a tensor of {list(value.shape)} does not fit {len(call.like)} items"
            )
        value = value.index_select(0, torch.from_numpy(members).to(value.device))
    for dim in range(max(1, offset), 0 if isinstance(call.rule, Matmul) else kept):
        if value.shape[dim - offset] == call.like.shape[dim] != 1:
            value = value.narrow(dim - offset, 0, shape[dim])
    return value


def _by_groups(call: RaggedCall, independent: int) -> Any:
    call.lines_up()
    like = call.like
    if any(batch.ndim != like.ndim for batch in call.batches) and call.rule.keeps_shapes:
        raise RuntimeError("the NestedTensors have different numbers of dimensions")
    groups = Groups(np.concatenate([batch._layout.sizes for batch in call.batches], 1))
    parts = {id(batch): groups.dense_parts(batch) for batch in call.batches}
    writes = call.declaration.action in _WRITES
    if writes:
        parts[id(like)] = [part.clone() for part in parts[id(like)]]
    results = []
    for number, members in enumerate(groups.members):
        shape = parts[id(like)][number].shape
        values = [
            parts[id(x)][number]
            if id(x) in parts
            else _for_group(
                call, x, members, shape, like.ndim if call.rule.keeps_shapes else independent
            )
            for x in call.values
        ]
        results.append(call.invoke(values))
    if writes:
        like._buffer[like._rows()] = _with_rank(groups.as_ragged(results, like), call.rank).concat
        return like

    dims = call.rule.dims(call.site) if isinstance(call.rule, Along) else []
    dims = _dims_indexed_away(call) if call.declaration.action == Action.INDEX else dims
    covers_ragged = set(range(1, call.rank + 1)) <= set(dims) and call.name != "flatten"

    def join(outputs: list[torch.Tensor]) -> Any:
        if sum(map(len, outputs)) != len(like):  # an operand has broadcast a group
            raise call.refusal()
        is_reduced = getattr(call.rule, "reduces", False) or outputs[0].ndim < like.ndim
        is_dense = outputs[0].ndim == 1 or (covers_ragged and is_reduced)
        return (groups.as_dense if is_dense else groups.as_ragged)(outputs, like)

    return map_outputs(join, results)


def _dims_indexed_away(call: RaggedCall) -> list[int]:
    parts = [part for part in parts_of(call.args[1], call.like.ndim) if part is not None]
    return [dim for dim, part in enumerate(parts) if isinstance(part, (int, np.integer))]


def _across_items(call: RaggedCall) -> Any:
    """What involves the batch dimension: a reduction of everything ragged, or a move of items."""
    rule, like = call.rule, call.like
    dims = rule.dims(call.site) if isinstance(rule, Along) else []
    dims = list(range(min(dims), max(dims) + 1)) if call.name == "flatten" else dims
    covers_rows = set(range(call.rank + 1)) <= set(dims) and call.place == 0
    joins_rows = call.name == "flatten" or (isinstance(rule, Along) and rule.pools(call.site))
    if covers_rows and joins_rows and len(call.batches) == 1:
        return call.invoke(_lifted(call)[0])
    if isinstance(rule, Reshape) and call.place == 0 and len(call.batches) == 1:
        return _reshape(call)
    if isinstance(rule, MoveAlong) and dims == [0] and call.place == 0 and not rule.pairs:
        numbers = torch.arange(len(like), device="cpu").view(-1, *[1] * (like.ndim - 1))
        moved = call.invoke([numbers, *on_cpu(tuple(call.values[1:]))])

        def take(outputs: list[torch.Tensor]) -> Any:
            rank = outputs[0].ndim - like.ndim + 1
            if rank > 1:
                raise call.refusal()
            is_view = torch._C._is_alias_of(outputs[0], numbers)  # type: ignore[attr-defined]
            return like._take(outputs[0].reshape(outputs[0].shape[:rank]).numpy(), is_view)

        return map_outputs(take, [moved])
    raise call.refusal()


def _reshape(call: RaggedCall) -> torch.Tensor:
    """Only to `(-1, ...)`, with the batch and ragged dimensions joined."""
    sizes = call.values[1] if len(call.values) == 2 else call.values[1:]
    sizes = [sizes] if isinstance(sizes, int) else sizes
    is_flat = call.name == "ravel" or (isinstance(sizes, (list, tuple)) and list(sizes[:1]) == [-1])
    if not is_flat or math.prod(call.like._tail) % max(1, math.prod(sizes[1:])):
        raise call.refusal()
    return call.invoke(_lifted(call)[0])


def _with_empty_lists_adapted(parts: Any) -> list[Any]:
    """A batch of nothing but empty lists has the rank of the others."""
    deepest = max(parts, key=lambda part: part.ndim)
    features = deepest.shape[2:]
    return [
        x._like(x.concat.view(0, *features))
        if isinstance(x, RaggedBatch) and x.shape[1:] == (0,)
        else x
        for x in parts
    ]


def _join(call: RaggedCall, rule: Joins) -> RaggedBatch:
    parts, like = call.site.argument(0, ["tensors"]), call.like
    way = rule.along(like.ndim, call.site)
    if way is None or way == (True, 0) or call.kwargs.get("out") is not None:
        raise call.refusal()
    if way == (False, 0):
        parts = _with_empty_lists_adapted(parts)
        like = next(part for part in parts if isinstance(part, RaggedBatch))
    if any(part.ndim != like.ndim for part in parts):
        raise RuntimeError("the batches have different numbers of dimensions")
    batches = [x if isinstance(x, RaggedBatch) else like._from_dense(x) for x in parts]
    if way[1] > 0:
        if any(len(batch) != len(like) for batch in batches):
            raise RuntimeError("the batches have different numbers of items")
        groups = Groups(np.concatenate([batch._layout.sizes for batch in batches], 1))
        join = torch.stack if way[0] else torch.cat
        joined = [join(row, way[1]) for row in zip(*map(groups.dense_parts, batches))]
        return groups.as_ragged(joined, like)
    batches = [batch for batch in batches if len(batch)] or [like]
    differing = [d for x in batches for d in range(1, x.ndim) if x.shape[d] != batches[0].shape[d]]
    rank = max([*differing, *[batch._layout.rank for batch in batches]])
    batches = [x if x._layout.rank == rank else _with_rank(x, rank) for x in batches]
    layout = RaggedLayout(np.concatenate([batch._layout.sizes for batch in batches]))
    # Empty lists became floats, which says nothing about the dtype.
    filled = [batch for batch in batches if batch._layout.offsets[-1]] or batches
    return like._like(torch.cat([batch.concat for batch in filled]), layout)


def _equal(left: Any, right: Any) -> bool:
    if getattr(left, "shape", None) != getattr(right, "shape", None):
        return False
    left, right = (
        x if isinstance(x, RaggedBatch) else RaggedBatch._from_dense(x) for x in (left, right)
    )
    rank = max(left._layout.rank, right._layout.rank)
    left, right = _with_rank(left, rank), _with_rank(right, rank)
    return left._layout.same_as(right._layout) and torch.equal(left.concat, right.concat)
