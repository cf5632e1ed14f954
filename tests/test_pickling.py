import collections
import dataclasses
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import treetensor_cy as ttorch

from .helpers import ROOT, assert_same, floats, labelled, needs_fast_paths, run_python
from .stored import assert_whole, stored_tree

State = collections.namedtuple("State", "h c")


@dataclasses.dataclass
class Pose:
    position: object


class Batch(ttorch.Tensor):
    pass


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickle_round_trip(protocol, both_paths):
    assert_whole(pickle.loads(pickle.dumps(stored_tree(), protocol)))


def test_torch_load_with_weights_only():
    loaded = torch.load(io.BytesIO(saved({"tree": stored_tree(), "shape": floats().shape})))
    assert_whole(loaded["tree"])
    assert loaded["shape"] == floats().shape
    assert torch.load(io.BytesIO(saved(floats())), map_location="meta").is_meta


def test_stored_pickles_still_open(both_paths):
    assert_whole(pickle.loads((ROOT / "tests/fixtures/v1.pickle").read_bytes()))
    assert_whole(torch.load(ROOT / "tests/fixtures/v1.pt"))


def test_types_survive():
    tree = Batch({"s": State(torch.ones(1), None), "p": Pose(torch.ones(1)), "f": floats() * 2})
    loaded = pickle.loads(pickle.dumps(tree))
    assert (type(loaded), type(loaded.s), type(loaded.p)) == (Batch, State, Pose)
    assert loaded.equal(tree)


def test_ties_between_views_survive():
    x = torch.ones(3)
    loaded = pickle.loads(pickle.dumps(ttorch.Tensor({"a": x, "b": x.detach(), "c": x.clone()})))
    loaded.a.zero_()
    assert loaded.b.sum() == 0 and loaded.c.sum() == 3


def test_one_row_of_a_gigabyte(tmp_path):
    buffer = ttorch.Tensor({"x": torch.empty(8192, 32768), "y": torch.empty(8192, 2)})
    buffer.update(name=[f"row{i}" for i in range(8192)], r=ttorch.NestedTensor(torch.ones(8192, 9)))
    buffer[5] = 1
    row = buffer[5:6]
    ttorch.save_file(row, tmp_path / "row")
    for size in (len(pickle.dumps(row)), len(saved(row)), (tmp_path / "row").stat().st_size):
        assert size < row.nbytes + 4096
    assert pickle.loads(pickle.dumps(row)).equal(row)


def test_a_newer_pickle_is_refused():
    restore, (_, *state) = floats().__reduce_ex__(4)
    with pytest.raises(ValueError, match="upgrade"):
        restore(2, *state)


@needs_fast_paths
@pytest.mark.parametrize(
    "layout", [[12, 1, 10**15], [12, 2, 2**32, 2**32], [99, 0], [12, 9], [12, 1, -1], [12, 0]]
)
def test_a_damaged_layout_is_refused(layout):
    restore, (version, skeleton, objects, _, data, blocks) = floats().__reduce_ex__(4)
    with pytest.raises(ValueError):
        restore(version, skeleton, objects, layout, data, blocks)


def test_sending_a_tree_to_a_process_shares_its_tensors():
    tree = labelled()
    received = pickle.loads(ForkingPickler.dumps(tree))
    received.x.zero_()
    assert_same(received, tree)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("location", ["meta", {"cpu": "meta"}])
def test_every_leaf_obeys_map_location(zipped, protocol, location):
    file = io.BytesIO()
    torch.save(floats(), file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    file.seek(0)
    assert torch.load(file, location, weights_only=False).is_meta


def test_stored_import_paths_still_resolve():
    """A TreeSpec of a tree with one key, as the first release pickled it."""
    stored = (
        b"ctreetensor_cy._core.specs\nrestore_spec\n((ctreetensor_cy._facade.classes\nTensor\n"
        b"(dVa\nNsNttR."
    )
    code = f"import pickle; print(pickle.loads({stored!r}))"
    assert run_python(code).strip() == "TreeSpec(Tensor({'a': *}))"
    assert b"treetensor_cy._integrations.pickling" in pickle.dumps(floats())
