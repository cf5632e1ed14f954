"""Rows on a GPU against the same rows on the CPU. Without a GPU, the CPU stands in for one."""

import numpy as np
import pytest
import torch

import treetensor_cy as ttorch

from .helpers import assert_same, needs_cuda, needs_fast_paths, torch_calls, unchanged

pytestmark = needs_fast_paths


def batch(rows=6, first=0):
    ids = torch.arange(first, first + rows)
    wide = {key: ids[:, None] * torch.tensor([1.0, 2.0, k]) for k, key in enumerate("abcd")}
    strided = (ids * torch.ones(2, 1)).T
    names = [f"row{i}" for i in ids.tolist()]
    return ttorch.Tensor({"id": ids, "odd": ids % 2 == 1, "t": strided, "x": wide, "name": names})


def placed(value, device):
    return value.to(device) if torch.is_tensor(value) else value


MASK = torch.tensor([True, False, False, True, True, False])
INDICES = [2, -1, slice(1, 4), slice(None, None, 2), [4, -1, 0], np.array([1, 5]), MASK.numpy()]
INDICES += [torch.tensor([3, 0]), torch.tensor([-2, 1]), torch.tensor([5, 0, 2])[::2], MASK]
INDICES += [torch.tensor([[0, 1], [4, 3]]), torch.tensor([1, 0]).int(), torch.zeros(6).bool()]


@pytest.mark.parametrize("with_names", [False, True])
@pytest.mark.parametrize("is_placed", [False, True])
@pytest.mark.parametrize("index", INDICES, ids=str)
def test_reads_and_writes(index, is_placed, with_names, accelerator):
    def work(device):
        tree, other = batch().to(device), batch(first=10).to(device)
        if not with_names:
            del tree.name, other.name
        chosen = placed(index, device) if is_placed else index
        before = tree[chosen].clone()
        tree[chosen] = other[chosen].clone()
        written, version = tree.clone(), tree.x.a._version
        tree[chosen] = other[0].cpu().clone()
        assert tree.x.a._version > version or before.id.numel() == 0
        other[chosen] = 1
        return [result.cpu() for result in (before, written, tree, other)]

    with ttorch.general_path():
        expected = work("cpu")
    assert_same(work(accelerator), expected)


WORK = {
    "index_select": lambda t: t.index_select(0, t.id[:2] + 3),
    "repeat": lambda t: t.repeat_interleave(2, dim=0),
    "repeat each": lambda t: t.repeat_interleave(t.id % 3, dim=0),
    "flatten": lambda t: ttorch.stack([t, t]).flatten(0, 1),
    "unsqueeze": lambda t: t.unsqueeze(0),
    "chunk": lambda t: t.chunk(4)[1],
    "detach": lambda t: t.detach(),
    "clone": lambda t: t.clone(),
    "cat": lambda t: ttorch.cat([t, t[:2]]),
    "leading": lambda t: ttorch.where(ttorch.leading(t.odd), t, t * 0),
    "sum": lambda t: t.x.sum(),
    "norm": lambda t: ttorch.Tensor({k: v.repeat(400, 1) for k, v in t.x.items()}).norm(1),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WORK)
def test_results(name, mode, accelerator):
    with mode():
        with ttorch.general_path():
            expected = WORK[name](batch())
        assert_same(WORK[name](batch().to(accelerator)).cpu(), expected)


@pytest.mark.parametrize("index", [[[0, 1], [1, 2]], [[0, -5], [1, 2]]])
@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize("with_gradient", [False, True])
def test_the_last_of_two_writes_to_a_row_wins_in_every_leaf(
    index, is_strided, with_gradient, device, both_paths
):
    index = torch.tensor(index, device=device)
    index = index.T.contiguous().T if is_strided else index
    values = torch.tensor([[1.0, 3.0], [2.0, 4.0]], device=device, requires_grad=with_gradient)
    tree = ttorch.zeros({"a": (6,), "b": (6,)}, device=device)
    tree.name = ttorch.Column([""] * 6)
    names = ttorch.Column(np.array([["1", "2"], ["3", "4"]], dtype=object))
    tree[index] = {"a": values.T, "b": values.T.contiguous(), "name": names}
    assert tree.a.tolist() == tree.b.tolist() == [1, 3, 4, 0, 0, 0] and tree.name[1] == "3"
    if with_gradient:
        tree.sum().backward()
        assert values.grad.tolist() == [[2, 2], [2, 2]]  # as in torch


