import inspect
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import treetensor_cy as ttorch
from treetensor_cy._table.operators import all_operators

from .helpers import assert_same, by_hand, floats

pytestmark = pytest.mark.usefixtures("all_paths")


def test_every_tensor_function_is_mirrored():
    spaces = {
        torch: ttorch,
        F: ttorch.nn.functional,
        torch.linalg: ttorch.linalg,
        torch.fft: ttorch.fft,
        torch.special: ttorch.special,
    }
    checked = 0
    for source, functions in torch.overrides.get_overridable_functions().items():
        for name in dir(source) if source in spaces else ():
            function = getattr(source, name)
            if (
                not name.startswith(("_", "sym_"))
                and inspect.isroutine(function)
                and function in functions
            ):
                wrapper = getattr(spaces[source], name)
                assert wrapper is not function, name
                assert (wrapper.__name__, wrapper.__doc__) == (name, function.__doc__)
                checked += 1
    assert checked > 700
    assert ttorch.gelu(floats()).a.shape == (4, 3)


def test_every_method_and_property_is_on_the_tree():
    assert [n for n in dir(torch.Tensor) if n[0] != "_" and not hasattr(ttorch.Tensor, n)] == []
    assert ttorch.Tensor.add.__doc__ == torch.Tensor.add.__doc__


def test_the_rest_is_torchs_own():
    for name in "float32 no_grad manual_seed save device Generator optim compile".split():
        assert getattr(ttorch, name) is getattr(torch, name)
    assert ttorch.nn.Linear is torch.nn.Linear
    assert not hasattr(ttorch, "no_such_name")


def test_without_a_tree_a_wrapper_is_torch():
    x = torch.randn(3)
    assert_same(ttorch.stack([x, x], dim=1), torch.stack([x, x], dim=1))
    assert_same(ttorch.max(x, 0), torch.max(x, 0))


def test_plain_dicts_count_as_trees():
    tree = floats()
    assert_same(ttorch.neg(tree.to_dict()), -tree)
    assert_same(tree.to_dict() - tree * 2, -tree)
    assert_same(ttorch.neg({"n": 1, "l": [2.0], "a": np.ones(1)}).l, torch.tensor([-2.0]))
    precise = ttorch.Tensor({"x": torch.ones((), dtype=torch.float64)}) * {"x": 0.1}
    assert precise.x.item() == 0.1
    assert (ttorch.Tensor({"x": [1, 1]}) + {"x": [1, 2]}).x.tolist() == [2, 3]


def test_factories_take_trees_of_sizes():
    assert ttorch.randn({"a": (2, 3), "b": {"c": [4]}}).shape == {"a": (2, 3), "b": {"c": (4,)}}
    assert ttorch.full({"a": (1,), "b": (1,)}, {"a": 1, "b": 2.5}).b.tolist() == [2.5]
    assert ttorch.ones({"state": ((2,), (3,))}).state[1].shape == (3,)
    assert ttorch.randint(0, 5, {"a": (2,)}).a.dtype == torch.int64
    tree = ttorch.Tensor({"s": (torch.ones(2), torch.ones(3)), "name": "x", "n": 1})
    assert ttorch.zeros(tree.shape).shape == tree.shape


def test_torch_functions_accept_trees():
    tree, x = floats(), torch.randn(3)
    assert_same(torch.sin(tree), by_hand(torch.sin, tree), exact=False)
    assert_same(torch.stack([tree, tree]), by_hand(lambda a: torch.stack([a, a]), tree))
    assert_same(F.relu(tree), by_hand(F.relu, tree))
    assert_same(x - tree, by_hand(lambda a: x - a, tree))
    assert_same(x.numpy() - tree, x - tree)
    assert_same(np.float32(2) * tree, tree * 2)
    assert_same(x.where(tree > 0, 0.0), by_hand(lambda a: x.where(a > 0, 0.0), tree))
    layer = torch.nn.Linear(3, 2)
    assert_same(layer(tree), by_hand(layer, tree))


