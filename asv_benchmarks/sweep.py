"""The best hand-written time over ours, by number and size of leaves; then peak memory."""

import subprocess
import sys

import torch

from .benchmarks import data
from .benchmarks.case import OURS, Case
from .benchmarks.procedures import summing
from .benchmarks.workloads import WORK
from .timing import is_slower, measure, ratio_of

COUNTS = (1, 2, 3, 4, 10, 100, 1000, 10_000)
SIZES = (1, 100, 1000, 2000, 4000, 10_000, 100_000, 1_000_000)
MAX_ELEMENTS = 20_000_000
SWEPT = ("x + y", "x.abs()", "add_", "sum")


def case_for(name, count, size):
    if name == "sum":
        return Case("sweep", name, lambda lib: summing(lib, data.wide(count, size)))
    return WORK[name].on("sweep", name, lambda: data.wide(count, size))


def ratio(name, count, size):
    times = measure(case_for(name, count, size), rounds=9, peers=("hand",))
    return f"{ratio_of(times):.2f}" + "!" * is_slower(times)


def peak_megabytes(name, library):
    """Above what the inputs take, in a process of its own."""
    code = f"""if True:
        import re
        from asv_benchmarks.benchmarks.case import prepare
        from asv_benchmarks.sweep import case_for
        call = prepare(case_for({name!r}, 16, 4_000_000), {library!r})[0]
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        before = peak()
        call()
        print(peak() - before)
    """
    return int(subprocess.check_output([sys.executable, "-c", code])) / 1024


def main():
    torch.set_num_threads(1)
    for name in sys.argv[1:] or SWEPT:
        print(f"\n| {name} |", *(f"{size:,} |" for size in SIZES))
        print("| --- |" + " ---: |" * len(SIZES))
        for count in COUNTS:
            cells = [ratio(name, count, n) if count * n <= MAX_ELEMENTS else "" for n in SIZES]
            print(f"| {count:,} |", *(f"{cell} |" for cell in cells), flush=True)
        ours, loop = (peak_megabytes(name, library) for library in (OURS, "hand"))
        print(f"Peak MB: ours {ours:.0f}, loop {loop:.0f}")
    print("\n! marks a point that is slower by more than 5% and 0.3 µs.")


if __name__ == "__main__":
    main()
