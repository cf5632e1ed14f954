"""That the fast paths are taken, and each way in which one could show."""

import contextlib
import math
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import treetensor_cy as ttorch
import treetensor_cy.numpy as tnp
from treetensor_cy._kernels.elementwise import Elementwise
from treetensor_cy._table.declarations import TABLE
from treetensor_cy._walk.node import is_packed

from .generators import outcome
from .helpers import (
    assert_same,
    by_hand,
    floats,
    many_floats,
    needs_fast_paths,
    run_python,
    torch_calls,
)

pytestmark = needs_fast_paths
ROWS = torch.tensor([2, -1])
OPERATIONS = {
    "stack": lambda t: torch.stack([t, t]),
    "cat": lambda t: torch.cat([t, t], -1),
    "gather": lambda t: t[ROWS],
    "clone": lambda t: t.clone(),
    "scale": lambda t: t * 2,
    "add": lambda t: t + t,
    "cast": lambda t: t.to(torch.complex128),
}


@pytest.mark.parametrize("name", ["stack", "cat", "gather", "clone"])
def test_row_copies_call_no_operator(name):
    tree = floats()
    assert torch_calls(lambda: OPERATIONS[name](tree)) == []
    with ttorch.general_path():
        assert len(torch_calls(lambda: OPERATIONS[name](tree))) == 5


@pytest.mark.parametrize(
    "index", [1, slice(1, 3), ROWS, [0, 1], np.array([True, False, True, False])]
)
def test_row_writes_call_no_operator(index):
    tree, rows = floats(), floats()[index]
    for value in (rows, rows.double().numpy().to_dict()):
        assert torch_calls(lambda value=value: tree.__setitem__(index, value)) == []


def test_strided_rows_and_array_buffers_are_row_copies():
    tree, rows = floats(3, 4).T, floats(3, 2).T
    arrays = floats().numpy()
    for buffer in (tree, arrays):
        assert torch_calls(lambda buffer=buffer: buffer.__setitem__([3, 0], rows)) == []
        assert ttorch.equal(buffer[[3, 0]], rows)
    backwards = arrays[::-1, ::-1]
    assert_same(ttorch.stack([backwards])[0], arrays.tensor().flip(0, 1))


def test_numpy_steps_are_row_copies():
    step = {"o": np.ones(3), "r": 1.0, "d": np.bool_(True), "n": 3}
    assert torch_calls(lambda: ttorch.stack([step, step])) == []


def test_a_chain_runs_one_kernel_per_operation_and_stays_packed():
    x, y, results = many_floats(), many_floats(), []
    calls = torch_calls(lambda: results.append(((x - y) / (y.abs() + 1)).clamp(0, 1).double()))
    assert len(calls) <= 6
    (packed,) = results
    ttorch.stack([packed, packed]), ttorch.cat([packed, packed]), packed.sum(), packed[ROWS]
    packed.norm(reduce=True), packed.equal(packed), x.double().add_(packed), packed.tanh
    assert is_packed(packed) and is_packed(packed.clone())
    assert_same(packed.a, ((x.a - y.a) / (y.a.abs() + 1)).clamp(0, 1).double())
    assert not is_packed(packed)


def test_sums_splits_and_padding_take_their_fast_paths():
    tree, items = floats(), [torch.randn(length, 2) for length in (3, 1)]
    assert torch_calls(tree.sum) == torch_calls(tree.mean) == []
    assert torch_calls(lambda: tree.split(3)) == []
    padding = torch_calls(lambda: ttorch.NestedTensor(items).tensor)
    assert not {"aten::cat", "aten::index_copy_"} & set(padding)
    with ttorch.general_path():
        expected = ttorch.NestedTensor(items).tensor
    assert_same(ttorch.NestedTensor(items).tensor, expected)


def test_one_odd_leaf_does_not_slow_its_siblings():
    tree = floats()
    tree.update(image=torch.ones(300, 300), weight=torch.ones(2, requires_grad=True), name="x")
    assert torch_calls(lambda: tree * 2) == ["aten::mul"] * 2


