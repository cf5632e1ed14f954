import re

from .helpers import ROOT

LAYERS = ["_walk", "_kernels", "_table", "_leaves", "_ops", "_tree", "_storage", "_interop"]


def test_imports_point_down():
    package = ROOT / "treetensor_cy"
    checked = 0
    for level, layer in enumerate(LAYERS):
        for path in (package / layer).rglob("*.p[yx]*"):
            if path.suffix not in (".py", ".pyx", ".pxd"):
                continue
            imported = re.findall(r"^from (?:\.\.+|treetensor_cy\.)(_\w+)", path.read_text(), re.M)
            assert set(imported) <= set(LAYERS[: level + 1]), path
            checked += len(imported)
    assert checked > 50
