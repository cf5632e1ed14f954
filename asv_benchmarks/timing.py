"""Interleaved timing, and the check that competitors compute the same thing."""

import gc
import statistics
import time
import timeit
from collections.abc import Mapping

import numpy as np
import torch


def time_together(calls, rounds=15, seconds=0.004):
    """The median time of each call in microseconds, taking turns so that noise hits all alike."""
    repeats = {
        name: max(1, int(seconds / min(timeit.repeat(call, number=1, repeat=3))))
        for name, call in calls.items()
    }
    samples = {name: [] for name in calls}
    gc.collect()
    gc.freeze()
    for turn in range(rounds):
        for name in list(calls)[:: -1 if turn % 2 else 1]:
            call = calls[name]
            if repeats[name] > 1:
                call()  # the caches hold what the one before left
            start = time.perf_counter()
            for _ in range(repeats[name]):
                call()
            samples[name].append((time.perf_counter() - start) / repeats[name] * 1e6)
    gc.unfreeze()
    return {name: statistics.median(times) for name, times in samples.items()}


def as_plain(result):
    if isinstance(result, (np.ndarray, np.generic)):
        return torch.as_tensor(result)
    if isinstance(result, torch.Tensor):
        return result
    if isinstance(result, Mapping) or hasattr(result, "items"):
        return {key: as_plain(value) for key, value in result.items()}
    if isinstance(result, (list, tuple)):
        return [as_plain(item) for item in result]
    return torch.tensor(result) if isinstance(result, (int, float)) else torch.tensor(0)


def assert_same(ours, theirs):
    torch.testing.assert_close(as_plain(ours), as_plain(theirs), rtol=1e-4, atol=1e-3)


def falls_short(ours, hand):
    """Under 0.95 of the hand-written code, beyond 1 µs of fixed cost."""
    return hand < 0.95 * (ours - 1)
