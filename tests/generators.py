"""Random trees for the property tests. Everything follows from the seed."""

import torch

import treetensor_cy as ttorch

DTYPES = [torch.float32] * 6 + [
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
    torch.complex64,
]


def random_outline(rng, depth=0):
    """Nested dicts and tuples with `(shape, dtype)` lists as leaves."""
    if depth and (depth == 3 or rng.random() < 0.7):
        shape = [
            rng.choice([0, 1, 1, 2, 2, 3, 3, 3, 5]) for _ in range(rng.choice([0, 1, 1, 2, 3]))
        ]
        return [shape + [1500] * (rng.random() < 0.1), rng.choice(DTYPES)]
    if depth and rng.random() < 0.2:
        return tuple(random_outline(rng, 3) for _ in range(2))
    count = rng.randint(0, 4) if depth else rng.randint(4, 9)
    return {f"k{i}": random_outline(rng, depth + 1) for i in range(count)}


def random_leaf(rng, shape, dtype, device):
    def make(shape):
        # Quarters, so that arithmetic is exact wherever in a vector it happens.
        return (torch.randint(0, 17, shape) / 4).to(dtype).to(device)

    style = rng.random() if shape else 1
    if style < 0.05:
        return make(shape[::-1]).permute(*reversed(range(len(shape))))
    if style < 0.10:
        return make([2 * shape[0], *shape[1:]])[::2]
    if style < 0.13:
        return make([*shape[:-1], 2 * shape[-1]])[..., ::2]
    if style < 0.20:
        return make([shape[0] + 1, *shape[1:]])[1:]
    return make(shape)


def fill(rng, outline, rows=(), *, device):
    def build(node):
        if isinstance(node, list):
            return random_leaf(rng, [*rows, *node[0]], node[1], device)
        if isinstance(node, tuple):
            return tuple(map(build, node))
        keys = rng.sample(list(node), len(node)) if rng.random() < 0.2 else node
        return {key: build(node[key]) for key in keys}

    return ttorch.Tensor(build(outline))


def outcome(work):
    """What `work` gives, or its error."""
    try:
        return work()
    except (RuntimeError, IndexError, KeyError, TypeError, ValueError) as error:
        return type(error), str(error)


def assert_indistinguishable(fast, general):
    """Two lists of results: same errors, values, dtypes, strides, gradients and aliasing."""
    storages = [{}, {}]
    assert len(fast) == len(general)
    for pair in zip(fast, general):
        trees = [ttorch.Tensor({"r": r}) if ttorch.is_tensor(r) else None for r in pair]
        if any(tree is None for tree in trees):
            assert pair[0] == pair[1], pair
            continue
        assert trees[0].paths() == trees[1].paths()
        for path, *leaves in zip(trees[0].paths(), trees[0].leaves(), trees[1].leaves()):
            forms = [_form(leaf, seen) for leaf, seen in zip(leaves, storages)]
            assert forms[0] == forms[1], path
            torch.testing.assert_close(
                *leaves, equal_nan=True, msg=lambda m, path=path: f"{path} {m}"
            )


def _form(leaf, storages):
    if leaf is None:
        return None
    storage = storages.setdefault(leaf.untyped_storage()._cdata, len(storages))
    place = (leaf.stride(), leaf.storage_offset(), storage) if leaf.numel() else None
    return leaf.dtype, leaf.device, leaf.shape, place, leaf.requires_grad, leaf.is_inference()
