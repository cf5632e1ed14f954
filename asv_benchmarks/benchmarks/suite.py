"""asv's view of the cases: the time and the peak memory of each, by group."""

import functools

import torch

from .case import OURS, prepare
from .cases import CASES


# Not a `setup` method: asv would run that before every call, and time only cold ones.
@functools.cache
def _prepared(name):
    torch.set_num_threads(1)
    return prepare(CASES[name], OURS)[0]


def _benchmark(group):
    class Benchmark:
        params = [[name for name, case in CASES.items() if case.group == group]]
        param_names = ["case"]
        # A fixed number, so that preparing falls into the warm-up and not the calibration.
        number = 100
        warmup_time = 0.3

        def time_call(self, name):
            _prepared(name)()

        def peakmem_call(self, name):
            """Keeps some results, so that they show beside the memory of torch itself."""
            self.kept = [_prepared(name)() for _ in range(20)]

    Benchmark.__name__ = Benchmark.__qualname__ = group.capitalize()
    return Benchmark


globals().update({case.group.capitalize(): _benchmark(case.group) for case in CASES.values()})
