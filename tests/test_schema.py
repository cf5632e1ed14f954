from __future__ import annotations

import collections
import copy
import dataclasses
import io
import pickle
from typing import ClassVar

import numpy as np
import pytest
import torch
from jaxtyping import Float, Int

import treetensor_cy as ttorch
from treetensor_cy import Column, NestedTensor, Schema

from .helpers import assert_same, unchanged

HELLO = {"role": "user", "content": "hello"}


class Step(Schema):
    obs: Obs  # defined later
    reward: torch.Tensor
    tokens: NestedTensor
    chat: Column
    info: ttorch.Tensor
    logp: torch.Tensor | None = None

    def doubled(self):
        return self.reward * 2


class Obs(Schema):
    joints: torch.Tensor
    mean: torch.Tensor = dataclasses.field(default_factory=lambda: 0.5)
    UNITS: ClassVar[str] = "rad"


def sample(number, length=2):
    return {
        "chat": [HELLO] * length,
        "obs": {"joints": np.full(2, number, np.float32)},
        "reward": np.float32(number),
        "tokens": [number] * length,
        "info": {"id": number},
    }


def batch_of(count=3):
    return ttorch.collate([sample(n, 1 + n) for n in range(count)], schema=Step)


def is_step(tree):
    return type(tree) is Step and type(tree.obs) is Obs


def test_fields_are_converted_and_ordered(all_paths):
    step = Step(**sample(1))
    assert is_step(step) and list(step) == ["obs", "reward", "tokens", "chat", "info", "logp"]
    assert (step.obs.mean, step.logp, step.doubled(), Obs.UNITS) == (0.5, None, 2, "rad")
    ready = Step(**dict(reversed(step.items())))
    assert list(ready) == list(step) and ready.obs is step.obs and ready.equal(step)
    assert Obs(joints=step.reward, mean=step.reward).mean is step.reward


@pytest.mark.parametrize("lengths", [(2, 2), (2,), (1, 3), (0, 2)])
@pytest.mark.parametrize(
    "join",
    [
        lambda samples: ttorch.collate(samples, schema=Step),
        lambda samples: ttorch.collate([Step(**x) for x in samples]),
        lambda samples: torch.stack([Step.from_dict(x) for x in samples]),
        lambda samples: ttorch.collate([(Step(**x), 0) for x in samples])[0],
        lambda samples: ttorch.stack([{"inner": Step(**x)} for x in samples]).inner,
        lambda samples: ttorch.stack(ttorch.collate(samples, schema=Step).unbind()),
        lambda samples: ttorch.cat([ttorch.collate([x], schema=Step) for x in samples]),
    ],
)
def test_the_annotations_decide_the_kinds(lengths, join, both_paths):
    samples = [sample(number, length) for number, length in enumerate(lengths)]
    batch = join(samples)
    assert is_step(batch) and batch.logp is None and batch.obs.mean.shape == (len(lengths),)
    assert batch.tokens.lengths.tolist() == list(lengths) and batch.tokens.dtype == torch.int64
    assert batch.chat.shape == (len(lengths),) and batch.chat == [x["chat"] for x in samples]


def test_any_value_can_be_a_cell():
    class Tagged(Schema):
        tag: Column

    for tags in ([{"a": 1}, {"b": 2}], [1, 2], [[1], [2]], [None, None]):
        batch = ttorch.collate([{"tag": tag} for tag in tags], schema=Tagged)
        assert type(batch.tag) is Column and batch.tag == ttorch.stack(batch.unbind()).tag == tags


def test_a_dense_batch_in_a_ragged_field_is_ragged():
    batch = batch_of()
    for tokens in (torch.ones(3, 2), [[1, 2]] * 3, [torch.ones(2)] * 3):
        batch.tokens = tokens
        assert (
            type(batch.tokens) is type(Step(**{**batch, "tokens": tokens}).tokens) is NestedTensor
        )
    assert type(Step(**{**sample(0), "tokens": torch.ones(2, 2)}).tokens) is torch.Tensor


