"""A Buffer in one process: in memory, on disk, and the code for devices, run on the CPU."""

import collections
import copy
import errno
import json
import os
import pickle
import random
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import treetensor_cy as ttorch
from treetensor_cy import Buffer
from treetensor_cy._storage.buffer import buffer as buffer_module

from .helpers import (
    ROOT,
    assert_same,
    cpu_as_device,
    needs_cuda,
    needs_fast_paths,
    run_python,
    torch_calls,
)
from .stored import stored_buffer

SEEDS = range(int(os.environ.get("TREETENSOR_SEEDS", 12)))
SIZES = {"tokens": 3, "chat": 80, "blob": 4}
State = collections.namedtuple("State", "h c")


@pytest.fixture(
    params=["memory", "disk", "device", "rows on a device", pytest.param("cuda", marks=needs_cuda)]
)
def new_buffer(request, tmp_path, monkeypatch):
    if "device" in request.param:
        monkeypatch.setattr(buffer_module, "HOST_DEVICE_TYPES", set())
    device = {"device": "cpu", "rows on a device": "cpu", "cuda": "cuda"}.get(request.param)
    paths = (tmp_path / str(number) if request.param == "disk" else None for number in range(99))
    with cpu_as_device(request.param == "rows on a device"):
        yield lambda *args, **options: Buffer(*args, next(paths), device, **options)


def row_of(number, is_rich=False):
    row = {
        "id": number,
        "obs": {"x": np.full((2, 3), number, np.float32), "flag": np.uint8(number % 7)},
        "state": (torch.full((2,), number / 2, dtype=torch.float64), torch.tensor(number % 9)),
        "done": number % 5 == 0,
        "name": None if number % 4 == 3 else f"é{number}\0",
        "nothing": None,
    }
    rich = {
        "tokens": torch.arange(number % 4) + number,
        "chat": [{"say": number}] * (1 + number % 2),
        "blob": bytes([number % 256]) * (number % 3),
        "half": torch.tensor(number % 9).bfloat16(),
        "empty": torch.zeros(0, 2),
    }
    return {**row, **rich} if is_rich else row


def batch_of(rows):
    return ttorch.collate(rows, ragged=["tokens"] if "tokens" in rows[0] else False)


def assert_rows(tree, rows):
    assert_same([tree[i].cpu() for i in range(tree.batch_size)], [as_read(row) for row in rows])


def as_read(row):
    return {**ttorch.Tensor(row), **{key: row[key] for key in ("chat",) if key in row}}


def whole_windows(rows, length):
    found = [rows[at : at + length] for at in range(len(rows) - length + 1)]
    return {tuple(r["id"] for r in rows) for rows in found if not any(r["done"] for r in rows[:-1])}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs_beside_a_list(seed, new_buffer, both_paths):
    rng, is_rich = random.Random(seed), seed % 2 == 1
    capacity, numbers = rng.randint(1, 9), iter(range(1, 10_000))
    buffer = new_buffer(row_of(0, is_rich), capacity, sizes=SIZES if is_rich else None)
    added = []

    def slot_of(at):
        return (len(added) - len(buffer) + at) % capacity

    for _ in range(40):
        step, live = rng.randrange(6), added[-capacity:]
        rows = [row_of(next(numbers), is_rich) for _ in range(rng.randint(1, 2 * capacity + 1))]
        if step == 0:
            row = rng.choice([rows[0], dict(reversed(rows[0].items())), ttorch.Tensor(rows[0])])
            assert buffer.add(row) == len(added) % capacity
            added.append(rows[0])
        elif step == 1:
            slots = buffer.extend(batch_of(rows).to(rng.choice(["cpu", buffer.device or "cpu"])))
            assert slots.tolist() == [(len(added) + i) % capacity for i in range(len(rows))]
            added += rows
        elif step == 2 and live:
            chosen, keys = [rng.randrange(len(live)) for _ in rows], rng.sample(list(rows[0]), 3)
            buffer[[slot_of(at) for at in chosen]] = batch_of(rows).pick(*keys)
            for at, row in zip(chosen, rows):
                live[at].update({key: row[key] for key in keys})
        elif step == 3 and not is_rich:
            length = rng.randint(1, 4)
            if whole_windows(live, length):
                windows = buffer.sample(300, length=length, ends="done").id.tolist()
                assert set(map(tuple, windows)) == whole_windows(live, length)
            else:
                with pytest.raises(ValueError, match="no whole window"):
                    buffer.sample(1, length=length, ends="done")
        elif step == 4 and live:
            sample, slots = buffer.sample(5, with_slots=True)
            by_slot = {slot_of(at): row for at, row in enumerate(live)}
            for tree in (sample, buffer[slots], buffer[slots - len(buffer)]):
                assert_rows(tree, [by_slot[slot] for slot in slots.tolist()])
        elif buffer.path and rng.random() < 0.5:
            buffer = Buffer.open(buffer.path)
        else:
            buffer = pickle.loads(pickle.dumps(buffer))
        assert len(buffer) == min(len(added), capacity)
        assert_rows(buffer.to_tree(), added[-capacity:])


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"name": "é" * 129}, ValueError, "258 bytes.*at name"),
        ({"name": "\ud800"}, ValueError, "surrogates.*at name"),
        ({"name": 3}, TypeError, "at name"),
        ({"nmae": "a"}, KeyError, "extra nmae"),
        ({"obs": {"x": 0.0}}, KeyError, r"missing obs\.flag"),
        ({"obs": 0.0}, KeyError, "obs should be a node"),
        ({"obs": {"x": np.ones(4), "flag": 0}}, RuntimeError, r"at obs\.x"),
        ({"obs": {"x": 0.0, "flag": np.int64(300)}}, RuntimeError, r"overflow.*obs\.flag"),
        ({"id": 0.5}, TypeError, "lose data.*at id"),
        ({"nothing": "text"}, ValueError, "None here.*at nothing"),
        ({"tokens": [1, 2, 3, 4]}, ValueError, "exceeds.*at tokens"),
        ({"chat": [object()]}, TypeError, "at chat"),
    ],
)
def test_a_bad_row_is_refused_whole(change, error, message, new_buffer):
    buffer = new_buffer(row_of(0, True), 1, sizes=SIZES)
    buffer.add(row_of(1, True))
    with pytest.raises(error, match=message):
        buffer.add({**row_of(2, True), **change})
    assert_rows(buffer.to_tree(), [row_of(1, True)])