def test_training_updates_are_packed_under_no_grad():
    layers = [torch.nn.Linear(4, 4) for _ in range(10)]
    params = ttorch.from_module(torch.nn.Sequential(*layers))
    average = params.detach().clone()
    params.grad = ttorch.ones_like(params)
    with torch.no_grad():
        assert torch_calls(lambda: average.lerp_(params, 1.5)) == ["aten::lerp_"]
        assert torch_calls(lambda: params.grad.mul_(0.5)) == []
        assert torch_calls(lambda: params.grad.norm(reduce=True)) == []
    assert params.grad.max() == params.grad.min() == 0.5


def test_larger_leaves_share_a_foreach_kernel_per_dtype():
    many = ttorch.Tensor({str(i): floats(40_000) for i in range(5)})
    tree = ttorch.Tensor({"single": many, "double": many.double()})
    assert torch_calls(lambda: tree * 2) == ["aten::_foreach_mul"] * 2
    assert torch_calls(lambda: tree.single.tanh_()) == ["aten::_foreach_tanh_"]
    assert_same(tree.clamp(-1, 0.5), by_hand(lambda x: x.clamp(-1, 0.5), tree))
    assert_same(tree.lerp(-tree, 0.25), by_hand(lambda x: x.lerp(-x, 0.25), tree))


@contextlib.contextmanager
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("index", [ROWS, ROWS.abs().int(), [0, -1], torch.arange(4) > 1])
def test_large_gathers_use_index_select(index):
    tree = floats(4, 300_000)
    with two_threads():
        assert torch_calls(lambda: tree[index]) == ["aten::index_select"] * 5
    assert_same(tree[index], by_hand(lambda x: x[index], tree))


def test_large_copies_share_a_foreach_kernel():
    tree = ttorch.Tensor({str(i): floats(2, 300_000) for i in range(5)})
    with two_threads():
        for work in (tree.clone, lambda: tree.__setitem__(0, tree[1])):
            assert torch_calls(work).count("aten::_foreach_copy_") == 1
    assert_same(tree.clone()[0], tree[1])


class Special(torch.Tensor):
    pass


def freed():
    x = torch.ones(4)
    x.untyped_storage().resize_(0)
    return x


SPECIAL_LEAVES = {
    "negated": lambda: torch._neg_view(torch.randn(4)),
    "imaginary": lambda: torch.randn(4, 1, dtype=torch.cfloat).conj().imag,
    "conjugated": lambda: torch.randn(4, dtype=torch.cfloat).conj(),
    "zero": lambda: torch._efficientzerotensor(4),
    "meta": lambda: torch.ones(4, device="meta"),
    "subclass": lambda: torch.randn(4).as_subclass(Special),
    "grad": lambda: torch.randn(4, requires_grad=True),
    "channels last": lambda: torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last),
    "one channel last": lambda: torch.randn(4, 1, 2, 2).to(memory_format=torch.channels_last),
    "expanded": lambda: torch.randn(1).expand(4),
    "six dimensions": lambda: torch.randn(4, 1, 2, 1, 2, 2),
    "nine dimensions": lambda: torch.randn(4, *[1] * 8),
    "lazy clone": lambda: torch._lazy_clone(torch.randn(4)),
}


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("kind", SPECIAL_LEAVES)
def test_special_leaves_get_what_torch_gives(kind, operation):
    tree = ttorch.Tensor({key: SPECIAL_LEAVES[kind]() for key in "abcde"})
    actual, expected = OPERATIONS[operation](tree).a, OPERATIONS[operation](tree.a)
    assert_same(actual, expected)
    facts = [(type(x), x.stride(), x.requires_grad) for x in (actual, expected)]
    assert facts[0] == facts[1]