@pytest.mark.parametrize(
    "change, message",
    [
        ({"rewrd": 1}, "no field 'rewrd'.*'reward'"),
        ({"obs": {}}, r"Obs is missing joints \(at Step\.obs"),
        ({"obs": 1.0}, r"expected a tree.*Step\.obs"),
        ({"reward": "high"}, r"expected a tensor.*Step\.reward"),
        ({"reward": None}, r"Step\.reward"),
        ({"reward": {"a": 1}}, r"Step\.reward"),
        ({"tokens": 3}, r"Step\.tokens"),
    ],
)
def test_bad_fields_raise(change, message, all_paths):
    for build in (lambda data: Step(**data), Step.from_dict):
        with pytest.raises(TypeError, match=message):
            build({**sample(0), **change})


def test_assignments_are_checked_at_any_depth():
    step = Step(**sample(0))
    outer = ttorch.Tensor({"step": step})
    for change in [
        lambda: setattr(step, "rewrd", 1),
        lambda: setattr(step, "data", 1),
        lambda: step.__setitem__("rewrd", 1),
        lambda: step.__setitem__(("obs", "joint"), 1),
        lambda: step.update({"reward": 7, "obs": {"joint": 1}}),
        lambda: step.setdefault("rewrd", 1),
        lambda: step.pop("reward"),
        lambda: step.clear(),
        lambda: delattr(step.obs, "joints"),
        lambda: setattr(step, "reward", "high"),
        lambda: outer.__setitem__(("step", "rewrd"), 1),
        lambda: outer.update(step={"rewrd": 1}),
    ]:
        with (
            unchanged(step),
            unchanged(outer),
            pytest.raises((AttributeError, KeyError, TypeError)),
        ):
            change()
    step.update(obs={"mean": 2}, logp=0.5)
    step["info", "any", "key"] = 1
    assert step.obs.mean == 2 and step.pop("logp") == 0.5 and step.logp is None and is_step(step)


@pytest.mark.parametrize(
    "work",
    [
        lambda t: t * 2 + t,
        lambda t: t[[2, 0]],
        lambda t: t[0],
        lambda t: t.chunk(2)[1],
        lambda t: t.to("meta", torch.half),
        lambda t: t.map(torch.abs),
        lambda t: t.omit("logp"),
        lambda t: t.to_padded()[0],
        lambda t: t[0].new_batch(2),
        lambda t: next(t.minibatches(2, shuffle=True)),
        lambda t: ttorch.tensor(t),
        lambda t: ttorch.stack_union([t[0], t[0]])[0],
        lambda t: copy.copy(t),
        lambda t: copy.deepcopy(t),
        lambda t: pickle.loads(pickle.dumps(t)),
        lambda t: ttorch.pytree.tree_map(lambda x: x, t),
        lambda t: dataclasses.replace(t),
    ],
)
def test_operations_keep_the_class(work, both_paths):
    result, plain = work(batch_of()), work(ttorch.Tensor(batch_of().to_dict()))
    assert is_step(result) and result.shape.omit("logp") == plain.shape.omit("logp", strict=False)


def test_losing_a_required_field_gives_a_plain_tree():
    batch = batch_of()
    for result in (batch.omit("reward"), batch.pick("obs"), batch.rename(reward="r")):
        assert type(result) is ttorch.Tensor and type(result.obs) is Obs
    for result in (batch.omit(("obs", "mean")), batch.flatten_keys(), batch.floats()):
        assert type(result) is ttorch.Tensor


def test_inheritance_local_names_and_post_init():
    class Goal(Schema):
        at: torch.Tensor

    class WithGoal(Obs):
        goal: Goal | None = None
        stats: ttorch.Constant = (1, 2)

        def __post_init__(self):
            self.joints = self.joints.float()

    obs = WithGoal(joints=[1], goal={"at": 2})
    assert list(obs) == ["joints", "mean", "goal", "stats"] and type(obs.goal) is Goal
    assert obs.joints.dtype == torch.float32 and obs.stats.value == (1, 2)
    assert Step(**{**sample(0), "obs": obs}).obs is obs


class Arm(Schema):
    joints: Float[torch.Tensor, "*batch 7"]  # noqa: F722
    mode: Int[torch.Tensor, "*batch"] | None = None  # noqa: F722


def test_jaxtyping_annotations():
    arm = Arm(joints=np.ones((2, 7)), mode=[0, 1])
    for fields in ({"joints": torch.ones(2, 6)}, {"joints": arm.joints, "mode": [0, 1, 2]}):
        with pytest.raises(TypeError, match=rf"Arm\.{list(fields)[-1]}"):
            Arm(**fields)
    with pytest.raises(TypeError, match="dtype"):
        arm.joints = arm.joints.long()


