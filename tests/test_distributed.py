"""Two gloo ranks on loopback. One pair of processes runs every scenario."""

import datetime
import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist

import treetensor_cy as ttorch
from treetensor_cy import distributed

from .helpers import assert_same, labelled, torch_calls


def tree_of(number):
    """Odd numbers give the keys in reverse order."""
    items = {f"k{i}": torch.full((2, 3), float(i + number)) for i in range(6)}
    items.update(
        n=torch.tensor(number), strided=torch.full((3, 2), number + 0.5).T, empty=torch.ones(0)
    )
    items.update(large=torch.full((300, 300), float(number)).T, sub={"names": [f"r{number}"] * 2})
    return ttorch.Tensor(dict(reversed(items.items())) if number % 2 else items)


def all_reduce(rank):
    tree = tree_of(rank)
    tree.tied = tree.k1
    assert distributed.all_reduce(tree) is tree
    assert tree.omit("tied", "sub").equal((tree_of(0) + tree_of(1)).omit("sub"))
    group = dist.new_group([0, 1])
    assert distributed.all_reduce(tree_of(rank), dist.ReduceOp.MAX, group=group).n == 1
    alone = dist.new_group([1])
    assert distributed.all_reduce(tree_of(rank), group=alone).n == rank
    small = tree_of(rank).omit("large")
    assert torch_calls(lambda: distributed.all_reduce(small)).count("c10d::allreduce_") == 3


def broadcast(rank):
    tree = tree_of(rank)
    tree.short = torch.tensor([rank], dtype=torch.int16)
    assert distributed.broadcast(tree, src=1).equal({**tree_of(1), "short": [1]})


def all_gather(rank):
    given = [tree_of(7), None]
    distributed.all_gather(given, tree_of(rank))
    for trees in (given, distributed.all_gather(tree_of(rank))):
        assert trees[0].equal(tree_of(0)) and trees[1].equal(tree_of(1))


def scatter(rank):
    parts = [tree_of(5), tree_of(6)] if rank == 1 else None
    assert distributed.scatter(tree_of(rank), parts, src=1).equal(tree_of(5 + rank))


def send_and_recv(rank):
    if rank == 0:
        distributed.send(tree_of(4), dst=1)
    else:
        assert distributed.recv(tree_of(1)).equal(tree_of(4))


def disagreements_raise_everywhere(rank):
    for change in ({"extra": 1}, {"x": torch.ones(3, 4)}, {"x": torch.ones(4, 3).double()}):
        tree = labelled()
        tree.update(change if rank else {})
        for collective in (
            distributed.all_reduce,
            distributed.broadcast,
            distributed.all_gather,
            lambda t: distributed.scatter(t, [labelled()] * 2),
            lambda t: distributed.recv(t, 0) if rank else distributed.send(t, 1),
        ):
            with pytest.raises(RuntimeError, match=f"rank 1 has.*{next(iter(change))}"):
                collective(tree)
    with pytest.raises(TypeError if rank else RuntimeError, match="ragged"):
        distributed.all_reduce({"x": ttorch.NestedTensor([[1]]) if rank else torch.ones(1)})
    with pytest.raises(RuntimeError, match="1 trees"):
        distributed.scatter(labelled(), [labelled()])
    all_gather(rank)


class Model(torch.nn.Module):
    def __init__(self, with_unused):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.unused = torch.nn.Parameter(torch.ones(())) if with_unused else None

    def forward(self, batch):
        return batch * self.weight


def data_parallel(rank):
    for unused in (False, True):
        model = torch.nn.parallel.DistributedDataParallel(
            Model(unused), find_unused_parameters=unused
        )
        for _ in range(2):
            model.zero_grad()
            output = model(ttorch.Tensor({"a": {"x": [1.0 + 2 * rank]}, "s": ["name"]}))
            assert isinstance(output, ttorch.Tensor)
            output.sum().backward()
            assert_same(model.module.weight.grad, torch.tensor(2.0))


SCENARIOS = [
    all_reduce,
    broadcast,
    all_gather,
    scatter,
    send_and_recv,
    disagreements_raise_everywhere,
    data_parallel,
]


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    timeout = datetime.timedelta(seconds=30)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=2, rank=rank)
    for scenario in SCENARIOS:
        try:
            scenario(rank)
            report = "passed"
        except BaseException:
            report = traceback.format_exc()
        (folder / f"{scenario.__name__}-{rank}").write_text(report)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), nprocs=2)
    return folder


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_on_two_ranks(name, reports):
    for rank in (0, 1):
        report = (reports / f"{name}-{rank}").read_text()
        assert report == "passed", report