def test_a_contiguous_negated_scalar():
    tree = ttorch.Tensor({key: torch.tensor([1 + 2j]).conj().imag for key in "abcde"})
    assert tree.sum() == -10 and tree.clone().a == -2
    tree[0] = ttorch.Tensor(dict.fromkeys(tree, 5.0))
    assert tree.a == 5


def test_sparse_and_freed_leaves():
    sparse = ttorch.Tensor({key: torch.eye(2).to_sparse() for key in "abcde"})
    assert (sparse * 2).clone().a.is_sparse and sparse.mul_(2).sum() == 20
    assert not is_packed(ttorch.zeros_like(ttorch.Tensor({key: freed() for key in "abcde"})))


def test_writing_to_a_lazy_clone_leaves_its_source_alone():
    source = floats()
    before = source.clone()
    ttorch.Tensor(by_hand(torch._lazy_clone, source)).add_(1)
    ttorch.Tensor(by_hand(torch._lazy_clone, source))[0] = floats(3)
    assert_same(source, before)


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_transforms_see_every_leaf(operation):
    tree = floats(2, 4, 3)
    assert_same(torch.vmap(operation)(tree).a, torch.vmap(operation)(tree.a))
    assert_same(torch.func.functionalize(operation)(tree[0].repeat(1, 1)).a, operation(tree.a[0]))
    with forward_ad.dual_level():
        dual = tree[0].map(forward_ad.make_dual, tree[1])
        assert_same(
            forward_ad.unpack_dual(operation(dual).a).tangent,
            forward_ad.unpack_dual(operation(dual.a)).tangent,
        )


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch cannot trace")
@pytest.mark.filterwarnings("ignore:.*jit")
def test_tracing_records_the_leaves():
    traced = torch.jit.trace(
        lambda x: (ttorch.Tensor(dict.fromkeys("abcde", x)) * 2).clone().a, torch.ones(2)
    )
    assert traced(torch.zeros(2)).tolist() == [0, 0]


@pytest.mark.parametrize("base", [TorchFunctionMode, TorchDispatchMode])
def test_modes_see_every_call(base):
    seen = []

    def record(self, func, types, args=(), kwargs=None):
        seen.append(func)
        return func(*args, **(kwargs or {}))

    hook = "__torch_function__" if base is TorchFunctionMode else "__torch_dispatch__"
    tree = floats()
    with type("Mode", (base,), {hook: record})():
        tree.clone(), tree * 2
    assert len(seen) == 10


def test_autocast_takes_the_general_path():
    tree = many_floats()
    with torch.autocast("cpu"):
        assert not is_packed(tree * 2)


@pytest.mark.parametrize("make", [floats, many_floats])
def test_each_leaf_has_its_own_version(make):
    result, weight = make() * 2, torch.ones(3, requires_grad=True)
    loss = (result.a * weight).sum()
    result.b.add_(1)
    loss.backward()
    assert_same(weight.grad, result.a.sum(0))


@pytest.mark.parametrize(
    "write", [lambda t: t.add_(1), lambda t: t.tanh_(), lambda t: t.__setitem__(0, floats(3))]
)
def test_raw_writes_bump_the_version(write):
    tree = floats()
    loss = (tree.a * torch.ones(3, requires_grad=True)).sum()
    write(tree)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_each_leafs_graph_is_its_own():
    tree = floats(5000).requires_grad_()
    result = tree.tanh()
    result.a.sum().backward()
    assert tree.b.grad is None
    result.b.sum().backward()
    assert_same(tree.b.grad, 1 - result.b.detach() ** 2, exact=False)


@pytest.mark.parametrize("made_in_inference", [False, True])
def test_a_leaf_opened_later_keeps_the_mode_of_its_operation(made_in_inference):
    source = many_floats()
    with torch.inference_mode(made_in_inference):
        packed, other = source * 2, source * 3
    with torch.inference_mode(not made_in_inference):
        assert other.clone().a.is_inference() != made_in_inference
        assert packed.a.is_inference() == made_in_inference
    with pytest.raises(RuntimeError) if made_in_inference else contextlib.nullcontext():
        other.add_(1)


