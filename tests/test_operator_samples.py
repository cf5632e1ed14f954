import random

import pytest

from .operator_samples import compare, is_mirrored, op_db

SLICE = random.Random(0).sample([op for op in op_db if is_mirrored(op)], 120)


@pytest.mark.filterwarnings("ignore")
def test_a_slice_of_torchs_own_samples():
    reports = [compare(op, limit=3) for op in SLICE]
    assert [line for _, mismatches in reports for line in mismatches] == []
    assert sum(counts["equal"] for counts, _ in reports) > 1500
