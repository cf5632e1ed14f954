import numpy as np
import pytest
import torch
import torch.nn.functional as F

import treetensor_cy as ttorch

from .helpers import assert_same, by_hand, floats, labelled, unchanged

pytestmark = pytest.mark.usefixtures("both_paths")
INDICES = [
    1,
    -1,
    np.int64(2),
    slice(1, 3),
    slice(None, None, 2),
    ...,
    None,
    [3, 0, 0],
    [True, False, True, False],
    torch.tensor(1),
    torch.tensor([[0, 1], [-1, 2]]),
    np.array([2, 1], dtype=np.int32),
    torch.tensor([True, True, False, False]),
    (slice(None), 0),
    (..., [0, 2]),
    (torch.tensor([0, 1]), torch.tensor([2, 0])),
    [],
]


@pytest.mark.parametrize("index", INDICES, ids=repr)
def test_reading_and_writing_by_any_index(index):
    tree = floats()
    assert_same(tree[index], by_hand(lambda x: x[index], tree))
    assert tree[index].a._is_view() == tree.a[index]._is_view()
    expected, rows = tree.clone(), floats()[index]
    by_hand(lambda x, y: x.__setitem__(index, y), expected, rows)
    tree[index] = rows
    assert_same(tree, expected)


def test_a_tree_of_indices():
    tree = floats()
    index = {"a": 0, "b": slice(1, 3), "sub": torch.tensor([3])}
    assert tree[index].shape == {"a": (3,), "b": (2, 3), "sub": (1, 3)}
    tree[tree < 0] = 0
    assert tree.min() == 0


def test_rows_are_views_in_new_nodes():
    tree = floats()
    with unchanged(tree):
        tree[0].a = torch.zeros(3)
    tree[1:][0] = 7
    assert tree[1].min() == 7


def test_split():
    assert [part.batch_size for part in labelled(7).split(5)] == [5, 2]
    assert [part.batch_size for part in floats(7).split(5)] == [5, 2]
    with pytest.raises(RuntimeError):
        floats(7).split(0)


def test_stack_converts_raw_samples():
    steps = [
        {"r": 0.5 * i, "n": i, "ok": np.bool_(i), "o": np.full(2, i), "l": [i, i]} for i in range(3)
    ]
    assert_same(ttorch.stack(steps), ttorch.stack([ttorch.Tensor(step) for step in steps]))
    assert ttorch.stack([{"r": 1}, {"r": 0.5}]).r.tolist() == [1, 0.5]


def test_join_errors_name_the_sample_and_the_path():
    good = {"obs": {"x": torch.ones(2, 2)}}
    with pytest.raises(KeyError, match=r"sample 1 .*missing obs\.x"):
        ttorch.stack([good, {}, good])
    with pytest.raises(RuntimeError, match=r"obs\.x.*sample 2 .*ragged=True"):
        ttorch.stack([good, good, {"obs": {"x": torch.ones(3, 2)}}])
    with pytest.raises(RuntimeError, match=r"obs\.x.*sample 1"):
        ttorch.cat([good, {"obs": {"x": torch.ones(3, 3)}}])
    with pytest.raises(TypeError, match=r"obs\.x: sample 1 has NoneType"):
        ttorch.stack([good, {"obs": {"x": None}}])
    for pair in ([good, {"obs": 1}], [{"obs": 1}, good]):
        with pytest.raises(KeyError, match="sample 1 .*obs"):
            ttorch.stack(pair)


def test_batch_size():
    assert labelled(5).batch_size == 5
    with pytest.raises(ValueError, match=r"2 at a; 3 at s\.b"):
        _ = ttorch.Tensor({"a": torch.ones(2), "s": {"b": torch.ones(3)}}).batch_size


def test_minibatches():
    tree = labelled(7)
    assert [batch.id.tolist() for batch in tree.minibatches(3)] == [[0, 1, 2], [3, 4, 5], [6]]
    assert len(list(tree.minibatches(3, drop_last=True))) == 2
    first, second = (
        ttorch.cat(
            list(tree.minibatches(3, shuffle=True, generator=torch.Generator().manual_seed(1)))
        )
        for _ in range(2)
    )
    assert first.equal(second) and first.id.tolist() != sorted(first.id.tolist()) == list(range(7))
    with pytest.raises(ValueError):
        tree.minibatches(0)


