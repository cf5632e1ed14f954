"""Sums of small leaves, and for other whole-tree answers their joining into a few buffers."""

cimport cython
from libc.math cimport sqrt
from libc.stdint cimport int64_t

from treetensor_cy._walk.call cimport Call
from treetensor_cy._walk.flat cimport FlatCall, is_on_one_tree, may_be, settle
from treetensor_cy._walk.small cimport SmallCall
from treetensor_cy._kernels cimport loops
from treetensor_cy._kernels.columns cimport columns_have_rank, copy_columns
from treetensor_cy._kernels.copying cimport MAX_STRIDED_NUMEL, is_readable, read_all
from treetensor_cy._kernels.descriptor cimport (
    FLOAT32,
    FLOAT64,
    FROM_PACK,
    MAX_DIMS,
    UNKNOWN,
    DType,
    Leaf,
)
from treetensor_cy._kernels.kernel cimport Kernel
from treetensor_cy._kernels.leaf cimport describe, describe_anywhere, same_shape, torch_dtype_of
from treetensor_cy._kernels.making cimport new_tensor
from treetensor_cy._kernels.packing cimport join_small
from treetensor_cy._kernels.torch_state cimport Mode, has_saved_tensor_hooks

import torch


# Beyond this, torch's wider vectors make up for its fixed cost.
cdef enum:
    MAX_SUMMED_NUMEL = 8192
    MAX_JOINED_ON_DEVICE = 1 << 20  # a copy of so many takes less than one launch

cdef double WIDENED[MAX_SUMMED_NUMEL]  # no Python code runs while it is in use

cdef object vector_norm = torch.linalg.vector_norm, torch_sum = torch.sum
cdef object flatten_all = torch._C._nn.flatten_dense_tensors


@cython.final
cdef class JoinSmall(Kernel):
    """With a `name` (sum, mean or norm) it also reduces a tree with plain CPU floats itself."""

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
            dtype = common_dtype(call, mode, &count, True)
        if dtype == FLOAT32 or dtype == FLOAT64:
            call.answer = reduce_floats(self.name, call, dtype, count, mode)
        elif self.name is not None and len(call.values) == 1:
            call.answer = reduce_joined(self.name, call, mode)
        if call.answer is None and call.pending.size() > <size_t>(3 if self.pairs else 1):
            call.joined = join_small(call, mode, self.pairs)
        return 0


@cython.final
cdef class Compare(Kernel):
    """`equal`. It settles the pairs of small leaves that are, and answers if one is not."""

    def __init__(self):
        self.reads_packs = True

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef Leaf left, right
        cdef size_t i
        cdef Mode without_grad = Mode(False, mode.inference)
        cdef double unstrided[2][MAX_STRIDED_NUMEL]
        for i in range(call.pending.size() if len(call.leaves) == len(call.values) == 2 else 0):
            if not describe(call.results[i], &left, &without_grad) or not is_readable(&left):
                continue
            if not describe((<list>call.leaves[1])[i], &right, &without_grad):
                continue
            if left.dtype != right.dtype or not loops.has_loops(left.dtype):
                continue
            if left.numel > 4 * MAX_SUMMED_NUMEL or not is_readable(&right):
                continue
            if left.ndim != right.ndim or not same_shape(left.shape, right.shape, left.ndim):
                call.answer = False
                return 0
            make_dense(&left, unstrided[0])
            make_dense(&right, unstrided[1])
            if loops.differ(left.data, right.data, left.numel, left.dtype, left.itemsize):
                call.answer = False
                return 0
            call.pending[i] = 0
        if len(call.leaves) == 2 and not call.labels and not call.has_pending():
            call.answer = True
        return 0


cdef inline void make_dense(Leaf* leaf, double* room) noexcept:
    if not leaf.dense:
        read_all(<char*>room, leaf)
        leaf.data = <char*>room


cdef DType common_dtype(Call call, Mode* mode, int64_t* count, bint may_mix) except? UNKNOWN:
    """If they `may_mix`, small leaves of other dtypes go with the widest."""
    cdef Leaf leaf
    cdef DType dtype = UNKNOWN, of_large = UNKNOWN
    cdef size_t i
    for i in range(call.pending.size()):
        if not call.pending[i]:
            continue
        if not describe(call.results[i], &leaf, mode):
            return UNKNOWN
        if not may_mix or not is_easily_cast(&leaf):
            if of_large not in (UNKNOWN, leaf.dtype):
                return UNKNOWN
            of_large = leaf.dtype
        dtype = max(dtype, leaf.dtype)
        count[0] += leaf.numel
    return dtype if of_large in (UNKNOWN, dtype) else UNKNOWN


cdef inline bint is_easily_cast(Leaf* leaf) noexcept:
    if not loops.has_loops(leaf.dtype) and leaf.origin == FROM_PACK:
        return False
    return leaf.dense and leaf.numel <= MAX_SUMMED_NUMEL


