import copy
import itertools
import random
import warnings

import pytest
import torch
import torch.nn.functional as F

import treetensor_cy as ttorch
from treetensor_cy import NestedTensor
from treetensor_cy._leaves.ragged import buckets, operations

from .helpers import assert_same, needs_fast_paths, torch_calls
from .operator_samples import is_mirrored, op_db
from .ragged_samples import prove


def sequences():
    return [torch.randn(length, 2) for length in (3, 1, 2)]


def test_padding_mask_and_buffer():
    nested = NestedTensor([[1, 2, 3], [4]], padding_value=-1)
    assert nested.tensor.tolist() == [[1, 2, 3], [4, -1, -1]]
    assert nested.mask.tolist() == [[True] * 3, [True, False, False]]
    assert nested.concat.tolist() == [1, 2, 3, 4] and (len(nested), nested.shape) == (2, (2, 3))
    assert (nested > 1).tensor.tolist() == [[False, True, True], [True, False, False]]
    assert NestedTensor.from_tensor_mask(
        nested.tensor.flip(1), nested.mask.flip(1).long()
    ).tolist() == [[3, 2, 1], [4]]


def test_bad_items():
    with pytest.raises(ValueError):
        NestedTensor([])
    with pytest.raises(ValueError, match="item 1"):
        NestedTensor([torch.ones(1), torch.ones(1, 1)])
    with pytest.raises(ValueError, match="rectangular"):
        NestedTensor.from_tensor_mask(torch.ones(1, 2, 2), torch.eye(2)[None])


@pytest.mark.parametrize(
    "index",
    [
        slice(1, None),
        slice(None, None, 2),
        [2, 0, 2],
        torch.tensor([True, False, True]),
        slice(0, 0),
    ],
)
def test_indexing(index):
    items = sequences()
    assert_same(list(NestedTensor(items)[index]), [items[i] for i in torch.arange(3)[index]])


def test_items_are_views_and_can_be_written():
    items = sequences()
    nested = NestedTensor(items)
    nested[-1].zero_()
    nested[1] = torch.ones(1, 2)
    assert nested[2].sum() == 0 and nested[1].sum() == 2
    assert_same(nested[:, 0], torch.stack([item[0] for item in nested]))
    assert_same(list(nested[..., 1]), [item[:, 1] for item in nested])
    with pytest.raises(IndexError):
        nested[3]
    with pytest.raises(RuntimeError, match="shapes"):
        nested[0] = torch.ones(1, 2)


def test_elementwise_work_is_one_kernel(monkeypatch):
    nested = NestedTensor(sequences())
    monkeypatch.setattr(operations, "RaggedCall", None)  # and it needs no lining up
    assert torch_calls(lambda: torch.tanh(nested * nested)) == ["aten::mul", "aten::tanh"]


def test_casts_and_devices():
    nested = NestedTensor(sequences())
    assert nested.to(torch.float64).dtype == nested.double().dtype == torch.float64
    assert nested.to("meta").device.type == "meta" and nested.numel() == 12
    assert torch.equal(copy.deepcopy(nested), nested) and torch.allclose(nested, nested + 1e-9)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("items", [sequences(), [torch.randn(1, 3), torch.randn(2, 2)]])
def test_torch_nested(items):
    converted = NestedTensor(items).to_torch_nested()
    assert converted.is_nested
    assert_same(list(NestedTensor.from_torch_nested(converted)), items)


def test_dim_counts_the_batch_in_methods_too():
    items = sequences()
    nested = NestedTensor(items)
    assert_same(list(nested.cumsum(1)), [item.cumsum(0) for item in items])
    assert_same(nested.select(1, 0), torch.stack([item[0] for item in items]))
    assert nested.is_signed() is True and nested.storage_offset() == [0, 6, 8]
    assert ttorch.NestedTensorFuncWrapper([list, list])() == [[], []]
    with pytest.raises(ValueError):
        ttorch.NestedTensorFuncWrapper([])


WEIGHT = torch.randn(4, 3, dtype=torch.float64)


