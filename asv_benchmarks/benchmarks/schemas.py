"""`Schema`, beside tensordict's TensorClass; and its operations beside a plain tree's ("hand")."""

import torch

import treetensor_cy as ttorch

from . import data
from .case import OURS, case, read


class Control(ttorch.Schema):
    obs: torch.Tensor
    action: torch.Tensor
    reward: torch.Tensor
    done: torch.Tensor


def _class_of(lib):
    if lib.name != "tensordict":
        return Control
    from tensordict import TensorClass

    class TheirControl(TensorClass):
        obs: torch.Tensor
        action: torch.Tensor
        reward: torch.Tensor
        done: torch.Tensor

    return TheirControl


@case("schema", "build one of four fields")
def build_schema(lib):
    cls, (obs, action, reward, done) = _class_of(lib), data.control(32).values()

    def build():
        return cls(obs=obs, action=action, reward=reward, done=done)

    return build if lib.name in (OURS, "tensordict") else None


@case("schema", "read a field, 80 times")
def read_field(lib):
    step = _class_of(lib)(**data.control(32))

    def read_all():
        for _ in range(20):
            fields = step.obs, step.action, step.reward, step.done
        return fields

    return read_all if lib.name in (OURS, "tensordict") else None


def _beside_a_plain_tree(title, work):
    def make(lib):
        tree = (Control.from_dict if lib.name == OURS else ttorch.Tensor)(data.control(64))
        return (lambda: read(work(tree))) if lib.name in (OURS, "hand") else None

    case("schema", f"{title} (hand: a plain tree)", f"schema {title}")(make)


_ROWS = torch.arange(0, 64, 3)
_beside_a_plain_tree("times a scalar", lambda tree: tree * 2)
_beside_a_plain_tree("a row", lambda tree: tree[5])
_beside_a_plain_tree("gather", lambda tree: tree[_ROWS])
_beside_a_plain_tree("stack", lambda tree: ttorch.stack([tree] * 4))
_beside_a_plain_tree("clone", lambda tree: tree.clone())
