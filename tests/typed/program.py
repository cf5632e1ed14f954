"""A user's program. It passes `mypy --strict` and pyright, and it runs."""

import tempfile
from pathlib import Path

import torch
from typing_extensions import Self, assert_type

import treetensor_cy as ttorch
import treetensor_cy.nn.functional as F


class Obs(ttorch.Schema):
    joints: torch.Tensor
    goal: torch.Tensor | None = None


class Step(ttorch.Schema):
    obs: Obs
    reward: torch.Tensor

    def discounted(self, factor: float) -> Self:
        return self * factor


class Text(ttorch.Schema):
    tokens: ttorch.NestedTensor
    chat: ttorch.Column
    classes: ttorch.Constant[list[str]]


def schemas(step: Step) -> Step:
    batch = assert_type(ttorch.stack([step, step]), Step)
    assert_type(batch.obs.joints, torch.Tensor)
    assert_type(batch.obs.goal, torch.Tensor | None)
    assert_type(ttorch.cat((batch, batch), dim=0), Step)
    assert_type(batch[0].obs, Obs)
    assert_type(batch[torch.tensor([1, 0]), None], Step)
    assert_type((1 - batch * 2).discounted(0.9), Step)
    assert_type(batch.to("cpu", torch.float64, floats_only=True).clamp(min=0).detach(), Step)
    assert_type(batch.clone().add_(1, alpha=2), Step)
    assert_type(ttorch.where(batch > 0, batch, 0.0), Step)
    assert_type(F.relu(ttorch.special.expit(batch)), Step)
    assert_type(batch.chunk(2), tuple[Step, ...])
    assert_type(batch.max(0).indices, Step)
    assert_type(next(batch.minibatches(1, shuffle=True)), Step)
    assert_type(step.new_batch((2, 3)), Step)
    assert_type(batch.omit("reward"), ttorch.Tensor)
    assert_type(Step.from_dict(batch.to_dict()), Step)
    batch.reward = batch.reward + 1
    return batch


def reductions(batch: Step) -> None:
    assert_type(batch.sum(), torch.Tensor)
    assert_type(ttorch.mean(batch), torch.Tensor)
    assert_type(batch.std(correction=0), torch.Tensor)
    assert_type(batch.norm(reduce=True), torch.Tensor)
    assert_type(batch.norm(), Step)
    assert_type(batch.sum(reduce=False), Step)
    assert_type(batch.mean(0, keepdim=True), Step)
    assert_type(batch.equal(batch), bool)
    assert_type(batch.numel() + batch.batch_size, int)
    assert_type(batch.shape, ttorch.Size)


def plain_trees() -> None:
    tree = assert_type(ttorch.stack([{"x": 1.0}, {"x": 2.0}]), ttorch.Tensor)
    tree.anything = tree.x + tree["x"]
    assert_type(ttorch.Tensor({"x": 1}).float(), ttorch.Tensor)
    assert_type(ttorch.tensor({"x": 1}), ttorch.Tensor)
    assert_type(ttorch.zeros({"x": (2, 3)}), ttorch.Tensor)
    assert_type(ttorch.abs(ttorch.zeros(2, 3)), torch.Tensor)
    assert_type(ttorch.stack([ttorch.tensor([1.0])]), torch.Tensor)
    assert_type(ttorch.to_module({}, torch.nn.ReLU()), torch.nn.ReLU)


def text_and_storage(step: Step, folder: Path) -> None:
    sample = {"tokens": [1, 2], "chat": ["hello"], "classes": ttorch.Constant(["a"])}
    text = assert_type(ttorch.collate([sample], schema=Text), Text)
    assert_type((text.tokens * 2).lengths, torch.Tensor)
    assert_type(text.classes.value, list[str])
    assert_type(text.to_padded(side="left"), tuple[Text, ttorch.Tensor])
    ttorch.save_file(text, folder / "text")
    assert_type(ttorch.load_file(folder / "text", schema=Text), Text)
    assert_type(ttorch.load_file(folder / "text"), ttorch.Tensor)
    buffer = ttorch.Buffer(step, 10, folder / "rows")
    assert_type(buffer.add(step), int)
    assert_type(buffer.sample(2), Step)
    assert_type(ttorch.Buffer.open(folder / "rows", schema=Step)[0], Step)
    assert_type(ttorch.Buffer({"x": 0}, 10).to_tree(), ttorch.Tensor)


if __name__ == "__main__":
    first = Step(obs=Obs(joints=torch.ones(3)), reward=torch.tensor(1.0))
    reductions(schemas(first))
    plain_trees()
    with tempfile.TemporaryDirectory() as scratch:
        text_and_storage(first, Path(scratch))