def test_a_bad_batch_or_index_is_refused_whole(new_buffer):
    buffer = new_buffer({"x": [0, 0], "name": ""}, 4, sizes=2)
    buffer.extend({"x": np.array([[1, 2], [3, 4]]).T, "name": "a"})
    for write, error in [
        (lambda: buffer.extend({"x": [[5, 5]] * 2, "name": ["ok", "long"]}), ValueError),
        (lambda: buffer.extend({"x": [[5, 5]] * 2, "name": ["ok"]}), ValueError),
        (lambda: buffer.extend({"x": [5, 5], "name": ["a", "b"]}), RuntimeError),
        (lambda: buffer.extend({"x": [[5], [5, 5]], "name": "a"}), TypeError),
        (lambda: buffer.__setitem__([0, 2], {"x": 5}), IndexError),
        (lambda: buffer.__setitem__(0, {"y": 5}), KeyError),
        (lambda: buffer["x"], IndexError),
        (lambda: buffer[0.5], IndexError),
    ]:
        with pytest.raises(error):
            write()
    assert buffer[:].x.tolist() == [[1, 3], [2, 4]] and buffer[[False, True]].name == ["a"]
    assert len(buffer.extend(buffer[:0])) == 0 and buffer[[]].x.shape == (0, 2)


@pytest.mark.parametrize(
    "value", [["a", "b"], object(), b"", ttorch.NestedTensor([[1], [2, 3]]), torch.ones([1] * 7)]
)
def test_a_field_with_no_fixed_size_is_refused_by_name(value, tmp_path):
    with pytest.raises((TypeError, ValueError), match=r"at info\.odd"):
        Buffer({"x": 0, "info": {"odd": value}}, 4, tmp_path / "rows")
    assert list(tmp_path.iterdir()) == []


def test_missing_and_extra_keys_by_option(new_buffer):
    example = {"r": 0.0, "info": {"score": 0, "cause": ""}}
    buffer = new_buffer(example, 4, fill=-1, ignore_extra=True)
    buffer = Buffer.open(buffer.path) if buffer.path else buffer
    buffer.add({"r": 1.0, "info": {"score": 3, 5: object()}})
    buffer.extend({"r": [2.0], "other": "text"})
    assert buffer[:].info.score.tolist() == [3, -1] and buffer[:].info.cause == [None, None]
    with pytest.raises(ValueError, match="fill=nan.*score"):
        new_buffer(example, 4, fill=float("nan"))
    with pytest.raises(KeyError, match="info cannot be a list"):
        buffer.extend({"r": [1.0], "info": [{"score": 1}]})


