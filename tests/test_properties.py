"""The fast paths against the general path, on random trees and random programs."""

import contextlib
import functools
import os
import random

import pytest
import torch

import treetensor_cy as ttorch
from treetensor_cy._walk.node import is_packed

from . import generators
from .generators import DTYPES, assert_indistinguishable, outcome, random_outline
from .helpers import bound_in_full, needs_fast_paths

pytestmark = [needs_fast_paths, pytest.mark.filterwarnings("ignore::UserWarning")]
SEEDS = range(int(os.environ.get("TREETENSOR_SEEDS", 150)))


@pytest.fixture(autouse=True)
def in_order():
    """Otherwise torch itself does not define which of two writes to one row wins."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(torch.cuda.is_available())
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(threads)


def compare(program, seed, device):
    runs = []
    for path in (contextlib.nullcontext(), bound_in_full(), ttorch.general_path()):
        torch.manual_seed(seed)
        with path:
            runs.append(program(random.Random(seed), device))
    for run in runs[:2]:
        assert_indistinguishable(run, runs[2])


def random_index(rng, rows, device):
    # An index on a GPU that is out of range ends the process. On "cpu:0" every tensor is such.
    reach = rows + (rng.random() < 0.15 and device != "cpu:0")
    numbers = [rng.randrange(-reach, reach) for _ in range(rng.randint(1, 6))]
    mask = [rng.random() < 0.6 for _ in range(reach)]
    in_range = [n for n in numbers if -rows <= n < rows]
    return rng.choice(
        [
            numbers[0],
            numbers,
            torch.tensor(numbers),
            torch.tensor(numbers, dtype=torch.int32).numpy(),
            torch.tensor(numbers * 2).view(2, -1),
            torch.tensor(numbers * 2)[::2],
            torch.tensor(in_range, dtype=torch.int64, device=device),
            torch.tensor(mask),
            torch.tensor(mask, device=device),
            mask,
            slice(rng.choice([None, *numbers]), rng.choice([None, *numbers]), rng.randint(1, 2)),
        ]
    )


def row_copies(rng, device):
    fill = functools.partial(generators.fill, device=device)
    outline, rows = random_outline(rng), rng.randint(1, 5)
    samples = [fill(rng, outline) for _ in range(rng.randint(1, 4))]
    batches = [fill(rng, outline, [rng.randint(0, 3)]) for _ in range(rng.randint(1, 4))]
    buffer, dim = fill(rng, outline, [rows]), rng.choice([0, 0, 0, 1, -1])
    results = [
        outcome(lambda: ttorch.stack(samples, dim)),
        outcome(lambda: ttorch.stack([sample.to_dict() for sample in samples] + batches[:dim])),
        outcome(lambda: ttorch.cat(batches)),
        outcome(lambda: ttorch.cat([buffer, buffer * 1], dim)),
        samples[0].clone(),
        ttorch.tensor(samples[0]),
        *buffer.split(rng.randint(1, 3)),
    ]
    for _ in range(4):
        index = random_index(rng, rows, device)
        results.append(outcome(lambda index=index: buffer[index]))
        on_host = index.cpu() if torch.is_tensor(index) else index
        leading = outcome(lambda index=on_host: torch.empty(rows)[index].shape)
        source = fill(rng, outline, leading if isinstance(leading, torch.Size) else [])
        source = rng.choice([source, source, source.double(), buffer[: rng.randint(1, rows)]])
        results.append(outcome(lambda i=index, s=source: buffer.__setitem__(i, s)))
        results.append(buffer.clone())
    return results


@pytest.mark.parametrize("seed", SEEDS)
def test_row_copies(seed, device):
    compare(row_copies, seed, device)


def some_leaf(rng, tree):
    return tree[rng.choice(tree.paths())]


def write_through_a_view(rng, x, y):
    leaf = some_leaf(rng, x)
    (leaf[-1:] if leaf.ndim else leaf).fill_(1)


def rebind(rng, x, y):
    key = rng.choice(list(x))
    x[key] = y[key] if rng.random() < 0.7 else x.pop(key)


def backward(rng, x, y):
    inputs = x.floats().detach().requires_grad_()
    (inputs * inputs + 1).clone().sum().backward()
    return inputs.grad


STEPS = [
    lambda rng, x, y: x + y,
    lambda rng, x, y: x * rng.choice([2, 0.5, True, torch.tensor(2.0).double(), torch.tensor(2)]),
    lambda rng, x, y: 1 - x,
    lambda rng, x, y: x == y,
    lambda rng, x, y: x.abs().clamp(0, 2),
    lambda rng, x, y: x.abs().floor(),
    lambda rng, x, y: ttorch.where(x != 1, x, y),
    lambda rng, x, y: x.float().lerp(y.float(), 0.5),
    lambda rng, x, y: x.to(rng.choice([torch.float32, torch.float64, torch.bool])),
    lambda rng, x, y: x.float(),
    lambda rng, x, y: x.clone(),
    lambda rng, x, y: x.copy(),
    lambda rng, x, y: x.detach(),
    lambda rng, x, y: ttorch.stack([x, y])[[1]][0],
    lambda rng, x, y: ttorch.zeros_like(x),
    lambda rng, x, y: x.add_(y),
    lambda rng, x, y: x.mul_(rng.choice([2, 0.5])),
    lambda rng, x, y: x.copy_(y),
    lambda rng, x, y: x.unsqueeze(0).__setitem__(0, y),
    lambda rng, x, y: some_leaf(rng, x).requires_grad_() is None,
    lambda rng, x, y: some_leaf(rng, x) is None,
    lambda rng, x, y: (int(x.count_nonzero()), x.equal(y)),
    write_through_a_view,
    rebind,
    backward,
]


def random_program(rng, device):
    fill = functools.partial(generators.fill, device=device)
    outline = random_outline(rng)
    outline["plain"] = {key: [[3], torch.float32] for key in "abcdef"}
    if rng.random() < 0.4:  # a tree that packs whole
        shapes = [[], [1], [3], [2, 2]]
        outline = {
            key: [rng.choice(shapes), DTYPES[rng.randrange(2) * 7]] for key in "abcdefghijklmn"
        }
    trees, log = [fill(rng, outline), fill(rng, outline).float()], []
    for _ in range(25):
        step, x, y = rng.choice(STEPS), rng.choice(trees[-4:]), rng.choice(trees)
        mode = rng.choice([torch.enable_grad] * 8 + [torch.no_grad, torch.inference_mode])
        with mode():
            result = outcome(lambda: step(rng, x, y))  # noqa: B023
        # Nothing here may read a tree: that would open it.
        is_tree = isinstance(result, ttorch.Tensor) and step is not backward
        (trees if is_tree else log).append(result)
    return log + trees


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(seed, device):
    compare(random_program, seed, device)


def test_a_planted_fault_is_found(monkeypatch):
    """A clone that shares its leaves with the original."""
    clone = ttorch.Tensor.clone
    monkeypatch.setattr(ttorch.Tensor, "clone", lambda t: t.copy() if is_packed(t) else clone(t))
    with pytest.raises(AssertionError):
        for seed in range(20):
            compare(random_program, seed, "cpu")
