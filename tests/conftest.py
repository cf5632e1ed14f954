import pytest
import torch

from .helpers import bound_in_full, cpu_as_device, needs_cuda, on_path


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


@pytest.fixture(params=["small", "full"])
def both_bindings(request):
    with bound_in_full(request.param == "full"):
        yield


@pytest.fixture(params=["cpu", "cpu:0", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    """ "cpu:0" is the CPU taken as a GPU."""
    with cpu_as_device(request.param == "cpu:0"):
        yield request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def accelerator(request):
    """A GPU, or the CPU taken as one."""
    with cpu_as_device(request.param == "cpu"):
        yield request.param
