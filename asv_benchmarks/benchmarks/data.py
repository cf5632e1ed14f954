"""The trees that the benchmarks work on, as plain dicts."""

import torch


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
