import collections
import copy
import dataclasses
import pickle
import re
import types
from collections.abc import MutableMapping

import numpy as np
import pytest
import torch

import treetensor_cy as ttorch

from .helpers import assert_same, floats, unchanged

pytestmark = pytest.mark.usefixtures("all_paths")
State = collections.namedtuple("State", "h c")


@dataclasses.dataclass(frozen=True)
class Pose:
    position: object
    frame: str = "world"


class Batch(ttorch.Tensor):
    def doubled(self):
        return self * 2


def test_construction_shares_tensors_but_not_nodes():
    x = torch.ones(2)
    source = ttorch.Tensor({"sub": {"x": x}})
    for make in (ttorch.Tensor, ttorch.as_tensor):
        tree = make(source)
        assert tree.sub.x is x and tree.sub is not source.sub
    copied = ttorch.tensor(source).sub.x
    assert torch.equal(copied, x) and copied.data_ptr() != x.data_ptr()


def test_tensor_detaches_and_can_require_grad():
    source = {"x": torch.ones(2, requires_grad=True)}
    assert not ttorch.tensor(source).x.requires_grad
    assert ttorch.tensor({"x": [1.0]}, requires_grad=True).x.requires_grad


@pytest.mark.parametrize("make", [ttorch.Tensor, ttorch.as_tensor, ttorch.tensor])
def test_no_tree_gives_a_plain_tensor(make):
    assert_same(make([1, 2], dtype=torch.int8), torch.tensor([1, 2], dtype=torch.int8))


def test_dtype_applies_before_any_rounding():
    assert ttorch.Tensor({"x": 0.1}, dtype=torch.float64).x.item() == 0.1
    assert ttorch.Tensor({"x": [1]}, device="meta").x.is_meta


@pytest.fixture(params=["construct", "assign", "update"])
def convert(request):
    def through(value):
        tree = ttorch.Tensor({"v": value} if request.param == "construct" else None)
        if request.param == "assign":
            tree.v = value
        elif request.param == "update":
            tree.update(v=value)
        return tree.v

    return through


def test_tensors_stay_as_they_are(convert):
    class Special(torch.Tensor):
        pass

    for leaf in (
        torch.ones(1),
        torch.nn.Parameter(torch.ones(1)),
        torch.ones(1).as_subclass(Special),
    ):
        assert convert(leaf) is leaf


def test_any_mapping_is_a_subtree(convert):
    items = {"b": 1, "a": 2}
    reordered = collections.OrderedDict(a=2, b=1)
    reordered.move_to_end("a")
    for mapping in (
        reordered,
        collections.defaultdict(list, items),
        collections.UserDict(items),
        types.MappingProxyType(items),
    ):
        assert type(convert(mapping)) is ttorch.Tensor
        assert_same(convert(mapping), {"b": torch.tensor(1), "a": torch.tensor(2)})


def test_an_assigned_tree_is_shared():
    tree, sub = ttorch.Tensor(), floats()
    tree.a = sub
    tree.update(b=sub)
    assert tree.a is sub and tree.b is sub


def test_containers_of_tensors_keep_their_type(convert):
    x = torch.ones(2)
    for value in ([x, x], (x, np.ones(2)), State(x, x), Pose(x), [{"k": x}]):
        doubled = (ttorch.Tensor({"v": convert(value)}) * 2).v
        assert type(doubled) is type(value)
        assert ttorch.Tensor({"v": doubled}).leaves()[0].tolist() == [2, 2]
    assert convert(Pose(x)).frame == "world"


@pytest.mark.parametrize(
    "value, expected",
    [
        (3, torch.tensor(3)),
        (True, torch.tensor(True)),
        (0.5, torch.tensor(0.5)),
        (np.float64(0.1), torch.tensor(0.1, dtype=torch.float64)),
        (np.bool_(True), torch.tensor(True)),
        ([[1, 2], [3, 4]], torch.tensor([[1, 2], [3, 4]])),
        ((1.0, np.float32(2)), torch.tensor([1.0, 2.0])),
        (np.arange(3)[::-1], torch.tensor([2, 1, 0])),
        (np.arange(3).astype(">i4"), torch.arange(3, dtype=torch.int32)),
        (np.broadcast_to(np.int64(1), (2,)), torch.tensor([1, 1])),
        (np.ones(2, dtype="i1,i4")["f1"], torch.ones(2, dtype=torch.int32)),
    ],
)
def test_numbers_and_arrays_become_tensors(convert, value, expected):
    assert_same(convert(value), expected)