def test_new_batch_is_a_replay_buffer():
    row = labelled()[3]
    buffer = row.new_batch(5)
    assert buffer.x.shape == (5, 3) and buffer.id.dtype == torch.int64 and not buffer.any()
    buffer[2] = row
    assert buffer[2].equal(row) and buffer.meta.name[1] is None


def mixed():
    return ttorch.Tensor({"a": torch.zeros(4, 2), "b": torch.zeros(4), "z": torch.zeros(4).long()})


@pytest.mark.parametrize(
    "index, change, error",
    [
        (0, {"extra": 1}, KeyError),
        (0, {"z": {"deep": 1}}, KeyError),
        (0, {"z": torch.ones(2).long()}, RuntimeError),
        (0, {"z": 1.5}, TypeError),
        (0, {"z": torch.tensor(1.0)}, TypeError),
        (0, {"z": 2**70}, (RuntimeError, OverflowError, ValueError)),
        (0, {"z": None}, TypeError),
        (0, {"z": torch.ones((), device="meta").long()}, (RuntimeError, NotImplementedError)),
        (4, {}, IndexError),
        ([0, -5], {}, IndexError),
        (torch.tensor([True, False]), {}, IndexError),
        ((0, 0), {"a": 1.0}, IndexError),
        (torch.tensor([0.5]), {}, IndexError),
    ],
)
def test_a_bad_write_changes_nothing(index, change, error):
    tree = mixed()
    with unchanged(tree), pytest.raises(error):
        tree[index] = {"a": torch.ones(2), "b": torch.tensor(1.0), "z": torch.tensor(1), **change}


def test_unwritable_leaves_are_found_first():
    with torch.inference_mode():
        frozen = torch.zeros(4)
    for leaf in (frozen, torch.zeros(4, requires_grad=True), torch.zeros(1).expand(4)):
        tree = mixed()
        tree.last = leaf
        with unchanged(tree), pytest.raises(RuntimeError, match="last"):
            tree[:2] = ttorch.ones_like(tree[:2])
        with unchanged(tree), pytest.raises(RuntimeError, match="last"):
            tree += 1


def test_writes_cast_floats_and_accept_raw_values():
    tree = mixed()
    tree.wide = torch.zeros(4, dtype=torch.float64)
    tree[1] = {"z": True, "a": np.array([0.1, 0.2]), "b": 0.3, "wide": 0.1}
    tree[[2, 3]] = {"z": [5, 6], "a": np.ones((2, 2))[::-1], "b": 1, "wide": [0.1, 0.2]}
    assert_same(tree.a[1], torch.tensor([0.1, 0.2]))
    assert tree.z.tolist() == [0, 1, 5, 6] and tree.wide.tolist() == [0, 0.1, 0.1, 0.2]


def test_overlapping_sources_act_as_copies():
    tree = floats()
    expected = tree[[0, 0, 1, 2]]
    tree[1:] = tree[:-1]
    assert_same(tree, expected)
    expected = tree.flip(0)
    tree[[3, 2, 1, 0]] = tree
    assert_same(tree, expected)
    a, b = tree.a[0].clone(), tree.b[0].clone()
    tree[0] = {"a": tree.b[0].numpy(), "b": tree.a[0].numpy(), "sub": 0}
    assert_same([tree.a[0], tree.b[0]], [b, a])
    indexed = ttorch.Tensor({"i": torch.tensor([1, 0, 2]), "x": torch.zeros(3, 2)[:, 0]})
    indexed[indexed.i[:2]] = {"i": torch.tensor([2, 2]), "x": torch.tensor([5.0, 6.0])}
    assert indexed.x.tolist() == [6, 5, 0]


def test_writes_carry_gradients():
    buffer, row = ttorch.zeros_like(floats()), floats(3).requires_grad_()
    buffer[1] = row
    buffer.sum().backward()
    assert row.grad.min() == 1


