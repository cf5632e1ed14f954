import pytest
import torch
from torch import nn

import treetensor_cy as ttorch

from .helpers import assert_same, floats, labelled, unchanged


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.bn, self.last = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)
        self.last.weight = self.first.weight
        self.register_buffer("cache", torch.rand(2), persistent=False)
        self.bn.running_mean.normal_()
        self.eval()

    def forward(self, x):
        return self.last(self.bn(self.first(x)))


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"step": self.step, "name": "a"}

    def set_extra_state(self, state):
        self.step = state["step"]


def test_the_names_are_torchs():
    model = Tied()
    params = ttorch.from_module(model)
    assert params.first.weight is model.first.weight
    assert list(params.flatten_keys()) == [name for name, _ in model.named_parameters()]
    assert list(ttorch.from_module(model, buffers=True).flatten_keys()) == list(model.state_dict())


def test_the_guides_recipe_counts_a_tied_weight_once():
    model, twin, x = Tied(), Tied(), torch.randn(2, 3)
    twin.load_state_dict(model.state_dict())
    params = ttorch.from_module(model)
    (model(x).sum() + twin(x).sum()).backward()
    norm = params.grad.norm(reduce=True)
    params.grad *= (1.0 / norm).clamp(max=1)
    assert_same(norm, nn.utils.clip_grad_norm_(twin.parameters(), 1.0), exact=False)
    torch.optim.SGD(params.leaves(), 1).step()
    torch.optim.SGD(twin.parameters(), 1).step()
    assert_same(model.state_dict(), twin.state_dict(), exact=False)
    called = torch.func.functional_call(twin, dict((params * 1).flatten_keys()), x)
    assert_same(called, model(x))


@pytest.mark.parametrize("buffers", [False, True])
@pytest.mark.parametrize("form", [lambda t: t, lambda t: t.flatten_keys(), lambda t: t.to_dict()])
def test_to_module(buffers, form):
    source, model = Tied(), Tied()
    weight = model.first.weight
    assert ttorch.to_module(form(ttorch.from_module(source, buffers).clone()), model) is model
    assert model.first.weight is model.last.weight is weight
    assert_same(list(model.parameters()), list(source.parameters()))
    assert model.bn.running_mean.equal(source.bn.running_mean) == buffers


@pytest.mark.parametrize(
    "change, error, where",
    [
        (lambda t: t.pop(("last", "bias")), KeyError, r"missing last\.bias"),
        (lambda t: t.pop(("bn", "running_var")), KeyError, r"missing bn\.running_var"),
        (lambda t: t.update(more=1), KeyError, "extra more"),
        (lambda t: t.last.update(bias=[1.0]), RuntimeError, r"\[3\].*\[1\].*last\.bias"),
        (lambda t: t.last.update(bias=None), RuntimeError, r"last\.bias"),
        (lambda t: t.last.weight.add_(1), RuntimeError, r"first\.weight and last\.weight"),
    ],
)
def test_to_module_writes_nothing_if_anything_is_wrong(change, error, where):
    model, tree = Tied(), ttorch.from_module(Tied(), buffers=True).detach().clone()
    change(tree)
    with unchanged(ttorch.from_module(model, True)), pytest.raises(error, match=where):
        ttorch.to_module(tree, model)


def test_extra_state_goes_back_through_the_module():
    source, model = WithExtraState(1, 1), WithExtraState(1, 1)
    source.step, model.step = 7, 0
    ttorch.to_module(ttorch.from_module(source, buffers=True), model)
    assert type(model.step) is int and model.step == 7 and model.bias == source.bias


def test_data_sets_the_leaves():
    model = Tied()
    params = ttorch.from_module(model, buffers=True).floats()
    expected = params.detach() * 0.5
    params.data *= 0.5
    assert_same(params, expected)
    params.data = dict(reversed((expected.double() + 1).items()))
    assert "data" not in params and params.last.weight is model.first.weight
    assert_same(model.first.weight, expected.first.weight.double() + 1)
    with unchanged(params), pytest.raises(RuntimeError, match=r"last\.bias"):
        params.data = {**expected, "last": {**expected.last, "bias": [1, 2, 3]}}
    with unchanged(params), pytest.raises(RuntimeError, match="same tensor"):
        params.data = ttorch.randn_like(params)


def test_data_brings_whole_rows():
    tree = labelled()
    tree.tokens = ttorch.NestedTensor([[1], [2, 3], [4], [5]])
    expected = tree[[1, 0]]
    tree.data = expected
    assert tree.equal(expected)


def test_data_is_a_key_for_any_other_value():
    tree = floats()
    tree.data = {"a": torch.ones(2)}
    tree.data = tree.omit("data")
    assert tree["data"].equal(tree.omit("data"))
    empty = ttorch.Tensor()
    empty.data = {}
    assert "data" in empty


def test_real_and_imag_set_the_leaves():
    tree = ttorch.Tensor({"z": torch.tensor([1 + 2j])})
    tree.real *= 3
    tree.imag = {"z": [5.0]}
    assert tree.tolist() == {"z": [3 + 5j]}
