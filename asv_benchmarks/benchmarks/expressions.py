"""Workloads that are one line of torch code, which runs on trees as it does on each leaf.

The hand-written side is generated from that line: as a recursion over the dicts, and for a small
tree also spelt out leaf by leaf, with no loop at all.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F

import treetensor_cy.numpy as tnp

from . import by_hand
from .case import OURS, Case

MAX_SPELT_OUT_LEAVES = 16
RECURSIONS = {
    "tree": """
    def loop({trees}):
        return {{
            k: loop({children}) if isinstance(v, dict) else {code} for k, v in {first}.items()
        }}
    """,
    "write": """
    def loop({trees}):
        for k, v in {first}.items():
            if isinstance(v, dict):
                loop({children})
            else:
                {code}
        return {first}
    """,
    "trees": """
    def loop({trees}):
        parts = [loop({children}) if isinstance(v, dict) else {code} for k, v in {first}.items()]
        return [dict(zip({first}, piece)) for piece in zip(*parts)]
    """,
}


@dataclasses.dataclass
class Expression:
    """`code` may use the names in `Operands`, and `t` for the library's own `torch`.

    loops:  the code for one leaf, in each form that an expert might choose; by default `code`.
    names:  the same work on a list of strings, `names`.
    gives:  a "tree", several "trees", or nothing because it is a "write".
    before: a statement that each call starts with.
    other:  given the plain `Operands`, a hand-written call that is no loop.
    """

    code: str
    loops: tuple[str, ...] = ()
    names: str = "list(names)"
    gives: str = "tree"
    before: str = "pass"
    other: Callable | None = None

    def on(self, group, title, make, *rows):
        return Case(group, title, lambda lib: self.calls(lib, Operands(make, rows)))

    def calls(self, lib, operands):
        if lib.has_trees:
            return self.on_trees(lib, operands)
        forms = self.loops or (self.code,)
        if lib.name == "optree":
            return self.with_optree(lib, operands, forms[0])
        calls = [call for form in forms for call in self.by_hand(operands, form)]
        other = self.other and self.other(operands)
        return [*calls, other] if other else calls

    def on_trees(self, lib, operands):
        scope = {**operands.values(self.code, self.before), "t": lib.torch}
        for name in set(scope) & set(Operands.TREES):
            rows = operands.rows if name in ("x", "y") else ()
            scope[name] = lib.tree(operands.with_names(name), *rows)
        for name in set(scope) & {"a", "b"}:
            scope[name] = tnp.ndarray(scope[name]) if lib.name == OURS else None
        if self.gives == "write":
            body = [self.code, f"result = {self.code[0]}"]
        else:
            reading = (
                "for tree in result: tree.leaves()" if self.gives == "trees" else "result.leaves()"
            )
            body = [f"result = {self.code}", reading if lib.name == OURS else "pass"]
        return define([self.before, *body], scope)

    def with_optree(self, lib, operands, form):
        trees = ", ".join(trees_in(form))
        if self.gives != "tree" or operands.names is not None:
            return None
        scope = {**operands.values(form, self.before), "tree_map": lib.optree.tree_map}
        return define([self.before, f"result = tree_map(lambda {trees}: {form}, {trees})"], scope)

    def by_hand(self, operands, form):
        scope, trees = operands.values(form, self.before, self.names), trees_in(form)
        after = []
        if operands.names is not None and self.gives == "trees":
            after = [f"for piece, part in zip(result, {self.names}): piece['name'] = part"]
        elif operands.names is not None:
            after = [self.names if self.gives == "write" else f"result['name'] = {self.names}"]
        children = {name: "v" if name == trees[0] else f"{name}[k]" for name in trees}
        recursion = RECURSIONS[self.gives].format(
            trees=", ".join(trees),
            first=trees[0],
            children=", ".join(children.values()),
            code=substitute(form, children),
        )
        exec(f"if True:{recursion}", scope)
        bodies = [[f"result = loop({', '.join(trees)})"]]
        if len(by_hand.flatten(scope[trees[0]])) <= MAX_SPELT_OUT_LEAVES:
            bodies.append(self.spelt_out(scope[trees[0]], trees, form))
        return [define([self.before, *body, *after], scope) for body in bodies]

    def spelt_out(self, tree, trees, form):
        lines = []

        def literal(node, path):
            if isinstance(node, dict):
                items = (f"{k!r}: {literal(v, f'{path}[{k!r}]')}" for k, v in node.items())
                return f"{{{', '.join(items)}}}"
            lines.append(substitute(form, {name: name + path for name in trees}))
            return lines[-1] if self.gives == "tree" else f"leaf{len(lines) - 1}"

        result = literal(tree, "")
        if self.gives == "trees":
            leaves = "".join(f"leaf{i}, " for i in range(len(lines)))
            result = f"[{result} for {leaves} in zip({', '.join(lines)})]"
        return [*lines, f"result = {trees[0]}"] if self.gives == "write" else [f"result = {result}"]


def words(*codes):
    return list(dict.fromkeys(re.findall(r"(?<![.\w'])[A-Za-z_]\w*", " ".join(codes))))


def trees_in(code):
    return [name for name in words(code) if name in Operands.TREES + Operands.PLAIN_TREES]


def substitute(code, replacements):
    return re.sub(r"(?<![.\w'])\w+", lambda word: replacements.get(word[0], word[0]), code)


def define(lines, scope):
    body = "".join(f"\n    {line}" for line in lines)
    exec(f"def call():\n    global chosen, numbers{body}\n    return result", scope)
    return scope.pop("call")


class Operands:
    """The values that an expression may name. Each is made when first asked for."""

    TREES = ("x", "y", "row", "some", "mean", "std")
    PLAIN_TREES = ("a", "b", "step", "p", "q", "arrays")  # dicts, or numpy trees, for every library

    def __init__(self, make, rows):
        self.make, self.rows, self.length = make, rows, rows[0] if rows else 16
        self.x = make(*rows)
        self.names = self.x.pop("name", None)

    def values(self, *codes):
        own = {name: getattr(self, name) for name in words(*codes) if hasattr(self, name)}
        return {**own, "torch": torch, "t": torch, "F": F, "np": np, "tnp": tnp}

    def with_names(self, name):
        if self.names is None or name not in ("x", "y", "row"):
            return getattr(self, name)
        return {**getattr(self, name), "name": self.names[0] if name == "row" else self.names}

    def _seeded(self, seed, *rows):
        torch.manual_seed(seed)
        return {key: value for key, value in self.make(*rows).items() if key != "name"}

    def _permutation(self):
        return np.random.default_rng(1).permutation(self.length)

    y = functools.cached_property(lambda self: self._seeded(1, *self.rows))
    row = functools.cached_property(lambda self: self._seeded(2, *self.rows[1:]))
    some = functools.cached_property(lambda self: self._seeded(3, len(self.order)))
    mean = functools.cached_property(lambda self: self._seeded(4))
    std = functools.cached_property(lambda self: by_hand.apply(torch.exp, self._seeded(5)))
    a = functools.cached_property(lambda self: by_hand.apply(torch.Tensor.numpy, self.x))
    b = functools.cached_property(lambda self: by_hand.apply(torch.Tensor.numpy, self.y))
    arrays = property(lambda self: self.a)
    p = property(lambda self: self.x)
    q = property(lambda self: self.y)
    step = property(lambda self: by_hand.apply(lambda leaf: leaf.numpy()[()], self._seeded(6)))
    order = property(lambda self: self._permutation()[: min(self.length // 3, 24)].tolist())
    index = property(lambda self: torch.tensor(self.order))
    array = property(lambda self: np.array(self.order))
    mask = property(lambda self: torch.tensor(self._permutation() % 3 == 0))
    half = property(lambda self: torch.tensor(0.5))
    cpu = property(lambda self: torch.device("cpu"))

    @property
    def masks(self):
        """A fresh mask for each call, so that the number of rows changes too."""
        draws = np.random.default_rng(3).random((2000, self.length))
        return itertools.cycle(torch.tensor(draws < 1 / 3).unbind())

    @property
    def samples(self):
        """Fresh random rows for each call, as a tensor and as an array."""
        arrays = np.random.default_rng(2).integers(self.length, size=(2000, 256))
        return itertools.cycle([(torch.tensor(numbers), numbers) for numbers in arrays])
