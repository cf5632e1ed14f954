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


def stored_buffer(path=None):
    """Every kind of field, in a ring that has gone round."""

    def row(number):
        return {
            "id": number,
            "é": (torch.full((2,), number).bfloat16(), f"<{number}>"),
            "inner": {"tokens": [number] * number, "chat": [{"n": number}], "blob": b"\0"},
            "none": None,
            "stats": ttorch.Constant(torch.ones(2)),
        }

    sizes = {"inner": {"tokens": 4, "chat": 20, "blob": 2}}
    buffer = ttorch.Buffer(row(1), 3, path, sizes=sizes, fill=0)
    for number in range(1, 5):
        buffer.add(row(number))
    return buffer
