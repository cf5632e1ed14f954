"""Proves the table: over torch's operator samples, a Column stays with its rows or the call raises.

The judge knows nothing of the table. A result is right if each element came from the row that its
Column names, or if the Column is unchanged and the call commutes with a swap of two rows.

Run all of them with `python -m tests.row_samples`.
"""

import collections
import contextlib
import itertools
import logging
import sys
import warnings

import numpy as np
import torch

import treetensor_cy as ttorch
import treetensor_cy.numpy as tnp

from .helpers import PATHS, on_path
from .operator_samples import UNINITIALISED, attempt, is_mirrored, lookup, method, op_db

# Their values are drawn anew for each position, so only the Column and the shape can be checked.
RANDOM = (
    *UNINITIALISED,
    "linalg.pinv.singular",  # not random, but rounding decides it
    *"bernoulli cauchy exponential geometric log_normal multinomial normal rand uniform".split(),
    *(f"nn.functional.{name}" for name in "dropout alpha feature rrelu scaled fractional".split()),
)


class Refused(Exception):
    pass


def forms(op):
    """Each way to call the operator on a tree: a name, and `call(tree, *args, **kwargs)`."""

    def into(tree, *args, **kwargs):
        blank = function(tree["x"], *[x["x"] if is_tree(x) else x for x in args], **kwargs)
        outs = [{"x": x.clone(), "n": tree["n"].copy()} for x in as_list(blank)]
        outs = [ttorch.Tensor(out) for out in outs]
        return function(tree, *args, **kwargs, out=outs[0] if len(outs) == 1 else tuple(outs))

    function = lookup(torch, op.name)
    if function:
        yield "function", function
    if function and op.supports_out:
        yield "out=", into
    for form, name in (("method", op.name), ("in place", op.name + "_")):
        if hasattr(torch.Tensor, name):
            yield form, method(name)


def numpy_forms(op):
    name = {"cat": "concatenate", "permute": "transpose", "movedim": "moveaxis"}.get(
        op.name, op.name
    )
    if callable(getattr(np, name, None)) and not isinstance(getattr(np, name), type):
        yield "numpy function", getattr(np, name)
    if callable(getattr(np.ndarray, name, None)):
        yield "numpy method", lambda tree, *args, **kw: getattr(tree, name)(*args, **kw)


def is_tree(value):
    return isinstance(value, (ttorch.Tensor, tnp.ndarray))


def as_list(result):
    return list(result) if isinstance(result, (tuple, list)) else [result]


class Trial:
    """One sample in one form. `paired` are the arguments that are trees beside the first."""

    def __init__(self, call, values, kwargs, rank, paired, is_numpy):
        self.call, self.values, self.kwargs = call, values, kwargs
        self.rank, self.paired, self.is_numpy = rank, paired, is_numpy
        self.rows = values[0].shape[:rank]
        self.names = np.arange(self.rows.numel()).reshape(self.rows)

    def run(self, values):
        """`(data, names)` for each output."""

        def wrap(number, value):
            if torch.is_tensor(value):
                value = value.clone().numpy() if self.is_numpy else value.clone()
            if number not in (0, *self.paired):
                return value
            names = ttorch.Column(self.names.astype(object))
            return (tnp.ndarray if self.is_numpy else ttorch.Tensor)({"x": value, "n": names})

        args = [wrap(number, value) for number, value in enumerate(values)]
        kwargs = self.kwargs
        if self.is_numpy:
            kwargs = {{"dim": "axis"}.get(k, k): wrap(-1, v) for k, v in kwargs.items()}
        result, error = attempt(lambda: self.call(*args, **kwargs))
        if error is not None and "Column" in str(error):
            before = values[0].nan_to_num()
            assert torch.as_tensor(args[0]["x"]).nan_to_num().equal(before), "refused, but wrote"
            raise Refused
        trees = [tree for tree in as_list(result) if is_tree(tree)]
        if error is None and torch.as_tensor(args[0]["x"]).shape == values[0].shape:
            is_written = (
                not torch.as_tensor(args[0]["x"]).nan_to_num().equal(values[0].nan_to_num())
            )
            trees += [args[0]] if is_written and not any(t is args[0] for t in trees) else []
        return [
            (torch.as_tensor(np.array(t["x"])) if self.is_numpy else t["x"], _names(t["n"]))
            for t in trees
            if t["x"] is not None
        ]

    def moves_whole_rows(self):
        """With a different value in each element, twice, so that no order passes by luck."""
        x = self.values[0]
        for seed in (1, 2):
            order = torch.randperm(x.numel(), generator=torch.Generator().manual_seed(seed))
            owners = order.argsort() // max(1, x[(0,) * self.rank].numel())
            outputs = self.run([order.view(x.shape).to(x.dtype), *self.values[1:]])
            for data, names in outputs:
                if data.is_complex() or data.shape[: names.ndim] != names.shape:
                    return False
                known = torch.isin(data, order)
                named = torch.from_numpy(names).view(names.shape + (1,) * (data.ndim - names.ndim))
                if not known.all() or not (owners[data.long()] == named).all():
                    return False
        return bool(outputs)

    def commutes(self, outputs, dim):
        """An operand that has the rows' dimension may be swapped with them, or not."""
        swap = torch.tensor([1, 0, *range(2, self.rows[dim])])
        ndim = self.values[0].ndim

        def swapped(value, at):
            return value.index_select(at, swap)

        def place_in(value):
            places = [dim + value.ndim - ndim, dim] if torch.is_tensor(value) else []
            return [at for at in places if 0 <= at < value.ndim and value.shape[at] == len(swap)]

        others = [*self.values[1:], *self.kwargs.values()]
        given = self.kwargs
        for choice in itertools.product(*[[*place_in(value), None] for value in others]):
            moved = [x if at is None else swapped(x, at) for x, at in zip(others, choice)]
            count = len(self.values) - 1
            self.kwargs = dict(zip(given, moved[count:]))
            after = self.run([swapped(self.values[0], dim), *moved[:count]])
            self.kwargs = given
            pairs = zip(after, outputs)
            if after and all(_close(a, swapped(b.to_dense(), dim)) for (a, _), (b, _) in pairs):
                return True
        return False

    def judge(self, is_random):
        """ "kept", "moved", "refused" or None if torch has no result; raises if it is wrong."""
        try:
            outputs = self.run(self.values)
        except Refused:
            return "refused"
        if not outputs:
            return None
        is_unchanged = all(
            np.array_equal(names, self.names) and data.shape[: self.rank] == self.rows
            for data, names in outputs
        )
        dims = [dim for dim in range(self.rank) if self.rows[dim] > 1]
        if is_unchanged and (is_random or all(self.commutes(outputs, dim) for dim in dims)):
            return "kept"
        assert self.moves_whole_rows(), "the Column is not with its rows"
        return "moved"


