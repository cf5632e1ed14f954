"""The leaf descriptor, for users' own Cython kernels."""

from treetensor_cy._kernels.leaf cimport can_write, describe, is_plain_type, locate
from treetensor_cy._kernels.torch_state cimport Mode, read_mode

import torch


cdef int read_leaf(tensor, Leaf* leaf, bint writable) except -1:
    """Fill `leaf`, which is valid while `tensor` lives unchanged. `writable` counts as a write."""
    cdef Mode mode
    if not read_mode(&mode):
        raise RuntimeError("raw access needs torch 2.10 or later, outside any transform or mode")
    if not is_plain_type(tensor):
        raise TypeError(f"expected a plain tensor, got {type(tensor).__name__}")
    if locate(tensor, leaf) and leaf.numel == 0:
        return 0
    if writable:
        tensor.data_ptr()  # gives a copy-on-write tensor its own memory
    mode.grad &= writable
    if not describe(tensor, leaf, &mode) or (writable and not can_write(tensor, leaf)):
        raise ValueError(
            "expected a plain CPU tensor; to write, one that records no gradient and is not frozen"
        )
    if writable:
        torch.autograd.graph.increment_version(tensor)
    return 0
