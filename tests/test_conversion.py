"""Data as people have it: what a field is does not depend on the luck of the data."""

import collections
import io
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import treetensor_cy as ttorch
from treetensor_cy import Column, NestedTensor
from treetensor_cy import Tensor as T

from .helpers import PATHS, assert_same, on_path, unchanged

Point = collections.namedtuple("Point", "x y")
HELLO = {"role": "user", "content": "hello"}


@pytest.fixture(autouse=True, params=PATHS)
def path(request):
    with on_path(request.param):
        yield


def test_a_list_without_tensors_is_rows():
    tree = T({"y": [0, 1], "info": [{"src": "a"}, {1: "b"}], "n": range(2)})[[1, 0]]
    assert tree.info == [{1: "b"}, {"src": "a"}] and tree.n.tolist() == tree.y.tolist() == [1, 0]
    assert T({"names": collections.UserList("ab")}).names[1] == "b"


def test_inner_lists_are_dimensions_only_beside_tensors_that_have_them():
    grid = [["a", "b"], ["c", "d"], ["e", "f"]]
    assert Column(grid).shape == T({"n": grid}).n.shape == (3,)
    assert T({"x": torch.ones(3, 2), "y": torch.ones(3), "n": grid}).n.shape == (3,)
    tree = T({"x": torch.ones(3, 2, 5), "n": grid})
    tree.later = grid
    assert (
        tree.n.shape
        == tree.later.shape
        == ttorch.tensor({"x": tree.x, "n": grid}).n.shape
        == (3, 2)
    )
    assert ttorch.stack([{"x": np.ones(2), "n": row} for row in grid]).n.shape == (3, 2)
    assert ttorch.stack([{"x": 1.0, "n": row} for row in grid]).n.shape == (3,)


@pytest.mark.parametrize(
    "choose",
    [lambda t: t[[1, 0]], lambda t: t[0], lambda t: t.flip(0), lambda t: t.__setitem__(0, 1)],
)
def test_a_list_of_tensors_is_not_taken_for_rows(choose):
    uneven = T({"ids": [torch.tensor([1, 2, 3]), torch.tensor([4, 5])]})
    beside = T({"y": [0, 1], "ids": [torch.ones(3), torch.ones(3)]})
    for tree in (uneven, beside):
        with unchanged(tree), pytest.raises(ValueError, match="ids is a list.*NestedTensor"):
            choose(tree)
    parts = T({"y": [0, 1], "views": [torch.eye(2), torch.ones(2, 3)]})
    assert parts[1].views[0].tolist() == [0, 1] and (uneven * 2).ids[1].tolist() == [8, 10]


def test_a_namedtuple_is_always_a_node():
    assert T({"at": Point(1.0, 2.0)}).at.y == 2


def test_collate():
    texts, labels = ttorch.collate([("good", 1), ("bad", 0)])
    assert texts == ["good", "bad"] and labels.tolist() == [1, 0]
    assert len(ttorch.collate([{"t": 1.7e9 + i} for i in range(60)]).t.unique()) == 60
    for lists in ([[HELLO], [HELLO] * 3], [[], ["b"]], [[HELLO] * 2] * 2):
        column = ttorch.collate([{"x": np.ones(2), "items": x} for x in lists])["items"]
        assert column.shape == (2,) and column == lists


def test_named_ragged_fields_are_always_ragged():
    samples = [{"ids": [1, 2], "y": [3, 4]}]
    for batch in (
        ttorch.collate(samples, ["ids"]),
        ttorch.cat([{"ids": [[1, 2]], "y": [[3, 4]]}], ragged=["ids"]),
    ):
        assert batch.ids.mask.tolist() == [[True, True]] and type(batch.y) is torch.Tensor
    assert ttorch.stack(
        [{"a": {"b": torch.ones(2)}}], ragged=[("a", "b")]
    ).a.b.lengths.tolist() == [2]
    with pytest.raises(KeyError, match="no idz"):
        ttorch.stack(samples, ragged=["idz"])
    with pytest.raises(TypeError, match="raged"):
        ttorch.stack(samples, raged=True)


def test_python_floats_reach_float64_whole():
    wide = torch.zeros(1, dtype=torch.float64)
    assert (T({"t": wide}) + {"t": [0.1]}).t.item() == 0.1
    assert ttorch.stack([{"t": wide[0]}, {"t": 0.1}]).t[1].item() == 0.1


def test_columns_compare_row_by_row():
    batch = T({"y": [0, 1, 2], "src": ["math", "code", "math"]})
    assert batch[batch.src == "math"].y.tolist() == [0, 2]
    assert batch[batch.src != "math"].y.tolist() == [1]
    assert batch.src.isin({"code", "law"}).tolist() == [False, True, False]
    assert (batch.src == ["math", "code", "math"]) is True and (batch.src != ["math"]) is True


