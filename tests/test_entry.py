"""Operators and methods skip their Python frames in eager code. That must not show."""

import inspect
import pickle
import random
import sys
import weakref

import numpy as np
import pytest
import torch

import treetensor_cy as ttorch
import treetensor_cy.numpy as tnp

from .generators import outcome
from .helpers import assert_same, floats


def test_a_bound_method_describes_itself():
    tree = floats()
    assert tree.sum.__name__ == "sum" and tree.sum.__doc__ == ttorch.Tensor.sum.__doc__
    assert list(inspect.signature(tree.map).parameters) == ["function", "others"]
    assert_same(weakref.WeakMethod(tree.neg)()(), -tree)
    assert_same(tree.map(function=torch.neg), -tree)


def test_a_subclass_keeps_its_own_operators():
    class Own(ttorch.Tensor):
        def __radd__(self, other):
            return "radd"

        def __lt__(self, other):
            return "lt"

        def __setitem__(self, key, value):
            super().__setitem__(key, 7)

    own, plain = Own(floats()), floats()
    assert 1 + own == plain + own == "radd" and (own < 1) == (plain > own) == "lt"
    own[0] = 1
    assert own.a[0].tolist() == [7, 7, 7] and type(own + 1) is Own


def test_an_operator_replaced_later_takes_effect(monkeypatch):
    tree = floats()
    monkeypatch.setattr(ttorch.Tensor, "__mul__", lambda self, other: "replaced")
    assert tree * 2 == "replaced"
    assert_same(2 * tree, tree + tree)


@pytest.mark.parametrize("fill", [0, -1, 2.5, True, float("nan")])
def test_stack_union_copies_what_the_general_path_stacks(fill):
    makers = {
        "real": lambda: 0.1,
        "count": lambda: 3,
        "flag": lambda: np.bool_(True),
        "array": lambda: np.arange(6, dtype=np.int16).reshape(2, 3).T,
        "tensor": lambda: torch.ones(2, dtype=torch.float64),
        "name": lambda: "x",
        "pair": lambda: (torch.ones(1), torch.zeros(2)),
        "info": lambda: {"score": np.float32(2)},
    }
    for seed in range(50):
        rng = random.Random(seed)
        samples = [{k: make() for k, make in makers.items() if rng.random() < 0.7} for _ in "abc"]
        with ttorch.general_path():
            expected = outcome(lambda samples=samples: ttorch.stack_union(samples, fill))
        assert_same(outcome(lambda samples=samples: ttorch.stack_union(samples, fill)), expected)


def test_a_function_may_keep_the_arguments_that_it_got():
    kept = []

    class Keeping(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            kept.append(args)
            return func(*args, **(kwargs or {}))

    tree = ttorch.Tensor({"a": -1, "b": -2})
    with Keeping():
        tree.map(torch.abs)
    assert [args[0].item() for args in kept] == [-1, -2]


def frames_of(work):
    names = []
    work()
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        work()
    finally:
        sys.setprofile(None)
    return names[1:]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python runs a function's code itself")
def test_functions_run_no_python_code():
    tree, leaf, arrays = floats(), torch.ones(2), tnp.ndarray({"x": [1.0]})
    assert frames_of(lambda: (ttorch.abs(tree), ttorch.abs(leaf), torch.abs(tree))) == []
    assert frames_of(lambda: np.abs(arrays)) == []
    assert frames_of(lambda: ttorch.leading(leaf)) != []


def test_a_function_is_still_an_ordinary_one():
    tree = floats()
    assert inspect.isfunction(ttorch.clamp) and pickle.loads(pickle.dumps(ttorch.abs)) is ttorch.abs
    assert_same(ttorch.clamp(input=tree, min=0), tree.relu())
    assert_same(ttorch.clamp(input=tree.a, min=0), tree.a.relu())
    assert_same(ttorch.vmap(ttorch.sum)(tree), tree.sum(1), exact=False)


def test_a_function_can_be_compiled_by_itself():
    graphs = []
    compiled = torch.compile(
        ttorch.tanh, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    tree = floats()
    assert_same(compiled(tree), tree.tanh(), exact=False)
    assert len(graphs) == 1
