import pytest
import torch

import treetensor_cy as ttorch
from treetensor_cy._facade import transfer

from .helpers import assert_same, by_hand, floats, needs_cuda, needs_fast_paths, torch_calls


def mixed():
    tree = floats()
    tree.update(flag=[True] * 3, count=7, half=torch.randn(3).half(), wide=torch.randn(2).cdouble())
    tree.update(strided=torch.randn(3, 4).T, empty=torch.ones(0), large=torch.randn(200, 200))
    return tree


@needs_fast_paths
@pytest.mark.parametrize(
    "stage",
    [
        lambda leaves: transfer.upload(leaves, torch.device("cpu"), True),
        transfer.download,
        transfer.pin,
    ],
)
def test_staging_on_the_cpu(stage, monkeypatch):
    monkeypatch.setattr(transfer, "STAGED_DEVICE_TYPES", {"cpu"})
    leaves = mixed().leaves()
    moved = stage(leaves)
    assert sorted(moved) == list(range(9))
    for position, tensor in moved.items():
        assert_same(tensor, leaves[position])
        assert tensor.data_ptr() != leaves[position].data_ptr() and not tensor._is_view()
    version = moved[1]._version
    moved[0].add_(1)
    assert moved[1]._version == version


@needs_fast_paths
def test_trees_and_plain_containers_share_the_staging(monkeypatch):
    monkeypatch.setattr(transfer, "STAGED_DEVICE_TYPES", {"cpu"})
    tree = mixed()
    for moved in (tree.to("cpu", non_blocking=True), ttorch.to_device(tree.to_dict(), "cpu")):
        assert_same(moved, tree)
        assert moved["a"] is not tree.a and moved["large"] is tree.large


@pytest.mark.parametrize("device", ["staged cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_key_added_after_a_move_comes_back(device, monkeypatch):
    if device != "cuda":
        monkeypatch.setattr(transfer, "STAGED_DEVICE_TYPES", {"cpu"})
        device = "cpu"
    tree = mixed()
    moved = tree.to(device)
    moved.added = torch.arange(3, device=device)
    assert_same(moved.cpu(), {**tree, "added": torch.arange(3)})


@needs_cuda
def test_small_leaves_cross_in_one_copy():
    tree = floats()
    assert torch_calls(tree.cuda).count("aten::to") == 1
    assert torch_calls(tree.cuda().cpu).count("aten::to") == 1
    assert tree.pin_memory().is_pinned()


@needs_cuda
def test_transfers_on_a_busy_stream():
    trees, stream = [mixed() for _ in range(20)], torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        moved = [tree.to("cuda", non_blocking=True) for tree in trees]
        for tree, there in zip(trees, moved):
            assert_same(there.to("cpu", non_blocking=True), tree)


@needs_cuda
def test_work_on_the_gpu():
    x, y = floats().cuda(), floats().cuda()
    assert torch_calls(lambda: x + y) == ["aten::_foreach_add"]
    assert_same(
        (x - y) / (y.abs() + 1), by_hand(lambda a, b: (a - b) / (b.abs() + 1), x, y), exact=False
    )
    expected = x.clone()
    by_hand(lambda a, b: a.__setitem__(1, b[0]), expected, y)
    x[1] = y[0].cpu()
    assert_same(x, expected)
    assert torch_calls(lambda: x.__setitem__(2, y[0])).count("aten::_foreach_copy_") == 1
    assert_same(x.sum().cpu(), x.cpu().sum(), exact=False)