def test_classes_and_constants_are_kept(new_buffer):
    example = {"state": State(0.0, 1), "stats": ttorch.Constant({"mean": torch.ones(2)})}
    buffer = new_buffer(example, 4)
    buffer.add(example)
    row = copy.deepcopy(buffer)[0]
    assert type(row.state) is State and row.stats == example["stats"]
    with pytest.raises(KeyError, match="other fields"):
        buffer.add({**example, "state": collections.namedtuple("State", "c h")(0, 0)})
    with pytest.raises(TypeError, match="tuple of batches"):
        buffer.extend({**example, "state": [State(1, 2), State(3, 4)]})


def test_a_namedtuple_from_a_file_pickles_and_pairs_with_the_original(tmp_path):
    buffer = Buffer({"state": State(0, 0)}, 4, tmp_path / "rows")
    buffer.add({"state": State(1, 2)})
    reopened = pickle.loads(pickle.dumps(Buffer.open(buffer.path)))
    assert ttorch.cat([buffer[:], pickle.loads(pickle.dumps(reopened[:]))]).state.c.tolist() == [
        2,
        2,
    ]


def test_chats_that_all_happen_to_be_empty():
    buffer = Buffer({"chat": ["a"]}, 4, sizes={"chat": 20})
    buffer.extend(ttorch.collate([{"chat": []}] * 2))
    assert buffer[:].chat == [[], []]
    with pytest.raises(ValueError, match="give it an item"):
        Buffer({"chat": []}, 4, sizes={"chat": 20})


def test_samples_are_uniform_and_follow_the_generator(new_buffer):
    buffer = new_buffer({"x": 0, "end": 0.0, "cut": False}, 1000)
    numbers = torch.arange(1000)
    buffer.extend({"x": numbers, "end": -(numbers > 10).float(), "cut": numbers == 5})
    counts = (buffer.sample(100_000).x // 100).bincount()
    assert ((counts - 10_000).abs() < 500).all()
    first, second = (buffer.sample(9, torch.Generator().manual_seed(1)).x for _ in range(2))
    assert first.equal(second) and not first.equal(buffer.sample(9).x)
    rare = buffer.sample(400, length=6, ends=["end", "cut"]).x[:, 0]
    assert set(rare.tolist()) == {0, 6} and 150 < (rare == 0).sum() < 250


def test_a_batch_of_a_data_loader_is_one_gather(monkeypatch):
    buffer = Buffer(row_of(0), 8)
    buffer.extend(batch_of([row_of(number) for number in range(6)]))
    reads, read = [], Buffer.__getitem__
    monkeypatch.setattr(Buffer, "__getitem__", lambda *args: reads.append(0) or read(*args))
    batches = list(DataLoader(buffer, 4, collate_fn=ttorch.collate))
    assert [batch.id.tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5]] and len(reads) == 2


@needs_fast_paths
def test_plain_rows_need_no_python(monkeypatch):
    buffer, batch = Buffer(row_of(0), 8), batch_of([row_of(1), row_of(2)])
    monkeypatch.setattr(buffer._layout, "values_of", None)
    buffer.add({**row_of(1), "obs": {"flag": 1, "x": np.ones((2, 3))}})
    buffer.extend(batch)
    assert len(buffer) == 3


def test_a_device_makes_as_many_launches_for_many_leaves_as_for_few(monkeypatch):
    monkeypatch.setattr(buffer_module, "HOST_DEVICE_TYPES", set())
    launches = {
        "cat",
        "copy_",
        "index_select",
        "randint",
        "split_with_sizes_copy",
        "clone",
        "index",
    }

    def count(leaves):
        batch = ttorch.Tensor({f"k{i}": torch.ones(4, 3, device="meta") for i in range(leaves)})
        buffer = Buffer(batch[0], 8, device="meta")
        calls = torch_calls(lambda: (buffer.extend(batch), buffer.sample(4)))
        return [name for name in calls if name.removeprefix("aten::") in launches]

    assert count(3) == count(30) and 3 <= len(count(3)) <= 6


# On disk.


