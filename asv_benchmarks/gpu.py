"""Prints the GPU table: `python -m asv_benchmarks.gpu [--device cuda]`."""

import argparse
import warnings

import torch

import treetensor_cy as ttorch

from .benchmarks import by_hand, data
from .benchmarks.case import Case
from .benchmarks.cases import CASES
from .table import print_header, print_row
from .timing import measure

# These go through numpy, or make CPU tensors as they run.
ON_THE_HOST = ("numpy", "union", "sample", "gather 256", "build", "pickle", "same device")


def _move(lib, source, device):
    plain = by_hand.apply(lambda leaf: leaf.to(source), data.step(64))
    tree = lib.tree(plain, 64)
    return lib.choose(
        lambda: tree.to(device),
        hand=lambda: by_hand.apply(lambda leaf: leaf.to(device, non_blocking=True), plain),
    )


def _buffer(lib, device, adds):
    """Every row is the same, so that samples can be compared."""
    row = by_hand.apply(lambda leaf: leaf.to(device), data.step())
    rows = by_hand.join(torch.stack, [row] * 10_000)
    buffer = ttorch.Buffer(row, 10_000, device=device)
    buffer.extend(rows)
    if adds:
        return lib.choose(
            ours=lambda: (buffer.add(row), rows)[1], hand=lambda: by_hand.write(rows, 5, row)
        )
    return lib.choose(
        ours=lambda: buffer.sample(256),
        hand=lambda: by_hand.select(rows, torch.randint(10_000, (256,), device=device)),
    )


def _norm(lib):
    plain = data.wide(90, 4096)
    tree, leaves = lib.tree(plain), by_hand.flatten(plain)
    return lib.choose(
        ours=lambda: tree.norm(reduce=True),
        hand=lambda: torch.stack(torch._foreach_norm(leaves)).norm(),
    )


def cases_on(device):
    def on_device(case):
        def make(lib):
            with device:
                return case.make(lib)

        return Case(case.group, case.title, make)

    yield Case("move", "14 leaves to the device", lambda lib: _move(lib, "cpu", device))
    yield Case("move", "and back", lambda lib: _move(lib, device, "cpu"))
    yield Case("store", "Buffer.add", lambda lib: _buffer(lib, device, True))
    yield Case("store", "Buffer.sample", lambda lib: _buffer(lib, device, False))
    yield on_device(Case("wide", "norm of 90 leaves of 4,096", _norm))
    for case in CASES.values():
        if case.group in ("everyday", "wide") and not any(w in case.title for w in ON_THE_HOST):
            yield on_device(case)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    device = parser.parse_args().device
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"µs on {name}, torch {torch.__version__}")
    wait = torch.get_device_module(device).synchronize
    print_header("Work")
    for case in cases_on(device):
        print_row(case.title, measure(case, finish=lambda call: lambda: (call(), wait())))


if __name__ == "__main__":
    main()