def test_storage(tmp_path):
    batch, file = batch_of(), io.BytesIO()
    torch.save(batch, file)
    ttorch.save_file(batch, tmp_path / "file")
    with pytest.raises(TypeError, match="tokens is ragged"):
        ttorch.Buffer(batch[0], 5, sizes={"chat": 200})
    buffer = ttorch.Buffer(
        Step(**sample(0)), 5, tmp_path / "rows", sizes={"tokens": 3, "chat": 200}
    )
    buffer.extend(batch[:2].to(torch.float32, floats_only=True))
    buffer.add(batch[2])
    for loaded in (
        torch.load(io.BytesIO(file.getvalue())),
        ttorch.load_file(tmp_path / "file", schema=Step),
        pickle.loads(pickle.dumps(buffer)).to_tree(),
        ttorch.Buffer.open(buffer.path, schema=Step).to_tree(),
    ):
        assert is_step(loaded)
        assert_same(loaded.double(), batch.double())
    with pytest.raises(TypeError, match="fields"):
        ttorch.Buffer.open(buffer.path, schema=Obs)


def test_compile_and_transforms():
    class Fresh(Schema):  # first built inside the graph
        obs: Obs
        value: torch.Tensor
        logp: torch.Tensor | None = None

    def work(obs):
        result = Fresh(obs=obs * 2, value=obs.joints.sum(-1) + obs.mean)
        result.logp = result.value.neg()
        return torch.stack([result, result])[0]

    obs = Obs(joints=torch.ones(3, 2), mean=torch.ones(3))
    for result in (
        torch.compile(work, fullgraph=True, backend="eager")(obs),
        torch.vmap(work)(obs),
    ):
        assert (type(result), type(result.obs)) == (Fresh, Obs) and result.logp.tolist() == [-3] * 3
    assert type(torch.func.grad(lambda tree: tree.sum())(obs)) is Obs


def test_post_init_runs_once(tmp_path):
    class Scaled(Schema):
        x: torch.Tensor
        weight: torch.Tensor = 1.0

        def __post_init__(self):
            self.x = self.x / 2

    row = Scaled(x=2.0)
    ttorch.save_file(row, tmp_path / "file")
    again = [Scaled.from_dict(row), ttorch.load_file(tmp_path / "file", schema=Scaled)]
    again += [ttorch.collate([sample], schema=Scaled) for sample in (row, {"x": 2.0})]
    assert [tree.x.item() for tree in again] == [1] * 4
    assert dataclasses.replace(row, weight=3).to_dict() == {"x": 1, "weight": 3}
    with pytest.raises(TypeError, match="missing weight"):
        ttorch.load_file(tmp_path / "file", paths=["x"], schema=Scaled)


def test_collate_reads_each_value_as_its_field_says():
    class Graph(Schema):
        nodes: NestedTensor
        label: torch.Tensor
        classes: ttorch.Constant

    samples = [{"nodes": torch.ones(n, 4), "label": (0, 1, 0), "classes": ["a"]} for n in (2, 3)]
    for given in (samples, [Graph(**sample) for sample in samples]):
        batch = ttorch.collate(given, schema=Graph)
        assert batch.nodes.lengths.tolist() == [2, 3] and batch.label.shape == (2, 3)
        assert batch.classes.value == ["a"]


def test_an_unset_field_passes_through_transforms(tmp_path):
    class Partly(Schema):
        joints: torch.Tensor
        mean: torch.Tensor | None = None

    tree = Partly(joints=torch.ones(2))
    assert torch.vmap(lambda row: row * 2)(tree).to_dict()["mean"] is None
    assert torch.func.grad(lambda tree: tree.sum())(tree).joints.tolist() == [1, 1]
    ttorch.Buffer(tree, 4, tmp_path / "rows").add({"joints": [1, 2]})
    with pytest.raises(TypeError, match=r"Obs\.mean is no Tensor"):
        ttorch.Buffer.open(tmp_path / "rows", schema=Obs)


class Sparse(Schema):
    reward: torch.Tensor
    note: Column | None = None
    tokens: NestedTensor | None = None
    inner: Sparse | None = None