@pytest.mark.parametrize("rows", [[[0, 1], [1, 2]], ((0, 1), (1, 2))])
def test_the_last_write_wins_with_a_sequence_in_a_tuple(rows, device, both_paths):
    values = torch.tensor([[1.0, 3.0], [2.0, 4.0]], device=device).T[..., None]
    tree = ttorch.zeros({"a": (3, 1), "b": (3, 1)}, device=device)
    tree[rows, :] = {"a": values, "b": values.contiguous()}
    assert tree.a.tolist() == tree.b.tolist() == [[1], [3], [4]]


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("index", [[[[0, 1], [1, 2]]], [torch.tensor([[0, 1], [1, 2]]), ...]])
def test_a_list_that_torch_reads_as_a_tuple(index, device, both_paths):
    values = torch.tensor([[1.0, 3.0], [2.0, 4.0]], device=device).T
    tree = ttorch.zeros({"a": (3,), "b": (3,)}, device=device)
    tree[index] = {"a": values, "b": values.contiguous()}
    assert tree.a.tolist() == tree.b.tolist() == [1, 3, 4]
    tree.name = ["x", "y", "z"]
    assert tree[index].a.equal(tree.a[index])
    assert tree[index].name.tolist() == [["x", "y"], ["y", "z"]]


def test_many_writes_to_few_rows(device):
    rows = ttorch.Tensor({key: torch.arange(3000.0).repeat(500, 1).T for key in "ab"}).to(device)
    tree = ttorch.zeros_like(rows[:3].clone())
    tree[np.arange(3000) % 3] = rows
    assert_same(tree, rows[-3:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_scalar_is_not_rounded_to_half_precision_first(dtype, accelerator):
    leaves = {key: torch.tensor([0, 0.5, 0.001], dtype=dtype, device=accelerator) for key in "abc"}
    assert_same(ttorch.Tensor(leaves).clone().mul_(70000.0).a, leaves["a"].mul_(70000.0))


def test_a_view_writes_through_to_its_strings(accelerator):
    tree = batch().to(accelerator)
    tree[1:3][0] = batch(first=10).to(accelerator)[0]
    assert tree.id[1] == 10 and tree.name[1] == "row10"


def test_two_dimensions(accelerator):
    tree = ttorch.stack([batch(), batch(first=6)]).to(accelerator)
    new, index = batch(2, 20).to(accelerator), torch.tensor([4, -1], device=accelerator)
    tree[0, 1] = new[0]
    assert tree.id[0, 1] == 20 and tree.name[0, 1] == "row20"
    del tree.name, new.name
    tree[1, index] = new
    tree[tree.id == 3] = 0
    assert tree.id.tolist() == [[0, 20, 2, 0, 4, 5], [6, 7, 8, 9, 20, 21]]
    assert_same(tree.x.a[..., 1], tree.id * 2.0)


@pytest.mark.parametrize("fault", ["shape", "dtype", "number", "range"])
def test_a_refused_write_changes_nothing(fault, accelerator):
    tree, rows = batch().to(accelerator), batch(2, 10).to(accelerator)
    rows.x.d = rows.x.d[:, :2] if fault == "shape" else rows.x.d
    rows.odd = rows.x.a[:, 0] if fault == "dtype" else rows.odd
    with unchanged(tree), pytest.raises((RuntimeError, TypeError, IndexError), match="at "):
        tree[[0, 6] if fault == "range" else [0, 1]] = 2 if fault == "number" else rows


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("index", [[0, 6], torch.tensor([[-7]]), (slice(None), [3])])
def test_an_index_from_the_host_is_checked_there(index, device):
    with pytest.raises(IndexError, match="at a"):
        batch().x.to(device)[index]


def test_launches_do_not_grow_with_the_leaves(accelerator):
    tree = batch().x.to(accelerator)
    row, mask = tree[1].clone(), MASK.to(accelerator)
    for work in (tree.clone, lambda: tree.__setitem__(0, row)):
        assert [name for name in torch_calls(work) if "copy" in name] == ["aten::_foreach_copy_"]
    assert torch_calls(lambda: tree[mask]).count("aten::nonzero") == 1
    assert torch_calls(lambda: tree + tree) == ["aten::_foreach_add"]


@pytest.mark.parametrize("capacity", [4, 9, 20])
def test_a_buffer_takes_rows_that_are_on_its_device(capacity, accelerator, monkeypatch):
    monkeypatch.setattr("treetensor_cy._storage.buffer.buffer.HOST_DEVICE_TYPES", set())
    rows = batch(13).pick("id", "odd", "x").to(accelerator)
    with torch.inference_mode():
        buffer = ttorch.Buffer(rows[0], capacity, device=accelerator)
    assert torch_calls(lambda: buffer.add(rows[0])).count("aten::cat") == 1
    assert buffer.extend(rows[1:7]).tolist() == [i % capacity for i in range(1, 7)]
    assert buffer.add(rows[7]) == 7 % capacity
    buffer.extend(rows[8:])
    assert_same(buffer.to_tree(), rows[-capacity:])
    drawn = buffer.sample(5)
    assert_same(drawn, rows[drawn.id])
    assert drawn.id.resize_(999).numel() == 999 and not drawn.odd._is_view()


@needs_cuda
def test_kernels_can_be_captured():
    tree, index = batch().x.cuda(), torch.tensor([-1, 0]).cuda()
    tree.e = tree.a * 2

    def work():
        copy = tree.clone()
        copy[0] = tree[1]
        return (copy[index] * 2 + tree[:2]).repeat_interleave(2, dim=0)

    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    tree += 1
    graph.replay()
    assert_same(result, work())
