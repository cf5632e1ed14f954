"""What a benchmark is, and the libraries that compete in it.

A case takes a `Library` and returns the call to time, a list of calls of which the fastest counts,
or None if that library has no way to do the work. "hand" works on plain dicts.
"""

import dataclasses
import re
from collections.abc import Callable

import torch

import treetensor_cy as ttorch

OURS = "treetensor_cy"
PEERS = ("hand", "optree", "tensordict", "DI-treetensor")
BUFFER_PEERS = ("hand", "cpprb", "tensordict")


@dataclasses.dataclass
class Case:
    group: str
    title: str
    make: Callable

    @property
    def peers(self):
        return BUFFER_PEERS if self.group == "buffer" else PEERS


CASES = {}


def case(group, title, name=None):
    def register(make):
        CASES[re.sub(r"\W+", "_", name or make.__name__).strip("_")] = Case(group, title, make)
        return make

    return register


def prepare(case, library):
    """The calls to time for one library, on the same data for every library."""
    torch.manual_seed(0)
    calls = case.make(Library(library))
    return [] if calls is None else calls if isinstance(calls, list) else [calls]


def read(result):
    """Touch every leaf, so that deferred work is paid for."""
    if type(result) is tuple:
        for tree in result:
            tree.leaves()
    elif isinstance(result, ttorch.Tensor):
        result.leaves()
    return result


class Library:
    def __init__(self, name):
        self.name = name
        self.has_trees = name in (OURS, "tensordict", "DI-treetensor")
        self.torch = ttorch if name == OURS else torch
        if name == "DI-treetensor":
            import treetensor.torch

            self.torch = treetensor.torch
        if name == "optree":
            import optree

            self.optree = optree

    def tree(self, plain, *batch_size):
        if self.name == "tensordict":
            from tensordict import TensorDict

            return TensorDict(plain, batch_size=batch_size)
        return self.torch.Tensor(plain) if self.has_trees else plain

    def choose(self, trees=None, **others):
        work = trees if self.has_trees else None
        work = others.get("ours" if self.name == OURS else self.name.replace("-", "_"), work)
        return (lambda: read(work())) if self.name == OURS and work is trees else work
