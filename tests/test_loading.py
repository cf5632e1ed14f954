import functools
import os
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, default_collate

import treetensor_cy as ttorch

from .helpers import floats, labelled, needs_cuda, needs_fast_paths, torch_calls


def test_collate():
    samples = [{"x": np.ones(n), "n": n, "s": "a", "none": None} for n in (1, 2)]
    batch = ttorch.collate(samples, ragged=True)
    assert batch.tolist() == {"x": [[1], [1, 1]], "n": [1, 2], "s": ["a", "a"], "none": None}
    with pytest.raises(RuntimeError, match="at x.*ragged=True"):
        ttorch.collate(samples)
    inputs, labels = ttorch.collate([({"x": 1.0}, 0), ({"x": 2.0}, 1)])
    assert inputs.x.tolist() == [1, 2] and labels.tolist() == [0, 1]


def test_default_collate_on_trees():
    tree = labelled()
    assert default_collate([{"tree": row} for row in tree.unbind()])["tree"].equal(tree)


@pytest.mark.parametrize("collate", [None, ttorch.collate, lambda rows: ttorch.stack(list(rows))])
def test_dataset(collate):
    dataset = Subset(ttorch.Dataset(labelled(9)), range(7))
    batches = list(DataLoader(dataset, batch_size=3, collate_fn=collate))
    assert len(batches) == 3 and ttorch.cat(batches).equal(labelled(7))


@needs_fast_paths
def test_a_batch_is_one_gather():
    rows = ttorch.Dataset(floats()).__getitems__([2, 0])
    assert torch_calls(lambda: ttorch.collate(rows)) == []


def test_a_tree_is_not_a_dataset():
    with pytest.raises(TypeError, match=r"ttorch\.Dataset"):
        next(iter(DataLoader(labelled(), batch_size=2)))


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_batches_from_workers_hold_few_descriptors(method):
    tree = labelled(40)
    tree.update({f"small{i}": torch.randn(40, 3) for i in range(30)})
    tree.update({f"large{i}": torch.randn(40, 3000) for i in range(20)})
    tree.ragged = ttorch.NestedTensor([torch.ones(n) for n in range(40)])
    loader = DataLoader(
        ttorch.Dataset(tree), batch_size=2, num_workers=2, multiprocessing_context=method
    )
    started = iter(loader)
    before = len(os.listdir("/proc/self/fd"))
    batches = list(started)
    assert ttorch.cat(batches).equal(tree)
    if ttorch.fast_paths_available():
        assert len(os.listdir("/proc/self/fd")) - before <= 2 * len(batches)


@pytest.mark.parametrize("pinned", [False, pytest.param(True, marks=needs_cuda)])
def test_pinning_keeps_the_tree(pinned, monkeypatch):
    if not pinned:  # torch cannot pin without a GPU
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *device: tensor.clone())
    batch = torch.utils.data._utils.pin_memory.pin_memory([labelled()])[0]
    assert isinstance(batch, ttorch.Tensor) and batch.equal(labelled())
    assert not pinned or batch.is_pinned()


def forbid_large_files(worker):
    """Shared memory is a file, so this stands in for a full /dev/shm."""
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("wrap", [lambda x: {"x": x}, lambda x: (x, 1), lambda x: ({"x": x}, 1)])
@pytest.mark.parametrize("ragged", [False, True])
def test_a_worker_without_shared_memory_raises(wrap, ragged):
    samples = [wrap(torch.ones(100_000 + n * ragged)) for n in range(2)]
    collate = functools.partial(ttorch.collate, ragged=ragged)
    options = {"num_workers": 1, "worker_init_fn": forbid_large_files, "timeout": 20}
    with pytest.raises(RuntimeError, match="too large"):
        next(iter(DataLoader(samples, 2, collate_fn=collate, **options)))


def test_a_loader_that_makes_no_batches_keeps_a_columns_dimensions():
    tree = ttorch.Tensor({"x": torch.ones(2, 1), "name": [["a"], ["b"]]})
    assert next(iter(DataLoader([tree], None))).name.shape == (2, 1)
