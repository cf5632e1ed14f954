import collections
import dataclasses
import pickle
import random

import pytest
import torch
from torch.utils import _pytree as reference

import treetensor_cy as ttorch
from treetensor_cy import pytree

Point = collections.namedtuple("Point", "x y")


def random_container(rng, depth=0):
    if depth > 3 or rng.random() < 0.25:
        return rng.choice([None, 1, "text", 2.5, frozenset([1])])
    items = [random_container(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    pairs = list(zip(rng.sample(["a", "b", 1, (2, 3), None], len(items)), items))
    two = [random_container(rng, depth + 2) for _ in range(2)]
    return rng.choice(
        [
            items,
            tuple(items),
            dict(pairs),
            collections.OrderedDict(pairs),
            collections.defaultdict(list, pairs),
            collections.deque(items, maxlen=5),
            Point(*two),
            torch.return_types.max(two),
        ]
    )


@pytest.mark.parametrize("seed", range(200))
def test_agrees_with_torch(seed):
    rng = random.Random(seed)
    tree, other = random_container(rng), random_container(rng, 2)
    is_leaf = rng.choice([None, None, lambda x: isinstance(x, list)])
    leaves, spec = pytree.tree_flatten(tree, is_leaf)
    their_leaves, their_spec = reference.tree_flatten(tree, is_leaf)
    assert leaves == their_leaves == pytree.tree_leaves(tree, is_leaf)
    assert (spec.num_leaves, spec.num_nodes) == (their_spec.num_leaves, their_spec.num_nodes)
    assert repr(pytree.tree_unflatten(iter(leaves), spec)) == repr(tree)
    assert (
        pytree.tree_flatten_with_path(tree, is_leaf)[0]
        == reference.tree_flatten_with_path(tree, is_leaf)[0]
    )
    for call in (
        lambda module: module.tree_map(lambda *xs: xs, tree, tree, is_leaf=is_leaf),
        lambda module: module.tree_map(lambda *xs: xs, tree, tree, tree),
        lambda module: module.tree_map_only(str, len, tree),
        lambda module: module.tree_map_with_path(lambda path, x: module.keystr(path), tree),
        lambda module: module.tree_structure(tree) == module.tree_structure(other),
    ):
        assert repr(call(pytree)) == repr(call(reference))
    for prefix in (tree, other, 0):
        assert pytree.broadcast_to_and_flatten(prefix, spec, is_leaf) == (
            reference._broadcast_to_and_flatten(prefix, their_spec, is_leaf)
        )
    restored = pickle.loads(pickle.dumps(spec))
    assert restored == spec and hash(restored) == hash(spec)
    assert repr(restored.unflatten(leaves)) == repr(tree)


def test_specs():
    spec = pytree.tree_structure({"a": [1, (2,)], "b": None})
    assert (spec.type, spec.context, spec.num_children) == (dict, ["a", "b"], 2)
    assert spec.children() == [pytree.tree_structure([0, (0,)]), pytree.LeafSpec()]
    assert isinstance(pytree.tree_structure(None), pytree.LeafSpec)
    assert repr(spec) == "TreeSpec({'a': [*, tuple([*])], 'b': *})"
    with pytest.raises(ValueError):
        repr(pytree.TreeSpec.__new__(pytree.TreeSpec))
    with pytest.raises(AttributeError):
        spec.num_leaves = 1
    with pytest.raises(ValueError, match="expected 3 leaves, got 2"):
        pytree.tree_unflatten([1, 2], spec)


def test_map_pairs_dicts_by_key_and_checks_structure():
    assert pytree.tree_map(max, {"a": 1, "b": 9}, {"b": 2, "a": 5}) == {"a": 5, "b": 9}
    for other in ({"a": [1]}, {"a": (1, 2)}, {"b": [1, 2]}, {"a": 1}):
        with pytest.raises(ValueError, match="a"):
            pytree.tree_map(max, {"a": [1, 2]}, other)


def test_our_trees_are_nodes():
    tree = ttorch.Tensor({"a": 1, "s": {"n": None}}) * 2
    assert pytree.tree_leaves([tree]) == reference.tree_leaves([tree]) == [2, None]
    assert type(pytree.tree_map(lambda x: x, tree).s) is ttorch.Tensor


def test_transpose():
    rows = [{"a": 1, "b": 2}, {"b": 4, "a": 3}]
    outer, inner = pytree.tree_structure([0, 0]), pytree.tree_structure(rows[0])
    assert pytree.tree_transpose(outer, inner, rows) == {"a": [1, 3], "b": [2, 4]}


def test_registered_types_are_nodes_everywhere():
    class Box:
        def __init__(self, content, label):
            self.content, self.label = content, label

    pytree.register_pytree_node(
        Box, lambda b: ([b.content], b.label), lambda c, label: Box(*c, label)
    )
    assert pytree.tree_map(abs, Box(-1, "x")).content == 1
    tree = ttorch.Tensor({"box": Box([1.0], "x")})
    assert (tree + tree).box.content == 2 and ttorch.stack([tree] * 2).box.label == "x"
    with pytest.raises(KeyError, match="box"):
        tree + ttorch.Tensor({"box": Box([1.0], "other")})
    with pytest.raises(ValueError, match="already"):
        pytree.register_pytree_node(Box, None, None)


def test_registered_dataclasses():
    @dataclasses.dataclass
    class Config:
        rate: float
        name: str

    assert pytree.tree_leaves(Config(1, "x")) == [Config(1, "x")]
    pytree.register_dataclass(Config, field_names=["rate"])
    assert pytree.tree_map(lambda x: x * 2, Config(1, "x")) == Config(2, "x")
    assert pytree.tree_flatten_with_path(Config(1, "x"))[0] == [((pytree.GetAttrKey("rate"),), 1)]


@pytest.mark.parametrize(
    "flatten, error",
    [
        (lambda x: 1 / 0, ZeroDivisionError),
        (lambda x: None, TypeError),
        (lambda x: (1, 2), TypeError),
        (lambda x: ([], 1, 2), TypeError),
        (lambda x: ([x], None), RecursionError),
    ],
)
def test_a_bad_flatten_function(flatten, error):
    cls = type("Broken", (), {})
    pytree.register_pytree_node(cls, flatten, None)
    with pytest.raises(error):
        pytree.tree_flatten({"a": cls()})


@pytest.mark.parametrize("make", [lambda: [[1], [2], [3]], lambda: {"a": [1], "b": [2], "c": [3]}])
def test_a_container_changed_during_the_walk(make):
    tree = make()
    with pytest.raises(RuntimeError, match="changed size"):
        pytree.tree_flatten(tree, is_leaf=lambda x: x == 1 and tree.clear())
    tree = make()
    assert pytree.tree_map(lambda x: tree.clear() or x, tree) == make()
