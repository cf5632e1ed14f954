"""Collector processes fill a replay buffer on disk while a learner samples it.

Half-way, everything is stopped without warning, and started again on the same rows.
"""

import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import treetensor_cy as ttorch

TASKS = {"reach": 1.0, "avoid": -1.0}


def new_step(rng):
    """A made-up environment, whose reward is linear in the joints."""
    joints, task = rng.normal(size=3).astype(np.float32), rng.choice(list(TASKS))
    return {
        "obs": {"image": rng.integers(0, 255, (3, 16, 16), np.uint8), "joints": joints},
        "reward": TASKS[task] * joints.sum(),
        "task": task,
        "info": {"contacts": rng.integers(1, 4)} if rng.random() < 0.1 else {},
    }


def collect(buffer):
    rng = np.random.default_rng()
    while True:
        buffer.add(new_step(rng))


def learn(buffer, weights, steps):
    optimizer = torch.optim.SGD([weights], 0.02)
    for _ in range(steps):
        batch = buffer.sample(64)
        sign = torch.where(batch.task == "reach", 1.0, -1.0)
        loss = (sign * (batch.obs.joints @ weights) - batch.reward).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def run(path, weights):
    buffer = ttorch.Buffer.open(path)
    print(f"starting with {len(buffer)} rows")
    spawn = multiprocessing.get_context("spawn")
    collectors = [spawn.Process(target=collect, args=(buffer,), daemon=True) for _ in range(2)]
    wanted = min(len(buffer) + 1000, buffer.capacity)
    for collector in collectors:
        collector.start()
    while len(buffer) < wanted and all(collector.is_alive() for collector in collectors):
        time.sleep(0.01)
    print(f"loss {learn(buffer, weights, 50):.5f}")
    for collector in collectors:
        collector.kill()  # perhaps in the middle of a row
        collector.join()
    buffer.flush()


def main():
    torch.set_num_threads(1)
    example = {**new_step(np.random.default_rng(0)), "info": {"contacts": 0}}
    weights = torch.zeros(3, requires_grad=True)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "replay")
        ttorch.Buffer(example, 50_000, path, fill=0).close()
        run(path, weights)
        run(path, weights)
        print(ttorch.Buffer.open(path, "r").sample(64).summary())


if __name__ == "__main__":
    main()
