"""A call on a few leaves is bound on the C stack. That must show in nothing but its speed."""

import gc
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import treetensor_cy as ttorch
import treetensor_cy.numpy as tnp
from treetensor_cy._kernels.converting import convert_small
from treetensor_cy._kernels.rows import count_twin_joins
from treetensor_cy._walk.call import count_bindings

from .generators import outcome
from .helpers import assert_same, by_hand, labelled, needs_fast_paths, torch_calls

pytestmark = needs_fast_paths
MASK = torch.tensor([True, False, True, False])


def few(seed=0):
    a, b, c = torch.randn(3, 4, 3, generator=torch.Generator().manual_seed(seed)).unbind()
    return ttorch.Tensor({"a": a.clone(), "sub": {"b": b.clone(), "c": c.double()}})


def flat(count):
    return ttorch.Tensor({f"k{i}": torch.full((2,), float(i)) for i in range(count)})


def chain(depth):
    return ttorch.Tensor({"next": chain(depth - 1) if depth > 1 else torch.ones(2)})


def is_small(work):
    work()  # types are classified when they are first met
    before = count_bindings()
    work()
    return count_bindings() == before


def plain(result):
    if isinstance(result, tuple):
        return [plain(tree) for tree in result]
    return result.tensor() if isinstance(result, tnp.ndarray) else result


