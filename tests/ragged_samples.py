"""torch's operator samples through ragged tensors: each call is right, or it raises.

With equal lengths a call must give what the dense call gives. With unequal ones it must give what
torch gives for each item alone, for all the elements as one item, or for the items' numbers.

Run all of them with `python -m tests.ragged_samples`.
"""

import collections
import itertools
import sys
import warnings

import torch

from treetensor_cy import NestedTensor

from .operator_samples import attempt, is_mirrored, lookup, method, op_db
from .row_samples import RANDOM, as_list, samples

# They say where memory is, which a ragged batch answers item by item.
ABOUT_MEMORY = ("item", "as_strided", "resize")


def forms(op):
    function = lookup(torch, op.name)
    if function:
        yield "function", function
    for form, name in (("method", op.name), ("in place", op.name + "_")):
        if hasattr(torch.Tensor, name):
            yield form, method(name)


def is_close(actual, expected):
    if not torch.is_tensor(expected):
        return actual == expected
    if expected.shape[:1] == (0,):  # a batch of no items has no lengths
        return len(actual) == 0
    if not torch.is_tensor(actual) or (actual.shape, actual.dtype) != (
        expected.shape,
        expected.dtype,
    ):
        return False
    options = {"rtol": 1e-3, "atol": 1e-3, "equal_nan": True}
    return torch.allclose(actual.to_dense(), expected.to_dense(), **options)


def all_close(actual, expected):
    return len(actual) == len(expected) and all(map(is_close, actual, expected))


class Trial:
    """The arguments numbered `ragged` are cut to `lengths` along dimension 1."""

    def __init__(self, call, sample, ragged, lengths):
        self.call, self.ragged, self.lengths = call, ragged, lengths
        self.values, self.names = (
            [sample.input, *sample.args, *sample.kwargs.values()],
            sample.kwargs,
        )

    def run(self, values):
        values = [x.clone() if hasattr(x, "clone") else x for x in values]
        count = len(values) - len(self.names)
        named = dict(zip(self.names, values[count:]))
        result, error = attempt(lambda: self.call(*values[:count], **named))
        return None if error else as_list(result)

    def items(self, value):
        return [item[:length] for item, length in zip(value, self.lengths)]

    def with_ragged(self, change):
        return [change(x) if k in self.ragged else x for k, x in enumerate(self.values)]

    def item_by_item(self, outputs):
        """A dense operand may be the same for all items, or have the batch's dimensions."""
        batch = self.values[0]

        def ways(k, x):
            if k in self.ragged:
                return [lambda i: x[i : i + 1, : self.lengths[i]]]
            found = [lambda i: x]
            if torch.is_tensor(x) and x.ndim == batch.ndim and len(x) == len(batch):
                found += [lambda i: x[i : i + 1], lambda i: x[i : i + 1, : self.lengths[i]]]
            if torch.is_tensor(x) and x.ndim >= batch.ndim - 1:
                at = (slice(None),) * (x.ndim - batch.ndim + 1)
                found += [lambda i: x[(*at, slice(self.lengths[i]))]]
            return found

        def holds(choice, i):
            expected = self.run([way(i) for way in choice])
            return expected is not None and all_close([x[i][None] for x in outputs], expected)

        if not all(getattr(x, "ndim", 0) and len(x) == len(batch) for x in outputs):
            return False
        choices = itertools.product(*[ways(k, x) for k, x in enumerate(self.values)])
        return any(all(holds(choice, i) for i in range(len(batch))) for choice in choices)

    def as_one_item(self, outputs):
        joined = [
            torch.cat(self.items(x.expand_as(self.values[0])))[None]
            if k in self.ragged or self.has_rows(x)
            else x
            for k, x in enumerate(self.values)
        ]
        expected = self.run(joined)
        if expected is not None and self.names.get("reduction") == "batchmean":
            expected = [expected[0] / len(self.lengths)]
        return expected is not None and all_close(outputs, expected)

    def has_rows(self, value):
        batch = self.values[0]
        if not torch.is_tensor(value) or value.ndim < batch.ndim - 1:
            return False
        return attempt(lambda: value.expand_as(batch))[1] is None

    def moves_items(self, outputs):
        batch = self.values[0]
        numbers = torch.arange(len(batch)).view(-1, *[1] * (batch.ndim - 1))
        moved, items = self.run([numbers, *self.values[1:]]), self.items(batch)
        if (
            moved is None
            or len(moved) != len(outputs)
            or getattr(moved[0], "dtype", 0) != torch.int64
        ):
            return False
        return all(
            all_close(
                list(output) if isinstance(output, NestedTensor) else [output],
                [items[i] for i in chosen.flatten()],
            )
            for output, chosen in zip(outputs, moved)
        )

    def picks_elements(self, outputs):
        is_index = isinstance(self.values[-1], tuple) and len(self.values) == 2
        return is_index and all_close(outputs, self.run(self.values) or [])

    def judge(self, is_random):
        """ "equal", "raises", or None if the dense call does too. A wrong result raises."""
        outputs = self.run(self.with_ragged(lambda x: NestedTensor(self.items(x))))
        dense = self.run(self.values)
        if self.call is torch.nn.functional.gaussian_nll_loss:  # `var` may lack the last dimension
            rows = self.values[0].shape[:-1]
            self.values[2:] = [
                x[..., None] if getattr(x, "shape", 0) == rows else x for x in self.values[2:]
            ]
        if outputs is None or is_random:
            return None if dense is None or is_random else "raises"
        if len(set(self.lengths)) == 1:
            padded = [x.tensor if isinstance(x, NestedTensor) else x for x in outputs]
            assert dense is not None, "only the dense call raises"
            assert all_close(padded, dense), "it differs from the dense call"
        else:
            references = (
                self.item_by_item,
                self.as_one_item,
                self.moves_items,
                self.picks_elements,
            )
            assert any(holds(outputs) for holds in references), "it differs from each reference"
        return "equal"


