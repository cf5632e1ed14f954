import collections
import json
import os
import random
import signal
import struct
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import treetensor_cy as ttorch

from .helpers import ROOT, assert_same, floats, run_python
from .stored import assert_whole, stored_tree


@pytest.fixture
def path(tmp_path):
    ttorch.save_file(stored_tree(), tmp_path / "tree.safetensors")
    return tmp_path / "tree.safetensors"


@pytest.mark.parametrize("mmap", [False, True])
def test_round_trip(path, mmap):
    loaded = ttorch.load_file(path, mmap=mmap)
    assert_whole(loaded)
    loaded.z.zero_()
    assert_whole(ttorch.load_file(str(path)))
    ttorch.save_file(loaded, path)
    assert ttorch.load_file(path).equal(loaded)


def test_stored_files_still_open():
    assert_whole(ttorch.load_file(ROOT / "tests/fixtures/v1.safetensors"))


def test_awkward_trees(path):
    base = torch.randn(4, 3)
    tree = ttorch.Tensor(
        {"a": {"b": base.T}, "a.b": base[1:], "__metadata__": base[:2], "\ud800": base[0]}
    )
    tree.update(
        {"": torch._neg_view(base), "s": collections.namedtuple("State", "h c")(base, "\ud800")}
    )
    ttorch.save_file(tree, path)
    loaded = ttorch.load_file(path)
    assert_same(loaded, tree)
    assert loaded.s.c == "\ud800"


def test_paths_and_device(path):
    assert ttorch.load_file(path, paths=["z", ("a", "flags")]).paths() == [("z",), ("a", "flags")]
    assert ttorch.load_file(path, device="meta").is_meta
    with pytest.raises(KeyError, match="nope"):
        ttorch.load_file(path, paths=["nope"])


def test_other_tools(path):
    assert_same(safetensors.torch.load_file(path)["a.flags"], torch.tensor([True, False]))
    state = torch.nn.Sequential(torch.nn.Linear(2, 2)).state_dict()
    safetensors.torch.save_file(state, path)
    assert ttorch.load_file(path).equal(state)


def test_a_loaded_tree_does_not_depend_on_the_file(path):
    loaded = ttorch.load_file(path)
    path.write_bytes(b"")
    assert_whole(loaded)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mmap_reads_only_the_rows_used(path):
    ttorch.save_file({"x": torch.ones(4096, 16384)}, path)
    pages = run_python(
        """
        import sys, treetensor_cy as ttorch
        load = ttorch.load_file
        def resident():
            return int(open("/proc/self/statm").read().split()[1])
        before = resident()
        assert load(sys.argv[1], mmap=True)[[7, 4000]].sum() == 2 * 16384
        tree = load(sys.argv[1], mmap=True)
        tree[[7, 4000]]
        print(resident() - before)
        """,
        path,
    )
    assert int(pages) * os.sysconf("SC_PAGESIZE") < path.stat().st_size / 8


@pytest.mark.parametrize(
    "value",
    [
        object(),
        [object()],
        torch.eye(2).to_sparse(),
        torch.ones(1).cdouble(),
        collections.deque([torch.ones(1)]),
    ],
)
def test_what_cannot_be_stored_leaves_the_old_file(path, value):
    with pytest.raises(TypeError, match=r"sub\.bad"):
        ttorch.save_file({"x": 1, "sub": {"bad": value}}, path)
    assert_whole(ttorch.load_file(path))
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX limits and permissions")
def test_a_save_killed_half_way_leaves_the_old_file(path):
    code = """if True:
        import resource, signal, sys, torch, treetensor_cy as ttorch
        save = ttorch.save_file
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))
        save({"x": torch.ones(1_000_000)}, sys.argv[1])
    """
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGXFSZ
    assert_whole(ttorch.load_file(path))


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX limits and permissions")
def test_saving_keeps_links_and_permissions(path):
    link = path.with_name("link")
    link.symlink_to(path)
    path.chmod(0o640)
    ttorch.save_file(floats(), link)
    assert (
        link.is_symlink()
        and path.stat().st_mode & 0o777 == 0o640
        and "sub" in ttorch.load_file(path)
    )


def with_description(path, change):
    data = path.read_bytes()
    end = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:end])
    description = json.loads(header["__metadata__"]["treetensor_cy"])
    change(description, header)
    header["__metadata__"]["treetensor_cy"] = json.dumps(description)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data[end:]


def test_truncated_foreign_and_newer_files(path):
    newer = with_description(path, lambda description, _: description.update(version=3))
    for data, message in (
        (path.read_bytes()[:-1], ""),
        (b"", ""),
        (b"plain text " * 9, ""),
        (newer, "upgrade"),
    ):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=f"{path.name}.*{message}"):
            ttorch.load_file(path)
    with pytest.raises(FileNotFoundError):
        ttorch.load_file(path.with_name("absent"))


def test_damaged_headers_load_or_raise(path):
    rng, damaged, refused = random.Random(0), path.with_name("damaged"), 0
    nonsense = [
        None,
        -1,
        2**40,
        10**30,
        1.5,
        "tensor",
        "ragged",
        "",
        [],
        [2**40, 0],
        [-1, -2],
        {},
        True,
    ]

    def damage(description, header):
        node = description if rng.random() < 0.8 else header[rng.choice(["z", "ragged"])]
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[key], (dict, list)) or not node[key] or rng.random() < 0.1:
                node[key] = rng.choice(nonsense)
                return
            node = node[key]

    for attempt in range(1500):
        data = bytearray(with_description(path, damage) if attempt % 3 else path.read_bytes())
        if attempt % 3 == 0:
            data[rng.randrange(len(data))] = rng.randrange(256)
        damaged.write_bytes(data)
        try:
            assert ttorch.load_file(damaged).nbytes <= len(data)
        except ValueError as error:
            assert "damaged" in str(error)
            refused += 1
    assert refused > 750


def test_other_errors_are_not_called_damage(path, monkeypatch):
    ttorch.save_file({"x": torch.ones(2)}, path)
    with pytest.raises((RuntimeError, AssertionError), match="(?i)cuda|device|driver"):
        ttorch.load_file(path, device="cuda:99")

    def exhausted(*args, **kwargs):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(torch.Tensor, "to", exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        ttorch.load_file(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no FIFOs")
def test_a_fifo_is_refused(tmp_path):
    path = tmp_path / "fifo"
    os.mkfifo(path)
    for work in (lambda: ttorch.save_file({"x": 1}, path), lambda: ttorch.load_file(path)):
        with pytest.raises(ValueError, match="regular file"):
            work()
    assert path.is_fifo()


def test_version_2_loads_and_is_written_only_for_a_constant(tmp_path):
    constant = ttorch.Constant({"mean": torch.ones(2), 3: ("a", [None])})
    assert ttorch.load_file(ROOT / "tests/fixtures/v2.safetensors").stats == constant
    for value, version in (("text", 1), (constant, 2)):
        ttorch.save_file({"stats": value}, tmp_path / "file")
        assert f'version\\":{version}'.encode() in (tmp_path / "file").read_bytes()
