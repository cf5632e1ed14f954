"""Two gloo ranks on loopback. One pair of processes runs all the scenarios of a test module."""

import datetime
import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist


def run_rank(rank, folder, scenarios):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    os.chdir(folder)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=30)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=2, rank=rank)
    for scenario in scenarios:
        try:
            torch.manual_seed(0)
            scenario(rank)
            report = "passed"
        except BaseException:
            report = traceback.format_exc()
        (folder / f"{scenario.__name__}-{rank}").write_text(report)
    dist.barrier()
    # Gloo's threads may outlive the group, and abort a Python that is shutting down.
    os._exit(0)


def on_two_ranks(scenarios):
    """A fixture named `reports`, and the test that reads it."""

    @pytest.fixture(scope="module")
    def reports(tmp_path_factory):
        folder = tmp_path_factory.mktemp("ranks")
        torch.multiprocessing.spawn(run_rank, (folder, scenarios), nprocs=2)
        return folder

    @pytest.mark.parametrize("name", [scenario.__name__ for scenario in scenarios])
    def test(name, reports):
        for rank in (0, 1):
            report = (reports / f"{name}-{rank}").read_text()
            assert report == "passed", report

    return reports, test
