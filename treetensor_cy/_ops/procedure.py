"""The Python steps of an operation, which the executor calls only where there is work for them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._leaves.convert import with_precise_floats
from .._leaves.kinds import data_kind, kind_of, label_kind
from .._leaves.labels import all_same
from .._leaves.rows import Misaligned, RowChange, pad_leading
from .._table.indexing import INDEXING, is_everything
from .._table.moves import MoveAlong
from .._table.operation import Args, Kwargs
from .._table.rules import Mixes, Pooled, Rule, Site
from .._walk import errors, paths, walk
from .._walk.call import Call
from .._walk.containers import NUMBER
from .._walk.traced import invoke
from .results import assemble


def first_argument_first(kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """For a call with keywords alone. A few functions have another parameter before `input`."""
    comes_later = "condition" in kwargs or "n" in kwargs or "sorted_sequence" in kwargs
    for name in () if comes_later else ("input", "tensors", "tensor", "a"):
        if name in kwargs:
            return (kwargs[name],), without(kwargs, name)
    return (), kwargs


def without(kwargs: Kwargs, *names: str) -> Kwargs:
    return {key: value for key, value in kwargs.items() if key not in names}


def where_is(call: Call, position: int) -> str:
    return errors.format_path(call.structure.path(position))


def raw_operands(call: Call) -> list[int]:
    """Those whose leaves have not been through the conversion rule, such as plain dicts."""
    library = call.op.library
    converted = (library.tree, library.sizes, library.values)
    return [k for k, operand in enumerate(call.operands) if not isinstance(operand, converted)]


def convert_at(call: Call, operands: list[int], position: int) -> None:
    """These operands' values at one position, unless they are a row's cells."""
    given = call.values_at(position)
    values = list(given)
    with errors.at_path(call.structure, position):
        for k in operands:
            if not call.has_cell(k, position):
                values[k] = call.op.library.convert(given[k])
        if operands and not call.op.library.is_numpy:
            values = with_precise_floats(given, values, bool(call.options.get("_collating")))
    for k in operands:
        call.leaves[k][position] = values[k]


def set_label(call: Call, position: int, label: Any) -> None:
    call.set_result(position, label)
    call.labels = [*call.labels, position]


def convert_raw(call: Call, lists_are_data: bool) -> None:
    """Convert what plain dicts brought in, and find the labels among it.

    A number or a tuple beside a tensor stays as it is: it may be a scalar, a dim or a shape.
    """
    raw, data_types = raw_operands(call), call.op.library.data_types
    converted = (
        (np.ndarray, torch.Tensor, list, tuple) if lists_are_data else (np.ndarray, torch.Tensor)
    )
    pending = set(call.pending_positions())
    for position in [position for position in call.irregular if position in pending]:
        values = call.values_at(position)
        convert_at(call, [k for k in raw if isinstance(values[k], converted)], position)
        values = call.values_at(position)
        if any(
            isinstance(x, data_types) or walk.tag(x) == call.op.library.data_tag for x in values
        ):
            continue
        convert_at(call, [0] if 0 in raw else [], position)
        value = call.leaves[0][position]
        is_scalar = walk.tag(value) == NUMBER and not call.has_cell(0, position)
        if not isinstance(value, data_types) and not is_scalar:
            set_label(call, position, value)


def for_each_label(
    call: Call, step: Callable[[int, RowChange], Any], is_write: bool = False
) -> None:
    change = RowChange(call, data_kind, is_write)
    for position in call.labels:
        change.position = position
        try:
            step(position, change)
        except Misaligned as error:
            raise change.explain() from error.__cause__
        except (IndexError, RuntimeError, TypeError) as error:
            errors.add_path(error, call.structure.path(position))
            raise


class Procedure:
    """The base calls torch on each leaf, and lets the labels follow by the operation's rule."""

    is_strict = False  # no leaf may spread over a subtree
    checks_pending = False  # `prepare` must see every position that goes to torch
    moves_constants = False  # `move_labels` must see every `Constant`
    writes = False  # into its first argument
    returns_nothing = False  # a write returns its first argument otherwise
    builds_tree = True  # of its results; else `finish` has to say what the caller gets

    def checks_labels(self, rule: Rule) -> bool:
        """Whether even constants need a look, in `prepare` and `move_labels`."""
        return rule.merges or isinstance(rule, (Mixes, Pooled))

    def prepare(self, call: Call) -> None:
        """Between the kernel and torch. It refuses what can be refused without a result."""
        rule = call.op.declaration.rows
        is_elementwise = rule.keeps_shapes and rule.pairs
        if call.irregular:
            convert_raw(call, lists_are_data=is_elementwise and call.op.title != "map")
        if is_elementwise and call.op.title != "map":
            _convert_arrays(call)
        if call.leading:
            call.target = _with_leading(call.target, call.leading)
        if rule.merges:
            for_each_label(call, check_labels_agree)
        if isinstance(rule, (Mixes, Pooled)) and self.builds_tree and not self.writes:
            for_each_label(call, check_label_stays)

    def move_labels(self, call: Call) -> None:
        def follow(position: int, change: RowChange) -> None:
            label = call.results[position]
            call.results[position] = label_kind([label]).follow(label, change)

        for_each_label(call, follow)

    def finish(self, call: Call) -> Any:
        """What the caller gets, where that is not simply a tree of the results."""
        return assemble(call)

    def recover(self, call: Call | None, error: Exception) -> Any:
        """After any error; with no call if the trees did not match."""
        raise error

    def report_written(self, call: Call, error: Exception) -> None:
        untouched = {*call.pending_positions(), *call.labels}
        errors.add_written(error, call.structure.paths(), untouched)