@pytest.mark.parametrize("dunder, function, name, reflected", list(all_operators()))
def test_operators(dunder, function, name, reflected):
    left, right = ((floats(3, 3).abs() * 3 + 1) for _ in range(2))
    if name.startswith("bitwise"):
        left, right = left.long(), right.long()
    operands = (
        [left] if dunder in ("__neg__", "__pos__", "__abs__", "__invert__") else [left, right]
    )
    expected = by_hand(function, *(tree.clone() for tree in operands[:: -1 if reflected else 1]))
    result = getattr(left, dunder)(*operands[1:])
    assert_same(result, expected, exact=False)
    assert (result is left) == name.endswith("_")


def test_trees_in_any_argument():
    tree, low = floats(), floats()
    assert_same(ttorch.clamp(tree, min=low), by_hand(torch.maximum, tree, low))
    assert_same(ttorch.cat([tree, low.a]), by_hand(lambda a: torch.cat([a, low.a]), tree))
    assert tree.sum({"a": 0, "b": 1, "sub": 0}).shape.b == (4,)


def test_a_leaf_applies_to_the_subtree_that_it_faces():
    tree, scales = floats(), ttorch.Tensor({"a": 1.0, "b": 2.0, "sub": 3.0})
    assert_same((tree * scales).sub, tree.sub * 3)
    assert_same(scales * tree, tree * scales)
    row = torch.ones(1, 2)
    assert (
        (ttorch.Tensor({"x": row}) + row).x.shape
        == (row + ttorch.Tensor({"x": row})).x.shape
        == (1, 2)
    )


def test_other_differences_of_structure_raise():
    left, right = ttorch.Tensor({"s": {"a": 1, "b": 2}}), ttorch.Tensor({"s": {"a": 1, "c": 2}})
    with pytest.raises(KeyError, match=r"missing s\.b; extra s\.c"):
        left + right


def test_leading():
    tree = ttorch.Tensor({"a": torch.ones(2), "b": torch.ones(2, 2), "c": torch.ones(2, 2, 3)})
    mask = torch.tensor([True, False])
    results = [
        tree * ttorch.leading(mask),
        ttorch.leading(mask.numpy()) * tree,
        ttorch.where(ttorch.leading(mask), tree, 0.0),
        torch.mul(tree, ttorch.leading(mask)),
        tree.masked_fill(ttorch.leading(~mask), 0),
        tree.clone().mul_(ttorch.leading(mask)),
        tree.mul(other=ttorch.leading(dict.fromkeys(tree, mask))),
    ]
    for result in results:
        assert result[0].min() == 1 and result[1].max() == 0 and result.shape == tree.shape


def test_several_outputs():
    tree = floats()
    best = tree.max(0)
    assert isinstance(best, torch.return_types.max)
    assert_same(best.indices, tree.argmax(0))
    assert_same(torch.var_mean(tree, 0)[1], tree.mean(0), exact=False)
    assert tree[:0].unbind() == ()
    uneven = ttorch.Tensor({"a": torch.ones(4), "b": torch.ones(6)})
    for split in (lambda: uneven.split(2), uneven.unbind, lambda: uneven.chunk(6)):
        with pytest.raises(RuntimeError, match="at a, .* at b"):
            split()


def test_out():
    tree, out = floats(), floats()
    leaf = out.a
    assert ttorch.add(tree, 1, out=out) is out and out.a is leaf
    assert_same(out, tree + 1)
    with pytest.raises(TypeError, match="tree"):
        ttorch.add(tree, 1, out=leaf)


def test_casts():
    tree = ttorch.Tensor({"x": [1.5], "n": [1], "ok": [True], "pair": (torch.ones(1), 2), "s": "s"})
    assert tree.float().dtype == torch.float32 and tree.float().x is tree.x
    for halved in (
        tree.to(torch.half, floats_only=True),
        tree.to("cpu", torch.half, floats_only=True),
    ):
        assert [halved[k].dtype for k in ("x", "n", "ok")] == [torch.half, torch.int64, torch.bool]
    assert tree.to(tree.n).dtype == torch.int64 and tree.to("meta").device.type == "meta"
    assert tree.cpu().x is tree.x and tree.to("cpu", copy=True).x is not tree.x
    assert list(tree.floats()) == ["x", "pair"] and tree.floats().x is tree.x


