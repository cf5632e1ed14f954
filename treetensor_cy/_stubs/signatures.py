"""torch's own signatures: from its stubs, its Python functions, or its operators' schemas."""

from __future__ import annotations

import ast
import functools
import inspect
import keyword
import re
import typing
from inspect import Parameter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx.operator_schemas import get_signature_for_torch_op

_STUBS = ("_C/_VariableFunctions.pyi", "_C/_nn.pyi")
# An operator's schema calls these integers.
_ENUMS = ("dtype", "layout", "memory_format")
# The types that a stub keeps. Wherever a tensor may stand, so may a tree, a dict or an array.
_KEPT = {
    **{name: f"_{name}" for name in ("int", "float", "bool", "str", "dtype")},
    "SymInt": "_int",
    "None": "None",
    "size": "_Ints",
    "symsize": "_Ints",
    "Sequence[int]": "_Ints",
    "Sequence[int/SymInt]": "_Ints",
    "DeviceLikeType": "_Device",
}


class Argument(NamedTuple):
    name: str
    kind: Any  # one of `inspect.Parameter`'s
    annotation: str
    has_default: bool


class Signature(NamedTuple):
    arguments: tuple[Argument, ...]
    returns: str  # as torch writes it; empty if it does not
    begins_with_tensor: bool


ANYTHING = Signature(
    (
        Argument("args", Parameter.VAR_POSITIONAL, "Any", False),
        Argument("kwargs", Parameter.VAR_KEYWORD, "Any", False),
    ),
    "",
    False,
)


def _simplified(annotation: str) -> str:
    text = re.sub(r"\b_(?=[a-z])|torch\.|builtins\.|'", "", annotation)
    options = re.sub(r"(?<=\[int) \| (?=SymInt\])", "/", text).split(" | ")
    # At run time torch's `BroadcastingList` is None.
    if options == ["None"] or not all(option in _KEPT for option in options):
        return "Any"
    return " | ".join(dict.fromkeys(_KEPT[option] for option in options))


def _signature(parameters: list[tuple[str, Any, str, bool]], returns: str) -> Signature:
    arguments = tuple(
        Argument(name + "_" * keyword.iskeyword(name), kind, _simplified(annotation), has_default)
        for name, kind, annotation, has_default in parameters
    )
    name, _, annotation, _ = parameters[0] if parameters else ("", None, "", False)
    is_tensor = annotation.replace("torch.", "").strip("'") == "Tensor" or (name, annotation) == (
        "input",
        "",
    )
    return Signature(arguments, returns.replace("torch.Tensor", "Tensor").strip("'"), is_tensor)


def _from_node(node: ast.FunctionDef) -> Signature:
    def text(annotation: Any) -> str:
        return "" if annotation is None else ast.unparse(annotation)

    given, positional = node.args, [*node.args.posonlyargs, *node.args.args]
    required = len(positional) - len(given.defaults)
    found: list[Any] = [
        (x, Parameter.POSITIONAL_OR_KEYWORD, at >= required) for at, x in enumerate(positional)
    ]
    found += [(given.vararg, Parameter.VAR_POSITIONAL, False)]
    found += [
        (x, Parameter.KEYWORD_ONLY, d is not None)
        for x, d in zip(given.kwonlyargs, given.kw_defaults)
    ]
    found += [(given.kwarg, Parameter.VAR_KEYWORD, False)]
    parameters = [(x.arg, kind, text(x.annotation), default) for x, kind, default in found if x]
    return _signature(parameters, text(node.returns))


def _from_runtime(signature: inspect.Signature) -> Signature:
    def text(annotation: Any) -> str:
        if annotation is Parameter.empty:
            return ""
        if typing.get_origin(annotation) is typing.Union:  # whose spelling varies with Python
            return " | ".join(map(text, typing.get_args(annotation)))
        if annotation is type(None):
            return "None"
        return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)

    def type_of(parameter: Parameter) -> str:
        is_code = parameter.name in _ENUMS and re.match(r"int\b", text(parameter.annotation))
        return "" if is_code else text(parameter.annotation)

    parameters = [
        (x.name, x.kind, type_of(x), x.default is not Parameter.empty)
        for x in signature.parameters.values()
    ]
    return _signature(parameters, text(signature.return_annotation))


@functools.cache
def _declared(stub: str, cls: str | None = None) -> dict[str, list[Signature]]:
    body = ast.parse((Path(torch.__file__).parent / stub).read_text()).body
    if cls is not None:
        body = next(x.body for x in body if isinstance(x, ast.ClassDef) and x.name == cls)
    found: dict[str, list[Signature]] = {}
    for node in body:
        if isinstance(node, ast.FunctionDef):
            found.setdefault(node.name, []).append(_from_node(node))
    return found


def of_function(function: Any) -> list[Signature]:
    if inspect.isfunction(function):
        return [_from_runtime(inspect.signature(function))]
    for stub in _STUBS:
        if function.__name__ in _declared(stub):
            return _declared(stub)[function.__name__]
    packet = getattr(torch.ops.aten, function.__name__, None)
    schemas: Any = get_signature_for_torch_op(packet) if packet else None
    out = Argument("out", Parameter.KEYWORD_ONLY, "Any", True)
    signatures = [_from_runtime(schema) for schema in schemas or ()]
    # Python has one `out=` where a schema has a required keyword for each output.
    return [
        x._replace(arguments=(*x.arguments, out))
        for x in signatures
        if all(a.has_default or a.kind != Parameter.KEYWORD_ONLY for a in x.arguments)
    ] or [ANYTHING]


def of_method(name: str) -> list[Signature]:
    """Without `self`."""
    method = getattr(torch.Tensor, name, None)
    if inspect.isfunction(method):
        found = [_from_runtime(inspect.signature(method))]
    else:
        found = _declared("_C/__init__.pyi", "TensorBase").get(name, [])
    found = [x for x in found if x.arguments and x.arguments[0].kind != Parameter.VAR_POSITIONAL]
    return [x._replace(arguments=x.arguments[1:]) for x in found] or [ANYTHING]


def fields_of(returns: str) -> list[str]:
    """Of one of `torch.return_types`."""
    result = getattr(torch.return_types, returns.rpartition(".")[2], None)
    return list(getattr(result, "__match_args__", ()))
