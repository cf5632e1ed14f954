"""`out=`, and calls that give several outputs."""

import numpy as np
import pytest
import torch

import treetensor_cy as ttorch
import treetensor_cy.numpy as tnp

from .helpers import assert_same, by_hand, floats, needs_fast_paths, torch_calls, unchanged


@pytest.mark.parametrize("library", [ttorch, tnp])
def test_no_leaf_reads_what_another_wrote(library, all_paths):
    wrap = ttorch.Tensor if library is ttorch else tnp.ndarray
    tree = wrap({"a": np.ones(2), "b": np.ones(2)})
    assert library.add(tree, tree.a, out=tree) is tree
    assert tree.a.tolist() == tree.b.tolist() == [2, 2]
    library.add(tree, {"a": 1.0, "b": 5.0}, out=wrap({"a": tree.b, "b": tree.a}))
    assert (tree.a.tolist(), tree.b.tolist()) == ([7, 7], [3, 3])
    tied = wrap({"a": tree.a, "b": tree.a})
    library.add(tied, 1, out=tied)
    assert tree.a.tolist() == [8, 8]


def test_several_outputs_may_overlap_the_input(all_paths):
    tree = floats()
    expected, indices = by_hand(lambda x: x.sort(1).values, tree), tree.long()
    out = ttorch.Tensor({**tree, "a": tree.b, "b": tree.a})
    ttorch.sort(tree, dim=1, out=(out, indices))
    assert_same(out, expected)


@needs_fast_paths
def test_a_tree_that_is_its_own_output_is_not_copied():
    tree = floats()
    assert "aten::clone" not in torch_calls(lambda: ttorch.add(tree, 1, out=tree))


FAULTS = {
    "dtype": lambda: (torch.ones(4), torch.ones(4).long()),
    "shape": lambda: (torch.ones(3), torch.ones(4)),
    "gradient": lambda: (torch.ones(4, requires_grad=True), torch.ones(4)),
    "inference": lambda: (torch.ones(4), torch.inference_mode()(torch.ones)(4)),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_an_elementwise_call_that_fails_writes_nothing(fault, both_paths):
    source, target = fault()
    out = ttorch.Tensor({"a": torch.zeros(4), "b": target})
    with unchanged(out), pytest.raises(RuntimeError, match=r"(?s)at b.*nothing was written"):
        ttorch.add({"a": torch.ones(4), "b": source}, torch.ones(4), out=out)


@pytest.mark.parametrize("target", [np.zeros(4, int), np.zeros(3), np.broadcast_to(0.0, 4)])
def test_a_ufunc_that_fails_writes_nothing(target):
    out = tnp.ndarray({"a": np.zeros(4), "b": target})
    with pytest.raises((TypeError, ValueError)):
        np.add(tnp.ndarray({"a": np.ones(4), "b": np.ones(4)}), 0.5, out=out)
    assert not out.a.any()


def test_another_call_that_fails_says_what_it_wrote(both_paths):
    tree = ttorch.Tensor({"a": torch.ones(2, 2), "b": torch.ones(2)})
    with pytest.raises(IndexError, match="already written: a"):
        ttorch.cumsum(tree, 1, out=ttorch.zeros_like(tree))


@pytest.mark.parametrize("single", [torch.ones(2, 3), torch.tensor(1.0), "no", None])
def test_map_refuses_one_output_beside_several(single, all_paths):
    tree = ttorch.Tensor({"a": torch.ones(3), "b": torch.ones(1)})
    with pytest.raises(RuntimeError, match="leaf at b gives one"):
        tree.map(lambda x: (x, x + 1) if len(x) == 3 else single)


@pytest.mark.parametrize("write", [lambda t: t.__setitem__(..., t + 1), lambda t: t.unsqueeze_(0)])
def test_a_write_counts_as_one_version(write, both_paths):
    tree = ttorch.zeros({"a": (4,), "b": (4,)})
    write(tree)
    assert tree.a._version == tree.b._version == 1