@pytest.mark.parametrize("notes", [[1, 2], [[1, 2], [3, 4]], [{"k": 1}, {"k": 2}], ["a", "b"]])
def test_stack_union_keeps_the_kinds_of_fields_that_the_first_sample_lacks(notes, both_paths):
    filled = [Sparse(reward=1.0, note=note, tokens=[5, 6]) for note in notes]
    samples = [Sparse(reward=0.0), *[dataclasses.replace(x, inner=x) for x in filled]]
    with unchanged(samples[1]):
        batch, present = ttorch.stack_union(samples)
    assert type(batch) is Sparse
    for part, masks in ((batch, present), (batch.inner, present.inner)):
        assert part.note.shape == (3,) and part.note.tolist() == [None, *notes]
        assert part.tokens.lengths.tolist() == [0, 2, 2]
        assert masks.note.tolist() == masks.tokens.tolist() == [False, True, True]


def test_stack_union_of_batches_keeps_the_rows_of_their_columns():
    rows = Sparse(reward=[0.0, 1.0], note=[7, 8])
    batch, _ = ttorch.stack_union([rows, Sparse(reward=[2.0, 3.0])])
    assert batch.note.shape == (2, 2) and batch.note.tolist() == [[7, 8], [None, None]]


def test_stack_union_takes_plain_dicts_after_a_schema():
    samples = [Sparse(reward=0.0, note=1), {"reward": 1.0, "note": 2}, {"reward": 2.0}]
    batch, present = ttorch.stack_union(samples)
    assert batch.note.tolist() == [1, 2, None] and present.note.tolist() == [True, True, False]
    assert samples[1] == {"reward": 1.0, "note": 2}


def test_stack_union_finds_a_schema_inside_a_plain_sample():
    samples = [{"step": Sparse(reward=0.0, note=n, tokens=[5, 6])} for n in (1, 2)]
    step = ttorch.stack_union(samples)[0].step
    assert step.note.tolist() == [1, 2] and type(step.note) is Column
    assert step.tokens.lengths.tolist() == [2, 2]


@pytest.mark.parametrize("cell", [1.7e9 + 1, 2**70, [1, 2], ["a", "b"], {"k": 1}])
@pytest.mark.parametrize(
    "convert",
    [
        ttorch.Tensor,
        ttorch.tensor,
        ttorch.as_tensor,
        lambda data: ttorch.Tensor(data, dtype=torch.half),
    ],
)
def test_converting_a_row_leaves_its_cells_alone(convert, cell, both_paths):
    row = ttorch.collate([{"reward": 1.0, "note": cell}], schema=Sparse)[0]
    step = convert({"step": row}).step
    assert type(step) is Sparse and type(step.note) is type(cell) and step.note == cell


@pytest.mark.parametrize("cell", [3, 1.5, [1, 2], "a", {"k": 1}])
def test_converting_a_row_leaves_its_cells_alone_when_compiled(cell):
    row = ttorch.collate([{"reward": 1.0, "note": cell}], schema=Sparse)[0]
    torch.compiler.reset()
    wrap = torch.compile(lambda x: ttorch.Tensor({"step": x * 2}), fullgraph=True, backend="eager")
    step = wrap(row).step
    assert step.reward == 2 and type(step.note) is type(cell) and step.note == cell


@pytest.mark.parametrize("cell", [3, [1, 2], "a", {"k": 1}, torch.ones(2)])
def test_new_batch_gives_a_declared_column_empty_cells(cell):
    row = ttorch.collate([{"reward": 1.0, "note": cell}], schema=Sparse)[0]
    store = row.new_batch(3)
    assert type(store) is Sparse and store.tokens is None
    assert type(store.note) is Column and store.note.tolist() == [None] * 3


@pytest.mark.parametrize("outer", [dict, Sparse])
def test_stack_union_finds_a_schema_that_the_first_sample_lacks(outer):
    inner = [Sparse(reward=1.0, note=note, tokens=[5, 6]) for note in (0.1, 2**24 + 1)]
    samples = [outer(reward=0.0), *[outer(reward=1.0, inner=x) for x in inner]]
    batch = ttorch.stack_union(samples)[0].inner
    assert batch.note.tolist() == [None, 0.1, 2**24 + 1]
    assert batch.tokens.lengths.tolist() == [0, 2, 2]


class Noted(Schema):
    x: torch.Tensor
    note: Column


class Worded(Schema):
    x: torch.Tensor
    words: NestedTensor


