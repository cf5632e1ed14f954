import gc
import weakref
from collections.abc import Sequence

import numpy as np
import pytest
import torch

import treetensor_cy as ttorch

from .helpers import labelled, unchanged

pytestmark = pytest.mark.usefixtures("all_paths")


def assert_aligned(tree):
    names = tree.meta.name
    rank = names.ndim if isinstance(names, ttorch.Column) else 0
    names = np.array(names.tolist() if rank else names, dtype=object)
    for key in set(tree) - {"meta"}:
        assert tree[key].shape[:rank] == names.shape
        for at in np.ndindex(tree[key].shape):
            assert names[at[:rank]] == f"row{int(tree[key][at])}"


def test_stack_makes_columns():
    batch = ttorch.stack(
        [{"s": "hello", "n": None, "m": None}, {"s": "hello", "n": None, "m": "x"}]
    )
    assert isinstance(batch.s, Sequence) and batch.s.shape == (2,) and batch.n is None
    assert batch.s.tolist() == ["hello"] * 2 and list(batch.m) == [None, "x"]
    assert batch[0].s == "hello" and batch[0].m is None
    assert ttorch.stack([{"words": ["a"]}, {"words": ["b", "c"]}]).words[1] == ["b", "c"]


ORDER = torch.tensor([3, 0, 0, 2])
MOVES = {
    "row": lambda t: t[-2],
    "slice": lambda t: t[1::2],
    "gather": lambda t: t[ORDER],
    "grid": lambda t: t[ORDER.view(2, 2)],
    "mask": lambda t: t[[True, False, False, True]],
    "array": lambda t: t[np.array([1, 0])],
    "nothing": lambda t: t[:0],
    "new axis": lambda t: t[None, ...],
    "features": lambda t: t.omit("id")[:, 1],
    "last": lambda t: t.omit("id")[..., :2],
    "pairs": lambda t: t.omit("id")[ORDER, ORDER % 3],
    "cat": lambda t: ttorch.cat([t, t[:1]]),
    "cat features": lambda t: torch.cat([t.omit("id")] * 2, -1),
    "stack": lambda t: ttorch.stack([t, t.flip(0)]),
    "stack second": lambda t: ttorch.stack([t, t.flip(0)], 1),
    "split": lambda t: t.split(3)[1],
    "chunk": lambda t: t.chunk(2)[1],
    "unbind": lambda t: t.unbind()[2],
    "reshape": lambda t: t.reshape(2, 2, -1),
    "view": lambda t: t.view(2, 2, -1),
    "flatten": lambda t: t.unflatten(0, (2, 2)).transpose(0, 1).flatten(0, 1),
    "permute": lambda t: t.reshape(2, 2, -1).permute(1, 0, 2),
    "flip": lambda t: torch.flip(t, [0]),
    "flip features": lambda t: t.omit("id").flip(-1),
    "roll": lambda t: t.roll(1, 0),
    "index_select": lambda t: t.index_select(0, ORDER),
    "narrow": lambda t: t.narrow(0, 1, 2),
    "unsqueeze": lambda t: t.unsqueeze(1).squeeze(1).unsqueeze(-1),
    "repeat": lambda t: t.repeat_interleave(2, dim=0),
    "where": lambda t: ttorch.where(ttorch.leading(ORDER > 1), t, t.flip(0)),
    "where by a tree": lambda t: ttorch.where(t.flip(0) >= 0, t, 0),
    "arithmetic": lambda t: (t + 0).double().to("cpu").clone(),
    "over features": lambda t: t.omit("id").mean(-1),
}


@pytest.mark.parametrize("name", MOVES)
def test_columns_move_in_step(name):
    assert_aligned(MOVES[name](labelled()))


def test_dimensions_of_one_keep_the_columns_rank():
    one = labelled(1)
    assert one.omit("id")[:, 0].meta.name.shape == (1,)
    assert one.unsqueeze(0).meta.name.shape == (1, 1)
    assert one.squeeze(0).meta.name == "row0"


@pytest.mark.parametrize(
    "operation",
    [
        lambda t: t.sort(0),
        lambda t: t.sort(),
        lambda t: t.omit("id").sum(0),
        lambda t: t.flip(-1),
        lambda t: t.flatten(),
        lambda t: t + torch.zeros(3, 3, 3),
        lambda t: t.index_copy(0, torch.tensor([2, 1, 0]), t),
        lambda t: t.unsqueeze_(0),
        lambda t: t[t > 0],
        lambda t: ttorch.where(torch.tensor([True, False, True]), t, t.flip(0)),
    ],
)
def test_what_cannot_stay_aligned_raises(operation):
    tree = labelled(3)
    with unchanged(tree), pytest.raises(RuntimeError, match=r"meta\.name"):
        operation(tree)


