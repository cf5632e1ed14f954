"""`sum`, `mean` and the 2-`norm` of a tree of plain CPU floats, the commonest reductions.

torch reduces each buffer or large leaf; only the few partial results are combined here.
"""

from libc.math cimport hypot
from libc.stdint cimport int64_t

from treetensor_cy._core.call cimport Call, bind_call
from treetensor_cy._core.kinds cimport TENSOR, Rules
from treetensor_cy._kernels.descriptor cimport FLOAT32, FLOAT64, UNKNOWN, DType, Leaf
from treetensor_cy._kernels.leaf cimport describe, locate, new_tensor
from treetensor_cy._kernels.torch_state cimport Mode, read_mode

import torch

from treetensor_cy._core import containers
from treetensor_cy._kernels import packing


# torch sums in a cascade, so widening first is worth it only while it is nearly free.
cdef int64_t MAX_WIDENED_NUMEL = 128

cdef Rules RULES = containers.TREE_RULES
cdef object coalesce = packing.coalesce, vector_norm = torch.linalg.vector_norm
cdef object torch_sum = torch.sum, float64 = torch.float64


cdef double partial_of(piece, bint is_norm, bint widen) except? -1:
    cdef Leaf leaf
    if is_norm:
        result = vector_norm(piece)
    elif widen and locate(piece, &leaf) and leaf.numel <= MAX_WIDENED_NUMEL:
        result = torch_sum(piece, dtype=float64)
    else:
        result = torch_sum(piece)
    if not locate(result, &leaf):
        return result.item()
    return (<float*>leaf.data)[0] if leaf.dtype == FLOAT32 else (<double*>leaf.data)[0]


def reduce_floats(str name, tree):
    """None unless every leaf is a plain tensor of one dtype, float32 or float64."""
    cdef Call call = bind_call((tree,), None, True, TENSOR, RULES)
    cdef Mode mode
    cdef Leaf leaf
    cdef DType dtype = UNKNOWN
    cdef int64_t count = 0
    cdef size_t i, leaves = call.pending.size()
    if not read_mode(&mode):
        return None
    for tensor in call.results:
        if not describe(tensor, &leaf, &mode) or dtype not in (UNKNOWN, leaf.dtype):
            return None
        dtype = leaf.dtype
        count += leaf.numel
    if dtype != FLOAT32 and dtype != FLOAT64:
        return None

    pieces = [buffers[0] for buffers in coalesce(call)] if leaves > 1 else []
    call.open_pending()
    pieces += [call.results[i] for i in range(leaves) if call.pending[i]]
    cdef bint is_norm = name == "norm"
    cdef double total = 0, partial
    for piece in pieces:
        partial = partial_of(piece, is_norm, leaves > 1)
        # hypot lets an infinity hide a NaN.
        is_finite = partial - partial == 0 and total - total == 0
        total = hypot(total, partial) if is_norm and is_finite else total + partial
    if name == "mean":
        total /= count

    cdef char* data
    scalar = new_tensor(dtype, 0, NULL, &data)
    if dtype == FLOAT32:
        (<float*>data)[0] = <float>total
    else:
        (<double*>data)[0] = total
    return scalar