cdef object reduce_joined(str name, Call call, Mode* mode):
    """Small floats that record gradients or are on a GPU, by their concatenation; else None."""
    cdef Mode without_grad = Mode(False, mode.inference)
    cdef Leaf leaf, first
    cdef int64_t count = 0
    cdef list leaves = [call.results[i] for i in call.pending_positions()]
    if not leaves or not call.peeked.empty() or has_saved_tensor_hooks():
        return None
    for tensor in leaves:
        if not describe_anywhere(tensor, &leaf, &without_grad):
            return None
        if count == 0:
            first = leaf
        count += leaf.numel
        if leaf.dtype != first.dtype or leaf.device != first.device:
            return None
    if count > (MAX_JOINED_ON_DEVICE if first.device else MAX_SUMMED_NUMEL):
        return None
    if first.dtype not in (FLOAT32, FLOAT64):
        return None
    joined = flatten_all(leaves)
    return vector_norm(joined) if name == "norm" else getattr(joined, name)()


cdef object reduce_floats(str name, Call call, DType dtype, int64_t count, Mode* mode):
    """A direct loop for each small leaf, and torch for the others."""
    cdef Leaf leaf
    cdef size_t i
    cdef bint is_norm = name == "norm"
    cdef double total = 0, partial
    cdef double unstrided[MAX_STRIDED_NUMEL]
    for i in range(call.pending.size()):
        if not call.pending[i] or not describe(call.results[i], &leaf, mode):
            continue
        if leaf.origin != FROM_PACK and (leaf.numel > MAX_SUMMED_NUMEL or not is_readable(&leaf)):
            partial = (vector_norm if is_norm else torch_sum)(call.results[i]).item()
            total += partial * partial if is_norm else partial
            continue
        if leaf.dtype != dtype and loops.has_loops(leaf.dtype):
            loops.cast(<char*>WIDENED, dtype, leaf.data, leaf.dtype, leaf.numel)
            leaf.data = <char*>WIDENED
        elif leaf.dtype != dtype:
            widened = call.results[i].to(torch_dtype_of(dtype))
            describe(widened, &leaf, mode)
        make_dense(&leaf, unstrided)
        total += loops.total(leaf.data, leaf.numel, dtype, is_norm)
    if is_norm:
        total = sqrt(total)
    if name == "mean":
        total /= count

    cdef char* data
    scalar = new_tensor(dtype, 0, NULL, &data)
    if dtype == FLOAT32:
        (<float*>data)[0] = <float>total
    else:
        (<double*>data)[0] = total
    return scalar


@cython.final
cdef class SumAlong(Kernel):
    """`sum` or `mean` of floats along one dimension."""

    cdef bint is_mean

    def __init__(self, bint is_mean):
        self.reads_packs = self.takes_small_calls = True
        self.is_mean = is_mean

    cdef bint run_small(self, SmallCall* call, Mode* mode) except -1:
        self.reduce_all(&call.flat, mode)
        return True

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef FlatCall flat
        if call.flatten(&flat) and self.reduce_all(&flat, mode) and call.has_columns:
            if call.values[1] > 0 and not call.has_pending() and columns_have_rank(call, 1):
                copy_columns(call)
        return 0

    cdef bint reduce_all(self, FlatCall* call, Mode* mode) except -1:
        """False unless the arguments are a `dim`, and maybe `keepdim`."""
        cdef Leaf leaf
        cdef size_t i
        if not 2 <= call.count <= 3 or not is_on_one_tree(call) or not may_be(call, 1, "dim"):
            return False
        if call.count == 3 and not may_be(call, 2, "keepdim"):
            return False
        given = <object>call.arguments[1].value
        keepdim = <object>call.arguments[2].value if call.count == 3 else False
        if type(given) is not int or type(keepdim) is not bool or not -MAX_DIMS <= given < MAX_DIMS:
            return False
        cdef int dim = given
        for i in range(call.size):
            if not describe(<object>call.leaves[i], &leaf, mode) or not leaf.dense:
                continue
            if leaf.dtype not in (FLOAT32, FLOAT64) or leaf.numel > 4 * MAX_SUMMED_NUMEL:
                continue
            if -leaf.ndim <= dim < leaf.ndim <= MAX_DIMS:
                settle(call, i, self.reduce(&leaf, dim + leaf.ndim if dim < 0 else dim, keepdim))
        return True

    cdef object reduce(self, Leaf* leaf, int reduced, bint keepdim):
        cdef int64_t shape[MAX_DIMS]
        cdef int64_t outer = 1, width = 1, rows = leaf.shape[reduced], block
        cdef int dim, ndim = 0
        cdef char* out
        for dim in range(leaf.ndim):
            outer *= leaf.shape[dim] if dim < reduced else 1
            width *= leaf.shape[dim] if dim > reduced else 1
            shape[ndim] = 1 if dim == reduced else leaf.shape[dim]
            ndim += dim != reduced or keepdim
        result = new_tensor(leaf.dtype, ndim, shape, &out)
        for block in range(outer):
            loops.sum_rows(
                out + block * width * leaf.itemsize,
                leaf.data + block * rows * width * leaf.itemsize,
                rows,
                width,
                leaf.dtype,
                rows if self.is_mean else 1,
            )
        return result
