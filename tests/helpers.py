import contextlib
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import pytest
import torch

import treetensor_cy as ttorch
from treetensor_cy._kernels.leaf import treat_cpu_as_device
from treetensor_cy._walk import node, small, walk

ROOT = Path(__file__).parent.parent
ON_PINNED_TORCH = torch.__version__.startswith("2.13.")
# On the pinned torch these tests fail, rather than skip, if the fast paths are missing.
needs_fast_paths = pytest.mark.skipif(
    not (ON_PINNED_TORCH or ttorch.fast_paths_available()), reason="this torch has no fast paths"
)
needs_cuda = pytest.mark.cuda


PATHS = ("fast", "general", "traced")


@contextlib.contextmanager
def on_path(path):
    """ "traced" is the code that torch.compile traces, run eagerly."""
    with contextlib.ExitStack() as stack:
        if path == "general":
            stack.enter_context(ttorch.general_path())
        if path == "traced":
            stack.enter_context(mock.patch.object(walk, "is_dynamo_compiling", lambda: True))
            node.use_native_calls(False)
            stack.callback(node.use_native_calls, True)
        yield


@contextlib.contextmanager
def bound_in_full(is_on=True):
    """Small trees then reach the kernels the way that large ones do."""
    small.use_small_calls(not is_on)
    try:
        yield
    finally:
        small.use_small_calls(True)


@contextlib.contextmanager
def cpu_as_device(is_on=True):
    treat_cpu_as_device(is_on)
    try:
        yield
    finally:
        treat_cpu_as_device(False)


def floats(*shape):
    """Five float leaves."""
    shape = shape or (4, 3)
    a, b, c, d, e = (torch.randn(shape) for _ in range(5))
    return ttorch.Tensor({"a": a, "b": b, "sub": {"c": c, "d": d, "deep": {"e": e}}})


def many_floats(*shape):
    """Enough leaves for a result to stay packed."""
    return ttorch.Tensor({**floats(*shape), "more": {key: floats(*shape) for key in "xyz"}})


def labelled(rows=4):
    """Row `i` holds `i` in every tensor, and is named `row<i>`."""
    ids = torch.arange(rows)
    return ttorch.Tensor(
        {
            "id": ids,
            "x": ids[:, None].repeat(1, 3).float(),
            "meta": {"name": [f"row{i}" for i in range(rows)]},
        }
    )


def by_hand(function, *trees):
    if isinstance(trees[0], Mapping):
        return {key: by_hand(function, *(tree[key] for tree in trees)) for key in trees[0]}
    return function(*trees)


def assert_same(actual, expected, exact=True):
    """Equal keys in equal order, and equal values, dtypes and shapes."""
    if isinstance(expected, Mapping):
        assert list(actual) == list(expected)
        for key in expected:
            assert_same(actual[key], expected[key], exact)
    elif isinstance(expected, (tuple, list, ttorch.NestedTensor)):
        assert len(actual) == len(expected)
        for left, right in zip(actual, expected):
            assert_same(left, right, exact)
    elif isinstance(expected, torch.Tensor):
        tolerance = {"rtol": 0, "atol": 0} if exact else {}
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    else:
        assert actual == expected


@contextlib.contextmanager
def unchanged(tree):
    before = tree.clone()
    yield
    assert_same(tree, before)


def torch_calls(work):
    """The operators that `work` calls itself. The profiler does not turn the fast paths off."""
    with torch.autograd.profiler.profile() as profile:
        work()
    return [event.name for event in profile.function_events if event.cpu_parent is None]


def run_python(code, *args, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
