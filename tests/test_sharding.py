"""FSDP, DTensor leaves and distributed checkpoints, beside the same programs on plain dicts."""

import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

import treetensor_cy as ttorch

from .helpers import assert_same, labelled
from .ranks import on_two_ranks


class Step(ttorch.Tensor):
    """Its constructor does not take what a tree's does."""

    def __init__(self, fields, /):
        super().__init__(fields)


class Declared(ttorch.Schema):
    obs: ttorch.Tensor
    state: tuple
    name: ttorch.Column

    def __init__(self, fields, /):
        super().__init__(**fields)


class Block(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.container, self.layer = container, nn.Linear(4, 4)

    def forward(self, batch):
        assert type(batch) is self.container and list(batch["name"]) == ["a", "b"]
        hidden = self.layer(batch["obs"]["x"] + batch["state"][0]).tanh()
        return self.container({"obs": {"x": hidden}, "state": (hidden * 2,), "name": batch["name"]})


def losses_of(model, new_input, read=lambda out: out["obs"]["x"]):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(4):
        loss = read(model(new_input())).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] * 0.9
    return losses


def assert_trains_like_dicts(rank, shard):
    def train(container):
        torch.manual_seed(0)
        model = shard(nn.Sequential(Block(container), Block(container)))
        x = torch.full((2, 4), 1.0 + rank)
        return losses_of(
            model, lambda: container({"obs": {"x": x}, "state": (x,), "name": [*"ab"]})
        )

    assert train(ttorch.Tensor) == train(Step) == train(Declared) == train(dict)


def fully_shard(model, **options):
    for part in (*model, model):
        fsdp.fully_shard(part, mesh=init_device_mesh("cpu", (2,)), **options)
    return model


def fsdp2(rank):
    assert_trains_like_dicts(rank, fully_shard)
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    assert_trains_like_dicts(rank, lambda model: fully_shard(model, mp_policy=policy))


def fsdp1(rank):
    for precision in (None, fsdp.MixedPrecision(torch.bfloat16, cast_forward_inputs=True)):
        options = {"auto_wrap_policy": fsdp.wrap.ModuleWrapPolicy([Block])}
        options.update(device_id=torch.device("cpu"), mixed_precision=precision)
        assert_trains_like_dicts(rank, lambda m, o=options: fsdp.FullyShardedDataParallel(m, **o))


def ragged_outputs(rank):
    if torch.__version__ < "2.10":  # whose FSDP does not look into a dataclass for outputs
        return
    tokens = ttorch.NestedTensor([torch.ones(n + rank, 4) for n in (1, 3)])

    def train(given, read):
        torch.manual_seed(0)
        model = fully_shard(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))
        return losses_of(model, lambda: given, read)

    expected = train(tokens.concat, lambda out: out)
    assert train(ttorch.Tensor({"t": tokens}), lambda out: out.t.concat) == expected


def sharded_tree():
    """A plain tree and its sharded twin. One rank's shard of `c` is empty."""
    mesh = init_device_mesh("cpu", (2,))
    shapes = {"a": (5, 3), "b": (4,), "c": (1, 3), "d": (2,), "e": (3, 2)}
    plain = ttorch.randn(shapes)
    placements = {"a": Shard(0), "b": Shard(0), "c": Shard(0), "d": Replicate(), "e": Shard(1)}
    return plain, ttorch.Tensor(
        {k: distribute_tensor(plain[k].clone(), mesh, [placements[k]]) for k in plain}
    )


def dtensor_reductions(rank):
    plain, sharded = sharded_tree()
    calls = [lambda t, n=n: getattr(t, n)() for n in "sum mean prod std var max min".split()]
    calls += [lambda t, p=p: t.norm(p, reduce=True) for p in (1, 2, 3, math.inf)]
    calls += [lambda t: t.isfinite().all(), lambda t: (t > 1).all(), lambda t: (t > 1).any()]
    calls += [lambda t: (t > 0).count_nonzero(), lambda t: t.dist(t * 3, reduce=True)]
    for call in calls:
        result = call(sharded)
        assert isinstance(result, DTensor)
        assert_same(result.full_tensor(), call(plain), exact=False)
        assert_same(call(ttorch.Tensor({**sharded, "a": plain.a})), call(plain), exact=False)
    assert sharded.equal(sharded.clone()) and not sharded.equal(sharded + 1)
    for tree in (plain, sharded):
        tree.requires_grad_().norm(reduce=True).backward()
    assert_same(sharded.grad.map(DTensor.full_tensor), plain.grad, exact=False)


def dtensor_updates(rank):
    plain, sharded = sharded_tree()
    for tree in (plain, sharded):
        tree.tied = tree.c.detach()
        tree.mul_((1.0 / tree.norm(reduce=True)).clamp(max=1))
        tree.lerp_(tree * 2, 0.5)
        tree.data *= 3
    assert_same(sharded.map(DTensor.full_tensor), plain, exact=False)
    with pytest.raises(TypeError, match="DTensor at a"):
        ttorch.distributed.all_reduce(sharded)
    model = fully_shard(nn.Sequential(nn.Linear(3, 1)))
    for buffers in (False, True):
        ttorch.to_module(ttorch.ones_like(ttorch.from_module(model, buffers)) + buffers, model)
        assert model[0].bias.full_tensor() == 1 + buffers


class Holder:
    def __init__(self, tree):
        self.tree = tree

    def state_dict(self):
        return {"tree": self.tree}

    def load_state_dict(self, state):
        self.tree = state["tree"]


def checkpoints(rank):
    plain, sharded = sharded_tree()
    rows = labelled()
    rows.update(tokens=ttorch.NestedTensor([[1], [2, 3], [4], [5]]), state=(rows.x + 1,), mode="a")
    for save in (dcp.save, lambda *args, **kwargs: dcp.async_save(*args, **kwargs).result()):
        state = {"ema": sharded, "deep": [{"rows": rows}], "holder": Holder(plain)}
        save(state, checkpoint_id="checkpoint")
        ema, held = ttorch.zeros_like(sharded), ttorch.zeros_like(plain)
        blank = ttorch.zeros_like(rows[[1, 1, 1, 1]])
        leaf, blank.mode = ema.a, "b"
        state = {"ema": ema, "deep": [{"rows": blank}], "holder": Holder(held)}
        dcp.load(state, checkpoint_id="checkpoint")
        assert state["ema"] is ema and ema.a is leaf and blank.equal(rows) and held.equal(plain)
        assert_same(ema.map(DTensor.full_tensor), plain)
    buffer = ttorch.cat([rows.flip(0), rows])
    buffer.tokens = ttorch.cat([rows.tokens * 0, rows.tokens])
    dcp.load({"deep": [{"rows": buffer[:4]}]}, checkpoint_id="checkpoint")
    assert buffer[:4].equal(rows)
    as_dict = {"ema": ttorch.zeros_like(plain).to_dict()}
    dcp.load(as_dict, checkpoint_id="checkpoint")
    assert_same(as_dict["ema"], plain)


reports, test_on_two_ranks = on_two_ranks(
    [fsdp2, fsdp1, ragged_outputs, dtensor_reductions, dtensor_updates, checkpoints]
)