def random_operation(rng, ndim):
    """The operation on a batch, and on one item."""
    dim = rng.randrange(ndim)
    name = rng.choice(
        ["sum", "mean", "amax", "prod", "logsumexp", "softmax", "log_softmax", "cumsum"]
    )
    outer = rng.choice([dim + 1, dim - ndim])
    return rng.choice(
        [(lambda x: getattr(torch, name)(x, outer), lambda x: getattr(torch, name)(x, dim))] * 6
        + [
            (f, f)
            for f in (lambda x: (2 - x).tanh() * x / WEIGHT[0], lambda x: F.linear(x, WEIGHT))
        ]
        + [(f, f) for f in (lambda x: torch.where(x > 0, x, 0.5), lambda x: F.layer_norm(x, (3,)))]
    )


@pytest.mark.parametrize("seed", range(150))
def test_results_and_gradients_equal_the_loops(seed):
    rng = random.Random(seed)
    ragged = rng.randint(1, 2)
    shapes = [[rng.randint(1, 4) for _ in range(ragged)] + [3] for _ in range(rng.randint(1, 4))]
    items = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    nested = NestedTensor(items, padding_value=float("nan"))
    on_batch, on_item = random_operation(rng, ragged + 1)
    whole = rng.choice([torch.sum, torch.mean, torch.max, torch.std])
    scale = torch.randn(len(items), *[1] * (ragged + 1), dtype=torch.float64)
    actual = [*on_batch(nested * scale), whole(nested)]
    expected = [on_item(x * s) for x, s in zip(items, scale)] + [
        whole(torch.cat([x.flatten() for x in items]))
    ]
    assert_same(actual, expected, exact=False)
    gradients = [
        torch.autograd.grad(sum(r.square().sum() for r in side), items)
        for side in (actual, expected)
    ]
    assert_same(*gradients, exact=False)
    assert torch.equal(NestedTensor.from_tensor_mask(nested.tensor, nested.mask), nested)
    assert nested.tensor[~nested.mask].isnan().all()


def test_empty_items():
    assert NestedTensor([[], [7]]).dtype == torch.int64
    nested = NestedTensor([torch.ones(0), torch.ones(2)])
    assert nested.sum(1).tolist() == [0, 2] and nested.softmax(1).tolist() == [[], [0.5, 0.5]]


def ragged_batch():
    return ttorch.stack(
        [{"n": n, "tokens": torch.full((n,), n), "s": str(n)} for n in (3, 1, 2)], ragged=True
    )


@pytest.mark.parametrize(
    "move",
    [
        lambda t: t[[2, 0]],
        lambda t: t[1:],
        lambda t: t[t.n > 1],
        lambda t: ttorch.cat([t, t[:1]]),
        lambda t: torch.cat([ttorch.stack([t[0], t[0]], ragged=True), t]),
        lambda t: t.split(2)[1],
        lambda t: t.chunk(2)[0],
        lambda t: ttorch.stack(t.unbind(), ragged=True),
        lambda t: t.index_select(0, torch.tensor([1])),
        lambda t: (t * 2 - t).clone().float().to("cpu").add_(0),
        lambda t: t * ttorch.leading(torch.ones(3)),
    ],
)
def test_a_ragged_leaf_follows_its_tree(move):
    moved = move(ragged_batch())
    assert isinstance(moved.tokens, NestedTensor)
    assert moved.tokens.tolist() == [[n] * int(n) for n in moved.n.tolist()]
    assert moved.s.tolist() == [str(int(n)) for n in moved.n]


def test_a_ragged_leaf_in_reductions_and_writes():
    batch = ragged_batch()
    assert batch.sum() == 20 and batch.numel() == 9 and batch.batch_size == 3
    batch[1] = {"n": 7, "tokens": [7], "s": "7"}
    assert batch[1].tokens.tolist() == [7]
    before = batch.clone()
    with pytest.raises(RuntimeError, match="tokens"):
        batch[0] = batch[1]
    assert batch.equal(before)
    for across in (
        lambda: batch.pick("tokens").sort(0),
        lambda: batch.omit("s").cumsum(0),
        lambda: batch.reshape(3, -1),
    ):
        with pytest.raises(RuntimeError, match="tokens"):
            across()


