import collections

import numpy as np
import pytest
import torch

import treetensor_cy as ttorch
from treetensor_cy import recursive_dict_list_tuple_apply as apply

Point = collections.namedtuple("Point", "x y")


def test_dict_apply_walks_only_dicts():
    data = {"a": [1, 2], 3: collections.OrderedDict(b="xyz")}
    result = ttorch.dict_apply(data=data, transform=len)
    assert result == {"a": 2, 3: {"b": 3}} and type(result[3]) is dict


def test_the_first_matching_handler_wins():
    data = {"p": Point(True, 2), "l": [(1.5,)]}
    result = apply(data=data, type_handler_map={bool: str, (int, float): abs})
    assert result == {"p": ("True", 2), "l": [(1.5,)]}
    assert type(result) is collections.OrderedDict and type(result["p"]) is Point
    assert apply([True], {int: lambda x: "int", bool: str}) == ["int"]


@pytest.mark.parametrize("container", [dict, list, tuple, collections.OrderedDict])
def test_a_container_cannot_have_a_handler(container):
    with pytest.raises(ValueError, match=container.__name__):
        apply({"a": 1}, {int: abs, container: len})


def test_an_unhandled_leaf_is_found_before_any_handler_runs():
    seen = []
    with pytest.raises(NotImplementedError, match=r"float.*b\.c\[1\]"):
        apply({"a": 1, "b": {"c": [2, 0.5]}}, {int: seen.append})
    assert seen == []


def test_to_device():
    data = {"x": [torch.ones(1), "text", None], "tree": ttorch.Tensor({"y": [1], "s": ["a"]})}
    moved = ttorch.to_device(data=data, device="meta")
    assert moved["x"][0].is_meta and moved["x"][1:] == ["text", None] and moved["tree"].y.is_meta
    with pytest.raises(NotImplementedError, match="ndarray"):
        ttorch.to_device({"x": np.ones(1)}, "cpu")


def test_tensor_to_str():
    assert ttorch.tensor_to_str(tensor=torch.tensor(3.14159)) == "[3.14]"
    assert ttorch.tensor_to_str(torch.tensor([[1, 12345]])) == "[1, 1.23e+04]"
