"""Two writers and a reader share a Buffer while the writers are killed at random moments.

Run a thousand kills with `python -m tests.kill_writers`.
"""

import mmap
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import treetensor_cy as ttorch

CAPACITY, WIDTH, EPISODE, PATIENCE = 4096, 2048, 8, 60
SERIAL = 1 << 32  # a row's id is its writer's number times this, plus its own count


def rows_of(ids):
    """Wide enough that a writer spends much of its time in the middle of a row."""
    ids = np.asarray(ids)
    return {
        "id": ids,
        "data": np.repeat(ids[:, None], WIDTH, 1),
        "name": [str(number) for number in ids],
        "done": np.arange(len(ids)) == len(ids) - 1,
        "edit": np.zeros((len(ids), WIDTH), np.int64),
    }


def check_whole(rows):
    assert (rows.data == rows.id[:, None]).all(), "a torn row"
    assert rows.name == [str(number) for number in rows.id.tolist()], "a torn string"
    assert (rows.edit == rows.edit[:, :1]).all(), "a torn write by slot"


def write(path, number, finished):
    buffer, rng = ttorch.Buffer.open(path), random.Random(number)
    while True:
        first, step = number * SERIAL + int(finished[number]), rng.randrange(3)
        if step == 0:
            buffer.add({key: value[0] for key, value in rows_of([first]).items()})
            finished[number] += 1
        elif step == 1:
            buffer.extend(rows_of(range(first, first + EPISODE)))
            finished[number] += EPISODE
        else:
            buffer[[rng.randrange(len(buffer)) for _ in range(EPISODE)]] = {"edit": first}


def read(path, reads):
    buffer = ttorch.Buffer.open(path, "r")
    while True:
        windows = buffer.sample(8, length=3, ends="done")
        check_whole(windows.flatten(0, 1))
        assert (windows.id.diff() == 1).all(), "a window joins two writers' rows"
        reads[0] += 1


def check_nothing_is_lost(ids, finished, dead):
    """`ids` are oldest first, and were read after `finished`."""
    for number in np.unique(ids // SERIAL):
        assert (np.diff(ids[ids // SERIAL == number]) == 1).all(), "a gap in a writer's rows"
    own = ids[ids // SERIAL == dead] % SERIAL
    assert not len(own) or own[-1] + 1 >= finished, "a finished call is lost"
    return len(own) > 0


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "a hang"
        time.sleep(0.0005)


def run(kills, path):
    """How often the dead writer's last rows were still there to check, and it died in a call."""
    torch.set_num_threads(1)
    buffer = ttorch.Buffer({key: x[0] for key, x in rows_of([0]).items()}, CAPACITY, path)
    buffer.extend(rows_of(range(EPISODE)))
    counts = np.frombuffer(mmap.mmap(-1, 8 * (kills + 3)), np.int64)  # 0 is the reader's
    state, rng = np.load(path / "state.npy", mmap_mode="r"), random.Random(0)

    def start(target, *args):
        process = multiprocessing.get_context("fork").Process(target=target, args=(path, *args))
        process.start()
        return process

    reader, checked = start(read, counts), 0
    writers = {number: start(write, number, counts) for number in (1, 2)}
    try:
        for successor in range(3, kills + 3):
            before, dead = counts.copy(), rng.choice(list(writers))
            wait_until(lambda before=before: all(counts[n] > before[n] for n in writers))
            wait_until(lambda before=before: counts[0] > before[0] or not reader.is_alive())
            time.sleep(rng.random() * 0.003)
            os.kill(writers[dead].pid, signal.SIGKILL)
            writers[dead].join()
            assert writers.pop(dead).exitcode == -signal.SIGKILL and reader.is_alive()
            rows = buffer.to_tree()
            check_whole(rows)
            checked += check_nothing_is_lost(rows.id.numpy(), counts[dead], dead)
            writers[successor] = start(write, successor, counts)
    finally:
        for process in (reader, *writers.values()):
            process.kill()
            process.join()
    assert state[1] >= EPISODE + counts[1:].sum(), "fewer rows were counted than calls finished"
    return checked, int(state[7]), int(counts[0])


if __name__ == "__main__":
    kills = int(sys.argv[1]) if sys.argv[1:] else 1000
    with tempfile.TemporaryDirectory() as scratch:
        checked, in_mid_call, reads = run(kills, Path(scratch, "rows"))
    print(
        f"{kills} kills, {in_mid_call} while adding rows; {checked} dead writers' last rows found"
    )
    print(f"{reads:,} samples read meanwhile; no torn row, no lost call, no hang")
