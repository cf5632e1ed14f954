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
    return time_together(calls)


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="groups or cases to run; all by default")
    parser.add_argument("--threads", type=int, default=1, help="0 keeps torch's default")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.threads:
        torch.set_num_threads(options.threads)

    print(f"| Group | Work | {OURS} | {' | '.join(PEERS)} | Ratio | Goal |")
    print("| --- | --- |" + " ---: |" * (len(PEERS) + 3))
    headline = []
    for name, case in CASES.items():
        if options.only and not {name, case.group} & set(options.only):
            continue
        times = measure(name)
        ratio = min(times[peer] for peer in PEERS if peer in times) / times[OURS]
        cells = [f"{times[lib]:,.1f}" if lib in times else "" for lib in (OURS, *PEERS)]
        goal = f"{case.target}{'' if ratio >= case.target else ' (missed)'}"
        print(f"| {case.group} | {case.title} | {' | '.join(cells)} | **{ratio:.2f}** | {goal} |")
        headline += [ratio] if case.group in HEADLINE_GROUPS else []
    if not options.only:
        print(f"\nGeometric mean, batch to io: {statistics.geometric_mean(headline):.2f}.")
    if not options.only or "basics" in options.only:
        overheads()


if __name__ == "__main__":
    main()
