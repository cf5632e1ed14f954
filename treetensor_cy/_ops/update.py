"""Operations in place: check everything that can be checked, then write."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._kernels import hazards
from .._leaves import array
from .._leaves.dense import check_not_expanded, check_writable, has_memory, is_plain
from .._leaves.kinds import data_kind
from .._leaves.labels import all_same
from .._leaves.rows import Misaligned, RowChange, pad_leading
from .._table.operation import Args, Kwargs
from .._table.rules import RANDOM, Rule, Site
from .._walk import errors
from .._walk.call import Call
from .._walk.traced import invoke
from .assign import check_destination, plan_label_writes
from .procedure import Procedure, check_label_stays, for_each_label
from .ties import untangle


class InPlace(Procedure):
    checks_pending = writes = True

    def checks_labels(self, rule: Rule) -> bool:
        return not rule.keeps_shapes

    def prepare(self, call: Call) -> None:
        check_destination(call)
        super().prepare(call)
        if not call.op.declaration.rows.keeps_shapes:
            for_each_label(call, check_label_stays)


class Update(InPlace):
    def prepare(self, call: Call) -> None:
        super().prepare(call)
        self.check_data(call)

    def check_data(self, call: Call) -> None:
        if call.is_traced or call.op.library.is_numpy:
            untangle(call, same_place_is_safe=True, copies_sources=False)
            _compute_on_copies(call)
        elif len(call.results) > 1:
            untangle(call, same_place_is_safe=True)
            if call.op.declaration.can_rehearse:
                is_elementwise = call.op.declaration.rows.keeps_shapes
                positions = _doubtful(call) if is_elementwise else call.pending_positions()
                rehearse(call, positions, _rehearse_one)


class Copy(Update):
    def checks_labels(self, rule: Rule) -> bool:
        return True

    def check_data(self, call: Call) -> None:
        label_commits: list[Any] = []
        if Site(None, *call.given()).argument(3, ["where"], True) is not True:  # numpy's `copyto`
            for_each_label(call, _check_label_is_not_written)
        elif len(call.operands) > 1 and call.labels:
            label_commits = plan_label_writes(call)
        super().check_data(call)
        call.commits = [*call.commits, *label_commits]


def _check_label_is_not_written(position: int, change: RowChange) -> None:
    has_source = len(change.call.operands) > 1 and change.call.argument_of(1) == 1
    if has_source and not all_same(change.call.values_at(position)[:2]):
        raise Misaligned


def _compute_on_copies(call: Call) -> None:
    """A failure then writes nothing, and overlaps do no harm. A compiler removes the copies."""
    target, positions = call.target, call.pending_positions()

    def on_copy(leaf: Any, *args: Any, **kwargs: Any) -> Any:
        if call.op.library.is_numpy:
            array.check_writable(leaf)
        copy = leaf.copy() if call.op.library.is_numpy else leaf.clone()
        invoke(target, (copy, *args), kwargs)
        return copy

    call.run(on_copy)
    pairs = [(call.leaves[0][position], call.results[position]) for position in positions]
    call.commits = [
        functools.partial(operator.setitem, leaf, ..., result)
        if isinstance(leaf, np.ndarray)
        else functools.partial(leaf.copy_, result)
        for leaf, result in pairs
    ]


def _doubtful(call: Call) -> list[int]:
    return sorted(hazards.doubtful_positions(call, call.planned is not None))


def _traits(value: Any, with_shape: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return id(value) if with_shape else type(value)
    extent = value.shape if with_shape else (value.ndim == 0, _is_single(value))
    return value.dtype, value.device, extent


def _is_single(tensor: torch.Tensor) -> bool:
    """torch fills a single half with any number, but refuses one that overflows for others."""
    return tensor.numel() == 1


def _check_shapes(args: Args, kwargs: Kwargs) -> None:
    shape = args[0].shape
    for value in (*args, *kwargs.values()):
        if data_kind(value) is not None and value.shape != shape:
            pairs = zip(reversed(value.shape), reversed(shape))
            if value.ndim > len(shape) or any(n not in (1, m) for n, m in pairs):
                raise RuntimeError(
                    f"an operand of shape {list(value.shape)} does not fit a leaf of {list(shape)}"
                )


def _memory_of(value: Any) -> Any:
    kind = data_kind(value)
    return value if kind is None else kind.memory(value)


def _one_element(value: Any) -> Any:
    """With no elements, torch would skip some of its checks."""
    if not isinstance(value, torch.Tensor) or value.ndim == 0:
        return value
    return torch.ones(1, dtype=value.dtype, device=value.device)


def rehearse(call: Call, positions: list[int], try_one: Callable[..., None]) -> None:
    """Raise what torch would raise at these positions, without writing."""
    seen: set[Any] = set()
    call.open()
    for position in positions:
        try:
            try_one(call, *pad_leading(*call.arguments(position), call.leading), seen)
        except Exception as error:
            errors.add_path(error, call.structure.path(position))
            errors.extend_message(error, "nothing was written")
            raise


def _rehearse_one(call: Call, args: Args, kwargs: Kwargs, seen: set[Any]) -> None:
    rule, leaf = call.op.declaration.rows, _memory_of(args[0])
    if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided:
        return
    values = [_memory_of(value) for value in (*args, *kwargs.values())]
    check_writable(leaf, values)
    if rule.keeps_shapes:
        _check_shapes(args, kwargs)
    if rule.keeps_shapes and call.op.name not in ("fill_", "zero_", "masked_fill_"):
        check_not_expanded(leaf)
    traits = tuple(_traits(value, not rule.keeps_shapes) for value in values)
    # Scratch memory cannot stand in for a subclass, such as a DTensor.
    if traits in seen or not all(map(is_plain, values)):
        return
    seen.add(traits)
    if rule.keeps_shapes:
        values = [leaf.new_ones(1 if _is_single(leaf) else 2), *map(_one_element, values[1:])]
    else:
        values = [torch.empty_like(args[0]), *args[1:], *kwargs.values()]
    named = dict(zip(kwargs, values[len(args) :]))
    with _same_random_state(leaf, named) if rule is RANDOM else contextlib.nullcontext():
        invoke(call.target, tuple(values[: len(args)]), named)


def _same_random_state(leaf: torch.Tensor, kwargs: Kwargs) -> Any:
    """A context after which the real call draws the numbers that it would have drawn."""
    kwargs.pop("generator", None)
    if leaf.is_cpu or leaf.is_meta:
        return torch.random.fork_rng([])
    return torch.random.fork_rng([leaf.device], device_type=leaf.device.type)


class Redescribe(InPlace):
    """`unsqueeze_`, `requires_grad_` and others that leave the values alone."""

    def prepare(self, call: Call) -> None:
        super().prepare(call)
        if call.is_traced:
            return
        first_at: dict[int, int] = {}
        for position in call.pending_positions():
            (leaf, *rest), named = call.arguments(position)
            if first_at.setdefault(id(leaf), position) != position:
                call.set_result(position, leaf)
                continue
            with errors.at_path(call.structure, position):
                if call.op.name in ("resize_", "resize_as_"):
                    _check_resize(call.target, leaf, rest, named)
                elif call.op.declaration.can_rehearse:
                    # Unlike `detach()`, `data` does not share the leaf's version.
                    alias = leaf.data if isinstance(leaf, torch.Tensor) else leaf.detach()
                    invoke(call.target, (alias, *rest), named)


def _check_resize(target: Any, leaf: Any, args: list[Any], kwargs: Kwargs) -> None:
    """torch sets the new shape before it finds that it cannot grow, then reads past the end."""
    if not isinstance(leaf, torch.Tensor):
        raise TypeError("a ragged leaf cannot be resized")
    trial = torch.empty_like(leaf, device="meta").requires_grad_(leaf.requires_grad)
    args = [x.to("meta") if isinstance(x, torch.Tensor) else x for x in args]
    needed = (
        leaf.storage_offset() + invoke(target, (trial, *args), kwargs).numel()
    ) * leaf.itemsize
    if is_fixed(leaf) and needed > leaf.untyped_storage().nbytes():
        raise RuntimeError(
            "this tensor's memory belongs to an array, a file or another process, and is not "
            "resizable; clone() it first"
        )


def is_fixed(leaf: Any) -> bool:
    return torch.is_tensor(leaf) and has_memory(leaf) and not leaf.untyped_storage().resizable()
