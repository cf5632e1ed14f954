"""Whole-tree reductions and comparisons: the small leaves are joined, to be read as one."""

cimport cython
from libc.math cimport hypot
from libc.stdint cimport int64_t

from treetensor_cy._walk.call cimport Call
from treetensor_cy._kernels.descriptor cimport FLOAT32, FLOAT64, UNKNOWN, DType, Leaf
from treetensor_cy._kernels.kernel cimport Kernel
from treetensor_cy._kernels.leaf cimport describe, locate, new_tensor
from treetensor_cy._kernels.packing cimport join_small
from treetensor_cy._kernels.torch_state cimport Mode

import torch


# torch sums in a cascade, so widening first is worth it only while it is nearly free.
cdef int64_t MAX_WIDENED_NUMEL = 128

cdef object vector_norm = torch.linalg.vector_norm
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


@cython.final
cdef class JoinSmall(Kernel):
    """With a `name` (sum, mean or norm) it also reduces a tree of plain CPU floats itself."""

    cdef str name
    cdef bint pairs

    def __init__(self, str name=None, bint pairs=False):
        self.reads_packs, self.name, self.pairs = True, name, pairs

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef int64_t count = 0
        cdef DType dtype = UNKNOWN
        if len(call.leaves) != 1 + self.pairs:
            return 0
        if self.name is not None and len(call.values) == 1:
            dtype = common_dtype(call, mode, &count)
        if call.pending.size() > 1 + 2 * self.pairs:
            call.joined = join_small(call, mode, self.pairs)
        if dtype == FLOAT32 or dtype == FLOAT64:
            call.answer = reduce_floats(self.name, call, dtype, count)
        return 0


cdef DType common_dtype(Call call, Mode* mode, int64_t* count) except? UNKNOWN:
    cdef Leaf leaf
    cdef DType dtype = UNKNOWN
    cdef size_t i
    for i in range(call.pending.size()):
        if call.pending[i]:
            if not describe(call.results[i], &leaf, mode) or dtype not in (UNKNOWN, leaf.dtype):
                return UNKNOWN
            dtype = leaf.dtype
            count[0] += leaf.numel
    return dtype


cdef object reduce_floats(str name, Call call, DType dtype, int64_t count):
    """torch reduces each buffer or large leaf; only the few partial results are combined here."""
    cdef size_t i, leaves = call.pending.size()
    call.open_pending()
    pieces = [buffers[0] for buffers in call.joined]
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
