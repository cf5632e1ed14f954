"""Drives torch's own operator samples through trees, and compares with the per-leaf loop.

Run all of them with `python -m tests.operator_samples`.
"""

import argparse
import collections
import itertools
import operator
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves

import treetensor_cy as ttorch
from treetensor_cy._ops.reduce import WHOLE

DTYPES = (torch.float32, torch.int64, torch.bool)
KEYS = "abcde"
UNINITIALISED = ("empty", "new_empty", "resize_")
# Their samples fit only the wrapper that torch's tests call.
REORDERED = ("einsum", "nn.functional.embedding", "special.polygamma")
# Per-leaf answers that a tree combines into one.
COMBINED = {"equal": all, "allclose": all, "numel": sum}
# What is not mirrored, and why. docs/api.md gives the same list.
NOT_MIRRORED = {
    "jiterator_": "CUDA only, and a factory of functions",
    "masked.": "torch.masked is outside the mirrored modules",
    "signal.": "takes no tensor",
    "sparse.": "torch.sparse is outside the mirrored modules",
    "torch.ops.": "a private operator",
    "__rdiv__": "Python 2's name; `x / tree` calls __rtruediv__",
    "_": "private",
}


def is_mirrored(op):
    is_operator = op.name.startswith("__") and op.name not in NOT_MIRRORED
    return is_operator or not op.name.startswith(tuple(NOT_MIRRORED))


def lookup(root, name):
    try:
        found = operator.attrgetter(name)(root)
    except AttributeError:
        return None
    return found if callable(found) and not isinstance(found, type) else None


def method(name):
    def call(first, *args, **kwargs):
        member = getattr(first, name)
        return member(*args, **kwargs) if callable(member) else member

    return call


def forms(op):
    """Each way to call the operator: on trees, and on one leaf."""

    function = lookup(torch, op.name)
    if function:
        yield "ttorch.f", lookup(ttorch, op.name), function
        yield "torch.f", function, function
    if op.name in REORDERED:
        yield "torch.f", op.op, op.op
    for form, name in (("method", op.name), ("in place", op.name + "_")):
        if hasattr(torch.Tensor, name):
            yield form, method(name), method(name)


def sample_groups(op, dtype, limit, device="cpu"):
    """One sample per leaf, with its own values wherever the generator keeps all else equal."""
    with_grad = dtype.is_floating_point and op.supports_autograd
    draws = [op.sample_inputs(device, dtype, with_grad, set_seed=False) for _ in KEYS]
    for samples in itertools.islice(zip(*draws), limit):
        flat = [tree_flatten((s.input, tuple(s.args), s.kwargs)) for s in samples]
        forms = [[x.shape if torch.is_tensor(x) else x for x in values] for values, _ in flat]
        yield [mine if repr(form) == repr(forms[0]) else flat[0] for mine, form in zip(flat, forms)]


def fresh(value, with_grad):
    if not torch.is_tensor(value):
        return value
    copy = value.detach().clone()
    if value.layout == torch.strided and value.numel():
        storage = value.untyped_storage().clone()
        copy = value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())
    return copy.requires_grad_(with_grad and value.requires_grad)


def attempt(work):
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(0)
    try:
        return work(), None
    except Exception as error:
        return None, error


def leaf_of(result, key):
    if isinstance(result, (ttorch.Tensor, ttorch.Size, ttorch.Object)):
        return result[key]
    return [leaf_of(part, key) for part in result]


def gradients(outputs, inputs):
    outputs = [x for x in tree_leaves(outputs) if torch.is_tensor(x) and x.requires_grad]
    inputs = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    if not outputs or not inputs:
        return None
    total = sum(x.to_dense().abs().sum() for x in outputs)
    return attempt(lambda: torch.autograd.grad(total, inputs, allow_unused=True))[0]


def assert_matches(actual, expected, values_matter):
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected)
    for left, right in zip(actual, expected):
        if not torch.is_tensor(right):
            assert left == right or right != right
            continue
        assert (left.shape, left.dtype, left.requires_grad) == (
            right.shape,
            right.dtype,
            right.requires_grad,
        )
        if right.layout == torch.strided:
            assert left.stride() == right.stride()
        if values_matter and attempt(lambda pair=(left, right): torch.equal(*pair))[0] is not True:
            torch.testing.assert_close(left, right, equal_nan=True)


def check(op, on_trees, on_leaf, group, with_grad):
    """Returns "equal", "both raise" or None for nothing to compare; raises on a mismatch."""
    spec = group[0][1]
    mine, theirs = (
        [[fresh(v, with_grad) for v in values] for values, _ in group] for _ in range(2)
    )
    if not any(map(torch.is_tensor, mine[0])):
        return None
    trees = [
        ttorch.Tensor(dict(zip(KEYS, row))) if torch.is_tensor(row[0]) else row[0]
        for row in zip(*mine)
    ]

    def call(function, values, **extra):
        first, args, kwargs = spec.unflatten(values)
        return function(first, *args, **kwargs, **extra)

    extra = {"reduce": False} if op.name in (*WHOLE, "masked_select") else {}
    if on_trees is lookup(torch, op.name):  # torch's own functions take no such keyword
        if extra and op.name != "norm":
            return None
        extra = {}
    expected, their_error = attempt(lambda: [call(on_leaf, values) for values in theirs])
    actual, my_error = attempt(lambda: call(on_trees, trees, **extra))
    if their_error is not None:
        assert my_error is not None, f"only the loop raises: {their_error}"
        return "both raise"
    if my_error is not None:
        raise my_error
    if op.name in COMBINED:
        assert actual == COMBINED[op.name](expected)
        return "equal"
    values_matter = not op.name.startswith(UNINITIALISED)
    for key, one, inputs, their_inputs in zip(KEYS, expected, mine, theirs):
        assert_matches(leaf_of(actual, key), one, values_matter)
        assert_matches(inputs, their_inputs, values_matter)
        if with_grad and values_matter:
            assert_matches(
                gradients(leaf_of(actual, key), inputs), gradients(one, their_inputs), True
            )
    return "equal"


def compare(op, limit=None, device="cpu"):
    """Counts by outcome, and a description of each mismatch."""
    counts, mismatches = collections.Counter(), []
    for dtype in (dtype for dtype in DTYPES if dtype in op.supported_dtypes(device)):
        torch.manual_seed(0)
        for number, group in enumerate(list(sample_groups(op, dtype, limit, device))):
            counts["samples"] += 1
            differentiable = any(torch.is_tensor(v) and v.requires_grad for v in group[0][0])
            for (form, *calls), with_grad in itertools.product(forms(op), {False, differentiable}):
                try:
                    counts[check(op, *calls, group, with_grad)] += 1
                except Exception as error:
                    where = f"{op.full_name} as {form}, {dtype}, sample {number}"
                    mismatches.append(f"{where}: {type(error).__name__}: {error!s:.160}")
    return counts, mismatches


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of operators; all by default")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    totals, skipped = collections.Counter(), []
    for op in op_db:
        if options.names and op.name not in options.names:
            continue
        counts, mismatches = collections.Counter(), []
        if is_mirrored(op):
            counts, mismatches = compare(op, device=options.device)
        if counts["equal"]:
            totals.update(counts, operators=1)
        else:
            skipped.append(op.full_name)
        totals["mismatches"] += len(mismatches)
        for line in mismatches[:2]:
            print(line.replace("\n", " "), flush=True)
    print("Nothing to compare:", *skipped)
    print(*(f"{name}: {count:,}" for name, count in totals.items() if name), sep="; ")
    return bool(totals["mismatches"])


if __name__ == "__main__":
    sys.exit(main())
