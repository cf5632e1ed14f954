"""The hand-written loop's time over ours, by number and size of leaves; then peak memory."""

import operator
import subprocess
import sys

import torch

import treetensor_cy as ttorch

from .benchmarks import by_hand, data
from .timing import falls_short, time_together

COUNTS = (1, 2, 3, 4, 10, 100, 1000, 10_000)
SIZES = (1, 100, 1000, 2000, 4000, 10_000, 100_000, 1_000_000)
MAX_ELEMENTS = 100_000_000
# Ours read every leaf of the result.
WORK = {
    "x + y": (lambda x, y: (x + y).leaves(), lambda x, y: by_hand.apply2(operator.add, x, y)),
    "x.abs()": (lambda x, y: x.abs().leaves(), lambda x, y: by_hand.apply(torch.abs, x)),
    "x.add_(y)": (
        lambda x, y: x.add_(y).leaves(),
        lambda x, y: by_hand.apply2(torch.Tensor.add_, x, y),
    ),
    "x.sum()": (lambda x, y: x.sum(), lambda x, y: by_hand.total(x)),
}


def ratio(name, count, size):
    plain = data.wide(count, size), data.wide(count, size)
    trees = [ttorch.Tensor(tree) for tree in plain]
    ours, hand = WORK[name]
    times = time_together({"ours": lambda: ours(*trees), "hand": lambda: hand(*plain)})
    return f"{times['hand'] / times['ours']:.2f}" + "!" * falls_short(times["ours"], times["hand"])


def peak_megabytes(name, side):
    """Above what the inputs take, in a process of its own."""
    code = f"""if True:
        import re, torch, treetensor_cy as ttorch
        from asv_benchmarks.sweep import WORK, data
        inputs = [data.wide(16, 4_000_000) for _ in range(2)]
        inputs = inputs if {side} else map(ttorch.Tensor, inputs)
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        before = peak()
        WORK[{name!r}][{side}](*inputs)
        print(peak() - before)
    """
    return int(subprocess.check_output([sys.executable, "-c", code])) / 1024


def main():
    torch.set_num_threads(1)
    for name in sys.argv[1:] or WORK:
        print(f"\n| {name} |", *(f"{size:,} |" for size in SIZES))
        print("| --- |" + " ---: |" * len(SIZES))
        for count in COUNTS:
            cells = [ratio(name, count, n) if count * n <= MAX_ELEMENTS else "" for n in SIZES]
            print(f"| {count:,} |", *(f"{cell} |" for cell in cells), flush=True)
        print(f"Peak MB: ours {peak_megabytes(name, 0):.0f}, loop {peak_megabytes(name, 1):.0f}")
    print("\n! marks a point under 0.95 once 1 µs of fixed cost is allowed.")


if __name__ == "__main__":
    main()