def test_unclear_input_says_what_to_write():
    with pytest.raises(TypeError, match="'state'"):
        T((np.ones(2), np.ones(2)))
    for rows in ([[1, 2], [3]], [[], [3]]):
        with pytest.raises(ValueError, match="NestedTensor"):
            T({"ids": rows})


def test_numpy_strings_load_safely():
    file = io.BytesIO()
    torch.save(T({"n": [np.str_("a")]}), file)
    assert torch.load(io.BytesIO(file.getvalue())).n == ["a"]


def test_from_concat():
    values = torch.arange(4)
    nested = NestedTensor.from_concat(values, torch.tensor([3, 0, 1]))
    assert nested.concat is values and nested.tolist() == [[0, 1, 2], [], [3]]
    assert nested.lengths.tolist() == [3, 0, 1] and nested.offsets.tolist() == [0, 3, 3, 4]
    for lengths in ([3], [5, -1], [2.0, 2.0]):
        with pytest.raises(ValueError, match="lengths"):
            NestedTensor.from_concat(values, lengths)


DENSE_FIELDS = {
    "real": lambda rng: 1.7e9 + rng.random(),
    "count": lambda rng: rng.randrange(9),
    "flag": lambda rng: rng.random() < 0.5,
    "scalar": lambda rng: np.float32(rng.random()),
    "array": lambda rng: np.full((2, 3), rng.randrange(9), np.uint8),
    "pair": lambda rng: (rng.random(), (rng.randrange(9), torch.full((2,), rng.random()))),
    "size": lambda rng: (rng.randrange(9), rng.randrange(9)),
    "point": lambda rng: Point(rng.random(), rng.randrange(9)),
    "inner": lambda rng: {"speed": rng.random()},
}
OTHER_FIELDS = {
    "name": lambda rng: rng.choice("abc"),
    "chat": lambda rng: [HELLO] * rng.randint(1, 2),
    "tags": lambda rng: rng.sample("abc", rng.randint(0, 2)),
    "ids": lambda rng: [rng.randrange(9) for _ in range(rng.randint(0, 2))],
}


def plain(value):
    if isinstance(value, (dict, T)):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


@pytest.mark.parametrize("seed", range(25))
def test_collate_on_random_samples(seed):
    rng = random.Random(seed)
    dense = rng.sample(list(DENSE_FIELDS), 3)
    fields = {**{key: DENSE_FIELDS[key] for key in dense}, **OTHER_FIELDS}
    samples = [{key: make(rng) for key, make in fields.items()} for _ in range(rng.randint(1, 4))]
    batch = ttorch.collate(samples, ragged=["ids"])
    assert_same(batch.pick(*dense), default_collate([{k: s[k] for k in dense} for s in samples]))
    order = rng.sample(range(len(samples)), len(samples))
    for row, number in enumerate(order):
        assert plain(batch[order][row]) == plain(samples[number])
    for cuts in itertools.product([False, True], repeat=len(samples) - 1):
        ends = [0, *(i + 1 for i, cut in enumerate(cuts) if cut), len(samples)]
        shards = [ttorch.collate(samples[a:b], ["ids"]) for a, b in itertools.pairwise(ends)]
        assert_same(ttorch.cat(shards), batch)


@pytest.mark.filterwarnings("ignore")  # from its import
def test_a_tree_of_di_treetensor_converts():
    theirs = pytest.importorskip("treetensor.torch").tensor({"a": [1, 2], "b": {"c": [3.0]}})
    assert plain(T(theirs)) == {"a": [1, 2], "b": {"c": [3.0]}}


def test_omit_can_ignore_missing_keys():
    assert list(T({"a": 1, "b": 2}).omit("a", ("c", "d"), strict=False)) == ["b"]


def test_a_buffer_keeps_chats_of_any_length():
    buffer = T({"reward": 0.0, "chat": [HELLO] * 2}).new_batch(2)
    buffer[0] = {"reward": 1.0, "chat": [HELLO] * 3}
    buffer[1] = T({"reward": 1.0, "chat": [HELLO]})
    assert buffer.chat == [[HELLO] * 3, [HELLO]]


def test_a_numpy_scalar_compares_with_a_column():
    assert (np.int64(1) == Column([1, "a"])).tolist() == [True, False]


def test_chats_go_into_files(tmp_path):
    chats = [[HELLO], [HELLO, {"role": "tool", "calls": [1, None]}]]
    ttorch.save_file(T({"y": [0, 1], "chat": chats}), tmp_path / "chats")
    assert ttorch.load_file(tmp_path / "chats").chat == chats


def test_equal_lengths_do_not_make_a_dimension():
    row = T({"reward": 0.0, "chat": [HELLO] * 2})
    assert ttorch.stack([row] * 3).chat.shape == (3,)
    sample = {"x": np.ones(2), "tags": np.array(["a", "b"])}
    tags = ttorch.collate([sample] * 3).tags
    assert tags.shape == (3,) and tags[0] == ["a", "b"]
