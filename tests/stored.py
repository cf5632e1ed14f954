"""The tree in tests/fixtures. Each released format keeps its files there, unchanged, for ever."""

import torch

import treetensor_cy as ttorch


def stored_tree():
    weight = torch.nn.Parameter(torch.arange(4.0))
    return ttorch.Tensor(
        {
            "z": torch.arange(6).view(2, 3),
            "a": {"weight": weight, "tied": weight, "flags": [True, False], "empty": {}},
            "half": torch.ones(2).bfloat16(),
            "state": (torch.tensor(1.5), [torch.zeros(0, 2), "text"]),
            "names": ["<b>é\n", None],
            "ragged": ttorch.NestedTensor([[1, 2], [3]], padding_value=-1),
            "a.weight": None,
        }
    )


def assert_whole(tree):
    expected = stored_tree()
    assert tree.equal(expected) and tree.paths() == expected.paths()
    assert tree.dtype == expected.dtype and len(tree.a.empty) == 0
    assert tree.a.weight is tree.a.tied and isinstance(tree.a.weight, torch.nn.Parameter)
    assert tree.a.weight.requires_grad and tree.ragged.padding_value == -1
    assert (type(tree.state), type(tree.state[1])) == (tuple, list)
