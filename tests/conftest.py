import pytest
import torch

from .helpers import on_path


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["fast", "general"])
def both_paths(request):
    with on_path(request.param):
        yield request.param


@pytest.fixture(params=["fast", "general", "traced"])
def all_paths(request):
    with on_path(request.param):
        yield request.param
