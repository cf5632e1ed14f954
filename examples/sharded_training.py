"""Train a sharded model on two ranks with trees in and out: clip, checkpoint and resume.

The same program then runs on plain dicts, without a break, and must give the same losses.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import treetensor_cy as ttorch

RANKS, STEPS, MAX_NORM, RATE = 2, 20, 0.5, 0.2


class Block(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.container, self.layer = container, nn.Linear(8, 8)

    def forward(self, batch):
        return self.container(
            {**batch, "state": batch["state"] + self.layer(batch["state"]).tanh()}
        )


class Policy(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.container, self.head = container, nn.Linear(8, 3)
        self.blocks = nn.Sequential(Block(container), Block(container))

    def forward(self, batch):
        out = self.head(self.blocks(batch)["state"])
        return self.container({"action": out[:, :2].clone(), "value": out[:, 2].clone()})


def new_model(container):
    torch.manual_seed(0)
    model, mesh = Policy(container), init_device_mesh("cpu", (RANKS,))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    return model, torch.optim.SGD(model.parameters(), RATE)


def new_batch(step):
    generator = torch.Generator().manual_seed(step * RANKS + dist.get_rank())
    state = torch.randn(32, 8, generator=generator)
    return {"state": state}, {"action": state[:, :2].tanh(), "value": state.mean(1)}


def with_trees(folder, steps):
    model, optimizer = new_model(ttorch.Tensor)
    params = ttorch.from_module(model)
    saved = {"params": params.detach(), "average": params.detach().clone()}
    if steps.start > 0:
        dcp.load(saved, checkpoint_id=folder)  # in place, so into the model
    losses = []
    for step in steps:
        batch, target = map(ttorch.Tensor, new_batch(step))
        loss = (model(batch) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        with torch.no_grad():
            params.grad *= (MAX_NORM / (params.grad.norm(reduce=True) + 1e-6)).clamp(max=1)
            optimizer.step()
            saved["average"].lerp_(params, 0.1)
        losses.append(ttorch.distributed.all_reduce({"loss": loss.item() / RANKS})["loss"])
    # Detached anew: FSDP may have given the parameters other memory in its first step.
    dcp.save({**saved, "params": params.detach()}, checkpoint_id=folder)
    return losses


def with_dicts(steps):
    model, optimizer = new_model(dict)
    losses = []
    for step in steps:
        batch, target = new_batch(step)
        errors = [(value - target[key]).flatten() for key, value in model(batch).items()]
        loss = torch.cat(errors).square().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        shared = loss.detach() / RANKS
        dist.all_reduce(shared)
        losses.append(shared.item())
    return losses


def run_rank(rank, folder):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=RANKS, rank=rank)
    first = with_trees(folder / "checkpoint", range(STEPS // 2))
    resumed = with_trees(folder / "checkpoint", range(STEPS // 2, STEPS))
    expected = with_dicts(range(STEPS))
    torch.testing.assert_close(first + resumed, expected, rtol=1e-4, atol=0)
    for step in range(STEPS) if rank == 0 else ():
        print(f"step {step:2}: trees {(first + resumed)[step]:.5f}, dicts {expected[step]:.5f}")
    sys.stdout.flush()
    dist.barrier()
    # Gloo's threads may outlive the group, and abort a Python that is shutting down.
    os._exit(0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run_rank, (Path(scratch),), nprocs=RANKS)
