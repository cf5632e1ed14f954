import functools
import math

import pytest
import torch

import treetensor_cy as ttorch

from .helpers import assert_same, by_hand, floats

pytestmark = pytest.mark.usefixtures("all_paths")
NAMES = "sum mean std var prod max min all any count_nonzero".split()


def awkward():
    tree = floats() * 0.1 + 1
    tree.update(strided=torch.rand(6, 8)[::2].T + 0.5, empty=torch.ones(0, 3), scalar=1.5, name="x")
    return tree


def joined(tree):
    return torch.cat([leaf.flatten() for leaf in tree.leaves() if isinstance(leaf, torch.Tensor)])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "extra", [None, torch.tensor([1, 2]), torch.ones(2).double(), torch.ones(300_000).half()]
)
def test_the_value_is_that_of_the_concatenation(name, extra):
    tree = awkward()
    tree.extra = extra
    expected = getattr(torch, name)(joined(tree))
    for result in (
        getattr(tree, name)(),
        getattr(torch, name)(tree),
        getattr(ttorch, name)(tree * 1),
    ):
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", [*NAMES[:7], "norm"])
def test_gradients(name):
    tree = awkward()
    tree.a[0] = 9.0
    tree.b[0, 0] = 9.0
    tree.requires_grad_()
    leaves = [leaf for leaf in tree.leaves() if isinstance(leaf, torch.Tensor) and leaf.numel()]
    expected = torch.autograd.grad(getattr(torch, name)(joined(tree)), leaves)
    actual = torch.autograd.grad(getattr(tree, name)(reduce=True), leaves)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


def test_options():
    tree = awkward()
    whole = joined(tree)
    assert_same(tree.std(False), whole.std(False), exact=False)
    assert_same(tree.var(correction=2), whole.var(correction=2), exact=False)
    assert_same(tree.sum(dtype=torch.int32), whole.sum(dtype=torch.int32))
    assert_same(tree.mean(dim=None), whole.mean(), exact=False)


def test_dim_and_reduce():
    tree = floats()
    assert_same(tree.sum(reduce=False), by_hand(torch.sum, tree))
    assert_same(tree.std(1, False), by_hand(lambda x: x.std(1, False), tree))
    assert_same(ttorch.max(tree, -tree), tree.abs())
    assert_same(tree.norm(), by_hand(torch.norm, tree))
    assert_same(tree.dist(-tree), by_hand(lambda x: x.dist(-x), tree))
    for call in (lambda: tree.sum(0, reduce=True), lambda: tree.norm(2, 0, reduce=True)):
        with pytest.raises(ValueError, match="dim"):
            call()


@pytest.mark.parametrize("p", [0, 1, 2, 3, math.inf, -math.inf, "fro"])
def test_whole_norm_and_dist(p):
    tree = awkward()
    assert_same(tree.norm(p, reduce=True), joined(tree).norm(p), exact=False)
    if p != "fro":
        assert_same(tree.dist(tree * 3, p, reduce=True), (2 * joined(tree)).norm(p), exact=False)


def test_masked_select():
    tree = floats()
    assert_same(tree.masked_select(tree > 0), joined(tree)[joined(tree) > 0])
    assert_same(ttorch.masked_select(tree, tree > 0, reduce=False).a, tree.a[tree.a > 0])


def test_accumulation_is_wide():
    total = ttorch.Tensor({"n": 100_000, "h": torch.ones(1).half()}).sum()
    assert_same(total, torch.tensor(100_001.0))
    halves = ttorch.Tensor({key: torch.full((9,), 60_000.0).half() for key in "abcde"})
    assert halves.mean() == 60_000 and halves.std() == 0
    assert ttorch.Tensor({"a": 1e8, "b": 1.0, "c": -1e8}).sum() == 1
    assert ttorch.Tensor({"a": 2**53, "b": 1}).sum().item() == 2**53 + 1
    shifted = floats() + 1e6
    assert_same(shifted.var(), joined(shifted).double().var().float(), exact=False)


