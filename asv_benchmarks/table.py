"""Prints treetensor_cy beside every peer: `python -m asv_benchmarks.table [group or case ...]`."""

import argparse
import statistics
import subprocess
import sys
import warnings

import torch

import treetensor_cy as ttorch

from .benchmarks import programs  # noqa: F401  (registers its cases)
from .benchmarks.cases import CASES, OURS, PEERS, prepare
from .timing import assert_same, time_together

HEADLINE_GROUPS = ("batch", "view", "math", "large", "pytree", "io")


def measure(name):
    calls = {library: prepare(name, library) for library in (OURS, *PEERS)}
    calls = {library: call for library, call in calls.items() if call is not None}
    results = {library: call() for library, call in calls.items()}
    for library, result in results.items():
        if name == "flatten":  # optree sorts keys
            results[library] = sorted(result, key=lambda leaf: float(leaf.sum()))
        assert_same(results[OURS], results[library])
    del results
    return time_together(calls, rounds=41)


def print_header():
    print(f"| Group | Work | {OURS} | {' | '.join(PEERS)} | Ratio | Goal |")
    print("| --- | --- |" + " ---: |" * (len(PEERS) + 3))


def print_row(case, times, target):
    ratio = min(times[peer] for peer in PEERS if peer in times) / times[OURS]
    cells = [f"{times[lib]:,.1f}" if lib in times else "" for lib in (OURS, *PEERS)]
    goal = f"{target}{'' if ratio >= target else ' (missed)'}"
    print(f"| {case.group} | {case.title} | {' | '.join(cells)} | **{ratio:.2f}** | {goal} |")
    return ratio


def overheads():
    x = torch.ones(3)
    ours, theirs = ttorch.numel, torch.numel
    times = time_together({"ours": lambda: ours(x), "torch": lambda: theirs(x)})
    code = (
        "import time, torch; start = time.perf_counter(); import treetensor_cy;"
        "print(time.perf_counter() - start)"
    )
    imports = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    print(f"\nA wrapper called on a plain tensor adds {times['ours'] - times['torch']:.2f} µs.")
    print(f"Importing adds {statistics.median(imports) * 1e3:.0f} ms to `import torch`.")


def draw_chart(ratios, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 0.26 * len(ratios) + 0.8), layout="constrained")
    titles = [CASES[name].title for name in ratios]
    bars = axes.barh(titles, [ratio - 1 for ratio in ratios.values()], left=1, color="#3a7ca5")
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(0.7, 30), xlabel="times as fast as the fastest peer")
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.invert_yaxis()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="groups or cases to run; all by default")
    parser.add_argument("--threads", type=int, default=1, help="0 keeps torch's default")
    parser.add_argument("--chart", help="also draw the ratios into this image file")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.threads:
        torch.set_num_threads(options.threads)

    print_header()
    headline = {}
    for name, case in CASES.items():
        if options.only and not {name, case.group} & set(options.only):
            continue
        ratio = print_row(case, measure(name), case.target)
        if case.group in HEADLINE_GROUPS:
            headline[name] = ratio
    if options.chart:
        draw_chart(headline, options.chart)
    if not options.only:
        mean = statistics.geometric_mean(headline.values())
        print(f"\nGeometric mean, batch to io: {mean:.2f}.")
    if not options.only or "basics" in options.only:
        overheads()


if __name__ == "__main__":
    main()