def _names(column):
    return (
        np.array(column.tolist() if isinstance(column, ttorch.Column) else column)
        .reshape(getattr(column, "shape", ()))
        .astype(np.int64)
    )


def _close(left, right):
    left = left.to_dense()
    if left.shape != right.shape or not (left.is_floating_point() or left.is_complex()):
        return left.equal(right)
    return torch.allclose(left, right, rtol=1e-3, atol=1e-3, equal_nan=True)


def samples(op, limit):
    dtypes = [
        d for d in (torch.float32, torch.int64, torch.complex64) if d in op.supported_dtypes("cpu")
    ]
    torch.manual_seed(0)
    found = op.sample_inputs("cpu", dtypes[0], set_seed=False) if dtypes else ()
    usable = (s for s in found if torch.is_tensor(s.input) and s.input.layout == torch.strided)
    return itertools.islice((s for s in usable if s.input.ndim and s.input.numel()), limit)


def compiled(call):
    def run(*args, **kwargs):
        torch.compiler.reset()
        return torch.compile(call, backend="eager")(*args, **kwargs)

    return run


def prove(op, limit=None, compiles=0):
    """Counts by outcome, and a description of each fault. The first samples are also compiled."""
    counts, faults = collections.Counter(), []
    for number, sample in enumerate(list(samples(op, limit))):
        values = [sample.input, *sample.args]
        alike = [
            i for i, x in enumerate(values) if i and getattr(x, "shape", None) == values[0].shape
        ]
        ways = [(*form, path, False) for form in forms(op) for path in PATHS]
        ways += [(*form, "fast", True) for form in numpy_forms(op)]
        if number < compiles:
            ways += [("compiled", compiled(f), "fast", False) for _, f in list(forms(op))[-1:]]
        ranks = range(1, min(2, values[0].ndim) + 1)
        for (form, call, path, is_numpy), rank, paired in itertools.product(
            ways, ranks, [[], alike][: 1 + bool(alike)]
        ):
            if form == "compiled" and (rank > 1 or paired):
                continue
            trial = Trial(call, values, sample.kwargs, rank, paired, is_numpy)
            try:
                with on_path(path), contextlib.suppress(Refused):
                    counts[trial.judge(op.full_name.startswith(RANDOM))] += 1
            except Exception as error:
                where = f"{op.full_name} as {form}, {path}, rank {rank}, sample {number}"
                faults.append(f"{where}: {type(error).__name__}: {error!s:.160}")
    return counts, faults


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    calls, operators, refusing = collections.Counter(), collections.Counter(), []
    for op in filter(is_mirrored, op_db):
        if sys.argv[1:] and op.name not in sys.argv[1:]:
            continue
        counts, faults = prove(op, limit=40, compiles=1)
        calls.update(counts, faults=len(faults))
        works = counts["kept"] + counts["moved"] > 0
        operators["work" if works else "refuse" if counts["refused"] else "give no tree"] += 1
        refusing += [op.full_name] if counts["refused"] and not works else []
        for line in faults[:2]:
            print(line.replace("\n", " "), flush=True)
    print("Refuse a Column:", *refusing)
    print("Operators that", *(f"{name}: {count};" for name, count in operators.items()))
    print("Calls", *(f"{name}: {count:,};" for name, count in calls.items() if name))
    return bool(calls["faults"])


if __name__ == "__main__":
    sys.exit(main())
