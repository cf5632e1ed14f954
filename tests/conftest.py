import contextlib

import pytest
import torch

import treetensor_cy as ttorch
from treetensor_cy._facade import engine


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["fast", "general"])
def both_paths(request):
    with ttorch.general_path() if request.param == "general" else contextlib.nullcontext():
        yield request.param


@pytest.fixture(params=["fast", "general", "traced"])
def all_paths(request, monkeypatch):
    """Also the walk that torch.compile traces, run eagerly."""
    if request.param == "traced":
        monkeypatch.setattr(engine, "is_dynamo_compiling", lambda: True)
    with ttorch.general_path() if request.param == "general" else contextlib.nullcontext():
        yield request.param