CALLS = {
    "operator": lambda x, y: x + y,
    "reflected": lambda x, y: 2 * x,
    "keywords": lambda x, y: x.clamp(min=0, max=0.5),
    "function": lambda x, y: ttorch.maximum(x, y),
    "torch's function": lambda x, y: torch.tanh(x),
    "activation": lambda x, y: F.relu(x),
    "leading": lambda x, y: ttorch.where(ttorch.leading(MASK), x, y),
    "no kernel": lambda x, y: x.softmax(dim=1).permute((1, 0)),
    "cast": lambda x, y: x.to("cpu", torch.float64),
    "clone": lambda x, y: x.clone().detach(),
    "map": lambda x, y: x.map(lambda a, b: a - b, y),
    "sum": lambda x, y: x.sum(0, keepdim=True),
    "views": lambda x, y: x[1:3].unsqueeze(0).flatten(0, 1).reshape(3, 2)[1],
    "gather": lambda x, y: x[MASK][[1, 0]],
    "chunk": lambda x, y: x.chunk(2),
    "stack": lambda x, y: ttorch.stack([x, y, x], dim=1),
    "cat": lambda x, y: torch.cat((x, y)),
    "update": lambda x, y: x.mul_(y),
    "row write": lambda x, y: (x.__setitem__(1, y[0]), x)[1],
    "fill": lambda x, y: (x.__setitem__(MASK, 0), x)[1],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_common_calls_are_small_and_give_the_general_result(call):
    with ttorch.general_path():
        expected = call(few(), few(1))
    assert_same(call(few(), few(1)), expected, exact=call is not CALLS["sum"])
    x, y = few(), few(1)
    assert is_small(lambda: call(x, y))
    with ttorch.general_path():
        assert not is_small(lambda: call(x, y))


@pytest.mark.parametrize("call", [np.abs, lambda a: a * 2, lambda a: a[np.array([2, 0])]])
def test_numpy_calls_are_small(call):
    arrays = few().numpy()
    assert_same(plain(call(arrays)), by_hand(lambda a: torch.tensor(call(a)), arrays))
    assert is_small(lambda: call(arrays))


@pytest.mark.parametrize("make", [flat, chain])
def test_the_limits_of_leaves_and_nodes(make):
    for size in (15, 16, 17):
        tree = make(size)
        assert_same(tree.softmax(0), by_hand(lambda x: x.softmax(0), tree))
        assert is_small(tree.detach) == (size <= 16)


def test_the_limit_of_operands():
    for count in (8, 9):
        trees = [few(seed) for seed in range(count)]
        assert_same(ttorch.stack(trees), by_hand(lambda *x: torch.stack(x), *trees))
        assert_same(trees[0].map(lambda *x: sum(x), *trees[1:]), by_hand(lambda *x: sum(x), *trees))
        assert is_small(lambda trees=trees: ttorch.stack(trees)) == (count == 8)


@pytest.mark.parametrize("call", [lambda t: t[1:], lambda t: t.detach(), lambda t: t.chunk(1)[0]])
def test_a_view_shares_its_column(call):
    tree = labelled()
    assert is_small(lambda: call(tree))
    call(tree)[-1:] = labelled()[:1]
    assert list(tree.meta.name) == ["row0", "row1", "row2", "row0"]


@pytest.mark.parametrize("call", [lambda t: t + 0, lambda t: t.map(torch.clone)])
def test_a_new_result_has_a_column_of_its_own(call):
    tree = labelled()
    assert is_small(lambda: call(tree))
    call(tree)[-1:] = labelled()[:1]
    assert list(tree.meta.name) == ["row0", "row1", "row2", "row3"]


@pytest.mark.parametrize("call", [lambda t: t.map(lambda x: x), lambda t: t.contiguous()])
def test_an_alias_of_a_row_follows_writes_to_the_batch(call):
    tree = labelled()
    row = call(tree[3])
    tree[3] = tree[0]
    assert (row.id.item(), row.meta.name) == (0, "row0")


@pytest.mark.parametrize("call", [lambda t: t.bitwise_not(), lambda t: t[3], lambda t: t.mT])
def test_an_error_names_the_leaf(call):
    tree = ttorch.Tensor({"a": torch.ones(4, 2).long(), "sub": {"b": torch.ones(2)}})
    with pytest.raises((TypeError, RuntimeError, IndexError), match=r"sub\.b"):
        call(tree)


def test_a_function_runs_once_on_each_leaf_whatever_it_gives_or_changes():
    tree, seen = few(), []
    leaves = tree.leaves()

    def split_and_destroy(leaf):
        seen.append(leaf)
        tree.clear()
        return leaf.min(), leaf.max()

    few().map(torch.neg)  # after one that gave tuples, a call would be bound in full
    low, high = tree.map(split_and_destroy)
    assert list(map(id, seen)) == list(map(id, leaves))
    assert_same((low, high), (by_hand(torch.min, few()), by_hand(torch.max, few())))


def test_a_leaf_that_needs_python_does_not_make_the_others_run_twice():
    tree = ttorch.Tensor({"a": torch.ones(4, 2, requires_grad=True), "b": torch.ones(4, 40_000)})
    assert torch_calls(lambda: tree * ttorch.leading(MASK)).count("aten::mul") == 2
    assert_same(tree * ttorch.leading(MASK), by_hand(lambda x: x * MASK[:, None], tree))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_no_reference_is_left_behind(call):
    x, y, other_keys = few(), few(1), ttorch.Tensor({"a": 1, "sub": {"b": 1, "d": 1}})
    held = [x, y, x.sub, *x.leaves(), *y.leaves(), ttorch.Tensor, MASK]
    counts = []
    for _ in range(3):
        call(x, y), outcome(lambda: call(x, other_keys))
        gc.collect()
        counts.append(list(map(sys.getrefcount, held)))
    assert counts[1] == counts[2]


def test_a_few_values_are_converted_as_on_the_general_path():
    data = {"a": np.ones((2, 3)).T, "sub": {"n": 1, "x": 0.5, "t": torch.ones(1), "name": "x"}}
    with ttorch.general_path():
        expected = ttorch.Tensor(data)
    assert_same(convert_small(data, ttorch.Tensor, True), expected)
    arrays = few().numpy()
    arrays.tensor()  # types are classified when they are first met
    with mock.patch("treetensor_cy.numpy._tree.as_tensor", side_effect=AssertionError):
        assert_same(arrays.tensor(), few())


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("join", [torch.stack, torch.cat])
def test_equal_tensors_are_joined_as_twins(join, count):
    trees, before = [few(seed) for seed in range(count)], count_twin_joins()
    assert_same(join(trees), by_hand(lambda *leaves: join(leaves), *trees))
    assert count_twin_joins() - before == len(trees[0].leaves())


ODD_SAMPLES = {
    "offset": lambda: torch.arange(12.0).view(2, 2, 3)[1],
    "strided": lambda: torch.arange(6.0).view(3, 2).T,
    "negated": lambda: torch._neg_view(torch.ones(2, 3)),
    "integers": lambda: torch.ones(2, 3, dtype=torch.int32),
    "longer": lambda: torch.ones(3, 3),
    "gradient": lambda: torch.ones(2, 3, requires_grad=True) * 2,
}


@pytest.mark.parametrize("make", ODD_SAMPLES.values(), ids=ODD_SAMPLES)
@pytest.mark.parametrize("count", [2, 20])
def test_a_join_sees_a_last_sample_that_differs(make, count):
    leaves = [*[torch.zeros(2, 3)] * count, make()]
    joined = ttorch.cat([{"x": leaf} for leaf in leaves]).x
    assert_same(joined, torch.cat(leaves))
    assert joined.requires_grad == leaves[-1].requires_grad


def test_a_cycle_through_named_outputs_is_collected():
    few().max(1)
    outputs = few().max(1)
    assert type(outputs) is torch.return_types.max
    assert_same(outputs.indices, by_hand(lambda x: x.argmax(1), few()))
    outputs.values.a.owner = outputs
    values = weakref.ref(outputs.values)
    del outputs
    gc.collect()
    assert values() is None
