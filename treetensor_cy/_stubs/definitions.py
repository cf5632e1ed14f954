"""An operation's `def` lines: torch's parameters, with what the table says that it gives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from inspect import Parameter

from .._table.declarations import TABLE, declaration_of
from .._table.operation import Action
from .._table.rules import Mixes
from .signatures import Argument, Signature, fields_of

_OWN_KEYWORDS = {"floats_only": "_bool", "ragged": "_Keys"}
_RESULTS = {
    Action.EQUAL: "_bool",
    Action.CLOSE: "_bool",
    Action.COUNT: "_int",
    Action.PERFORM: "None",
    Action.BACKWARD: "None",
    Action.AGREE: "Any",
}
_IN_PLACE = (Action.UPDATE, Action.COPY, Action.REDESCRIBE)


def result_of(name: str, returns: str, tree: str) -> str:
    """`tree` is the type of a result like the operand: `Self`, or a type variable."""
    action = declaration_of(name).action
    if action in _RESULTS:
        return _RESULTS[action]
    if action == Action.DESCRIBE:
        return (
            "_Size"
            if name == "shape"
            else "_Object"
            if tree == "Self" and name != "size"
            else "Any"
        )
    if action == Action.SPLIT:
        return f"tuple[{tree}, ...]"
    if "return_types" in returns:
        is_pair = fields_of(returns) == ["values", "indices"]
        return f"_ValuesIndices[{tree}]" if is_pair else "Any"
    if returns.lower().startswith("tuple[tensor"):
        return f"tuple[{tree}, ...]"
    is_known = name in TABLE and not isinstance(TABLE[name].rows, Mixes)
    return (
        tree
        if returns in ("Tensor", "Self") or action in _IN_PLACE or (not returns and is_known)
        else "Any"
    )


def _keyword(name: str, annotation: str, has_default: bool = True) -> Argument:
    return Argument(name, Parameter.KEYWORD_ONLY, annotation, has_default)


def _with(arguments: Sequence[Argument], *keywords: Argument) -> list[Argument]:
    return sorted([*arguments, *keywords], key=lambda x: x.kind == Parameter.VAR_KEYWORD)


def _reductions(
    name: str, arguments: list[Argument], result: str
) -> Iterator[tuple[list[Argument], str]]:
    """With no `dim`, and unless `reduce` says otherwise, these give one tensor for a tree."""
    names = [argument.name for argument in arguments]
    if name in ("max", "min") and "other" in names:
        other = "_TorchTensor | _Tree | _Dict"  # and no number, which is a dim
        yield [x._replace(annotation=other) if x.name == "other" else x for x in arguments], result
        return
    at = names.index("dim") if "dim" in names else None
    if at is None or arguments[at].has_default:
        later = [] if at is None else arguments[at + 1 :]
        whole = arguments[:at] + [x._replace(kind=Parameter.KEYWORD_ONLY) for x in later]
        is_whole = name not in ("norm", "dist")
        yield _with(whole, _keyword("reduce", "Literal[True]", is_whole)), "_TorchTensor"
        yield _with(whole, _keyword("reduce", "Literal[False]", not is_whole)), result
    if at is not None:
        yield arguments, result


def _line(name: str, arguments: Sequence[Argument], result: str) -> str:
    parts, is_keyword_only = [], False
    for argument in arguments:
        if argument.kind == Parameter.KEYWORD_ONLY and not is_keyword_only:
            parts.append("*")
        is_keyword_only |= argument.kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_POSITIONAL)
        stars = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}.get(argument.kind, "")
        annotation = "" if argument.annotation == "Any" else f": {argument.annotation}"
        parts.append(f"{stars}{argument.name}{annotation}{'=...' * argument.has_default}")
    return f"def {name}({', '.join(parts)}) -> {result}: ..."


def _overloads(name: str, title: str, forms: list[tuple[list[Argument], str]]) -> list[str]:
    declaration, lines = declaration_of(name), []
    own = [_keyword(k, _OWN_KEYWORDS[k]) for k in _OWN_KEYWORDS if k in declaration.own_keywords]
    for arguments, result in forms:
        is_reduction = "reduce" in declaration.own_keywords
        for each in _reductions(name, arguments, result) if is_reduction else [(arguments, result)]:
            lines.append(_line(title, _with(each[0], *own), each[1]))
    lines = list(dict.fromkeys(lines))
    return lines if len(lines) == 1 else [part for line in lines for part in ("@overload", line)]


def method_lines(name: str, signatures: list[Signature]) -> list[str]:
    this = Argument("self", Parameter.POSITIONAL_OR_KEYWORD, "Any", False)
    forms = [([this, *x.arguments], result_of(name, x.returns, "Self")) for x in signatures]
    return _overloads(name, name, forms)


def function_lines(name: str, title: str, signatures: list[Signature]) -> list[str]:
    """One generic signature serves tensors and trees. A dict leaves `_X` to its default."""
    action, forms = declaration_of(name).action, []
    if action == Action.CREATE:
        tree = Argument("tree", Parameter.POSITIONAL_OR_KEYWORD, "_Dict | _Size | _Object", False)
        rest = Argument("args", Parameter.VAR_POSITIONAL, "Any", False)
        forms.append(
            ([tree, rest, rest._replace(name="kwargs", kind=Parameter.VAR_KEYWORD)], "_Tree")
        )
    for signature in signatures:
        arguments = list(signature.arguments)
        names = [argument.name for argument in arguments]
        lead = names.index("input") if name == "where" and "input" in names else 0
        if action == Action.JOIN:
            arguments[0] = arguments[0]._replace(annotation="Sequence[_X | _Dict]")
        elif signature.begins_with_tensor and (name != "where" or lead):
            arguments[lead] = arguments[lead]._replace(annotation="_X | _Dict")
        else:
            is_factory = action == Action.CREATE and signature.returns == "Tensor"
            forms.append((arguments, "_TorchTensor" if is_factory else "Any"))
            continue
        forms.append((arguments, result_of(name, signature.returns, "_X")))
    return _overloads(name, title, forms)