def prove(op, limit=None):
    """Counts by lengths and outcome, and a description of each fault."""
    counts, faults = collections.Counter(), []
    usable = [] if op.name.startswith(ABOUT_MEMORY) else samples(op, None)
    for number, sample in enumerate([s for s in usable if s.input.ndim > 1][:limit]):
        count, length = sample.input.shape[:2]
        others = enumerate(sample.args, 1)
        alike = [k for k, x in others if getattr(x, "shape", None) == sample.input.shape]
        cuts = {"equal": [length] * count}
        if count > 1 and length > 1 and op.name != "equal":  # which also compares the lengths
            cuts["unequal"] = [length - i % min(3, length) for i in range(count)]
        for (form, call), paired, (name, lengths) in itertools.product(
            forms(op), [[], alike][: 1 + bool(alike)], cuts.items()
        ):
            try:
                trial = Trial(call, sample, [0, *paired], lengths)
                counts[name, trial.judge(op.full_name.startswith(RANDOM))] += 1
            except Exception as error:
                where = f"{op.full_name} as {form}, {name} lengths, sample {number}"
                faults.append(f"{where}: {type(error).__name__}: {error!s:.160}")
    return counts, faults


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    calls, operators, wrong = collections.Counter(), collections.Counter(), 0
    for op in filter(is_mirrored, op_db):
        if sys.argv[1:] and op.name not in sys.argv[1:]:
            continue
        counts, faults = prove(op)
        calls.update(counts)
        wrong += len(faults)
        outcomes = {outcome for _, outcome in counts}
        operators["work" if "equal" in outcomes else "raise" if "raises" in outcomes else None] += 1
        for line in faults[:2]:
            print(line.replace("\n", " "), flush=True)
    print("Operators that", *(f"{name}: {count};" for name, count in operators.items() if name))
    for (lengths, outcome), count in sorted(calls.items(), key=str):
        if outcome:
            print(f"Calls with {lengths} lengths, {outcome}: {count:,}")
    print(f"Faults: {wrong}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
