"""The trees that the benchmarks work on, as plain dicts."""

import functools

import numpy as np
import torch


def control(*rows):
    return {
        "obs": torch.randn(*rows, 17),
        "action": torch.randn(*rows, 6),
        "reward": torch.randn(rows),
        "done": torch.rand(rows) > 0.9,
    }


def robot(*rows):
    pose = {"position": torch.randn(*rows, 3), "rotation": torch.randn(*rows, 4)}
    arm = {name: torch.randn(*rows, 7) for name in ("joints", "velocities")}
    return {**control(*rows), "obs": {**arm, "gripper": torch.randn(*rows, 2), "pose": pose}}


def tokens(*rows):
    highs = {"input_ids": 30_000, "attention_mask": 2, "token_type_ids": 2}
    return {name: torch.randint(high, (*rows, 48)) for name, high in highs.items()}


def features(*rows):
    sizes = {"joints": 9, "velocities": 9, "goal": 3, "rays": 24}
    return {name: torch.randn(*rows, size) for name, size in sizes.items()}


def mlp():
    sizes = [(64, 17), (64, 64), (6, 64)]
    return {
        f"layer{i}": {"weight": torch.randn(size), "bias": torch.randn(size[0])}
        for i, size in enumerate(sizes)
    }


def named(make):
    """With a string for each row."""

    def make_named(*rows):
        names = np.char.add("row ", np.arange(np.prod(rows, dtype=int)).astype(str))
        return {**make(*rows), "name": names.reshape(rows).tolist()}

    return make_named


def shared(make):
    """Large inputs are made once: where their pages lie changes a copy's time by a fifth."""
    return lambda *rows: dict(_made_once(make, rows, torch.initial_seed()))


@functools.lru_cache(maxsize=2)
def _made_once(make, rows, seed):
    return make(*rows)


def sorted_keys(tree):
    return {k: sorted_keys(v) if isinstance(v, dict) else v for k, v in sorted(tree.items())}


def step(*rows):
    """An RL transition: 14 leaves of up to 100 numbers, three levels deep."""

    def floats(*shape):
        return torch.randn(rows + shape)

    def ints(*shape):
        return torch.randint(0, 9, rows + shape)

    def observation():
        return {
            "joints": floats(24),
            "lidar": floats(96),
            "imu": {"acc": floats(3), "gyro": floats(3)},
        }

    return {
        "obs": observation(),
        "next": observation(),
        "action": floats(8),
        "reward": floats(),
        "done": ints() > 7,
        "info": {"step": ints(), "contacts": ints(4) > 4, "goal": ints(2)},
    }


def params():
    """90 float leaves of about 100 numbers."""
    return {
        f"block{i}": {
            name: {"weight": torch.randn(12, 12), "bias": torch.randn(48)}
            for name in ("query", "value", "out")
        }
        for i in range(15)
    }


def frames(*rows):
    image = torch.randint(0, 255, (*rows, 4, 84, 84), dtype=torch.uint8)
    return {"image": image, "state": torch.randn(*rows, 16)}


def wide(leaves, numel):
    """Float leaves of one size, ten to a node."""
    if leaves <= 10:
        return {f"k{i}": torch.randn(numel) for i in range(leaves)}
    return {f"n{i}": wide(min(10, leaves - i), numel) for i in range(0, leaves, 10)}