def test_arrays_are_shared_unless_read_only(convert):
    array = np.zeros((2, 4))
    convert(array[:, ::2]).add_(1)
    assert array.sum() == 4
    array.flags.writeable = False
    convert(array).add_(1)
    assert array.sum() == 4


def test_strings_and_objects(convert):
    for value in (["a", "bc"], np.array(["a", "bc"]), np.array(["a", "bc"], dtype=object)):
        assert convert(value) == ttorch.Column(["a", "bc"])
    assert convert([1, None]).tolist() == [1, None]
    for constant in (None, "text", b"bytes", object(), Pose(1.0)):
        assert convert(constant) is constant
        assert (ttorch.Tensor({"x": 1.0, "k": constant}) + 1).float().k is constant


def test_a_value_that_cannot_convert_names_its_path():
    tree = floats()
    with unchanged(tree), pytest.raises(TypeError, match="mask"):
        tree.update({"new": 1, "sub": {"m": np.ma.array([1], mask=[True])}})


def test_keys_must_be_strings():
    tree = floats()
    for bad in (lambda: ttorch.Tensor({"a": {7: 1}}), lambda: tree.update({"x": 1, 7: 1})):
        with unchanged(tree), pytest.raises(TypeError, match="7"):
            bad()


def test_keys_pair_by_name_and_keep_the_first_order():
    total = ttorch.Tensor({"a": 1, "b": 2, "e": {}}) + ttorch.Tensor({"e": {}, "b": 20, "a": 10})
    assert_same(total, {"a": torch.tensor(11), "b": torch.tensor(22), "e": {}})


def test_mapping_interface_and_paths():
    tree = ttorch.Tensor({"a": {"b": 1}, "x.y": 2, "s": (torch.ones(1), {"k": 3})})
    assert isinstance(tree, MutableMapping) and len(tree) == 3
    assert list(tree) == ["a", "x.y", "s"] == list(reversed(tree))[::-1]
    assert (
        ("a", "b") in tree and "a.b" not in tree and ("a", "b", "c") not in tree and 0 not in tree
    )
    assert tree["x.y"] == 2 and tree.get(("a", "b")) == 1 and tree.get(("a", "z"), 5) == 5
    assert tree["s", 1, "k"] == 3
    tree["new", "deep", "leaf"] = 4
    assert tree.new.deep.leaf == 4 and tree.pop(("new", "deep", "leaf")) == 4
    assert tree.pop("absent", None) is None and tree.setdefault("z", 9) == 9
    del tree["a", "b"]
    assert len(tree.a) == 0
    with pytest.raises(KeyError, match=r"a\.b"):
        tree["a", "b"]
    with unchanged(tree), pytest.raises(TypeError, match="not a subtree"):
        tree["z", "under", "leaf"] = 1


def test_attributes():
    tree = floats()
    assert tree.sub is tree.sub and tree.a is tree.a
    tree.sub.noise = 1
    assert ("sub", "noise") in tree
    del tree.sub.noise
    assert not hasattr(tree.sub, "noise")
    with pytest.raises(AttributeError, match="nearest keys: 'sub'"):
        _ = tree.subb
    with pytest.raises(AttributeError):
        del tree.absent
    assert {"sub", "sum"} <= set(dir(tree))
    assert tree._ipython_key_completions_() == ["a", "b", "sub"]


def test_a_key_wins_over_any_public_member_and_breaks_nothing():
    names = [name for name in dir(ttorch.Tensor) if not name.startswith("_")]
    private = ["_index", "_write", "_family", "__class__", "__children__", "__deepcopy__"]
    tree = ttorch.Tensor({name: torch.ones(2) for name in names + private}) * 2
    for name in set(names) - {"keys", "items"}:
        assert getattr(tree, name) is tree[name]
    assert list(tree.keys()) == names + private and len(tree.items()) == len(tree)
    assert ttorch.Tensor.mean(tree) == 2
    tree[0] = ttorch.stack([tree, tree])[1, 1]
    tree += 1
    for same in (copy.copy(tree), copy.deepcopy(tree), pickle.loads(pickle.dumps(tree))):
        assert ttorch.equal(same, tree) and "'logit'" in repr(same)
    with pytest.raises(AttributeError, match=r"t\['items'\]"):
        tree.items = 1


