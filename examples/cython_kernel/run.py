"""Builds scrub.pyx and runs it. Start it from this folder: `python run.py`."""

import importlib
from pathlib import Path

from Cython.Build import cythonize
from setuptools import setup

import treetensor_cy as ttorch

# Cython looks for treetensor_cy/leaf.pxd below this folder.
include_path = [str(Path(ttorch.__file__).parent.parent)]
setup(
    ext_modules=cythonize("scrub.pyx", include_path=include_path, language_level=3),
    script_args=["--quiet", "build_ext", "--inplace"],
)
importlib.invalidate_caches()
scrub = importlib.import_module("scrub").scrub

tree = ttorch.Tensor({"a": [1.0, float("nan")], "b": {"c": [float("nan")], "n": [3]}})
print(f"replaced {scrub(tree)}: {tree.tolist().to_dict()}")
