"""The wrappers through which users reach the executor: methods, functions and torch's protocol."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from .._ops import entry, functions, traced
from .._ops.executor import Executor
from .._table.members import mirrored_members
from .._table.operation import Function, Library, Operation
from .._walk import walk
from .base import Tree, add_member

_C = TypeVar("_C", bound=type)


# Dynamo cannot read such objects from the closure of an operator, but it can from a global.
_OPERATIONS: dict[int, Operation] = {}
_EXECUTORS: dict[int, Executor] = {}


def method_for(op: Operation, is_reflected: bool = False) -> Function:
    number = len(_OPERATIONS)

    def method(*args: Any, **kwargs: Any) -> Any:
        if is_reflected:
            args = (args[1], args[0])
        if walk.is_dynamo_compiling():
            return traced.run(_OPERATIONS[number], args, kwargs)
        return _EXECUTORS[number].run(args, kwargs)

    _OPERATIONS[number] = op
    entry.EXECUTORS[method] = _EXECUTORS[number] = Executor(op, method)
    return method


def function_for(op: Operation) -> Function:
    """Given no tree, it is the library's own function."""
    executor = Executor(op)

    def function(*args: Any, **kwargs: Any) -> Any:
        if not walk.is_dynamo_compiling():
            return executor.run_if_tree(args, kwargs)
        return (
            traced.run(op, args, kwargs)
            if walk.has_tree(args, kwargs)
            else op.target(*args, **kwargs)
        )

    functions.speed_up_function(function)
    return function


def builtin_for(op: Operation) -> Callable[[Any, Any, Any], Any]:
    """`run(target, args, kwargs)`, which ignores overrides."""
    executor = Executor(op)

    def run(target: Any, args: Any, kwargs: Any) -> Any:
        if walk.is_dynamo_compiling():
            return traced.run_builtin(op, target, args, kwargs)
        return executor.run_builtin(target, args, kwargs)

    return run


def _map_method(op: Operation) -> Function:
    run = builtin_for(op)

    def map(self: Any, function: Callable[..., Any], *others: Any) -> Any:
        """`function(leaf, *other_leaves)` for each tensor leaf.

        >>> Tensor({"x": [1, 5]}).map(torch.maximum, {"x": torch.tensor([3, 3])}).x
        tensor([3, 5])
        """
        return run(function, (self, *others), {})

    entry.EXECUTORS[map] = Executor(op, map)
    return map


def mirrors(
    source: type,
    new_library: Callable[[type], Library],
    operation_for: Callable[..., Operation],
    setters: Mapping[str, Callable[[Any, Any], None]],
    replaced: Iterable[str] = (),
) -> Callable[[_C], _C]:
    """A class decorator. It gives a tree class its `_library`, and the members of `source`.

    `operation_for(library, name, target)` names the operation that each member runs. Members
    that the class already has stay, unless they are `replaced`.
    """

    def complete(cls: _C) -> _C:
        library = new_library(cls)

        def wrap(name: str, target: Any, is_reflected: bool = False) -> Function:
            return method_for(operation_for(library, name, target), is_reflected)

        members = mirrored_members(source, cls.__name__, wrap, set(dir(cls)) - set(replaced))
        members.update({name: members[name].setter(setters[name]) for name in setters})
        members.update(
            _library=library,
            _index=wrap("__getitem__", operator.getitem),
            _write=wrap("__setitem__", operator.setitem),
            map=_map_method(operation_for(library, "map", None)),
        )
        for name, member in members.items():
            add_member(cls, name, member)
        entry.speed_up_operators(cls, Tree.__setitem__)
        return cls

    return complete
