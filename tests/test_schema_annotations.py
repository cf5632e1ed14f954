"""Schemas in a module without `from __future__ import annotations`."""

import sys
from typing import ClassVar

import pytest
import torch

import treetensor_cy as ttorch


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_a_field_may_name_a_later_class_without_quotes():
    class Step(ttorch.Schema):
        limit: ClassVar[Later | None] = None  # noqa: F821
        obs: Later  # noqa: F821
        goal: Later | None = None  # noqa: F821

    class Later(ttorch.Schema):
        x: torch.Tensor

    step = Step(obs={"x": 1}, goal={"x": 2})
    assert type(step.obs) is type(step.goal) is Later and list(step) == ["obs", "goal"]
    assert Step(obs=step.obs).goal is None
