import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter

import treetensor_cy as ttorch
from treetensor_cy._table.operators import all_operators

from .helpers import assert_same, floats, labelled

UNARY = ("__neg__", "__pos__", "__abs__", "__invert__")
BINARY = [row[:2] for row in all_operators() if not row[3] and row[0] not in UNARY]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def sample():
    tree = floats()
    tree.update(mean=torch.randn(4, 3), state=(torch.randn(4, 3), torch.randn(4, 3)), note=None)
    return tree


def assign(t):
    t.sub.new = t.a + 1
    t["made", "here"] = {"x": t.b * 2}
    del t.b
    return t


def write_rows(t):
    t[0] = t[1] * 2
    return t.mul_(2)


PROGRAMS = {
    "read": lambda t: t.sub.deep.e + t.mean + t["sub", "c"] + t.state[1],
    "assign": assign,
    "arithmetic": lambda t: (2 * t + t.a - t).clamp(0, 1).double(),
    "functions": lambda t: F.relu(torch.sin(t)) + ttorch.cos(t) + (t.a + t),
    "where": lambda t: ttorch.where(t > 0, t, 0.0) * ttorch.leading(t.a[:, 0]),
    "index": lambda t: (t[1:3][0], t[torch.tensor([2, 0])], t[:, 0]),
    "write": write_rows,
    "join": lambda t: torch.cat([ttorch.stack([t, t * 2])] * 2).split(3),
    "reduce": lambda t: t.sum() + ttorch.mean(t) + t.max() + t.std() + t.norm(reduce=True),
    "outputs": lambda t: (t.max(0).indices, t.sum(1)),
    "construct": lambda t: ttorch.Tensor({"x": t.a * t.batch_size, "y": {"z": 1.0}}),
    "keys": lambda t: {k: v * 2 for k, v in t.pick("sub").flatten_keys().items()},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_full_graph_for_packed_and_open_trees(name):
    counter = CompileCounter()
    compiled = torch.compile(PROGRAMS[name], fullgraph=True, backend=counter)
    for prepare in (lambda t: t * 1, lambda t: t.clone(), lambda t: t * 1):
        source = sample()
        given, reference = prepare(source), prepare(source)
        result, expected = compiled(given), PROGRAMS[name](reference)
        assert type(result) is type(expected)
        assert_same([result, given], [expected, reference], exact=False)
    assert counter.frame_count == 1


def test_another_structure_compiles_again():
    compiled = torch.compile(lambda t: (t * 2).sum(), fullgraph=True, backend="eager")
    for tree in (floats(), floats().omit("a"), floats().sub):
        assert_same(compiled(tree), (tree * 2).sum(), exact=False)


def test_strings_pass_through_without_recompiling():
    counter = CompileCounter()
    compiled = torch.compile(lambda t: t * 2, fullgraph=True, backend=counter)
    for batch in labelled(8).split(4):
        batch = batch.clone()
        result = compiled(batch)
        assert result.meta.name == batch.meta.name
        result[0] = labelled(9)[8]
        batch[1] = labelled(10)[9]
        assert "row8" not in batch.meta.name and "row9" not in result.meta.name
    assert counter.frame_count == 1


def test_after_a_graph_break():
    def program(t):
        doubled = t * 2
        torch._dynamo.graph_break()
        return doubled.flip(0)[1:] + 1

    assert torch.compile(program, backend="eager")(labelled()).equal(program(labelled()))


def test_inductor_with_gradients():
    def loss(t):
        return (t.tanh() * t).sum()

    tree = floats().requires_grad_()
    gradients = [
        torch.autograd.grad(f(tree), tree.leaves())
        for f in (torch.compile(loss, fullgraph=True), loss)
    ]
    assert_same(*gradients, exact=False)


@pytest.mark.parametrize("dunder, function", BINARY)
def test_operators_with_a_plain_tensor_on_either_side(dunder, function):
    tree, other = floats(3, 3).abs() + 1, torch.rand(3, 3) + 1
    if dunder.strip("_").lstrip("i") in ("and", "or", "xor", "lshift", "rshift"):
        tree, other = (tree * 3).long(), (other * 3).long()
    programs = [lambda t: function(t, other), lambda t: function(other, t)]
    for program in programs[: 1 if dunder.startswith("__i") else 2]:
        given, reference = tree.clone(), tree.clone()
        result = torch.compile(program, fullgraph=True, backend="eager")(given)
        assert_same([result, given], [program(reference), reference], exact=False)


@pytest.mark.parametrize("make", [lambda: None, lambda: "a"])
def test_a_constant_that_is_made_in_compiled_code(make):
    def work(x):
        return ttorch.Tensor({"x": x, "k": make()}) * 2

    result = torch.compile(work, fullgraph=True, backend="eager")(torch.ones(2))
    assert_same(result, ttorch.Tensor({"x": [2.0, 2.0], "k": make()}))
