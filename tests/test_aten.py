"""Leaves that record gradients, through torch's C++ operators, against its Python bindings."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import treetensor_cy as ttorch
from treetensor_cy._table.declarations import TABLE
from treetensor_cy._table.rules import ELEMENTWISE

from .helpers import needs_fast_paths, torch_calls
from .test_direct_loops import SHAPES, Operand, assert_identical, leaf, outcome

pytestmark = [needs_fast_paths, pytest.mark.usefixtures("both_bindings")]

FUNCTIONS = {
    name: getattr(torch, name, None) or getattr(F, name, None)
    for name, row in TABLE.items()
    if row.rows is ELEMENTWISE and row.kernel and not name.endswith("_")
}
FUNCTIONS = {name: f for name, f in FUNCTIONS.items() if f} | {"clone": torch.clone}


def gradient(result, source):
    return outcome(lambda: torch.autograd.grad(result, source, torch.ones_like(result))[0])


def assert_alike(actual, expected, context):
    if isinstance(expected, Exception):
        assert type(actual) is type(expected), context
    else:
        assert_identical(actual.detach(), expected.detach(), context)
        assert type(actual.grad_fn) is type(expected.grad_fn), context


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_graphs_and_errors_are_the_bindings(name):
    rng, function = random.Random(name), FUNCTIONS[name]
    for _ in range(60):
        dtype = rng.choice([torch.float16, torch.float32, torch.float32, torch.float64])
        first = leaf(rng, rng.choice(SHAPES), dtype).requires_grad_()
        others = [Operand(rng, first) for _ in range(1 if name == "where" else rng.randrange(2))]
        given = [ttorch.Tensor({"x": first}), *[other.given for other in others]]
        plain = [first, *[other.plain for other in others]]
        if name == "where":
            mask = Operand(rng, first, torch.bool)
            given, plain = [mask.given, *given], [mask.plain, *plain]
        expected = outcome(function, *plain)
        actual = outcome(getattr(ttorch, name, function), *given)
        actual = actual.x if isinstance(actual, ttorch.Tensor) else actual
        assert_alike(actual, expected, plain)
        if getattr(expected, "requires_grad", False):
            assert_alike(gradient(actual, first), gradient(expected, first), plain)


@pytest.mark.parametrize(
    "name, args", [("tanh", ()), ("clone", ()), ("mul", (0.5,)), ("add", (torch.ones(2),))]
)
def test_the_binding_is_skipped(name, args):
    tree = ttorch.Tensor({"x": torch.ones(2, requires_grad=True)})
    getattr(tree, name)(*args)  # the first call checks the operator against its binding
    with mock.patch.object(torch.Tensor, name, side_effect=AssertionError):
        assert getattr(tree, name)(*args).x.requires_grad


def test_an_error_has_torchs_type_and_the_path():
    tree = ttorch.Tensor({"a": torch.ones(2, requires_grad=True), "b": torch.ones(3).half()})
    with pytest.raises(RuntimeError, match=r"must match.*at b"):
        tree * torch.ones(2)


def test_a_hook_may_stop_the_call_as_checkpointing_does():
    x = torch.randn(3, requires_grad=True)

    def block(x):
        return (ttorch.Tensor({"a": x, "b": x * 2}).tanh() * 3).sum()

    found = torch.autograd.grad(checkpoint(block, x, use_reentrant=False), x)
    assert found[0].equal(torch.autograd.grad(block(x), x)[0])


@pytest.mark.parametrize("index", [torch.tensor([2, -1, 0]), [1, 1], torch.tensor([1, 0, 1]) > 0])
def test_a_gather_has_the_gradient_of_torchs(index):
    leaves = {"a": torch.randn(3, 2), "b": torch.randn(3), "c": torch.randn(2, 3).t()}
    tree = ttorch.Tensor(leaves).requires_grad_()
    assert torch_calls(lambda: tree[index]).count("aten::index_select") == 3
    for key, source in leaves.items():
        actual, expected = tree[index][key], source[index]
        assert_identical(actual.detach(), expected.detach(), key)
        assert gradient(actual, source).equal(gradient(expected, source))


@pytest.mark.parametrize("name", ["sum", "mean", "norm"])
def test_a_whole_reduction_is_that_of_the_concatenation(name):
    x, options = torch.randn(9, requires_grad=True), {"reduce": True} if name == "norm" else {}
    tree = ttorch.Tensor({"a": x[:6].view(2, 3).t(), "b": x[6], "c": x[7:], "name": "n"})
    actual, expected = getattr(tree, name)(**options), getattr(x, name)()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(gradient(actual, x), gradient(expected, x))
    assert "aten::to" not in torch_calls(lambda: getattr(tree, name)(**options))


@pytest.mark.parametrize(
    "work",
    [lambda t: t * 1e5, lambda t: t[torch.tensor([True, False])], lambda t: t.norm(reduce=True)],
)
def test_hooks_see_what_the_general_path_saves(work):
    def saved():
        seen = []
        with torch.autograd.graph.saved_tensors_hooks(seen.append, lambda x: x):
            work(ttorch.Tensor({"x": torch.ones(2, requires_grad=True)}))
        return [(x.shape, x.dtype) for x in seen]

    with ttorch.general_path():
        expected = saved()
    assert saved() == expected


IN_PLACE = [name + "_" for name in [*FUNCTIONS, "copy"] if hasattr(torch.Tensor, name + "_")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", IN_PLACE)
def test_writes_have_the_results_and_graphs_of_the_bindings(name):
    def draw(seed):
        rng = random.Random(f"{name}{seed}")
        dtype = rng.choice([torch.float16, torch.float32, torch.float64])
        source = leaf(rng, rng.choice(SHAPES), dtype).requires_grad_()
        others = rng.choice([[], [0.5], [3], [leaf(rng, source.shape, dtype)]])
        return source, [source * 1 for _ in range(6)], others

    for seed in range(12):
        (source, leaves, others), (twin, twins, _) = draw(seed), draw(seed)
        tree = ttorch.Tensor(dict(zip("abcdef", leaves)))
        expected = outcome(getattr(twins[-1], name), *others)
        actual = outcome(getattr(tree, name), *others)
        assert_alike(actual.f if actual is tree else actual, expected, (seed, twin, others))
        assert leaves[-1]._version == twins[-1]._version or actual is not tree
        if actual is tree:
            assert_alike(gradient(tree.f, source), gradient(expected, twin), seed)


@pytest.mark.parametrize(
    "name, args", [("mul_", (0.5,)), ("copy_", (torch.ones(2),)), ("unsqueeze", (-1,))]
)
def test_writes_and_views_skip_the_binding(name, args):
    x = torch.ones(2, requires_grad=True)
    tree = ttorch.Tensor(dict.fromkeys("abcdef", x)).clone()
    with mock.patch.object(torch.Tensor, name, side_effect=AssertionError):
        actual = getattr(tree, name)(*args).f
    assert_alike(actual, getattr(x.clone(), name)(*args), name)


@pytest.mark.parametrize(
    "join, called", [(torch.stack, "aten::stack"), (torch.cat, "aten::concat")]
)
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_a_join_has_the_gradient_of_torchs(join, called, dim):
    parts = [torch.randn(2, 3, requires_grad=True), torch.randn(3, 2, dtype=torch.float64).t()]
    trees = [ttorch.Tensor({"x": part}) for part in parts]
    actual, expected = join(trees, dim).x, join(parts, dim)
    assert_alike(actual, expected, dim)
    assert gradient(actual, parts[0]).equal(gradient(expected, parts[0]))
    assert torch_calls(lambda: join(trees, dim)) == [called]
    with pytest.raises(RuntimeError, match=r"sample 1 has shape \[4, 4\]"):
        join([trees[0], ttorch.ones({"x": (4, 4)})], dim)


def test_inverting_floats_raises_as_torch_does():
    with pytest.raises(TypeError, match="only implemented on integer"):
        _ = ~ttorch.Tensor({"a": torch.ones(2)})