def test_zero_dimensional_leaves_promote_as_in_torch():
    tree = ttorch.Tensor({f"k{i}": torch.ones([2] * (i % 2)).half() for i in range(10)})
    scalar = torch.tensor(2.0, dtype=torch.float64)
    assert_same(tree + scalar, by_hand(lambda x: x + scalar, tree))
    counts = by_hand(lambda x: torch.full(x.shape, 100_000), tree)
    assert_same((tree / 100) * counts, by_hand(lambda x, n: (x / 100) * n, tree, counts))


def test_shallow_copies_of_a_packed_tree_share_leaves():
    packed = many_floats() * 2
    for shared in (packed.copy(), packed.float(), packed.to_dict(), packed.pick("a")):
        assert shared["a"] is packed.a
    source = many_floats()
    doubled, before = source * 2, source.a.clone()
    twin = doubled.clone()
    source.zero_(), twin.zero_()
    assert_same(doubled.a, before * 2)


RESULTS = {
    **OPERATIONS,
    "sum": lambda t: {"a": t.sum()},
    "copy": ttorch.tensor,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "mask": lambda t: {"a": ttorch.NestedTensor(t.a).mask},
    "ragged": lambda t: {"a": ttorch.NestedTensor(list(t.a)).concat},
    "numpy scalar": lambda t: ttorch.Tensor({"a": np.float32(1)}),
    "copied array": lambda t: ttorch.Tensor({"a": np.ones(3)[::-1]}),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_own_ordinary_storage(name):
    grown, target, freed = (RESULTS[name](floats())["a"] for _ in range(3))
    assert grown.resize_(100_000).fill_(1).count_nonzero() == 100_000
    assert torch.ones(5000, out=target.resize_(0)).count_nonzero() == 5000
    assert freed.untyped_storage().resize_(0).nbytes() == 0


def test_a_refused_resize_leaves_the_tree_sound():
    tree = ttorch.Tensor({"own": torch.ones(3), "lent": np.ones(3, np.float32)})
    with pytest.raises(RuntimeError, match="not resizable.*at lent"):
        tree.resize_(12_000_000)
    assert tree.shape == (3,)
    with pytest.raises(RuntimeError, match="not resizable.*at lent"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ttorch.neg(ttorch.ones({"own": (9000,), "lent": (9000,)}), out=tree)
    assert tree.lent.tolist() == [1, 1, 1]
    assert tree.clone().resize_(12_000_000).fill_(1).count_nonzero() == 24_000_000


PACKED = [
    name
    for name, row in TABLE.items()
    if isinstance(row.kernel, Elementwise) and name.isidentifier() and "__" not in name
]
EXTREMES = [0.0, 1.0, -3.0, 1e-20, 11.2, 89.0, -89.0, 710.0, 1e8, 1e20, 3e38, math.inf, math.nan]


@pytest.mark.filterwarnings("ignore")  # torch warns of some of these calls
@pytest.mark.parametrize("name", PACKED)
def test_packing_does_not_change_extreme_values(name):
    function = getattr(ttorch, name.removeprefix("special_").replace("log_sigmoid", "logsigmoid"))
    compared = 0
    for dtype in (torch.float32, torch.float64, torch.complex64, torch.int16):
        values = torch.tensor(EXTREMES).to(dtype)
        pairs = torch.cartesian_prod(values, values).T.contiguous()
        x, y = (ttorch.Tensor(dict(zip(map(str, range(999)), side.split(1)))) for side in pairs)
        for operands in ([x], [x, y], [x, y, x], [x, y == 1, 1], [x, 1], [y == 1, x, y]):
            fast = outcome(lambda operands=operands: function(*operands))
            with ttorch.general_path():
                general = outcome(lambda operands=operands: function(*operands))
            if isinstance(general, ttorch.Tensor):
                joined = [torch.cat(side.leaves()) for side in (fast, general)]
                torch.testing.assert_close(*joined, equal_nan=True)
                compared += 1
    assert compared


def test_overlapping_general_path_blocks():
    first, second, tree = ttorch.general_path(), ttorch.general_path(), floats()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert torch_calls(tree.clone) != []
    second.__exit__(None, None, None)
    assert torch_calls(tree.clone) == []


def test_without_the_exchange_table_everything_takes_the_general_path():
    run_python(
        """
        import pickle, torch
        torch.Tensor.__dlpack_c_exchange_api__ = None
        import treetensor_cy as ttorch
        assert not ttorch.fast_paths_available()
        tree = ttorch.Tensor({key: torch.ones(2) for key in "abcde"})
        tree[0] = ttorch.stack([tree, tree * 2])[1, 0]
        assert pickle.loads(pickle.dumps(tree.add_(1))).sum() == 25
        """
    )


def test_importing_is_light_and_works_in_any_mode():
    run_python(
        """
        import sys, torch
        with torch.inference_mode(), torch.device("meta"):
            import treetensor_cy as ttorch
        assert ttorch.fast_paths_available()
        (ttorch.Tensor({"a": 1.0, "b": 2}) * 2).add_(1).sum()
        assert not {"torch._dynamo", "safetensors", "treetensor_cy.numpy"} & set(sys.modules)
        """
    )


@pytest.mark.parametrize("index", [[3], [3, 0], [1, 1, -1, 2], [True, False, True, True, False]])
@pytest.mark.parametrize(
    "leaf",
    [
        torch.arange(15.0).view(3, 5).t(),
        torch.arange(40).view(5, 8)[:, 1::3],
        torch.arange(12.0)[::2].expand(5, 6),
        torch.arange(5.0)[:, None].expand(5, 4),
        torch.arange(10.0).view(1, 10)[:, ::2].t(),
    ],
)
def test_rows_of_a_strided_matrix_have_the_values_and_strides_of_the_plain_call(leaf, index):
    found, expected = ttorch.Tensor({"x": leaf})[torch.tensor(index)].x, leaf[torch.tensor(index)]
    assert found.equal(expected) and found.stride() == expected.stride()
    for array in (leaf.numpy(), leaf.numpy()[::-1, ::-1]):
        found, expected = tnp.ndarray({"x": array})[np.array(index)].x, array[np.array(index)]
        assert np.array_equal(found, expected) and found.flags.c_contiguous


def test_a_stack_of_batches_stacks_their_columns(all_paths):
    first = ttorch.Tensor({"x": torch.arange(3), "name": ["a", "b", "c"]})
    stacked = ttorch.stack([first, first.flip(0)])
    assert stacked.name.tolist() == [["a", "b", "c"], ["c", "b", "a"]]
    assert stacked[1, 0].name == "c" and stacked[1, 0].x == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("count", "length"), [(8, 408), (30, 40), (30, 5000)])
@pytest.mark.parametrize("name", ["mul_", "div_", "add_", "sub_", "mul", "div", "clamp_max_"])
def test_a_scalar_is_not_rounded_to_half_precision_first(dtype, count, length, name):
    for scalar in (0.9, 1e-8, 65000.0):
        leaves = {f"k{i}": torch.randn(length).mul(1e-3).to(dtype) for i in range(count)}
        expected = {key: getattr(leaf.clone(), name)(scalar) for key, leaf in leaves.items()}
        found = getattr(ttorch.Tensor(leaves), name)(scalar)
        assert all(found[key].equal(expected[key]) for key in leaves)


def test_a_gradient_written_into_a_piece_reaches_its_source():
    tree, weight = ttorch.Tensor({"x": torch.ones(4, 2)}), torch.full((2,), 3.0, requires_grad=True)
    first, second = tree.chunk(2)
    first.x.mul_(weight)
    (tree.x.sum() + first.x.sum() + second.x.sum()).backward()
    assert tree.x[:, 0].tolist() == [3, 3, 1, 1] and weight.grad.tolist() == [4, 4]
