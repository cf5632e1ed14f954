"""The executor's steps while torch.compile traces: the same table and procedures, and no kernel."""

from __future__ import annotations

from typing import Any

import torch

from .._leaves.column import Column
from .._leaves.kinds import data_kind
from .._leaves.rows import RowChange
from .._table.operation import Action, Args, Kwargs, Operation
from .._walk import walk
from .._walk.call import Call
from .._walk.containers import TensorLike
from .executor import Executor
from .procedure import check_lists_have_rows, first_argument_first, without
from .procedures import PROCEDURES

_MOVES_LABELS = (Action.JOIN, Action.ASSIGN, Action.COPY)


def run(op: Operation, args: Args, kwargs: Kwargs) -> Any:
    override = op.override() if op.library.overrides else None
    if override is not None:
        return override(*args, **kwargs)
    first = (
        type(args[0][0])
        if op.name == "stack" and args and type(args[0]) in (list, tuple) and args[0]
        else None
    )
    if getattr(first, "_is_declared", False) and _decides_stacking(first):
        return _stack_outside_graph(op, args, kwargs)
    return run_builtin(op, op.target, *((args, kwargs) if args else first_argument_first(kwargs)))


def run_builtin(op: Operation, target: Any, args: Args, kwargs: Kwargs) -> Any:
    name = op.variant_name(args, kwargs)
    variant = op if name is None else op.variant(name)
    procedure, own = PROCEDURES[variant.declaration.action], variant.declaration.own_keywords
    call = None
    try:
        call = walk.bind(
            args, without(kwargs, *own), op.library.data_tag, strict=procedure.is_strict
        )
        call.op, call.target = variant, target
        call.options = {key: value for key, value in kwargs.items() if key in own}
        if torch.compiler.is_compiling() and not _is_traceable(call):
            return _run_outside_graph(op, target, args, kwargs)
        if call.structure.has_lists and variant.declaration.rows.moves:
            check_lists_have_rows(call)
        procedure.prepare(call)
        if call.answer is not None:
            return call.answer
        call.run(call.target)
        for commit in call.commits:
            commit()
    except (KeyError, RuntimeError, ValueError) as error:
        return procedure.recover(call, error)
    if procedure.writes:
        return None if procedure.returns_nothing else call.operands[0]
    if not procedure.builds_tree:
        return procedure.finish(call)
    procedure.move_labels(call)
    return call.build(op.library.tree) if call.results_are_data else procedure.finish(call)


def _is_traceable(call: Call) -> bool:
    """Python objects cannot move inside a graph."""
    leaves = [leaf for operand in call.leaves for leaf in operand]
    if call.op.library.is_numpy or any(isinstance(leaf, TensorLike) for leaf in leaves):
        return False
    columns = [leaf for leaf in leaves if isinstance(leaf, Column)]
    if call.op.declaration.action in _MOVES_LABELS:
        return not columns or len(call.operands) == 1 and call.op.declaration.action != Action.JOIN
    change = RowChange(call, data_kind)
    return not change.rule.moves or all(change.keeps(column._shape) for column in columns)


@torch._disable_dynamo
def _run_outside_graph(op: Operation, target: Any, args: Args, kwargs: Kwargs) -> Any:
    return Executor(op).run_builtin(target, args, kwargs)


@walk.constant_when_compiled
def _decides_stacking(schema: Any) -> bool:
    return schema._decides_stacking()


@torch._disable_dynamo
def _stack_outside_graph(op: Operation, args: Args, kwargs: Kwargs) -> Any:
    return Executor(op).run(args, kwargs)
