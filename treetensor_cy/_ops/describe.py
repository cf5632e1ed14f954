"""The procedures that give Python values, or nothing."""

from __future__ import annotations

from typing import Any

import torch

from .._leaves.column import Column
from .._table.rules import Rule
from .._walk.call import Call
from .procedure import Procedure, without


def _data_results(call: Call) -> list[Any]:
    labels = set(call.labels)
    return [result for position, result in enumerate(call.results) if position not in labels]


class Describe(Procedure):
    """A tree of answers. A Column gives its shape or its list, and None for anything else."""

    builds_tree = False

    def checks_labels(self, rule: Rule) -> bool:
        return False

    def finish(self, call: Call) -> Any:
        name, library = call.op.title, call.op.library
        for position in call.labels:
            label = call.results[position]
            if isinstance(label, Column):
                answer = label.shape if name == "shape" else None
                call.results[position] = label.tolist() if name == "tolist" else answer
        if name == "shape" and library.is_numpy:
            call.results[:] = [torch.Size(x) if type(x) is tuple else x for x in call.results]
        return call.build(library.sizes if name == "shape" else library.values)


class Agree(Describe):
    """`dtype` and `device`: the one value where the leaves agree."""

    def finish(self, call: Call) -> Any:
        values = _data_results(call)
        if values and all(value == values[0] for value in values):
            return values[0]
        return super().finish(call)


class Count(Describe):
    def finish(self, call: Call) -> int:
        return sum(_data_results(call))


class Perform(Describe):
    def finish(self, call: Call) -> None:
        return None


class Backward(Perform):
    """One pass for all leaves, which may share parts of their graphs."""

    checks_pending = True

    def prepare(self, call: Call) -> None:
        super().prepare(call)
        args, kwargs = call.given()
        roots, gradients = [], []
        for position in call.pending_positions():
            (leaf, *rest), named = call.arguments(position)
            gradient = rest[0] if rest else named.get("gradient")
            roots.append(getattr(leaf, "concat", leaf))
            gradients.append(getattr(gradient, "concat", gradient))
            call.set_result(position, None)
        options = {**dict(zip(("retain_graph", "create_graph", "inputs"), args[2:])), **kwargs}
        if any(options.get("inputs") is tree for tree in call.operands):
            number = [tree is options["inputs"] for tree in call.operands].index(True)
            options["inputs"] = [x for x in call.leaves[number] if isinstance(x, torch.Tensor)]
        torch.autograd.backward(roots, gradients, **without(options, "gradient"))
