import gc
import shutil
import subprocess
import sys

import pytest
import torch

import treetensor_cy as ttorch

from .helpers import ROOT, needs_fast_paths


def test_info():
    base = torch.zeros(4, 6, dtype=torch.int16)
    info = ttorch.info(base[1:, ::2])
    assert (info.ptr, info.size, info.ndim, info.elsize) == (base.data_ptr() + 12, 9, 2, 2)
    assert (info.shape, info.strides) == info.layout == ((3, 3), (6, 2))
    assert info.parent is base and not info.is_contiguous
    infos = ttorch.info({"a": {"b": base}, "s": "text"})
    assert infos.a.b == ttorch.info(base) and infos.a.b.parent is None


def test_raw_views_share_and_keep_the_memory():
    x = torch.arange(6.0).view(2, 3)
    read, write = ttorch.as_raw(x), ttorch.as_raw_mut(x)
    write[4] = -1
    assert x[1, 1] == -1 and read.readonly and x._version == 1
    del x
    gc.collect()
    assert read.tolist() == [0, 1, 2, 3, -1, 5]
    assert ttorch.as_raw({"h": torch.ones(2).bfloat16()}).h.tolist() == [0x3F80] * 2


@pytest.mark.parametrize(
    "leaf",
    [
        torch.ones(2, 2).T,
        torch.ones(1, device="meta"),
        torch._neg_view(torch.ones(1)),
        torch.eye(2).to_sparse(),
    ],
)
def test_raw_views_refuse(leaf):
    for raw in (ttorch.as_raw, ttorch.as_raw_mut):
        with pytest.raises(ValueError, match="at bad"):
            raw({"bad": leaf})


def test_promotion():
    tree = ttorch.Tensor({"a": torch.ones(1).half(), "b": torch.ones(1).bfloat16(), "n": [1]})
    assert (
        ttorch.common_dtype(tree) == torch.float32
        and ttorch.common_dtype(tree.omit("b")) == torch.half
    )
    assert ttorch.result_type(tree, 1.0) == {
        "a": torch.half,
        "b": torch.bfloat16,
        "n": torch.float32,
    }
    assert ttorch.result_type(tree.n, tree.a) == torch.half


@needs_fast_paths
def test_a_users_own_cython_kernel(tmp_path):
    shutil.copytree(ROOT / "examples" / "cython_kernel", tmp_path, dirs_exist_ok=True)
    done = subprocess.run([sys.executable, "run.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (
        done.stdout.splitlines()[-1] == "replaced 2: {'a': [1.0, 0.0], 'b': {'c': [0.0], 'n': [3]}}"
    )
