"""Each workload on awkward trees, sorted by the ratio to the fastest peer.

`python -m asv_benchmarks.corners [tree or workload ...]`
"""

import itertools
import sys
import warnings

import torch

from .benchmarks import data
from .benchmarks.case import OURS, PEERS, Case
from .benchmarks.procedures import comparing, summing
from .benchmarks.workloads import WORK
from .timing import is_slower, measure, ratio_of

ROWS = 16
DTYPES = (torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8)


def flat(count, make=lambda i, shape: torch.randn(shape)):
    return lambda *rows: {f"k{i}": make(i, (*rows, 6)) for i in range(count)}


def deep(*rows):
    tree = flat(1)(*rows)
    for _ in range(40):
        tree = {"x": torch.randn(*rows, 6), "next": tree}
    return tree


def reordered(*rows):
    """Every operand but the first has its keys the other way round."""
    tree = flat(12)(*rows)
    return dict(reversed(tree.items())) if torch.initial_seed() else tree


TREES = {
    "1 leaf": flat(1),
    "3 leaves": flat(3),
    "deep": deep,
    "strided": flat(12, lambda i, shape: torch.randn(shape[::-1]).t()),
    "mixed dtypes": flat(12, lambda i, shape: torch.rand(shape).mul(9).to(DTYPES[i % 6])),
    "reordered keys": reordered,
    "gradients": flat(12, lambda i, shape: torch.randn(shape, requires_grad=True) * 1),
    "Column": data.named(flat(12)),
    "100,000 leaves": lambda *rows: {f"n{i}": flat(100)(*rows) for i in range(1000)},
}
# The table has these on trees of their own.
NEED_OTHER_TREES = {"flatten", "write cell", "write cells", "sample", "chain", "normalise", "lerp_"}
WHOLE_TREE = {"sum": summing, "equal": comparing}
ON_THE_LARGEST = {"x + y", "x * 0.5", "mul_", "clone", "row", "gather", "write row", "stack", "sum"}


def applies(work, tree):
    if tree == "100,000 leaves":
        return work in ON_THE_LARGEST
    if work.startswith("numpy") or work in ("wrap", "write step", "plain dicts"):
        return tree not in ("gradients", "Column")
    if tree == "Column" and work in ("write rows", "mean(0)", "where leading", *WHOLE_TREE):
        return False
    if tree == "mixed dtypes" and work in ("mean(0)", "x * 0.5"):
        return False
    return work not in NEED_OTHER_TREES


def case_for(work, make):
    if work in WHOLE_TREE:
        return Case("corner", work, lambda lib: WHOLE_TREE[work](lib, make(ROWS)))
    return WORK[work].on("corner", work, make, ROWS)


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    works = [name for name in sys.argv[1:] if name not in TREES] or [*WORK, *WHOLE_TREE]
    trees = [name for name in sys.argv[1:] if name in TREES] or TREES
    points = []
    for tree, work in itertools.product(trees, works):
        if applies(work, tree):
            peers = ("hand",) if tree in ("deep", "100,000 leaves") else PEERS
            rounds = 3 if tree == "100,000 leaves" else 7
            times = measure(case_for(work, TREES[tree]), rounds, peers)
            points.append((ratio_of(times), work, tree, times))
    print("| Work | Tree | Ours, µs | Fastest peer | Its time | Ratio |\n" + "| --- " * 6 + "|")
    for ratio, work, tree, times in sorted(points, key=lambda point: point[0]):
        peer = min(set(times) - {OURS}, key=times.get)
        cells = f"{times[OURS]:,.1f} | {peer} | {times[peer]:,.1f} | {ratio:.2f}"
        print(f"| {work} | {tree} | {cells}{'!' * is_slower(times, 1)} |")
    slower = sum(is_slower(point[-1], 1) for point in points)
    print(f"\n{slower} of {len(points)} are slower (!) by more than 5% and 1 µs.")


if __name__ == "__main__":
    main()
