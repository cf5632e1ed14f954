import random

import pytest
import torch

import treetensor_cy as ttorch
from treetensor_cy._table import rules
from treetensor_cy._table.declarations import TABLE
from treetensor_cy._table.moves import Reshape
from treetensor_cy._table.operation import Declaration
from treetensor_cy._tree import tensor

from .operator_samples import is_mirrored, op_db
from .row_samples import prove

pytestmark = pytest.mark.filterwarnings("ignore")
BY_NAME = {op.name: op for op in reversed(op_db)}


def test_a_slice_of_torchs_own_samples():
    moves = [op for op in op_db if op.name in TABLE and TABLE[op.name].rows.moves]
    chosen = random.Random(0).sample([op for op in op_db if is_mirrored(op)], 100) + moves
    reports = [prove(op, limit=4, compiles=number % 16 == 0) for number, op in enumerate(chosen)]
    assert [line for _, faults in reports for line in faults] == []
    for outcome in ("kept", "moved", "refused"):
        assert sum(counts[outcome] for counts, _ in reports) > 500


@pytest.mark.parametrize(
    "name, wrong",
    [
        ("sort", rules.UNCHANGED),
        ("cumsum", rules.UNCHANGED),
        ("fft.fftshift", rules.UNCHANGED),
        ("tril", rules.Trailing(1)),
        ("transpose", Reshape()),
    ],
)
def test_a_planted_wrong_declaration_is_found(name, wrong, monkeypatch):
    assert prove(BY_NAME[name], limit=8)[1] == []
    monkeypatch.setitem(TABLE, name.replace(".", "_"), Declaration(rows=wrong))
    monkeypatch.setattr(tensor, "_executor_for", tensor._executor_for.__wrapped__)
    faults = prove(BY_NAME[name], limit=8)[1]
    assert any("not with its rows" in fault for fault in faults)


def test_what_torch_tags_as_pointwise_is_declared_so():
    def is_pointwise(name):
        packet = getattr(torch.ops.aten, name, None)
        overloads = [getattr(packet, o) for o in getattr(packet, "overloads", list)()]
        return bool(overloads) and all(torch.Tag.pointwise in o.tags for o in overloads)

    names = [name for name in dir(ttorch.Tensor) if not name.startswith("_") and is_pointwise(name)]
    assert len(names) > 100
    rows = {name: tensor.declaration_of(name).rows for name in names}
    assert [name for name, rule in rows.items() if not rule.keeps_shapes] == ["equal"]
