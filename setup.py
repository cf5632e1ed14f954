"""Builds the Cython modules. Nothing here needs torch."""

import os
import sys
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

SANITIZE = os.environ.get("TREETENSOR_SANITIZE") == "1"

DIRECTIVES = {
    "language_level": 3,
    "boundscheck": SANITIZE,
    "wraparound": False,
    "cdivision": True,
    "annotation_typing": False,
    "auto_pickle": False,
}

if SANITIZE:
    link_flags = ["-fsanitize=address,undefined"]
    compile_flags = [
        *link_flags,
        "-fno-sanitize-recover=undefined",
        "-D_GLIBCXX_ASSERTIONS",
        "-O1",
        "-g",
    ]
else:
    link_flags = []
    optimised = ["-O3", "-g0", "-falign-loops=32", "-fno-trapping-math", "-fvisibility=hidden"]
    compile_flags = [] if sys.platform == "win32" else optimised
    if sys.platform == "linux":  # one jump less in each call into Python
        compile_flags.append("-fno-plt")

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [source.as_posix()],
        language="c++",
        include_dirs=[numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=compile_flags,
        extra_link_args=link_flags,
    )
    for source in sorted(Path("treetensor_cy").rglob("*.pyx"))
]

setup(
    ext_modules=cythonize(extensions, build_dir="build/cython", compiler_directives=DIRECTIVES),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
