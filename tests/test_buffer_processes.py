"""A Buffer that threads and processes share."""

import multiprocessing
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from torch.utils.data import DataLoader

from treetensor_cy import Buffer

from .helpers import ROOT


def test_writers_are_killed():
    command = [sys.executable, "-m", "tests.kill_writers", "36"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"(\d+) dead writers", done.stdout)[1]) > 18


def test_what_a_dead_writer_left_in_the_journal_is_finished(tmp_path):
    buffer = Buffer({"x": [0, 0]}, 3, tmp_path / "rows")
    buffer.extend({"x": [[1, 1], [2, 2], [3, 3]]})
    state = np.load(tmp_path / "rows/state.npy", mmap_mode="r+")
    np.load(tmp_path / "rows/rows.npy", mmap_mode="r+")["x"][0, 0] = 4
    state[2:7], state[512:514] = (5, 1, 0, 16, 4), 4  # the first of two rows, half copied
    assert Buffer.open(buffer.path, "r").to_tree().x.tolist() == [[2, 2], [3, 3], [4, 4]]
    Buffer.open(buffer.path)
    assert np.load(tmp_path / "rows/rows.npy")["x"][0].tolist() == [4, 4]
    buffer.add({"x": [9, 9]})
    assert buffer.to_tree().x.tolist() == [[3, 3], [4, 4], [9, 9]]
    assert buffer.sample(50, length=2).x[..., 0].unique(dim=0).tolist() == [[3, 4]]


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_threads(is_on_disk, tmp_path):
    buffer = Buffer({"x": 0, "name": ""}, 4000, tmp_path / "rows" if is_on_disk else None)

    def work(number):
        buffer.add({"x": [number] if number % 2 else number, "name": str(number)})
        row = buffer.sample(1)[0]
        assert row.name == str(row.x.item())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4000)))
    assert sorted(buffer[:].x.tolist()) == list(range(4000))


def test_only_a_buffer_with_a_path_is_written_from_another_process(tmp_path):
    shared, private = Buffer({"name": ""}, 4, tmp_path / "rows"), Buffer({"name": ""}, 4)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(Buffer.add, shared, {"name": "far"}).result() == 0
        with pytest.raises(RuntimeError, match="give it a path"):
            pool.submit(Buffer.add, private, {"name": "far"}).result()
    assert shared[0].name == "far"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_copy_in_memory_is_not_written(capfd):
    buffer = Buffer({"x": 0}, 4)
    child = multiprocessing.get_context("fork").Process(target=buffer.add, args=({"x": 1},))
    child.start()
    child.join()
    assert child.exitcode == 1 and "give it a path" in capfd.readouterr().err


def test_spawned_workers_read_a_copy_of_a_buffer_in_memory():
    buffer = Buffer({"x": 0}, 4)
    buffer.extend({"x": [1, 2]})
    loader = DataLoader(buffer, 2, num_workers=1, multiprocessing_context="spawn")
    assert [batch.x.tolist() for batch in loader] == [[1, 2]]
