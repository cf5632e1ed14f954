"""Prepare a batch twice, with a loop over dicts and with a tree, and time both."""

import timeit

import torch

import treetensor_cy as ttorch


def new_sample():
    return {
        "track": torch.rand(3, 8),
        "speed": torch.rand(6),
        "info": {"lap": torch.randint(0, 10, (1,)), "gear": torch.randint(1, 7, (1,))},
    }


def with_loops(samples, noise):
    def stack(items):
        if isinstance(items[0], dict):
            return {key: stack([item[key] for item in items]) for key in items[0]}
        return torch.stack(items).float()

    def split(node):
        parts = [split(v) if isinstance(v, dict) else v.split(8) for v in node.values()]
        return [dict(zip(node, row)) for row in zip(*parts)]

    batch = stack(samples)
    batch["speed"] = batch["speed"] ** 2 + 1
    batch["info"]["noise"] = noise
    return split(batch), batch["speed"].mean(), batch["track"][:, ::2]


def with_a_tree(samples, noise):
    batch = ttorch.stack(samples).float()
    batch.speed = batch.speed**2 + 1
    batch.info.noise = noise
    return batch.split(8), batch.speed.mean(), batch.track[:, ::2]


def main():
    inputs = [new_sample() for _ in range(32)], torch.randn(32, 4)
    parts, mean, every_other = with_a_tree(*inputs)
    their_parts, their_mean, their_every_other = with_loops(*inputs)
    assert len(parts) == len(their_parts) and all(map(ttorch.equal, parts, their_parts))
    assert mean == their_mean and every_other.equal(their_every_other)

    print("One row:", parts[0][0].omit("track"), sep="\n")
    print("The shapes in one minibatch:", parts[0].shape, sep="\n")
    # In turns, so that other work on the machine slows both alike.
    turns = [
        [timeit.timeit(lambda f=f: f(*inputs), number=20) for f in (with_loops, with_a_tree)]
        for _ in range(100)
    ]
    loops, tree = (min(times) / 20 * 1e6 for times in zip(*turns))
    print(f"loops: {loops:.0f} µs, tree: {tree:.0f} µs, ratio: {loops / tree:.1f}")


if __name__ == "__main__":
    main()
