"""The data handling of the programs under examples/, and the features with no other case."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import treetensor_cy as ttorch

from . import by_hand, data
from .case import OURS, case, read


def _from_numpy(step):
    return by_hand.apply(torch.as_tensor, step)


@case("examples", "PPO: stack a rollout, unbind, 32 minibatches")
def ppo(lib):
    steps = [
        {
            "obs": {"cart": torch.randn(8, 2), "pole": torch.randn(8, 2)},
            **{key: torch.randn(8) for key in ("action", "log_prob", "value")},
            "reward": np.ones(8, np.float32),
            "alive": np.ones(8, bool),
        }
        for _ in range(128)
    ]
    orders = [part for _ in range(8) for part in torch.randperm(1024).split(256)]

    def on_trees():
        rollout = lib.torch.stack(steps if lib.name == OURS else [lib.tree(s, 8) for s in steps])
        rollout.unbind(0)
        flat = rollout.flatten(0, 1)
        return tuple(flat[rows] for rows in orders)

    def on_dicts():
        rollout = by_hand.join(lambda xs: torch.stack([torch.as_tensor(x) for x in xs]), steps)
        by_hand.split(torch.unbind, rollout)
        flat = by_hand.apply(lambda x: x.flatten(0, 1), rollout)
        return [by_hand.select(flat, rows) for rows in orders]

    return lib.choose(on_trees, hand=on_dicts, DI_treetensor=None)


@case("examples", "replay buffer: add 16 numpy steps, sample 64")
def replay(lib):
    def fields(*rows):
        image = torch.randint(0, 255, (*rows, 3, 16, 16), dtype=torch.uint8)
        obs = {"image": image, "joints": torch.rand(*rows, 7)}
        return {"obs": obs, "action": torch.rand(*rows, 2), "reward": torch.rand(rows)}

    buffer, rows = lib.tree(fields(1000), 1000), torch.randint(1000, (64,))
    steps = [by_hand.apply(torch.Tensor.numpy, fields()) for _ in range(16)]

    def on_trees():
        for at, step in enumerate(steps):
            buffer[at] = step if lib.name == OURS else lib.tree(step)
        return buffer[rows]

    def on_dicts():
        for at, step in enumerate(steps):
            by_hand.write(buffer, at, _from_numpy(step))
        return by_hand.select(buffer, rows)

    return lib.choose(on_trees, hand=on_dicts, DI_treetensor=None)


@case("examples", "multimodal: collate 32 images, captions and names")
def multimodal(lib):
    samples = [
        {
            "image": torch.rand(3, 8, 8).numpy(),
            "tokens": torch.randint(20, (2 + i % 10,)).numpy(),
            "file": f"{i}.jpg",
            "label": 1.0,
        }
        for i in range(32)
    ]

    def ours():
        batch = ttorch.collate(samples, ragged=True)
        return [batch.image, batch.tokens.tensor, batch.label]

    def padded():
        return pad_sequence([torch.from_numpy(s["tokens"]) for s in samples], batch_first=True)

    def on_dicts():
        _ = [s["file"] for s in samples]
        images = torch.from_numpy(np.stack([s["image"] for s in samples]))
        return [images, padded(), torch.tensor([s["label"] for s in samples], dtype=float)]

    def on_tensordict():
        dense = [{key: s[key] for key in ("image", "file", "label")} for s in samples]
        batch = torch.stack([lib.tree(sample) for sample in dense])
        return [batch["image"], padded(), batch["label"].double()]

    return lib.choose(ours=ours, hand=on_dicts, tensordict=on_tensordict)


@case("files", "save and load a batch (hand: torch.save)")
def save_and_load(lib):
    folder, batch = tempfile.TemporaryDirectory(), lib.tree(data.step(256), 256)

    def through(save, load):
        save(batch, Path(folder.name, "batch"))
        return read(load(Path(folder.name, "batch")))

    return lib.choose(
        ours=lambda: through(ttorch.save_file, ttorch.load_file),
        hand=lambda: through(torch.save, torch.load),
    )
