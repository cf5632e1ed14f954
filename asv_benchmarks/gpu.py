"""Prints the GPU table: `python -m asv_benchmarks.gpu [--device cuda]`."""

import argparse
import warnings

import torch

from .benchmarks import by_hand, data
from .benchmarks.cases import CASES, OURS, PEERS, Case, Library
from .table import print_header, print_row
from .timing import assert_same, time_together

TARGETS = {"upload": 2, "download": 2.5, "write_row": 2, "clone": 2, "chain": 2}


def _move(lib, source, device):
    plain = by_hand.apply(lambda leaf: leaf.to(source), data.step(64))
    tree = lib.tree(plain, 64)
    return lib.choose(
        lambda: tree.to(device),
        hand=lambda: by_hand.apply(lambda leaf: leaf.to(device, non_blocking=True), plain),
    )


def cases_on(device):
    return {
        "upload": Case("move", "14 leaves to the device", 2, lambda lib: _move(lib, "cpu", device)),
        "download": Case("move", "and back", 2.5, lambda lib: _move(lib, device, "cpu")),
        **{name: case for name, case in CASES.items() if case.group in ("batch", "view", "math")},
    }


def measure(case, device):
    """Each time includes waiting for the device."""
    wait = torch.get_device_module(device).synchronize

    def finished(call):
        return lambda: (call(), wait())[0]

    calls = {}
    for library in (OURS, *PEERS):
        torch.manual_seed(0)
        with device:
            call = case.make(Library(library))
        if call is not None:
            calls[library] = finished(call)
    results = {library: call() for library, call in calls.items()}
    for result in results.values():
        assert_same(results[OURS], result)
    return time_together(calls, rounds=21)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    device = parser.parse_args().device
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"µs on {name}, torch {torch.__version__}\n")
    print_header()
    for name, case in cases_on(device).items():
        if name != "pipeline":  # it makes CPU tensors as it runs
            print_row(case, measure(case, device), TARGETS.get(name, 0.95))


if __name__ == "__main__":
    main()
