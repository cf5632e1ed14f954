import pytest
import torch

import treetensor_cy as ttorch
from treetensor_cy._ops import transfer

from .helpers import (
    assert_same,
    by_hand,
    cpu_as_device,
    floats,
    labelled,
    needs_cuda,
    needs_fast_paths,
    torch_calls,
)


class Name(str):
    pass


# The kernel that skips a move to the CPU does not know this name, so staging gets its turn.
ANOTHER_CPU = Name("cpu")


def mixed():
    tree = floats()
    tree.update(flag=[True] * 3, count=7, half=torch.randn(3).half(), wide=torch.randn(2).cdouble())
    tree.update(strided=torch.randn(3, 4).T, empty=torch.ones(0), large=torch.randn(200, 200))
    return tree


def upload(leaves):
    return transfer.upload(leaves, torch.device("cpu"), True)


def download(leaves):
    with cpu_as_device():
        return transfer.download(leaves)


@needs_fast_paths
@pytest.mark.parametrize("stage", [upload, download])
def test_staging_on_the_cpu(stage):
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
    for moved in (tree.to(ANOTHER_CPU, True), ttorch.to_device(tree.to_dict(), ANOTHER_CPU)):
        assert_same(moved, tree)
        assert moved["a"] is not tree.a and moved["large"] is tree.large


@pytest.mark.parametrize("device", ["staged cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_key_added_after_a_move_comes_back(device, monkeypatch):
    if device != "cuda":
        monkeypatch.setattr(transfer, "STAGED_DEVICE_TYPES", {"cpu"})
        device = ANOTHER_CPU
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


@needs_fast_paths
def test_an_upload_is_one_copy_and_one_split():
    leaves = mixed().leaves()
    calls = torch_calls(lambda: upload(leaves))
    assert calls.count("aten::to") == calls.count("aten::split_with_sizes_copy") == 1


@needs_fast_paths
def test_pinned_leaves_and_graph_capture_are_not_staged(monkeypatch):
    monkeypatch.setattr(transfer, "STAGED_DEVICE_TYPES", {"cpu"})
    tree = floats()
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda leaf: leaf is tree.b)
    moved = tree.to(ANOTHER_CPU, non_blocking=True)
    assert moved.a is not tree.a and moved.b is tree.b
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert tree.to(ANOTHER_CPU).a is tree.a


@needs_fast_paths
def test_a_download_takes_views_and_leaves_strided_ones():
    leaves = [torch.ones(4, dtype=dtype)[1] for dtype in (torch.half, torch.int, torch.long)]
    moved = download([*leaves, torch.ones(1, 4)[:, 1]])
    assert_same(moved, dict(enumerate(leaves)))


def test_an_index_is_uploaded_once_and_never_read_back():
    tree, rows, index = floats().to("meta"), floats(2, 3).to("meta"), torch.tensor([2, 0])
    for work in (lambda: tree[index], lambda: tree.__setitem__(index, rows)):
        assert torch_calls(work).count("aten::to") == 1
    tree[index.to("meta")] = rows  # a meta tensor has no values to read


@needs_cuda
def test_a_pinned_source_is_read_in_stream_order():
    pinned, source = ttorch.zeros_like(floats()).pin_memory(), floats().cuda()
    torch.cuda._sleep(10**8)
    by_hand(lambda host, there: host.copy_(there, non_blocking=True), pinned, source)
    assert_same(pinned.to("cuda", non_blocking=True), source)


@needs_cuda
@pytest.mark.parametrize("write", [lambda t: t.zero_(), lambda t: t.lerp_(t * 2, 0.5)])
def test_foreach_writes_bump_versions_on_the_gpu(write):
    tree = floats().cuda()
    version = tree.a._version
    assert write(tree).a._version > version


@needs_cuda
def test_unsigned_rows_on_the_gpu():
    tree = floats().abs().to(torch.uint16)
    tree.other = floats()
    there = tree.cuda()
    there[0], tree[0] = there[1].clone(), tree[1].clone()
    assert_same(there.cpu(), tree)


@needs_cuda
def test_a_row_write_can_be_captured():
    tree, rows, index = floats().cuda(), floats(2, 3).cuda(), torch.tensor([2, 0]).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tree[index] = rows
    rows += 1
    graph.replay()
    assert_same(tree[index], rows)


@needs_cuda
def test_nccl_reduces_numbers_and_leaves_off_the_current_device(tmp_path):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    torch.distributed.init_process_group("nccl", (tmp_path / "s").as_uri(), world_size=1, rank=0)
    try:
        tree = {"loss": 0.1, "x": torch.ones(2, device=device), "name": "a"}
        assert ttorch.distributed.all_reduce(tree)["loss"] == 0.1
        assert ttorch.distributed.all_gather(tree)[0].x.device == device
        with pytest.raises(ValueError, match="src"):
            ttorch.distributed.recv(tree)
    finally:
        torch.distributed.destroy_process_group()


@needs_cuda
def test_data_parallel_on_the_gpu():
    model = torch.nn.DataParallel(torch.nn.Identity(), [0, torch.cuda.device_count() - 1])
    assert model(labelled(5)).cpu().equal(labelled(5))
