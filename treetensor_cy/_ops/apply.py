"""The procedures that give new results leaf by leaf, where the base one is not enough."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._kernels import columns
from .._leaves.convert import to_leaf
from .._leaves.dense import selected_shape
from .._leaves.kinds import label_kind
from .._leaves.labels import all_same
from .._leaves.rows import RowChange, uploaded
from .._table.rules import Rule
from .._walk import errors, paths, walk
from .._walk.call import Call
from .._walk.containers import Leading
from .._walk.traced import invoke
from .procedure import Procedure, check_label_stays, for_each_label, set_label
from .results import assemble


def leading(operand: Any) -> Leading:
    """Align a tensor or a tree with the first dimensions of each leaf, not the last.

    >>> batch = ttorch.Tensor({"x": torch.ones(2, 3)})
    >>> (batch * leading(torch.tensor([0.0, 2.0]))).x
    tensor([[0., 0., 0.],
            [2., 2., 2.]])
    """
    return Leading(to_leaf(operand) if isinstance(operand, (np.ndarray, list)) else operand)


def clean_index(index: Any, is_numpy: bool) -> Any:
    """For torch, lists and arrays as tensors, made once for all leaves."""
    if isinstance(index, tuple) or (not is_numpy and _is_read_as_tuple(index)):
        return tuple(_clean_part(part, is_numpy) for part in index)
    return _clean_part(index, is_numpy)


def _is_read_as_tuple(index: Any) -> bool:
    """As torch reads a short list of anything but numbers: each item indexes one dimension."""
    parts = (torch.Tensor, np.ndarray, list, tuple, range, slice, type(None), type(Ellipsis))
    return isinstance(index, list) and len(index) < 32 and any(isinstance(x, parts) for x in index)


def _clean_part(index: Any, is_numpy: bool) -> Any:
    if isinstance(index, tuple):
        return tuple(_clean_part(part, is_numpy) for part in index)
    if isinstance(index, list) and len(index) > 0 and isinstance(index[0], str):
        raise TypeError("a list indexes rows; to choose keys, use pick(*keys)")
    if is_numpy:
        return index.numpy(force=True) if isinstance(index, torch.Tensor) else index
    if isinstance(index, list) and len(index) > 0:
        is_flat = all(isinstance(item, (int, np.integer, np.bool_)) for item in index)
        masks = is_flat and all(isinstance(item, (bool, np.bool_)) for item in index)
        if is_flat:
            return torch.tensor(index, dtype=torch.bool if masks else torch.int64, device="cpu")
    return to_leaf(index) if isinstance(index, np.ndarray) else index


class Index(Procedure):
    checks_pending = True

    def prepare(self, call: Call) -> None:
        super().prepare(call)
        (tree, index), _ = call.given()
        if len(call.operands) > 1 or call.argument_of(0) != 0:
            return
        index = clean_index(index, call.op.library.is_numpy)
        devices = {leaf.device for leaf in call.leaves[0] if isinstance(leaf, torch.Tensor)}
        if len(devices) == 1 and all(device.type != "cpu" for device in devices):
            _check_range(call, index)
            index = uploaded(index, devices.pop())
        call.set_given((tree, index), {})


def _check_range(call: Call, index: Any) -> None:
    """On a GPU, a number out of range ends the process. Those on the host can be checked."""
    parts = [x for x in (index if isinstance(index, tuple) else (index,)) if torch.is_tensor(x)]
    if call.is_traced or not parts or not all(part.is_cpu for part in parts):
        return
    known: dict[Any, Any] = {}
    for position in call.pending_positions():
        if isinstance(leaf := call.leaves[0][position], torch.Tensor) and not leaf.is_nested:
            with errors.at_path(call.structure, position):
                selected_shape(leaf.shape, index, known)


class Split(Procedure):
    builds_tree = False

    def finish(self, call: Call) -> Any:
        if call.labels:
            self.move_labels(call)
        return assemble(call, several=True)


class Choose(Procedure):
    """`where`: elementwise, but it also chooses between the operands' labels."""

    def checks_labels(self, rule: Rule) -> bool:
        return True

    def move_labels(self, call: Call) -> None:
        have_no_choice = all(all_same(call.values_at(position)) for position in call.labels)
        if have_no_choice and not call.is_traced and columns.pass_on(call):
            return
        args, kwargs = call.given()
        roles = [*("condition", "input", "other")[: len(args)], *kwargs]
        sides = {roles[call.argument_of(k)]: k for k in range(len(call.operands))}
        offered = [sides[role] for role in ("input", "other") if role in sides] or [0]

        def choose(position: int, change: RowChange) -> None:
            labels = [call.leaves[k][position] for k in offered]
            labels = [call.op.library.convert(x) if type(x) is list else x for x in labels]
            kind = label_kind(labels)
            if all_same(labels):
                call.results[position] = kind.follow(labels[0], change)
            else:
                masks = _masks(change, roles.index("condition"))
                call.results[position] = kind.choose(labels, masks, change)

        for_each_label(call, choose)


def _masks(change: RowChange, argument: int) -> list[np.ndarray]:
    """The condition of each data leaf, with the shape of that leaf's rows and features."""
    change.call.open()
    masks = []
    for position, leaf in enumerate(change.call.leaves[0]):
        kind = change.data_kind(leaf)
        if kind is None:
            continue
        site = change.site(position)
        values = [*site.args, *site.kwargs.values()]
        condition = values[argument]
        if (
            getattr(condition, "_layout", None) is not None
        ):  # ragged: true in all of an item, or none
            hits = [(bool(item.all()), bool(item.any())) for item in condition]
            masks.append(np.array(hits))
            continue
        shape = np.broadcast_shapes(*[tuple(getattr(value, "shape", ())) for value in values])
        condition = condition.numpy(force=True) if torch.is_tensor(condition) else condition
        masks.append(np.broadcast_to(condition, shape))
    return masks


class Map(Procedure):
    def finish(self, call: Call) -> Any:
        library = call.op.library
        if any(walk.is_tree(result) for result in call.results):
            for position in set(range(len(call.results))) - set(call.labels):
                with errors.at_path(call.structure, position):
                    result = call.results[position]
                    call.results[position] = walk.convert(
                        result, library.tree, library.convert, None
                    )
            return call.build(library.tree)
        return assemble(call)


class Create(Procedure):
    """`randn`, `full` and the like, whose trees hold sizes and numbers rather than data."""

    builds_tree = False

    def prepare(self, call: Call) -> None:
        arguments = (int, float, tuple, list, torch.Tensor, np.ndarray, np.number)
        for position in call.pending_positions():
            value = call.leaves[0][position]
            if not isinstance(value, arguments):
                set_label(call, position, value)
            elif _holds_sizes(value):
                call.set_result(position, _create_each(call, position, value))
        if call.op.title in ("linspace", "logspace"):  # the steps would come before the rows
            for_each_label(call, check_label_stays)

    def finish(self, call: Call) -> Any:
        return call.build(call.op.library.tree)


def _holds_sizes(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and any(isinstance(x, (list, tuple)) for x in value)


def _create_each(call: Call, position: int, value: Any) -> Any:
    """A pair of sizes, as for the state `(h, c)`, is a node."""
    if _holds_sizes(value):
        parts = {number: _create_each(call, position, x) for number, x in enumerate(value)}
        return paths.like(value, parts)
    if not isinstance(value, (int, list, tuple)):
        return value
    return invoke(call.target, *call.arguments(position, [value, *call.values_at(position)[1:]]))