def check_lists_have_rows(call: Call) -> None:
    """Before rows are chosen: a list of tensors is parts of each row, and may be meant as rows."""
    (tree, *args), kwargs = call.given()
    if call.argument_of(0) != 0 or not _chooses_rows(call, Site(None, (tree, *args), kwargs)):
        return
    call.open()
    sizes: dict[Any, Any] = {}
    listed = None
    for path, leaf in zip(call.structure.paths(), call.leaves[0]):
        rows = kind_of(leaf).row_shape(leaf)
        lists = [path[:n] for n in range(len(path)) if _is_list(paths.get(tree, path[:n]))]
        if rows is not None and (lists or len(rows)):
            sizes[path] = rows[0] if len(rows) else None
            listed = (
                lists[0] if lists and (listed is None or len(set(sizes.values())) > 1) else listed
            )
    if listed is not None and len(set(sizes.values())) > 1:
        raise ValueError(
            f"{errors.format_path(listed)} is a list of tensors whose first dimensions are not the "
            "batch's. If its items are rows, make it a NestedTensor or a Column; if parts, a tuple"
        )


def _is_list(node: Any) -> bool:
    return isinstance(node, (list, deque))


def _chooses_rows(call: Call, site: Site) -> bool:
    rule = call.op.declaration.rows
    if rule is INDEXING:
        first = site.args[1][0] if type(site.args[1]) is tuple and site.args[1] else site.args[1]
        return first is not None and first is not Ellipsis and not is_everything(first)
    dims = rule.given_dims(site) if isinstance(rule, MoveAlong) else None
    return 0 in (dims if isinstance(dims, (list, tuple)) else [dims])


def check_labels_agree(position: int, change: RowChange) -> None:
    if not all_same(change.call.values_at(position)):
        raise Misaligned


def check_label_stays(position: int, change: RowChange) -> None:
    label = change.call.leaves[0][position]
    label_kind([label]).check_stays(label, change)


def _convert_arrays(call: Call) -> None:
    args, kwargs = call.given()
    if any(isinstance(value, np.ndarray) for value in (*args, *kwargs.values())):

        def converted(value: Any) -> Any:
            return call.op.library.convert(value) if isinstance(value, np.ndarray) else value

        call.set_given([converted(x) for x in args], {k: converted(x) for k, x in kwargs.items()})


def _with_leading(target: Any, leading: Any) -> Callable[..., Any]:
    known: Any = None if walk.is_traced() else {}  # the call keeps each operand, and its id, alive
    return lambda *args, **kwargs: invoke(target, *pad_leading(args, kwargs, leading, known))