def snapshot(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


@pytest.fixture
def on_disk(tmp_path):
    with Buffer(row_of(0), 100, tmp_path / "rows") as buffer:
        buffer.extend(batch_of([row_of(1), row_of(2)]))
        buffer.flush()
    return tmp_path / "rows"


def test_version_1_opens(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/v1.buffer", tmp_path / "rows")
    pickled = torch.load(ROOT / "tests/fixtures/v1.buffer.pt")
    for buffer in (Buffer.open(tmp_path / "rows"), pickled):
        assert_same(buffer.to_tree(), stored_buffer().to_tree())
        assert buffer.add({"id": 9}) == 1


def test_numpy_alone_reads_the_rows(on_disk):
    rows = np.load(on_disk / "rows.npy", mmap_mode="r")[: np.load(on_disk / "state.npy")[1]]
    assert rows["id"].tolist() == [1, 2] and rows["obs.x"].shape == (2, 2, 3)
    assert rows["name"][0].decode() == "é1" and rows["name.length"].tolist() == [4, 4]


def test_paths_and_modes(on_disk):
    with pytest.raises(FileExistsError, match="Buffer.open"):
        Buffer(row_of(0), 4, on_disk)
    with pytest.raises(FileNotFoundError):
        Buffer.open(on_disk / "other")
    with pytest.raises(ValueError, match="not a folder"):
        Buffer.open(on_disk / "rows.npy")
    reader = pickle.loads(pickle.dumps(Buffer.open(on_disk, "r", device="meta")))
    with pytest.raises(RuntimeError, match='mode "r"'):
        reader.add(row_of(3))
    Buffer.open(on_disk).add(row_of(3))
    assert len(reader) == 3 and reader.sample(1).id.is_meta and len(pickle.dumps(reader)) < 2000
    reader.close()
    with pytest.raises(ValueError, match="closed"):
        len(reader)


@pytest.mark.parametrize("name", ["layout.json", "rows.npy", "state.npy"])
def test_damage_is_found_before_it_does_harm(name, on_disk):
    whole = (on_disk / name).read_bytes()
    header = len(whole) if name == "layout.json" else whole.index(b"}")
    damaged = [whole[:end] for end in (0, 9, header - 1, len(whole) - 1)]
    damaged += [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(header)]
    for content in damaged:
        (on_disk / name).write_bytes(content)
        before = snapshot(on_disk)
        with pytest.raises(ValueError, match="cannot open.*rows"):
            Buffer.open(on_disk)
        assert snapshot(on_disk) == before
    (on_disk / name).write_bytes(whole)
    assert_rows(Buffer.open(on_disk).to_tree(), [row_of(1), row_of(2)])


@pytest.mark.parametrize("word", [1, 2, 3, 7, 8])
def test_a_damaged_state(word, on_disk):
    np.load(on_disk / "state.npy", mmap_mode="r+")[word] = -5
    with pytest.raises(ValueError, match="damaged"):
        Buffer.open(on_disk)


def test_a_newer_version(on_disk):
    layout = json.loads((on_disk / "layout.json").read_text())
    (on_disk / "layout.json").write_text(json.dumps({**layout, "version": 2}))
    with pytest.raises(ValueError, match="upgrade"):
        Buffer.open(on_disk)


def test_a_file_that_is_truncated_while_it_is_open(on_disk):
    buffer = Buffer.open(on_disk)
    os.truncate(on_disk / "rows.npy", 0)
    with pytest.raises(ValueError, match="truncated"):
        buffer[0]


def test_a_full_disk(on_disk, monkeypatch):
    buffer, allocate = Buffer.open(on_disk), os.posix_fallocate
    room = np.load(on_disk / "rows.npy", mmap_mode="r").offset + 3 * buffer._layout.dtype.itemsize

    def allocate_within_room(descriptor, offset, size):
        if offset + size > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        allocate(descriptor, offset, size)

    monkeypatch.setattr(os, "posix_fallocate", allocate_within_room)
    with pytest.raises(OSError, match="No space.*nothing was written"):
        buffer.extend(batch_of([row_of(3), row_of(4)]))
    buffer.add(row_of(5))
    assert buffer[:].id.tolist() == [1, 2, 5]


def test_room_is_taken_as_rows_arrive(tmp_path):
    run_python(
        """
        import pathlib, resource, sys, torch, treetensor_cy as ttorch

        def private_bytes():
            return int(pathlib.Path("/proc/self/statm").read_text().split()[5]) * 4096

        row = {"image": torch.ones(1 << 18)}
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        ttorch.Buffer(row, 2000).add(row)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 50_000

        torch.set_num_threads(1)
        resource.setrlimit(resource.RLIMIT_DATA, (private_bytes() + (50 << 20),) * 2)
        buffer = ttorch.Buffer(row, 100_000, sys.argv[1])
        for _ in range(200):
            buffer.add(row)
        assert buffer.sample(4).image.all()
        assert (buffer.path / "rows.npy").stat().st_blocks * 512 < 300 << 20
        """,
        tmp_path / "rows",
    )
