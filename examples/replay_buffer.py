"""A ring buffer that takes an environment's numpy steps and serves batches of tensors."""

import numpy as np
import torch

import treetensor_cy as ttorch


class ReplayBuffer:
    def __init__(self, example, capacity):
        self.rows = ttorch.Tensor(example).new_batch(capacity).to(torch.float32, floats_only=True)
        self.capacity, self.added = capacity, 0

    def add(self, step):
        self.rows[self.added % self.capacity] = step  # all of it, or none
        self.added += 1

    def sample(self, size):
        return self.rows[torch.randint(min(self.added, self.capacity), (size,))]


def new_step(rng, number):
    return {
        "obs": {"image": rng.integers(0, 255, (3, 16, 16), np.uint8), "joints": rng.random(7)},
        "action": rng.random(2),
        "reward": float(number),
        "done": number % 50 == 49,
        "task": f"task {number % 3}",
    }


def main():
    rng = np.random.default_rng(0)
    buffer = ReplayBuffer(new_step(rng, 0), capacity=1000)
    for number in range(2500):
        buffer.add(new_step(rng, number))
    batch = buffer.sample(64)
    assert batch.reward.min() >= 1500
    assert batch.task == [f"task {int(reward) % 3}" for reward in batch.reward]
    print(batch.summary())


if __name__ == "__main__":
    main()