def test_in_place_returns_self_and_checks_first():
    tree = floats()
    assert tree.add_(1) is tree and F.relu(tree, inplace=True) is tree and tree.min() >= 0
    bad = floats()
    bad.sub.deep.e = torch.ones(5)
    with unchanged(tree), pytest.raises(RuntimeError, match=r"sub\.deep\.e"):
        tree.add_(bad)
    with unchanged(tree), pytest.raises(KeyError):
        tree.add_(bad.omit("a"))
    tree.last = torch.ones(4, 3).long()
    for write in (
        lambda: tree.mul_(0.5),
        tree.sqrt_,
        lambda: tree.addmm_(torch.ones(4, 1), torch.ones(1, 3)),
    ):
        with unchanged(tree), pytest.raises(RuntimeError, match="last"):
            write()
    with pytest.raises(RuntimeError, match="last"):
        tree.requires_grad_()
    assert not tree.requires_grad


def test_a_late_failure_says_what_was_written():
    tree = ttorch.Tensor({"a": 4, "b": 4, "c": 4})
    with pytest.raises(RuntimeError, match=r"at b\).*already written: a\)"):
        tree //= ttorch.Tensor({"a": 2, "b": 0, "c": 2})


def test_tied_leaves_change_once():
    tree = floats()
    tree.update(same=tree.a, alias=tree.b.view(4, 3), detached=tree.sub.c.detach())
    expected = tree * 2
    assert_same(tree.mul_(2), expected)
    assert_same(tree.add_(tree.clone()), expected * 2)
    different = tree.clone()
    different.same += 1
    with unchanged(tree):
        with pytest.raises(RuntimeError, match="a and same"):
            tree.add_(different)
        with pytest.raises(RuntimeError, match="a and same"):
            tree[0] = different[0]
    assert tree.unsqueeze_(0).same.shape == (1, 4, 3)


def test_in_place_sources_are_read_before_any_write():
    tree = floats()
    expected = tree - tree.a
    assert_same(tree.sub_(tree.a), expected)
    swapped = ttorch.Tensor({**tree, "a": tree.b, "b": tree.a})
    expected = tree + swapped
    assert_same(tree.add_(swapped), expected)


def test_copy_into_mixed_dtypes():
    dtypes = [torch.half, torch.int32, torch.float32, torch.bool, torch.float64] * 4
    tree = ttorch.Tensor({str(i): torch.zeros(3, dtype=dtype) for i, dtype in enumerate(dtypes)})
    source = {key: torch.randn(3) * 9 for key in tree}
    assert_same(tree.copy_(source), by_hand(lambda x, y: x.clone().copy_(y), tree, source))


def test_stack_union():
    samples = [{"r": 1.0, "info": {}}, {"r": 2.0, "info": {"episode": {"n": 7}, "why": "fell"}}]
    batch, present = ttorch.stack_union(samples, fill=-1)
    assert batch.info.episode.n.tolist() == [-1, 7] and batch.info.why.tolist() == [None, "fell"]
    assert present.tolist() == {
        "r": [True] * 2,
        "info": {"episode": {"n": [False, True]}, "why": [False, True]},
    }
    assert ttorch.stack_union(samples, fill=float("nan"))[0].info.episode.n[0].isnan()
    with pytest.raises(KeyError, match="info"):
        ttorch.stack_union([*samples, {"info": 1}])


@pytest.mark.parametrize(
    "index", [1, slice(2), torch.tensor([2, 0]), torch.tensor([1, 0, 1]).bool()]
)
def test_row_writes_that_record_gradients(index, both_paths):
    weights = ttorch.Tensor({key: torch.randn(3, 2) for key in "ab"}).requires_grad_()
    tree, plain = weights * 1, {key: weights[key] * 1 for key in weights}
    tree[index] = (weights * 3)[index]
    for key in plain:
        plain[key][index] = (weights[key] * 3)[index]
    found = [
        torch.autograd.grad(x["a"].sum() + x["b"].sum(), weights.leaves()) for x in (tree, plain)
    ]
    assert_same(*found)
    tree.b = weights.b
    with unchanged(tree), pytest.raises(RuntimeError, match="leaf Variable.*at b"):
        tree[index] = 0