def test_writes_move_columns():
    tree, source = labelled(), labelled(8)
    tree[0] = source[7]
    tree[[3, 1]] = source[4:6]
    tree[2:][0] = source[6].to_dict()
    assert tree.id.tolist() == [7, 5, 6, 4]
    assert_aligned(tree)
    tree.view(2, 2, -1)[1] = source[:2].view(2, -1)
    tree[1:] = tree[:-1]
    assert_aligned(tree)
    assert_aligned(tree.copy_(source[4:]))
    tree[0] = 0
    assert tree.meta.name[0] == "row4"


def test_a_result_has_its_own_column():
    tree = labelled()
    for result in (tree * 1, tree.clone(), tree[[0, 1]], tree.flip(0), tree.map(torch.abs)):
        with unchanged(tree):
            result[0] = labelled(9)[8]


def test_a_failed_write_leaves_the_column_alone():
    tree, rows = labelled(), labelled(8)[5:7]
    with unchanged(tree), pytest.raises(RuntimeError, match=r"meta\.name"):
        tree[:2] = {**rows, "meta": {"name": ["a", "b", "c"]}}
    with unchanged(tree), pytest.raises(TypeError):
        tree[:2] = {**rows, "id": torch.ones(2)}


def test_constants_are_never_dropped():
    first, second = (
        ttorch.Tensor({"x": torch.ones(n), "s": s}) for n, s in ((2, "hello"), (1, "b"))
    )
    assert first[0].s == "hello" and ttorch.cat([first, first]).s == "hello"
    joined = ttorch.cat([first, second])
    assert joined.s.tolist() == ["hello", "hello", "b"]
    assert ttorch.cat([second, joined]).s.tolist() == ["b", "hello", "hello", "b"]
    with unchanged(first), pytest.raises(ValueError, match="Column"):
        first[1:][0] = second[0]
    first[1] = second[0]
    assert first.s.tolist() == ["hello", "b"]
    buffer = ttorch.Tensor({"x": 0.0, "s": None}).new_batch(2)
    buffer[1] = second[0]
    assert buffer.s.tolist() == [None, "b"]


def test_column_as_a_sequence():
    column = ttorch.Column(list("abcdefghijkl"))
    assert column[::-1][[0, 1]] == ["l", "k"] and "c" in column and column.index("c") == 2
    column[1:3] = ["x", "y"]
    column[0] = "whole"
    assert repr(column) == "Column(['whole', 'x', 'y', ..., 'j', 'k', 'l'], rows=12)"
    with pytest.raises(TypeError):
        ttorch.Column("hello")


def test_descriptions_do_not_depend_on_the_strings():
    first, second = labelled(8).split(4)
    assert first.shape == second.shape and first.dtype == second.dtype
    assert first.shape.meta.name == (4,)


def test_out_cannot_reorder_a_column():
    tree, out = labelled(), labelled()
    with unchanged(out), pytest.raises(RuntimeError, match=r"meta\.name"):
        ttorch.index_select(tree, 0, ORDER, out=out)


@pytest.mark.parametrize("wrap", [dict, ttorch.Tensor])
def test_cat_refuses_strings_that_only_together_are_as_many_as_the_rows(all_paths, wrap):
    first = {"x": torch.tensor([0]), "name": ["a0", "a1", "a2"]}
    second = {"x": torch.tensor([1, 2, 3]), "name": ["b0"]}
    with pytest.raises(RuntimeError, match="Column at .*name"):
        ttorch.cat([wrap(first), wrap(second)])
    # Here they belong to another leaf, as the names of a graph's nodes do.
    first["nodes"], second["nodes"] = torch.zeros(3), torch.ones(1)
    assert ttorch.cat([wrap(first), wrap(second)]).name == ["a0", "a1", "a2", "b0"]


@pytest.mark.parametrize(
    "derive",
    [
        lambda batch: batch,
        lambda batch: batch[:1],
        lambda batch: batch[0],
        lambda batch: batch[[1, 0]],
        lambda batch: batch.flip(0),
        lambda batch: (batch, batch.clone()),
        lambda batch: ttorch.stack([batch[0], batch[1]]),
        lambda batch: ttorch.stack([batch, batch], 1),
    ],
)
def test_a_cycle_through_a_cell_is_collected_once_nothing_holds_it(both_paths, derive):
    class Env:
        pass

    env = Env()
    env.batch = held = derive(ttorch.Tensor({"x": torch.zeros(2), "env": [env, env]}))
    reference = weakref.ref(env)
    del env
    gc.collect()
    assert reference().batch is held
    del held
    gc.collect()
    assert reference() is None