def test_a_nan_is_never_hidden():
    tree = ttorch.Tensor({"a": torch.full((5000,), math.inf), "b": torch.full((5000,), math.nan)})
    assert all(getattr(tree, name)(reduce=True).isnan() for name in ("norm", "sum", "max", "min"))


def test_nothing_to_reduce():
    assert ttorch.Tensor().sum() == 0 and ttorch.Tensor({"s": "x"}).all()
    assert ttorch.Tensor().var().isnan()
    with pytest.raises(RuntimeError, match="no elements"):
        ttorch.Tensor({"a": torch.ones(0), "b": torch.ones(0)}).max()
    with pytest.raises(RuntimeError, match="float"):
        ttorch.Tensor({"a": 1, "b": 2}).mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8])
@pytest.mark.parametrize("name", ["sum", "mean", "std", "max", "norm"])
def test_large_leaves_are_not_copied(name, dtype):
    tree = floats()
    tree.big = torch.ones(2000, 4000, dtype=dtype).T
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        getattr(tree, name)(reduce=True)
    assert (
        max(event.self_cpu_memory_usage for event in profile.function_events) < tree.big.nbytes / 4
    )


CURVED = [(ttorch.var, torch.var), (ttorch.std, torch.std)] + [
    # torch's own norm has no second derivative at an element that is zero.
    (functools.partial(ttorch.norm, p=p), lambda x, p=p: (x.abs() ** p).sum() ** (1 / p))
    for p in (3, 2.5)
]


@pytest.mark.parametrize("reduce, reference", [*CURVED, (ttorch.norm, lambda x: x.dot(x).sqrt())])
@pytest.mark.parametrize("other", [[1.0, -2.0, 1.0], [3.0, -3.0, 0.0]])
def test_second_derivatives_beside_a_leaf_of_zeros(reduce, reference, other):
    def on_tree(x):
        return reduce(ttorch.Tensor({"zeros": x[:2], "one": x[2], "rest": x[3:]}), reduce=True)

    point = torch.tensor([0.0, 0.0, *other], dtype=torch.float64)
    expected = torch.autograd.functional.hessian(reference, point)
    assert expected.isfinite().all()
    assert_same(torch.autograd.functional.hessian(on_tree, point), expected, exact=False)
    assert_same(torch.func.hessian(on_tree)(point), expected, exact=False)


@pytest.mark.parametrize("name", ["std", "norm"])
def test_the_slope_at_zero_is_zero(name):
    tree = ttorch.zeros_like(floats()).requires_grad_()
    getattr(tree, name)(reduce=True).backward()
    assert not tree.grad.any()


def test_forward_mode_shares_a_tie_equally():
    tree = ttorch.Tensor({"a": torch.ones(2), "b": torch.ones(1)})
    assert_same(torch.func.jacfwd(ttorch.max)(tree), tree / 3, exact=False)


def test_a_python_type_as_dtype():
    tree = ttorch.Tensor({"a": [1, 2], "b": [0.5]})
    torch.testing.assert_close(tree.sum(dtype=float), torch.tensor(3.5, dtype=torch.float64))


def test_an_empty_leaf_stays_in_the_graph_of_a_norm(both_paths):
    empty = torch.zeros(0, requires_grad=True)
    norm = ttorch.Tensor({"a": [3.0, 4.0], "e": empty}).norm(reduce=True)
    assert norm == 5 and torch.autograd.grad(norm, empty)[0].shape == (0,)


@pytest.mark.parametrize("order", [math.inf, -math.inf])
@pytest.mark.parametrize("other", [torch.tensor([-128], dtype=torch.int8), torch.tensor([True])])
def test_the_infinity_norm_of_integers_beside_a_gradient(other, order):
    x = torch.tensor([0.5, 2.0], requires_grad=True)
    assert ttorch.Tensor({"x": x, "n": other}).norm(order, reduce=True) == torch.cat(
        [x, other]
    ).norm(order)
