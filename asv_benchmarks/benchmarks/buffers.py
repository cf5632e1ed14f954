"""`Buffer`, beside a ring of numpy arrays ("hand"), cpprb, and torchrl (under "tensordict")."""

import functools
import logging
import tempfile
from pathlib import Path

import numpy as np
import torch

import treetensor_cy as ttorch

from . import by_hand, data
from .case import OURS, case

SAMPLED = 256


def transition(*rows):
    step = {**data.control(*rows), "next_obs": torch.randn(*rows, 17)}
    return by_hand.apply(lambda leaf: leaf.numpy()[()], step)


def frame(*rows):
    return by_hand.apply(torch.Tensor.numpy, data.frames(*rows))


class NumpyRing:
    def __init__(self, example, capacity):
        self.arrays = {key: np.zeros((capacity, *x.shape), x.dtype) for key, x in example.items()}
        self.capacity, self.at, self.length = capacity, 0, 0
        self.rng = np.random.default_rng(0)

    def add(self, row):
        at = self.at
        for key, array in self.arrays.items():
            array[at] = row[key]
        self.at = (at + 1) % self.capacity
        if self.length < self.capacity:
            self.length += 1

    def extend(self, batch):
        """It counts on batches that divide the capacity."""
        rows = slice(self.at, self.at + len(next(iter(batch.values()))))
        for key, array in self.arrays.items():
            array[rows] = batch[key]
        self.at, self.length = rows.stop % self.capacity, max(self.length, rows.stop)

    def sample(self, size):
        return self[self.rng.integers(self.length, size=size)]

    def __getitem__(self, rows):
        return {key: torch.from_numpy(array.take(rows, 0)) for key, array in self.arrays.items()}


class Cpprb:
    def __init__(self, example, capacity, is_shared):
        import cpprb

        fields = {key: {"shape": x.shape or 1, "dtype": x.dtype} for key, x in example.items()}
        self.buffer = (cpprb.MPReplayBuffer if is_shared else cpprb.ReplayBuffer)(capacity, fields)
        self.shapes = {key: (-1, *x.shape) for key, x in example.items()}

    def add(self, rows):
        self.buffer.add(**rows)

    extend = add

    def sample(self, size):
        return self._as_tensors(self.buffer.sample(size))

    def __getitem__(self, rows):
        return self._as_tensors(self.buffer._encode_sample(rows))

    def _as_tensors(self, rows):
        return {key: torch.from_numpy(rows[key].reshape(s)) for key, s in self.shapes.items()}


class Torchrl:
    def __init__(self, capacity, folder):
        from tensordict import TensorDict
        from torchrl import data

        logging.getLogger("torchrl").setLevel(logging.WARNING)
        if folder:
            storage = data.LazyMemmapStorage(capacity, scratch_dir=folder)
        else:
            storage = data.LazyTensorStorage(capacity)
        self.buffer, self.tree = data.ReplayBuffer(storage=storage), TensorDict
        self.sample = self.buffer.sample

    def __getitem__(self, rows):
        return self.buffer[rows]

    def add(self, row):
        self.buffer.add(self.tree(row))

    def extend(self, batch):
        self.buffer.extend(self.tree(batch, [len(next(iter(batch.values())))]))


class FirstRow:
    """Read only when the libraries' results are compared."""

    def __init__(self, buffer):
        self.items = lambda: buffer[[0]].items()


def _filled(lib, make, capacity, is_shared):
    """Every row is the same, so that samples can be compared."""
    row, folder = make(), tempfile.TemporaryDirectory()
    path = Path(folder.name, "rows") if is_shared else None
    if lib.name == OURS:
        buffer = ttorch.Buffer(row, capacity, path)
    elif lib.name == "hand" and not is_shared:
        buffer = NumpyRing(row, capacity)
    elif lib.name == "cpprb":
        buffer = Cpprb(row, capacity, is_shared)
    elif lib.name == "tensordict":
        buffer = Torchrl(capacity, path)
    else:
        return None, row
    buffer.scratch = folder
    buffer.extend(_repeated(row, capacity))
    return buffer, row


def _repeated(row, count):
    return {key: np.repeat(value[None], count, 0) for key, value in row.items()}


def _time(work, make, capacity, is_shared, lib):
    buffer, row = _filled(lib, make, capacity, is_shared)
    if buffer is None:
        return None
    if work == "sample":
        return lambda: buffer.sample(SAMPLED)
    method, rows = getattr(buffer, work), make() if work == "add" else _repeated(make(), 16)
    first = FirstRow(buffer)

    def write():
        method(rows)
        return first

    return write


for title, *options in [
    ("add", "add", transition, 500_000, False),
    ("extend by 16", "extend", transition, 500_000, False),
    ("sample 256 of 500,000", "sample", transition, 500_000, False),
    ("add, shared on disk", "add", transition, 500_000, True),
    ("sample, shared on disk", "sample", transition, 500_000, True),
    ("add a frame", "add", frame, 4000, False),
    ("extend by 16 frames", "extend", frame, 4000, False),
    ("sample 256 of 4,000 frames", "sample", frame, 4000, False),
]:
    case("buffer", title, name=f"buffer {title}")(functools.partial(_time, *options))