LENGTHS_IN_BLOCKS = (3, 90, 4, 4, 7, 12, 3, 5, 9, 40, 41, 6)
ALONG_ITEMS = {
    "slice": lambda x: x[:, 1:],
    "slice from the end": lambda x: x[:, -3:-1],
    "stepped slice": lambda x: x[:, 1::2],
    "last": lambda x: x[:, -1],
    "roll": lambda x: x.roll(-2, 1),
    "flip": lambda x: x.flip(1),
    "gather": lambda x: x.gather(1, x.argsort(1)),
    "topk": lambda x: x.topk(2, 1, largest=False).values,
    "sort": lambda x: x.sort(1, descending=True).indices,
    "max": lambda x: x.max(1, keepdim=True).values,
    "times its mean": lambda x: x * x.mean(1, keepdim=True),
    "over its sum": lambda x: x / x.sum(1, keepdim=True),
    **{name: lambda x, name=name: getattr(x, name)(1) for name in ("cumsum", "softmax", "prod")},
}


@pytest.mark.parametrize("name", ALONG_ITEMS)
@pytest.mark.parametrize("features", [(), (3,)])
@pytest.mark.parametrize("with_grad", [False, True])
def test_work_along_the_items_needs_no_call_for_each(name, features, with_grad, both_paths):
    work, options = ALONG_ITEMS[name], {"dtype": torch.float64, "requires_grad": with_grad}
    items = [torch.randn(length, *features, **options) for length in range(100, 1, -1)]
    nested = NestedTensor(items)[::2]
    actual, expected = list(work(nested)), [work(item[None])[0] for item in items[::2]]
    assert_same(actual, expected, exact=False)
    assert len(torch_calls(lambda: work(nested))) < 2 * len(nested)
    if actual[0].requires_grad:
        totals = [sum(x.square().sum() for x in side) for side in (actual, expected)]
        assert_same(*[torch.autograd.grad(x, items[::2]) for x in totals], exact=False)


@needs_fast_paths
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_the_loops_over_items_give_torchs_bits(dtype):
    nested = NestedTensor([(torch.randn(n) * 1e4).to(dtype) for n in (5, 0, 70, 1)])
    weights = (torch.randn(4, 1) * 100).to(dtype)
    for work in (lambda: nested.cumsum(1), lambda: nested[:, 1:], lambda: nested * weights):
        assert set(torch_calls(lambda work=work: work().concat)) <= {"aten::flatten", "aten::mul"}
        with ttorch.general_path():
            expected = work().concat
        assert work().concat.equal(expected)


def test_a_slice_of_each_item_is_a_view():
    nested = NestedTensor([[1, 2, 3], [4]])
    nested[:, 1:] += 10
    nested[:, :1].zero_()
    assert nested.tolist() == [[0, 12, 13], [0]]


def test_values_that_tie_with_the_padding():
    nested = NestedTensor([[-torch.inf] * 2, [1.0, torch.nan, 2.0]])
    assert nested.sort(1, descending=True).indices.tolist() == [[0, 1], [1, 2, 0]]