def test_assigning_requires_grad_and_grad():
    tree = floats()
    tree.requires_grad = True
    tree.grad = floats()
    assert tree.sub.c.requires_grad and tree.sub.c.grad is not None and len(tree) == 3
    tree.grad = None
    assert tree.a.grad is None
    keyed = ttorch.Tensor({"grad": 1.0})
    keyed.grad = 2.0
    assert keyed["grad"] == 2


def test_key_tools():
    tree = ttorch.Tensor({"a": {"b": 1, "c": 2}, "d": 3, "e": {}})
    assert tree.to_dict() == tree.json() == {"a": {"b": 1, "c": 2}, "d": 3, "e": {}}
    assert type(tree.to_dict()["a"]) is dict
    assert tree.leaves() == [1, 2, 3] and tree.paths() == [("a", "b"), ("a", "c"), ("d",)]
    assert tree.pick(("a", "c"), "e").to_dict() == {"a": {"c": 2}, "e": {}}
    assert tree.omit(("a", "c"), "d").to_dict() == {"a": {"b": 1}, "e": {}}
    assert tree.omit(("a", "b"), ("a", "c")).to_dict() == {"a": {}, "d": 3, "e": {}}
    assert list(tree.flatten_keys("/")) == ["a/b", "a/c", "d", "e"]
    assert_same(tree.flatten_keys().unflatten_keys(), tree)
    tree.update({"a": {"c": 5, "z": 6}})
    assert tree.a.to_dict() == {"b": 1, "c": 5, "z": 6}
    with pytest.raises(KeyError, match="nope"):
        tree.pick("nope")


def test_key_collisions_raise():
    with pytest.raises(ValueError, match=r"a\.b"):
        ttorch.Tensor({"a": {"b": 1}, "a.b": 2}).flatten_keys()
    with pytest.raises(ValueError, match="a"):
        ttorch.Tensor({"a": 1, "a.b": 2}).unflatten_keys()


def test_map_calls_only_on_tensors():
    tree = ttorch.Tensor({"x": 2.0, "name": "n"})
    assert tree.map(lambda a, b: a * b, tree).to_dict() == {"x": 4, "name": "n"}
    assert tree.map(lambda a: {"low": a - 1}).x.low == 1


def test_copies():
    weight = torch.nn.Parameter(torch.ones(2))
    tree = ttorch.Tensor({"a": weight, "sub": {"tied": weight}})
    shallow, deep = copy.copy(tree), copy.deepcopy(tree)
    assert shallow.sub is not tree.sub and shallow.a is weight
    assert deep.a is deep.sub.tied and deep.a is not weight
    assert isinstance(deep.a, torch.nn.Parameter)


def test_subclasses_keep_their_type():
    batch = Batch(floats())
    results = (
        batch.doubled(),
        batch[0],
        ttorch.stack([batch] * 2),
        batch.split(2)[0],
        batch.pick("a"),
    )
    assert {type(result) for result in results} == {Batch}
    assert type(batch.doubled().sub) is ttorch.Tensor
    assert Batch({"mean": 1}).mean == 1


def test_truth_and_hash():
    tree = floats()
    assert not ttorch.Tensor()
    with pytest.raises(RuntimeError, match=r"\.all\(\) or \.any\(\)"):
        bool(tree == tree + 1)
    with pytest.raises(TypeError):
        hash(tree)
    with pytest.raises(TypeError, match="numpy"):
        np.asarray(tree)


def test_repr_draws_the_tree():
    tree = ttorch.Tensor({"b": [[1, 2], [3, 4]], "a": {"d": 5, "s": "hi"}})
    assert re.sub("0x[0-9a-f]+", "0x", repr(tree)) == (
        "<Tensor 0x>\n"
        "├── 'b' --> tensor([[1, 2],\n"
        "│                   [3, 4]])\n"
        "└── 'a' --> <Tensor 0x>\n"
        "    ├── 'd' --> tensor(5)\n"
        "    └── 's' --> 'hi'\n"
    )
    assert repr(tree.shape).startswith("<Size 0x")


def test_summary_and_html():
    tree = ttorch.Tensor({"<b>": {"x": torch.ones(2, 3)}, "s": "<script>", "c": ["<img>"]})
    assert tree.summary().splitlines()[1].split() == ["<b>.x", "(2,", "3)", "float32", "cpu", "24"]
    page = tree._repr_html_()
    assert "<details" in page and "&lt;b&gt;" in page and "&lt;script&gt;" in page
    assert "<script>" not in page and "<img>" not in page
