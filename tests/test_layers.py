import re

from .helpers import ROOT

LAYERS = ["_core", "_kernels", "_facade"]


def test_imports_point_down():
    package = ROOT / "treetensor_cy"
    checked = 0
    for level, layer in enumerate(LAYERS):
        for path in (package / layer).glob("*.p[yx]*"):
            imported = re.findall(r"^\s*from (?:\.\.|treetensor_cy\.)(\w+)", path.read_text(), re.M)
            assert set(imported) <= set(LAYERS[: level + 1]), path
            checked += len(imported)
    assert checked > 50
