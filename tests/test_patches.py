"""What is patched in torch. The meta device and a stand-in for Scatter take the place of GPUs."""

import collections
import dataclasses
import pprint

import pytest
import torch
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import gather, scatter_gather

import treetensor_cy as ttorch

from .helpers import labelled, run_python


def batch(rows):
    tree = labelled(rows)
    tree.update(tokens=ttorch.NestedTensor([[1] * (n + 1) for n in range(rows)]), mode="train")
    return tree


def test_inputs_move_to_the_models_device():
    given = (batch(3), collections.OrderedDict(deep=[batch(2)], x=torch.ones(1)))
    ((first, second),), (named,) = _to_kwargs(given, {"k": batch(1)}, torch.device("meta"), True)
    assert type(second) is collections.OrderedDict and second["x"].is_meta
    for tree in (first, second["deep"][0], named["k"]):
        assert isinstance(tree, ttorch.Tensor) and tree.is_meta and tree.meta.name[0] == "row0"


@pytest.fixture
def without_gpus(monkeypatch):
    monkeypatch.setattr(scatter_gather.Scatter, "apply", lambda d, _, dim, x: x.chunk(len(d), dim))
    monkeypatch.setattr(scatter_gather.Gather, "apply", lambda _, dim, *xs: torch.cat(xs, dim))


@pytest.mark.parametrize("rows", [1, 4, 5])
def test_scatter_and_gather(rows, without_gpus):
    tree = batch(rows)
    inputs, named = scatter_gather.scatter_kwargs((tree, tree.x), {"k": [tree]}, ["cpu"] * 3)
    assert len(inputs) == len(named) == len(tree.x.chunk(3))
    for (part, x), keywords, expected in zip(inputs, named, tree.chunk(3)):
        assert part.equal(expected) and keywords["k"][0].equal(expected) and x.equal(expected.x)
    outputs = [
        {"tree": part, "x": x, "loss": part.pick("x").sum(reduce=False)} for part, x in inputs
    ]
    joined = gather(outputs, "cpu")
    assert joined["tree"].equal(tree) and joined["x"].equal(tree.x)
    assert joined["loss"].x.shape == (len(inputs),)


def test_a_tree_as_a_dataclass_is_still_a_mapping():
    tree = labelled()
    copy = dataclasses.replace(tree)
    copy.added = 1
    assert copy.x is tree.x and "added" not in tree and "row3" in pprint.pformat(tree, width=9)
    path, _ = ttorch.pytree.tree_flatten_with_path(tree)[0][0]
    assert ttorch.pytree.keystr(path) == "['id']"


@pytest.mark.parametrize("first", ["treetensor_cy", "torch.distributed.checkpoint"])
def test_checkpoints_load_in_either_order_of_import(first, tmp_path):
    run_python(
        f"""
        import {first}, torch, treetensor_cy as ttorch, torch.distributed.checkpoint as dcp
        dcp.save({{"t": ttorch.Tensor({{"a": 2.0}})}}, checkpoint_id="saved")
        tree = ttorch.Tensor({{"a": 0.0}})
        dcp.load({{"t": tree}}, checkpoint_id="saved")
        assert tree.a == 2
        """,
        cwd=tmp_path,
    )


def test_a_name_that_torch_has_dropped_does_not_break_the_import():
    run_python(
        """
        import torch.distributed.utils
        del torch.distributed.utils._recursive_to, torch.nn.parallel.distributed._find_tensors
        import treetensor_cy
        """
    )
