"""Train on windows of recorded episodes, which spawned DataLoader workers read from disk."""

import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset

import treetensor_cy as ttorch

HISTORY = 4


def record(path):
    """Made-up episodes of a point that moves at a steady speed."""
    with ttorch.Buffer({"at": [0.0, 0.0], "done": False, "robot": ""}, 100_000, path) as dataset:
        for episode in range(200):
            times = torch.arange(10 + episode % 30)
            at = torch.randn(2) + times[:, None] * torch.randn(2) / 10
            dataset.extend({"at": at, "done": times == times[-1], "robot": f"arm {episode % 3}"})
        dataset.flush()


class Windows(IterableDataset):
    """A worker gets only the buffer's path, and the loader gives each its own seed."""

    def __init__(self, buffer, batches):
        self.buffer, self.batches = buffer, batches

    def __iter__(self):
        for _ in range(self.batches):
            yield self.buffer.sample(64, length=HISTORY + 1, ends="done")


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Linear(2 * HISTORY, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch, "episodes"))
        windows = Windows(ttorch.Buffer.open(Path(scratch, "episodes"), "r"), batches=200)
        loader = DataLoader(windows, None, num_workers=2, multiprocessing_context="spawn")
        for step, window in enumerate(loader):
            loss = (model(window[:, :-1].at.flatten(1)) - window[:, -1].at).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 133 == 0:
                print(f"step {step}: loss {loss:.4f}, first window by {window.robot[0, 0]}")


if __name__ == "__main__":
    main()
