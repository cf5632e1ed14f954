"""Each checker must flag the marked lines, and no other."""

import torch

import treetensor_cy as ttorch


class Step(ttorch.Schema):
    obs: torch.Tensor
    reward: torch.Tensor


def mistakes(step: Step, x: torch.Tensor) -> None:
    print(step.rewrd)  # wrong: a misspelt field
    print(ttorch.stack([step])[0].rewrd)  # wrong: also after operations
    step.rewrd = x  # wrong: also in an assignment
    Step(obs=x)  # wrong: a missing field
    Step(obs=x, reward=x, done=x)  # wrong: an unknown field
    Step(obs=x, reward="high")  # wrong: a field of another type
    step.sum(dims=0)  # wrong: a keyword of a method
    ttorch.stack([step], raged=True)  # wrong: a keyword of a function
    ttorch.stak([step])  # wrong: a function's name
    ttorch.Buffer(step, 10).sample(1, lenght=2)  # wrong: a keyword of our own
