"""Times what needs several processes: a DataLoader with workers, and all_reduce on two ranks."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import treetensor_cy as ttorch

from .benchmarks import by_hand, data
from .timing import assert_same


def in_turns(calls, rounds):
    """Median seconds. The number of calls is fixed, as collectives need."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return [statistics.median(times[name]) for name in calls]


def loader():
    samples = [data.wide(50, 32) for _ in range(32)] * 40
    # Any other start method would send each of the samples' tensors to the workers as a file.
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loaders = {
        name: DataLoader(samples, 32, collate_fn=collate, **options)
        for name, collate in (("tree", ttorch.collate), ("dicts", None))
    }
    assert_same(*(list(each)[0] for each in loaders.values()))
    epochs = {name: lambda each=each: [len(b) for b in each] for name, each in loaders.items()}
    ours, theirs = (40 / seconds for seconds in in_turns(epochs, 5))
    print(f"DataLoader, batches/s: tree {ours:.0f}, dicts {theirs:.0f}, ratio {ours / theirs:.1f}")


def reduce_on(rank, store):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, world_size=2, rank=rank)
    plain = data.params()
    tree = ttorch.tensor(plain)
    calls = {
        "tree": lambda: ttorch.distributed.all_reduce(tree),
        "loop": lambda: by_hand.apply(dist.all_reduce, plain),
    }
    ours, theirs = (seconds * 1e3 for seconds in in_turns(calls, 30))
    assert_same(tree, plain)
    if rank == 0:
        print(f"all_reduce, ms: tree {ours:.2f}, loop {theirs:.2f}, ratio {theirs / ours:.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    loader()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(reduce_on, (Path(folder, "store").as_uri(),), nprocs=2)
