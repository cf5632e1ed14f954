import operator
import pickle
import random
import warnings
from collections.abc import Mapping

import numpy as np
import pytest
import torch

import treetensor_cy as ttorch
import treetensor_cy.numpy as tnp
from treetensor_cy._kernels import arrays as array_kernels

from .helpers import by_hand, floats, labelled, needs_fast_paths


def arrays():
    return floats().numpy()


def assert_arrays_equal(actual, expected):
    assert isinstance(actual, tnp.ndarray) and list(actual) == list(expected)
    by_hand(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


def test_memory_is_shared_both_ways():
    tree = floats()
    tree.numpy().sub.c[0] = 5
    tree.numpy().tensor().a.fill_(7)
    assert tree.sub.c[0, 0] == 5 and tree.a.min() == 7
    with pytest.raises(RuntimeError, match="at a"):
        tree.requires_grad_().numpy()
    assert tree.numpy(force=True).a.shape == (4, 3)


def test_construction():
    x = np.ones(2)
    tree = tnp.ndarray({"x": x, "n": 1.5, "l": [1, 2], "s": ["a", "b"], "k": None})
    assert tree.x is x and tree.n.dtype == np.float64 and tree.s == ["a", "b"]
    assert tnp.array(tree).x is not x and tnp.asarray({"x": x}).x is x
    assert type(tnp.array([1])) is np.ndarray and tnp.float32 is np.float32
    assert tnp.zeros({"a": (2, 3)}).shape == {"a": (2, 3)}
    assert tnp.array_equal(pickle.loads(pickle.dumps(tree)), tree)


@pytest.mark.parametrize(
    "operation",
    [
        np.tanh,
        tnp.tanh,
        lambda x: 1 - x * x,
        lambda x: np.ones(3) + x,
        lambda x: np.clip(x, 0, 1),
        lambda x: np.where(x > 0, x, 0),
        lambda x: np.stack([x, x], axis=1),
        lambda x: np.concatenate([x, x[:1]]),
        lambda x: np.add.reduce(x, axis=0),
        lambda x: np.split(x, 2)[1],
        lambda x: x.sum(0),
        lambda x: x.astype(np.int8).T.reshape(-1),
        lambda x: x[[2, 0], ::-1],
        lambda x: x[0, 0] * 2,
    ],
)
def test_each_leaf_gets_what_numpy_gives(operation):
    tree = arrays()
    assert_arrays_equal(operation(tree), by_hand(operation, tree))


def test_whole_tree_answers():
    tree = arrays()
    whole = np.concatenate([leaf.ravel() for leaf in tree.leaves()])
    assert (tree.sum(), np.max(tree), tnp.std(tree)) == (whole.sum(), whole.max(), whole.std())
    assert (tree.size, tree.dtype, tree.batch_size) == (60, np.float32, 4)
    assert np.allclose(tree, tree + 1e-9) and not np.array_equal(tree, tree.omit("a"))


def test_stacking_steps():
    steps = [
        {"o": np.full(2, i), "r": 0.1, "ok": True, "f": np.ones((2, 2)).T, "s": "a"}
        for i in range(3)
    ]
    batch = tnp.stack(steps)
    assert batch.s == ["a"] * 3
    assert_arrays_equal(
        batch.omit("s"), {k: np.stack([s[k] for s in steps]) for k in ("o", "r", "ok", "f")}
    )


def test_writes_are_all_or_nothing():
    tree = labelled().numpy()
    tree[0] = labelled(8).numpy()[7]
    assert (tree.id[0], tree.meta.name[0]) == (7, "row7")
    before = tree.copy()
    with pytest.raises(TypeError, match="id"):
        tree[1] = 0.5
    with pytest.raises(TypeError, match="id"):
        tree *= 0.5
    assert np.array_equal(tree, before)
    tree.tied = tree.x
    tree += 1
    assert tree.x[0, 0] == 8


def test_columns_follow_or_raise():
    tree = labelled().numpy()
    assert tree[::-1].meta.name[0] == np.split(tree, 2)[1].meta.name[1] == "row3"
    assert np.concatenate([tree, tree * 1]).meta.name.shape == (8,)
    with pytest.raises(RuntimeError, match=r"meta\.name"):
        np.sort(tree, 0)


def test_array_trees_as_operands_of_tensor_trees():
    tree = floats()
    assert ttorch.equal(tree * 1 + tree.numpy(), tree * 2)
    assert isinstance(ttorch.stack([tree.numpy()] * 2).a, torch.Tensor)


ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv, np.add, np.divide]


def outcome_and_warnings(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*args)
            result = np.asarray(result.x if isinstance(result, Mapping) else result)
            result = result.dtype, result.strides, repr(result.tolist())
        except (TypeError, ValueError, OverflowError) as error:
            result = type(error)
    return result, [str(warning.message) for warning in caught]


def test_arithmetic_is_numpys_with_its_dtypes_and_warnings():
    rng = random.Random(0)
    reals = [0.0, -0.0, 1.5, -2.0, 0.1, 3e38, 1e-40, 1e300, float("inf"), float("nan")]
    dtypes = ["?", "u1", "i4", "i8", "f2", "f4", "f4", "f8", "f8", "c8"]

    def array(shape, dtype):
        pool = rng.choice([reals, reals[2:5]]) if dtype[0] in "fc" else [0, 1, 7, 127]
        with np.errstate(all="ignore"):
            values = np.array(rng.choices(pool, k=int(np.prod(shape)))).astype(dtype)
        return values.reshape(shape, order=rng.choice("CCF"))

    for _ in range(3000):
        shape, dtype = rng.choice([(), (1,), (5,), (3, 4)]), rng.choice(dtypes)
        left = array(shape, dtype)
        right = array(rng.choice([shape, shape, shape[1:]]), rng.choice([dtype, dtype, "f8"]))
        number = rng.choice([*reals, 3, True, 2**70, 2**53 + 1, np.float64(0.1)])
        function, plain = rng.choice(
            [(rng.choice(ARITHMETIC), (left, other)) for other in (right, number)]
            + [(rng.choice([abs, np.abs, operator.neg]), (left,))]
        )
        trees = [tnp.ndarray({"x": x}) if isinstance(x, np.ndarray) else x for x in plain]
        expected = outcome_and_warnings(function, *plain)
        assert outcome_and_warnings(function, *trees) == expected, (function, plain)


@needs_fast_paths
def test_plain_arithmetic_takes_the_direct_loop(monkeypatch):
    tree = tnp.ndarray({"x": np.full(3, 3.0)})
    monkeypatch.setitem(
        array_kernels.UFUNCS, id(operator.add), array_kernels.UFUNCS[id(operator.mul)]
    )
    assert (tree + tree).x[0] == (tree + 3).x[0] == 9


def test_map_gives_a_numpy_tree():
    tree = tnp.array({"a": [1.0, 4.0], "name": ["p", "q"]})
    result = tree.map(np.sqrt)
    assert type(result) is tnp.ndarray and result.a.tolist() == [1, 2] and result.name == ["p", "q"]
    with pytest.raises(RuntimeError, match="name"):
        tree.map(lambda x: x[:1])


@pytest.mark.parametrize("join", [np.stack, np.concatenate])
def test_a_join_has_numpys_memory_order(join):
    leaf = np.asfortranarray(np.ones((4, 3)))
    assert join([tnp.asarray({"a": leaf})] * 2).a.strides == join([leaf] * 2).strides