@pytest.mark.parametrize(
    "cell", [{"a": np.ones(2)}, {"a": torch.ones(2)}, [np.ones(2)], (torch.ones(2), "a")]
)
def test_a_declared_cell_is_one_value_whatever_it_holds(cell, all_paths):
    row = Noted(x=[1.0], note=Column([cell]))[0]
    assert (row * 2).note is (row + row).note is ttorch.as_tensor(row).note is cell
    assert row.sum() == 1
    batch = row.new_batch(2)
    batch[1] = row
    assert batch[[1, 0]].note[0] is cell and batch.note[0] is None
    joined = ttorch.cat([row.new_batch(0), ttorch.stack([row, row])])
    assert [x is cell for x in joined.note] == [True, True]


def test_a_required_column_of_none_is_still_a_column():
    row = Noted(x=1.0, note=None)
    batch, present = ttorch.stack_union([row, row])
    assert batch.note == row.new_batch(2).note == Column([None, None])
    assert not present.note.any()


def test_a_new_batch_keeps_a_declared_field_ragged():
    row = Worded(x=1.0, words=[1, 2])
    batch = row.new_batch(2)
    with unchanged(batch), pytest.raises(RuntimeError, match=r"keep their shapes.*words"):
        batch[0] = Worded(x=5.0, words=[7])
    batch[1] = row
    assert isinstance(batch.words, NestedTensor)
    assert batch.words.tensor.tolist() == [[0, 0], [1, 2]]
    with pytest.raises(TypeError, match=r"one dimension of rows.*words"):
        row.new_batch((2, 3))


@pytest.mark.parametrize("cell", [{"n": 1}, {1: np.ones(2)}, [np.ones(2)]])
def test_an_unset_optional_column_takes_any_cell(cell, both_paths):
    class Optional(Schema):
        x: torch.Tensor
        info: Column | None = None

    batch = Optional(x=0.0).new_batch(2)
    batch[0] = {"x": 1.0, "info": cell}
    assert batch.x.tolist() == [1, 0] and batch.info[1] is None
    assert repr(batch.info[0]) == repr(cell)
    with unchanged(batch.x), pytest.raises(KeyError, match="where the tree has a leaf, at x"):
        batch[1] = {"x": {"y": 1.0}, "info": cell}


Span = collections.namedtuple("Span", "start text")


@pytest.mark.parametrize("cell", [("a", "b"), (1, 2), (), Span(1, "a")])
@pytest.mark.parametrize("x", [1.0, [1.0, 2.0, 3.0]])
def test_a_rows_tuple_stays_the_cell_that_it_was(cell, x, all_paths):
    row, assigned = Noted(x=x, note=cell), Noted(x=x, note="")
    assigned.note = cell
    assert row.note is assigned.note is (row * 2).note is cell
    written = row.new_batch(2)
    written[0], written[1] = row, assigned
    for batch in (written, ttorch.stack([row, assigned]), ttorch.collate([row, assigned])):
        assert [found is cell for found in batch[[1, 0]].note] == [True, True]


def test_a_tuple_with_a_value_for_each_row_follows_the_rows():
    x, notes = zip((1.0, "a"), (2.0, "b"))
    assert Noted(x=x, note=notes)[[1, 0]].note == ["b", "a"]
    assert Noted(x=x, note=Span(1, "a")).note == Span(1, "a")


@pytest.mark.parametrize("other", [None, "z", (1, 2, 3)])
@pytest.mark.parametrize("order", [1, -1])
def test_a_list_as_long_as_the_data_does_not_spread_other_rows_cells(other, order):
    notes = [["a", "b"], other][::order]
    assert ttorch.stack([Noted(x=[0.0, 0.0], note=note) for note in notes]).note == notes


def test_an_array_beside_a_scalar_is_one_cell():
    array = np.array([1.5, 2.5], "f4")
    assert ttorch.stack([Noted(x=0.0, note=array)] * 2)[1].note is array


def test_a_ragged_item_that_looked_like_a_batch_is_still_one_row():
    class Row(ttorch.Schema):
        ids: ttorch.NestedTensor
        y: torch.Tensor

    lucky, other = (Row(ids=torch.rand(n, 3), y=torch.ones(2)) for n in (2, 4))
    assert ttorch.stack_union([lucky, other])[0].ids.lengths.tolist() == [2, 4]
    batch = lucky.new_batch(3)
    batch[1] = lucky
    assert batch.ids[1].equal(lucky.ids.tensor) and not batch.ids[0].any()
