"""The kind of each torch name, and dispatch through the registry."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._core.registry import TorchFuncRegistry
from .._kernels.routes import Route
from . import casts, inplace, leafwise, moves, names, reductions
from .engine import Engine, constant_when_compiled, current, native
from .leafwise import run_native
from .op import Args, Kind, Kwargs, Op, settle, without

_, _GENERAL, _MOVE, _ELEMENTWISE, _IN_PLACE, _JOIN, _ = map(int, Route)


def _common(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    """`dtype` and `device`: the one value where the leaves agree."""
    call = engine.bind(args, kwargs)
    carried = settle(engine, call)
    positions = call.todo()
    call.run(op.target)
    values = [call.results[position] for position in positions]
    if values and all(value == values[0] for value in values):
        return values[0]
    return leafwise.described(op.name, call, carried)


def _backward(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> None:
    """One pass for all leaves, which may share parts of their graphs."""
    gradient = args[1] if len(args) > 1 else kwargs.get("gradient")
    call = engine.bind((args[0], gradient), {})
    settle(engine, call)
    pairs = [call.arguments(position)[0] for position in call.todo()]
    options = {**dict(zip(("retain_graph", "create_graph", "inputs"), args[2:])), **kwargs}
    options.pop("gradient", None)
    torch.autograd.backward([leaf for leaf, _ in pairs], [grad for _, grad in pairs], **options)


def _for_effect(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> None:
    leafwise.inspect(op, engine, args, kwargs)


_WHOLE_TREE: dict[str, Kind] = {
    **dict.fromkeys(reductions.WHOLE, reductions.reduction),
    **dict.fromkeys(names.JOINS, moves.join),
    "dist": reductions.dist,
    "masked_select": reductions.masked_select,
    "equal": reductions.equal,
    "allclose": reductions.allclose,
    "numel": reductions.total_count,
}
KINDS: dict[str, Kind] = {
    **dict.fromkeys(names.ELEMENTWISE, leafwise.elementwise),
    **dict.fromkeys(names.IN_PLACE_ELEMENTWISE | {"__setitem__"}, inplace.in_place),
    **dict.fromkeys(names.IN_PLACE_RESHAPES | names.IN_PLACE_FLAGS, inplace.redescribe),
    **dict.fromkeys(names.MOVES, moves.move),
    **dict.fromkeys(names.FACTORIES, leafwise.factory),
    **dict.fromkeys(names.INSPECTIONS, leafwise.inspect),
    **dict.fromkeys(names.CASTS, casts.cast),
    **dict.fromkeys(("to", "cuda", "cpu"), casts.to),
    **dict.fromkeys(("nelement", "nbytes"), reductions.total_count),
    **dict.fromkeys(("dtype", "device"), _common),
    **dict.fromkeys(("retain_grad", "record_stream"), _for_effect),
    **_WHOLE_TREE,
    "where": leafwise.where,
    "split": moves.split,
    "clone": moves.clone,
    "backward": _backward,
}

tree_functions = TorchFuncRegistry("tree_functions")
_overrides = tree_functions.custom


def _by_keyword(op: Op, engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    """Activations and dropout, which write in place only if asked to."""
    if kwargs.get("inplace") or (
        op.name in names.ELEMENTWISE and len(args) > 1 and args[-1] is True
    ):
        return inplace.in_place(op, engine, args, kwargs)
    if op.name not in names.ELEMENTWISE:
        return leafwise.general(op, engine, args, kwargs)
    kwargs = without(kwargs, "inplace") if len(kwargs) > ("inplace" in kwargs) else {}
    op = Op(op.name, op.target, leafwise.elementwise, _ELEMENTWISE)
    return (run_native if engine is native else op.kind)(op, engine, args, kwargs)


def _route(name: str, kind: Kind) -> tuple[int, Any]:
    if name in names.NEVER_PACKED:
        return 0, None
    if kind is leafwise.elementwise:
        return _ELEMENTWISE, names.FOREACH.get(name)
    if kind is casts.cast:
        return _ELEMENTWISE, names.CASTS[name]
    if name in names.IN_PLACE_ELEMENTWISE and name not in names.RANDOM:
        return _IN_PLACE, names.FOREACH.get(name)
    if name in ("stack", "cat", "concat", "concatenate"):
        return _JOIN, name == "stack"
    if kind is moves.move and name not in names.SPLITS:
        return _MOVE, None
    return (_GENERAL if kind is leafwise.general else 0), None


def make_op(name: str, target: Any) -> Op:
    writes = name.endswith("_") and not name.endswith("__")
    kind = KINDS.get(name, inplace.in_place if writes else leafwise.general)
    kind = _by_keyword if name in names.MAYBE_IN_PLACE else kind
    return Op(name, target, kind, *_route(name, kind))


@constant_when_compiled
def _torch_name(function: Any) -> str:
    """A function from outside torch keeps its module in its name, so the table ignores it."""
    module = getattr(function, "__module__", None) or "torch"
    in_torch = module.partition(".")[0] == "torch"
    return function.__name__ if in_torch else f"{module}.{function.__name__}()"


def op_for(function: Any) -> Op:
    return make_op(_torch_name(function), function)


_cached_op_for = functools.lru_cache(maxsize=4096)(op_for)


def builtin_for(function: Any) -> Callable[..., Any]:
    op = op_for(function)

    def implementation(*args: Any, **kwargs: Any) -> Any:
        engine = current()
        return (run_native if engine is native else op.kind)(op, engine, args, kwargs)

    implementation.__name__ = op.name
    return implementation


tree_functions.fallback = builtin_for
tree_functions.builtin.update(
    {getattr(torch, n): builtin_for(getattr(torch, n)) for n in _WHOLE_TREE}
)


def wrap_function(function: Any) -> Callable[..., Any]:
    op = op_for(function)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        engine = current()
        if not engine.has_tree(args, kwargs):
            return function(*args, **kwargs)
        if _overrides and function in _overrides:
            return _overrides[function](*args, **kwargs)
        return (run_native if engine is native else op.kind)(op, engine, args, kwargs)

    return wrapper


def wrap_method(name: str, target: Any, reflected: bool = False) -> Callable[..., Any]:
    """An override of `torch.Tensor.<name>` or of `torch.<name>` replaces the method."""
    op = make_op(name, target)
    method, function = getattr(torch.Tensor, name, None), vars(torch).get(name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if reflected:
            args = (args[1], args[0])
        if _overrides:
            for key in (method, function):
                if callable(key) and key in _overrides:
                    return _overrides[key](*args, **kwargs)
        engine = current()
        return (run_native if engine is native else op.kind)(op, engine, args, kwargs)

    return wrapper


def torch_function(cls: type, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if func is torch.Tensor.where:
        func, args = torch.where, where_arguments(*args, **kwargs)
        kwargs = {}
    engine = current()
    op = _cached_op_for(func) if engine is native else op_for(func)
    if _overrides:
        is_method = func is getattr(torch.Tensor, op.name, None)
        for key in (func, getattr(torch, op.name, None) if is_method else None):
            if callable(key) and key in _overrides:
                return _overrides[key](*args, **kwargs)
    return (run_native if engine is native else op.kind)(op, engine, args, kwargs)


def where_arguments(input: Any, condition: Any, other: Any) -> Args:
    """The method `where` has its arguments in another order than the function."""
    return condition, input, other