@pytest.mark.parametrize(
    "draw",
    [
        torch.randn_like,
        lambda x: x.clone().normal_(),
        lambda x: F.dropout(x),
        lambda x: torch.poisson(x.abs()),
    ],
)
def test_random_operations_draw_as_the_loop_does(draw):
    tree = floats()
    tree.b = tree.b.double()
    torch.manual_seed(1)
    expected = by_hand(draw, tree)
    torch.manual_seed(1)
    assert_same(draw(tree), expected)


def test_size_trees():
    tree = ttorch.Tensor({"a": torch.ones(2, 3), "b": {"c": torch.ones(2)}, "s": "text"})
    size = tree.shape
    assert isinstance(size, ttorch.Size) and (size == tree.size()) is True
    assert (size == tree[0].shape) is False and (size != tree[0].shape) is True
    assert (size.numel(), size.count(2)) == (8, 2)
    assert size.index(3).to_dict() == {"a": 1, "b": {"c": None}, "s": "text"}
    assert size[:1] == (2,) and size[0] == 2 and isinstance(size[:1], ttorch.Size)
    assert size.omit("s") == ttorch.Size({"b": {"c": [2]}, "a": (2, 3)})
    assert size.omit("s") != {"a": (2, 3), "b": (9,)}
    with pytest.raises(ValueError):
        size.index(7)


def test_object_trees():
    tree = ttorch.Tensor({"x": [[1.0]], "pair": (torch.ones(1), torch.ones(1).long()), "s": "text"})
    assert isinstance(tree.ndim, ttorch.Object)
    assert 2 * (tree.dim() - 1) == {"x": 2, "pair": (0, 0), "s": "text"}
    assert not tree.is_cuda and tree.is_cpu
    assert tree.is_floating_point().any() and not tree.is_floating_point().all()
    with pytest.raises(RuntimeError, match="all"):
        bool(tree.is_floating_point())
    assert tree.tolist().x == [[1.0]]


def test_totals_and_common_values():
    tree = ttorch.Tensor({"a": torch.ones(2, 3), "b": torch.ones(4), "s": "text"})
    assert (tree.dtype, tree.device) == (torch.float32, torch.device("cpu"))
    assert (tree.numel(), ttorch.numel(tree), tree.nbytes) == (10, 10, 40)
    tree.b = tree.b.long()
    assert tree.dtype.b == torch.int64 and (tree.dtype == torch.float32) is False


def test_equal_and_allclose():
    tree = floats()
    assert ttorch.equal(tree, dict(reversed(tree.clone().items()))) is True
    assert tree.allclose(tree + 1e-9) is True and torch.allclose(tree, tree + 1) is False
    assert tree.allclose(tree + 1, atol=2)
    changed = tree.clone()
    changed.sub.deep.e[3, 2] += 1
    for other in (changed, tree.omit("a"), tree.T, tree.a, {**tree, "sub": tree.a}):
        assert ttorch.equal(tree, other) is False
    assert not ttorch.Tensor({"x": 1, "s": "a"}).equal({"x": 1, "s": "b"})
    assert ttorch.Tensor({"x": 1, "s": ["a"]}).equal({"x": 1, "s": ["a"]})


def test_the_two_vmaps():
    tree = floats()
    assert_same(ttorch.vmap(torch.sum)(tree), tree.sum(1), exact=False)
    assert_same(torch.vmap(lambda row: row.a + row.sub.c)(tree), tree.a + tree.sub.c)


def test_backward_runs_once_for_all_leaves():
    x = torch.ones(2, requires_grad=True)
    shared = x.exp()
    ttorch.Tensor({"a": shared.sum(), "b": (2 * shared).sum()}).backward()
    assert_same(x.grad, 3 * shared.detach(), exact=False)


def test_a_tree_cannot_be_written_into_one_tensor():
    x = torch.zeros(4, 3)
    for write in (x.add_, x.copy_, lambda tree: operator.setitem(x, ..., tree)):
        with pytest.raises(TypeError):
            write(floats())
    assert not x.any()
