import pytest
import torch

import treetensor_cy as ttorch

from .helpers import floats


@pytest.fixture(autouse=True)
def restore():
    yield
    ttorch.tree_functions.clear()
    ttorch.nested_functions.clear()


def test_registration():
    registry = ttorch.TorchFuncRegistry("test")

    @registry.implement(torch.mean)
    def first(x):
        return x

    assert torch.mean in registry and torch.sum not in registry and registry[torch.mean] is first
    with pytest.raises(ValueError, match="mean"):
        registry.implement(torch.mean)
    registry.implement(torch.mean, override=True)(len)
    assert registry[torch.mean] is len
    with pytest.raises(KeyError):
        registry[torch.sum]
    lenient = ttorch.TorchFuncRegistry("lenient", override=True)
    lenient.implement(torch.mean)(first)
    lenient.implement(torch.mean)(len)
    assert dict(lenient) == {torch.mean: len}


@pytest.mark.parametrize("name", ["mean", "sin", "clone"])
def test_an_override_takes_effect_everywhere(name, all_paths):
    tree, function = floats(), getattr(torch, name)
    ttorch.tree_functions.implement(function, override=True)(lambda tree: "mine")
    assert function(tree) == getattr(ttorch, name)(tree) == getattr(tree, name)() == "mine"
    assert isinstance(getattr(ttorch, name)(tree.a), torch.Tensor)
    del ttorch.tree_functions[function]
    assert not isinstance(function(tree), str)


def test_an_override_reaches_operators_and_can_call_the_original():
    original = ttorch.tree_functions[torch.sub]
    ttorch.tree_functions.implement(torch.sub)(lambda a, b: original(a, b).abs())
    tree = floats()
    assert (tree - 9).min() > 0 and (torch.tensor(-9) - tree).min() > 0 and (-9 - tree).min() > 0


def test_built_in_entries_need_override():
    with pytest.raises(ValueError):
        ttorch.tree_functions.implement(torch.stack)


def test_nested_functions():
    nested = ttorch.NestedTensor([[1.0], [2.0, 3.0]])
    ttorch.nested_functions.implement(torch.mean, override=True)(lambda x: "mine")
    assert torch.mean(nested) == nested.mean() == "mine"
