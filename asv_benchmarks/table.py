"""Prints treetensor_cy beside every peer: `python -m asv_benchmarks.table [group or case ...]`."""

import argparse
import os
import statistics
import subprocess
import sys
import warnings

import torch

import treetensor_cy as ttorch

from .benchmarks.case import OURS, PEERS
from .benchmarks.cases import CASES
from .timing import is_slower, measure, ratio_of, time_together

GROUPS = (
    "everyday",
    "wide",
    "large",
    "ragged",
    "buffer",
    "schema",
    "toolkit",
    "basics",
    "examples",
    "files",
)


def print_header(title, peers=PEERS):
    print(f"\n| {title} | {OURS} | {' | '.join(peers)} | Ratio |")
    print("| --- |" + " ---: |" * (len(peers) + 2))


def print_row(title, times, peers=PEERS):
    cells = [f"{times[lib]:,.1f}" if lib in times else "" for lib in (OURS, *peers)]
    mark = " (slower)" if is_slower(times) else ""
    print(f"| {title} | {' | '.join(cells)} | **{ratio_of(times):.2f}**{mark} |", flush=True)


def overheads():
    x = torch.ones(3)
    ours, theirs = ttorch.numel, torch.numel
    times = time_together({"ours": lambda: ours(x), "torch": lambda: theirs(x)})
    code = (
        "import time, torch; start = time.perf_counter(); import treetensor_cy;"
        "print(time.perf_counter() - start)"
    )
    with_bytecode = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", code]
    imports = [float(subprocess.check_output(command, env=with_bytecode)) for _ in range(5)]
    print(f"\nA wrapper called on a plain tensor adds {times['ours'] - times['torch']:.2f} µs.")
    print(f"Importing adds {statistics.median(imports) * 1e3:.0f} ms to `import torch`.")


def draw_chart(ratios, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 0.26 * len(ratios) + 0.8), layout="constrained")
    bars = axes.barh(
        list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color="#3a7ca5"
    )
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(0.55, 20), xlabel="times as fast as the fastest peer")
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.invert_yaxis()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="groups, or parts of the names of cases; all by default"
    )
    parser.add_argument("--threads", type=int, default=1, help="0 keeps torch's default")
    parser.add_argument("--chart", help="also draw the everyday ratios into this image file")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.threads:
        torch.set_num_threads(options.threads)

    for group in GROUPS:
        ratios = {}
        for name, case in CASES.items():
            is_wanted = not options.only or any(
                part in name or part == group for part in options.only
            )
            if case.group == group and is_wanted:
                if not ratios:
                    print_header(group.capitalize(), case.peers)
                times = measure(case)
                print_row(case.title, times, case.peers)
                ratios[case.title] = ratio_of(times)
        if len(ratios) > 1:
            print(f"\nGeometric mean: {statistics.geometric_mean(ratios.values()):.2f}.")
        if options.chart and group == "everyday":
            draw_chart(ratios, options.chart)
    if not options.only or "basics" in options.only:
        overheads()


if __name__ == "__main__":
    main()
