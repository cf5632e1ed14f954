"""Two gloo ranks on loopback. One pair of processes runs every scenario."""

import collections
import contextlib
import dataclasses
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist

import treetensor_cy as ttorch
from treetensor_cy import distributed

from .helpers import assert_same, labelled, torch_calls
from .ranks import on_two_ranks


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
    rows = ttorch.Tensor({"x": [1, 2], "c": ttorch.Column([[0.5], [1, 2]])})
    assert ttorch.stack(distributed.all_gather(rows[rank])).c == rows.c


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


def plain_values(rank):
    """Whatever had to be converted is put back as the kind of value that it was."""

    def values(number):
        frozen = np.full(2, number)
        frozen.flags.writeable = False
        inner = collections.OrderedDict(f=np.float32(number), back=np.full(3, number)[::-1])
        exact = {"loss": 0.1 + number, "n": 2**60 + number, "row": [number, 0.5], "frozen": frozen}
        return {**exact, "inner": inner, "state": (torch.ones(1) * number, number)}

    mine = values(rank)
    assert distributed.all_reduce(mine) is mine
    assert (mine["loss"], mine["n"], mine["row"]) == (0.1 + 1.1, 2**61 + 1, [1, 1])
    assert type(mine["loss"]) is float and type(mine["inner"]["f"]) is np.float32
    assert mine["frozen"].tolist() == [1, 1] and mine["inner"]["back"].tolist() == [1, 1, 1]
    assert mine["inner"]["f"] == mine["state"][0] == mine["state"][1] == 1
    mine = {**values(rank), "names": [f"r{rank}"], "mode": f"m{rank}"}
    assert ttorch.equal(
        distributed.broadcast(mine, 1), {**values(1), "names": ["r1"], "mode": "m1"}
    )
    assert type(mine["names"]) is list
    if rank == 0:
        distributed.send({"step": 7}, 1)
    else:
        assert distributed.recv({"step": 0}) == {"step": 7}
    with pytest.raises(TypeError, match="mappingproxy.*loss"):
        distributed.all_reduce(types.MappingProxyType({"loss": 1.0}))


@dataclasses.dataclass
class Metrics:
    loss: float


def numbers_in_any_container(rank):
    pair = collections.namedtuple("Pair", "a b")
    mine = {"q": collections.deque([rank + 1.0]), "m": Metrics(rank), "p": pair(rank, 0.5)}
    assert distributed.all_reduce(mine) == {
        "q": collections.deque([3]),
        "m": Metrics(1),
        "p": (1, 1),
    }
    assert mine["p"].a == 1
    gathered = distributed.all_gather([{"t": 0.0}] * 2, {"t": 1.7e9 + rank})
    assert [tree["t"].item() for tree in gathered] == [1.7e9, 1.7e9 + 1]


def all_or_nothing(rank):
    weight = torch.ones(300, 300)
    lazy = torch.ones(2, dtype=torch.cfloat)
    distributed.all_reduce(
        {"w": weight, "t": weight.T, "z": lazy.conj() if rank else lazy, "y": lazy * 1}
    )
    assert weight.max() == 2 and lazy.real.max() == 2
    batch = ttorch.Tensor({"x": torch.zeros(4) + rank, "label": f"r{rank}"})
    with contextlib.nullcontext() if rank else pytest.raises(ValueError, match="label"):
        distributed.broadcast(batch[:2], 1)
    assert batch.x.tolist() == [rank] * 4
    with pytest.raises(Exception, match="pickle|local object"):
        distributed.broadcast({"a": 1.0, "f": (lambda: 0) if rank else None}, 1)


def awkward_memory(rank):
    for leaf in (
        torch.ones(1, 4)[:, 1],
        torch.ones(1).expand(1, 1),
        torch.ones(2).to(torch.uint16),
    ):
        tree = {"a": leaf.fill_(rank)}
        assert [part.a.tolist() for part in distributed.all_gather(tree)][rank] == leaf.tolist()
        assert distributed.broadcast(tree, 1)["a"].long().min() == 1
    tree = ttorch.Tensor({"a": torch.ones(2), "z": torch.ones(1).expand(2) if rank else [1.0, 1.0]})
    with pytest.raises(RuntimeError, match="expanded.*at z"):
        distributed.all_reduce(tree)
    assert tree.a.tolist() == [1, 1]


def uneven_gathers(rank):
    def batch(rows):
        tree = labelled(5)[:rows]
        tree.update(large=torch.rand(rows, 30_000), rank=rows, mode=f"m{rows}")
        tokens = [torch.arange(n + rows) for n in range(rows)]
        tree.tokens = ttorch.NestedTensor(tokens, -1) if rows > 1 else torch.ones(rows, 4).long()
        return tree

    for counts in ((3, 5), (4, 4), (1, 3), (2, 0)):
        torch.manual_seed(0)
        expected = [batch(rows) for rows in counts]
        filled = distributed.all_gather([expected[rank].clone() for _ in counts], expected[rank])
        for trees in (distributed.all_gather(expected[rank]), filled):
            assert all(map(ttorch.equal, trees, expected))
            assert trees[1].x.untyped_storage().resizable()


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
    plain_values,
    numbers_in_any_container,
    all_or_nothing,
    awkward_memory,
    uneven_gathers,
    data_parallel,
]


reports, test_on_two_ranks = on_two_ranks(SCENARIOS)
