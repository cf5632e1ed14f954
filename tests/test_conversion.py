"""Data as people have it: what a field is does not depend on the luck of the data."""

import collections
import io
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import treetensor_cy as ttorch
from treetensor_cy import Column, Constant, NestedTensor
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


def test_a_constant_belongs_to_the_whole_batch(tmp_path):
    stats = Constant({"mean": torch.ones(2), "names": ("a", "b")})
    batch = T({"y": [0, 1], "stats": stats})
    copied = pickle.loads(pickle.dumps(batch))
    results = [
        batch[[1]],
        batch[0],
        batch * 2,
        batch.half(),
        batch[0].new_batch(3),
        batch.sort(0)[0],
    ]
    results += [ttorch.cat([batch, copied]), ttorch.stack([batch, copied]), ttorch.collate([batch])]
    results += [ttorch.stack_union([batch, {"y": [2, 3]}])[0]]
    assert all(result.stats is stats for result in results)
    batch[0] = copied[1]
    for moved in (
        batch.to("meta", torch.half),
        T(batch, device="meta"),
        ttorch.to_device(batch, "meta"),
    ):
        assert (
            moved.stats.value["mean"].is_meta and moved.stats.value["mean"].dtype == torch.float32
        )
    other = T({"y": [5, 5], "stats": Constant({"mean": torch.zeros(2), "names": ("a", "b")})})
    for mix in (lambda: ttorch.cat([batch, other]), lambda: batch.__setitem__(0, other[0])):
        with unchanged(batch), pytest.raises(RuntimeError, match="whole batch.*stats"):
            mix()
    ttorch.save_file(batch, tmp_path / "file")
    torch.save(batch, tmp_path / "pickle")
    assert (
        ttorch.load_file(tmp_path / "file").stats == torch.load(tmp_path / "pickle").stats == stats
    )
    assert batch.clone().copy_(other).stats == other.stats != stats


def test_sizes_and_objects_of_plain_values():
    assert (
        type(ttorch.Size(ttorch.tensor({"x": [5, 6]})).x) is type(ttorch.Size([5, 6])) is torch.Size
    )
    assert ttorch.Size(ttorch.tensor({"x": [5, 6]})).x == (5, 6) and ttorch.Object(1) == 1


def test_a_tuple_of_numbers_pairs_with_a_tuple_node():
    state = T({"s": (torch.ones(2), torch.ones(2))})
    for result in (ttorch.mul({"s": (2, 3)}, state), state * {"s": (2, 3)}):
        assert plain(result) == {"s": [[2, 2], [3, 3]]} and type(result.s) is tuple
    assert plain(ttorch.stack([{"s": (2, 3)}, state[0].long()])) == {"s": [[2, 1], [3, 1]]}


def test_stack_union_keeps_the_axis_of_the_environments():
    final = np.array([None, {"at": 1}], object)
    steps = [{"r": np.ones(2)}, {"r": np.ones(2), "final": final, "chat": [HELLO] * 3}]
    batch, present = ttorch.stack_union(steps)
    assert batch.final == [[None, None], [None, {"at": 1}]] and present.final.tolist() == [
        False,
        True,
    ]
    assert batch.chat == [None, [HELLO] * 3]
    assert ttorch.stack_union([{"r": 1, "chat": [HELLO]}] * 2)[0].chat.shape == (2,)
    assert ttorch.stack([{"step": 1, "final": final}] * 3).final.shape == (3, 2)


@pytest.mark.parametrize("ragged", [["ids"], True])
def test_stack_union_of_ragged_fields(ragged):
    batch, _ = ttorch.stack_union([{"ids": [1]}, {}, {"ids": []}, {"ids": [2, 3]}], ragged=ragged)
    assert batch.ids.tolist() == [[1], [], [], [2, 3]] and batch.ids.dtype == torch.int64
    with pytest.raises(KeyError, match="idz"):
        ttorch.stack_union([{"ids": [1]}], ragged=["idz"])


def test_a_number_beside_a_chat_makes_it_one_cell():
    sample = {"obs": np.ones(2), "reward": 1.0, "chat": [HELLO] * 2}
    for batch in (
        ttorch.stack([sample] * 3),
        ttorch.stack([T(sample)] * 3),
        T(sample).new_batch(3),
    ):
        assert batch.chat.shape == (3,)


@pytest.mark.parametrize("filled", [["a"], np.ones((1, 3), np.int32), (4, 5)])
def test_a_shard_of_empty_lists_joins_any_other(filled):
    samples = [{"v": []}, {"v": filled}]
    shards = [ttorch.collate([sample], ["v"]) for sample in samples]
    for order in (1, -1):
        assert_same(ttorch.cat(shards[::order]), ttorch.collate(samples[::order], ["v"]))
    assert plain(ttorch.cat(shards).v) == [[], plain(filled)]


@pytest.mark.parametrize("names", [["a", "b"], [{"k": 1}, {"k": 2}]])
def test_a_batch_of_no_rows_joins_one_with_a_column(names, both_paths):
    nothing, batch = T({"name": [], "x": []}), T({"name": names, "x": [1.0, 2.0]})
    for parts in ([nothing, batch], [batch, nothing], [nothing, batch, nothing]):
        assert_same(ttorch.cat(parts), batch)


def test_token_lists_take_all_of_int64_and_no_more(both_paths):
    widest = [[2**63 - 1, -(2**63), 2**30], [], [0, -1]]
    assert [item.tolist() for item in NestedTensor(widest)] == widest
    for number in (2**63, -(2**63) - 1):
        with pytest.raises((ValueError, RuntimeError), match="Overflow"):
            NestedTensor([[1, number], [0]])


