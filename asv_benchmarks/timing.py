"""Interleaved timing, and the check that competitors compute the same thing."""

import gc
import statistics
import time
import timeit
from collections.abc import Mapping

import numpy as np
import torch

from .benchmarks.case import OURS, prepare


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


def measure(case, rounds=21, peers=None, finish=None):
    """Each library's best time. One that has no answer, or another one, has none; "hand" must."""
    expected, calls = None, {}
    for library in (OURS, *(peers or case.peers)):
        for form, call in enumerate(_checked_calls(case, library, expected)):
            calls[library, form] = finish(call) if finish else call
        if library == OURS:
            expected = as_plain(prepare(case, OURS)[0]())
    best = {}
    for (library, _), microseconds in time_together(calls, rounds).items():
        best[library] = min(microseconds, best.get(library, microseconds))
    return best


def _checked_calls(case, library, expected):
    try:
        calls = prepare(case, library)
        for form in range(len(calls) if library != OURS else 0):
            # On inputs of its own, since another form may have written to them.
            assert_same(prepare(case, library)[form](), expected)
    except Exception:
        if library in (OURS, "hand"):
            raise
        return []
    return calls


def ratio_of(times):
    return min(time for library, time in times.items() if library != OURS) / times[OURS]


def is_slower(times, allowed=0.3):
    """Than the fastest peer, by more than 5% and so many µs."""
    return times[OURS] > 1.05 * ratio_of(times) * times[OURS] + allowed


def as_plain(result):
    """Without strings: the tests check those."""
    if isinstance(result, (np.ndarray, np.generic)):
        return torch.tensor(result)
    if isinstance(result, torch.Tensor):
        return result.detach().clone()
    if isinstance(result, Mapping) or hasattr(result, "items"):
        return {key: as_plain(value) for key, value in result.items() if key != "name"}
    if isinstance(result, (list, tuple)):
        return [as_plain(item) for item in result]
    return torch.tensor(result if isinstance(result, (int, float)) else 0)


def assert_same(ours, theirs):
    torch.testing.assert_close(as_plain(ours), as_plain(theirs), rtol=1e-4, atol=1e-3)
