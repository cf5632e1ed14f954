import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import treetensor_cy as ttorch

from .helpers import assert_same, floats


def test_vmap_grad_and_jacrev():
    tree = floats()
    assert_same(
        torch.vmap(lambda row: row * row.sum())(tree)[1], tree[1] * tree[1].sum(), exact=False
    )
    assert_same(torch.func.grad(lambda t: t.square().sum())(tree), tree * 2)
    jacobian = torch.func.jacrev(lambda t: t.a * t.b)(tree[0])
    assert isinstance(jacobian, ttorch.Tensor)
    assert_same(jacobian.a, tree.b[0].diag())


class Model(torch.nn.Module):
    def forward(self, batch):
        return ttorch.Tensor({"doubled": batch * 2, "total": batch.sub.sum()})


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    program = torch.export.export(Model(), (floats(),), strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    tree = floats()
    result = torch.export.load(file).module()(tree)
    assert isinstance(result, ttorch.Tensor)
    assert_same(result, Model()(tree), exact=False)


def test_checkpointing():
    tree = floats().requires_grad_()
    checkpoint(lambda t: t.sin().sin(), tree, use_reentrant=False).sum().backward()
    assert_same(tree.grad, (tree.sin().cos() * tree.cos()).detach(), exact=False)


def test_optree_knows_the_trees():
    pytest.importorskip("optree")
    from torch.utils import _cxx_pytree

    tree = floats()
    assert_same(_cxx_pytree.tree_map(torch.neg, tree), -tree)


def test_keyword_unpacking():
    batch = ttorch.Tensor({"input": torch.ones(2), "target": torch.zeros(2)})
    assert torch.nn.MSELoss()(**batch) == 1


def test_lightning_moves_a_tree():
    utilities = pytest.importorskip("lightning.fabric.utilities")
    moved = utilities.move_data_to_device([ttorch.Tensor({"x": [1], "s": ["a"]})], "meta")[0]
    assert isinstance(moved, ttorch.Tensor) and moved.x.is_meta and moved.s == ["a"]


def test_accelerate_moves_a_tree():
    utilities = pytest.importorskip("accelerate.utils")
    moved = utilities.send_to_device(
        ttorch.Tensor({"x": [1], "s": ["a"]}), "meta", non_blocking=True
    )
    assert isinstance(moved, ttorch.Tensor) and moved.x.is_meta and moved.s == ["a"]
