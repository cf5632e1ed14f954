"""asv's view of the cases: the time and the peak memory of each, by group."""

import torch

from . import programs  # noqa: F401  (registers its cases)
from .cases import CASES, OURS, prepare


def _benchmark(group):
    class Benchmark:
        params = [[name for name, case in CASES.items() if case.group == group]]
        param_names = ["case"]
        # Left to itself, asv times single cold calls, each just after a new setup.
        number = 300
        repeat = (3, 8, 2.0)

        def setup(self, name):
            torch.set_num_threads(1)
            self.call = prepare(name, OURS)
            self.call()

        def time_call(self, name):
            self.call()

        def peakmem_call(self, name):
            """Keeps some results, so that they show beside the memory of torch itself."""
            self.kept = [self.call() for _ in range(20)]

    Benchmark.__name__ = Benchmark.__qualname__ = group.capitalize()
    return Benchmark


globals().update({case.group.capitalize(): _benchmark(case.group) for case in CASES.values()})