def peak_bytes(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = profile.profiler.kineto_results.events()
    changes = sorted((x.start_ns(), x.nbytes()) for x in events if x.name() == "[memory]")
    return max(itertools.accumulate(change for _, change in changes))


@pytest.mark.parametrize(
    "lengths", [[1] * 10_000 + [200_000], [10, 19] * 40_000], ids=["one long", "many"]
)
def test_memory_follows_the_data(lengths, both_paths):
    nested = NestedTensor.from_concat(torch.ones(sum(lengths)), lengths)
    for reduce in (nested.sum, nested.mean, nested.amax, lambda dim: nested.topk(1, dim)):
        assert peak_bytes(lambda reduce=reduce: reduce(1)) < nested.concat.nbytes
    for scan in (nested.softmax, nested.cumprod):
        assert peak_bytes(lambda scan=scan: scan(1)) < 2.2 * nested.concat.nbytes


@pytest.mark.parametrize("name", ALONG_ITEMS)
def test_work_along_the_items_is_the_same_in_blocks(name, monkeypatch):
    items = [torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in LENGTHS_IN_BLOCKS]
    monkeypatch.setattr(buckets, "_MIN_BLOCK_NUMEL", 32)
    assert len(buckets.blocks_of(NestedTensor(items))) > 3
    work = ALONG_ITEMS[name]
    actual, expected = list(work(NestedTensor(items))), [work(item[None])[0] for item in items]
    assert_same(actual, expected, exact=False)
    if actual[0].requires_grad:
        totals = [sum(x.square().sum() for x in side) for side in (actual, expected)]
        assert_same(*[torch.autograd.grad(x, items) for x in totals], exact=False)


def test_empty_items_beside_a_long_one_stay_in_their_blocks(monkeypatch):
    monkeypatch.setattr(buckets, "_MIN_BLOCK_NUMEL", 4)
    items = [torch.arange(n) for n in (0, 0, 40, 0, 3, 5, 30, 0)]
    assert NestedTensor(items).sum(1).tolist() == [x.sum() for x in items]
    assert NestedTensor(items).cumprod(1).tolist() == [x.cumprod(0).tolist() for x in items]


@needs_fast_paths
@pytest.mark.parametrize("name", ["sum", "mean"])
@pytest.mark.parametrize("features", [(), (3,), (2, 200)])
def test_sums_along_the_items_are_one_loop(name, features):
    items = [torch.randn(n, *features) for n in (5, 0, 70, 1)]
    reduce = getattr(NestedTensor(items), name)
    assert not torch_calls(lambda: reduce(1))
    expected = torch.stack([getattr(item, name)(0) for item in items])
    torch.testing.assert_close(reduce(1), expected, equal_nan=True)
    torch.testing.assert_close(reduce(dim=1, keepdim=True), expected[:, None], equal_nan=True)


def test_a_slice_of_torchs_own_samples():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        reports = [prove(op, limit=8) for op in op_db if is_mirrored(op)]
    assert [line for _, faults in reports for line in faults] == []
    assert sum(counts["unequal", "equal"] for counts, _ in reports) > 2000


def test_parts_of_items_are_written_by_any_index():
    tree = ttorch.Tensor({"x": NestedTensor([torch.zeros(2, 2), torch.zeros(1, 2)])})
    tree[:, -1] += 1
    tree.x[..., 0] = torch.tensor([[5.0], [6.0]])
    tree.x[0, 0, 1] = 7
    tree.x.narrow(1, 0, 1).neg_()
    assert tree.x.tolist() == [[[-5, -7], [5, 1]], [[-6, -1]]]


def test_flatten():
    nested = NestedTensor([torch.ones(2, 3), torch.ones(1, 3)])
    assert nested.flatten(1).lengths.tolist() == [6, 3] and nested.flatten().shape == (9,)


@pytest.mark.parametrize("lengths", [(2, 2), (2, 1)])
def test_probabilities_as_targets_are_ambiguous(lengths):
    nested = NestedTensor([torch.rand(length, 5) for length in lengths])
    with pytest.raises(RuntimeError, match="concat"):
        F.cross_entropy(nested, nested)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3000, 1), (1, 3000)])
def test_a_half_operand_gets_the_gradient_that_it_would_beside_a_dense_batch(dtype, shape):
    dense = torch.ones(*shape[::-1], dtype=dtype).repeat(*[min(2, n) for n in shape])
    weights = torch.ones([min(2, n) for n in shape], dtype=dtype, requires_grad=True)
    (ttorch.NestedTensor(list(dense)) * weights).concat.sum().backward()
    assert weights.grad.equal(torch.autograd.grad((dense * weights).sum(), weights)[0])