def test_a_ragged_field_needs_sequences():
    for values in ([1, 2], [1, 2.0]):
        with pytest.raises(ValueError, match="sequence"):
            ttorch.stack([{"v": value} for value in values], ragged=["v"])


def test_an_empty_tuple_is_saved(tmp_path):
    ttorch.save_file(ttorch.collate([{"y": 1, "none": ()}]), tmp_path / "file")
    assert ttorch.load_file(tmp_path / "file").none == ()


def test_storage_and_minibatches_of_two_dimensions():
    store = T({"x": [0, 0], "n": "a"}).new_batch((2, 3))
    store[1, 2] = {"x": [7, 7], "n": "z"}
    assert [part.n for part in store.minibatches(2, dim=1)][1] == [[None], ["z"]]
    for part in store.minibatches(2, shuffle=True, dim=1):
        assert (part.n == "z").equal(part.x[..., 0] == 7)
    assert T({"x": 1}).new_batch(2, device="meta").x.is_meta


def test_rename():
    tree = T({"a": 1, "b": {"c": 2}, "d": 3})
    assert list(tree.rename("a", "z")) == ["z", "b", "d"] and tree.rename(a="d", d="a").a == 3
    assert tree.rename({("b", "c"): "c"}).paths() == [("a",), ("d",), ("c",)]
    with unchanged(tree), pytest.raises(ValueError, match="d exists"):
        tree.rename(a="d")


def test_cat_leaves():
    tree = T({"a": torch.ones(2, 3, 2, 2), "n": ["x", "y"], "b": torch.zeros(2, 3).long()})
    assert tree.cat_leaves(2)[0, 0].tolist() == [1, 1, 1, 1, 0] and tree[:0].cat_leaves().shape == (
        0,
        15,
    )
    with pytest.raises(ValueError, match="b has"):
        tree.cat_leaves(3)


def test_to_padded():
    ids = NestedTensor([[1, 2, 3], [4]])
    tree = T({"ids": ids, "text": {"labels": ids, "other": ids}, "y": [0, 1], "n": ["a", "b"]})
    batch, masks = tree.to_padded({"ids": 9, ("text", "labels"): -100}, "left", multiple_of=4)
    assert plain(batch[1]) == {
        "ids": [9, 9, 9, 4],
        "text": {"labels": [-100, -100, -100, 4], "other": [0, 0, 0, 4]},
        "y": 1,
        "n": "b",
    }
    assert list(masks) == ["ids", "text"] and masks.ids.equal(batch.ids != 9)
    with pytest.raises(KeyError, match="idz"):
        tree.to_padded({"idz": 1})
    with pytest.raises(TypeError, match="lose data.*ids"):
        tree.to_padded(0.5)


def test_a_ragged_field_lends_its_length_to_no_list():
    sample = {"ids": [1, 2], "tags": ["a", "b"]}
    for samples in ([sample], [T(sample)]):
        assert ttorch.stack(samples, ragged=["ids"]).tags.shape == (1,)
        assert ttorch.stack_union(samples, ragged=["ids"])[0].tags.shape == (1,)


def test_a_column_compares_with_an_array_row_by_row():
    assert (Column(["a", None]) == np.array(["a", "b"])).tolist() == [True, False]


def test_a_dict_stays_one_cell_in_a_row():
    batch = T({"y": [0, 1], "info": [{"src": "a"}, {2: "b"}]})
    assert ttorch.stack([(row * 1).clone() for row in batch.unbind()]).info == batch.info
    assert T(batch[0]).new_batch(3).info == [None] * 3
    batch[0] = batch[1]
    batch[1] = {"y": 5, "info": {}}
    assert batch.info == [{2: "b"}, {}]


def test_tuples_of_different_lengths_say_how_to_make_them_ragged():
    samples = [{"ids": (1, 2)}, {"ids": (3,)}]
    with pytest.raises(KeyError, match=r"ids.*unless ragged=\[\.\.\.\] names it"):
        ttorch.collate(samples, ragged=True)
    assert ttorch.collate(samples, ragged=["ids"]).ids.lengths.tolist() == [2, 1]


@pytest.mark.parametrize("mapping", [dict, collections.OrderedDict])
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(
    "join", [ttorch.stack, lambda samples: ttorch.stack_union(samples)[0], ttorch.cat]
)
def test_a_join_keeps_floats_exact_beside_a_float64(join, place, mapping):
    values = [[1.7e9 + 1.5]] * 3
    values[place] = np.array(values[place])
    joined = join([mapping(info=mapping(time=value)) for value in values])
    assert joined.info.time.flatten().tolist() == [1.7e9 + 1.5] * 3


def test_an_operand_keeps_floats_exact_beside_a_float64_array():
    assert ttorch.sub({"t": [1.7e9 + 1.5]}, {"t": np.array([1.7e9])}).t.tolist() == [1.5]


def test_cat_with_an_empty_list_keeps_integers():
    samples = [{"id": []}, {"id": [20240101]}, {"id": []}]
    assert_same(ttorch.cat(samples).id, torch.tensor([20240101]))


def test_both_names_of_uint64_convert():
    tree = ttorch.Tensor({"array": np.array([5], np.ulonglong), "scalar": np.ulonglong(5)})
    assert tree.dtype == torch.uint64 and tree.array.item() == tree.scalar.item() == 5
