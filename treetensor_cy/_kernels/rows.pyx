"""Stack and cat as checked copies."""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from treetensor_cy._kernels.aten cimport Operator
from treetensor_cy._kernels.columns cimport join_columns
from treetensor_cy._kernels.copying cimport copy_bytes, is_readable, read_all
from treetensor_cy._kernels.descriptor cimport FLOAT32, FLOAT64, FROM_NUMBER, MAX_DIMS, UNKNOWN
from treetensor_cy._kernels.kernel cimport Kernel
from treetensor_cy._kernels.leaf cimport (
    default_float,
    describe_data,
    is_better_threaded,
    is_on_device,
    new_array,
    new_tensor,
)
from treetensor_cy._kernels.torch_state cimport read_mode
from treetensor_cy._walk.call cimport Call
from treetensor_cy._walk.tags cimport ARRAY

import torch


cdef object torch_stack = torch.stack, torch_cat = torch.cat


cdef bint describe_sample(obj, Leaf* leaf, Mode* mode, DType floats) except -1:
    """`floats` is the dtype that a Python float becomes."""
    if not describe_data(obj, leaf, mode) or not is_readable(leaf):
        return False
    cdef double wide
    cdef float narrow
    if leaf.origin == FROM_NUMBER and leaf.dtype == FLOAT64 and floats != FLOAT64:
        memcpy(&wide, leaf.data, sizeof(wide))
        narrow = <float>wide
        memcpy(leaf.data, &narrow, sizeof(narrow))
        leaf.dtype, leaf.itemsize = FLOAT32, sizeof(narrow)
        return floats == FLOAT32
    return True


cdef object join_leaves(Leaf* leaves, Py_ssize_t count, int64_t dim, bint stacking, bint as_array):
    cdef Leaf* first = leaves
    cdef Leaf* leaf
    cdef int ndim = first.ndim + stacking, d
    cdef int64_t shape[MAX_DIMS]
    cdef int64_t outer = 1, length = 0, numel = 0, step, size, block
    cdef Py_ssize_t k
    if dim < 0:
        dim += ndim
    if ndim > MAX_DIMS or not 0 <= dim < ndim:
        return None
    for k in range(count):
        leaf = leaves + k
        if leaf.dtype != first.dtype or leaf.ndim != first.ndim:
            return None
        # From four dimensions on, strides can make torch choose another memory format.
        if not leaf.dense and (dim > 0 or ndim > 3):
            return None
        for d in range(first.ndim):
            if leaf.shape[d] != first.shape[d] and (stacking or d != dim):
                return None
        length += 1 if stacking else leaf.shape[dim]
        numel += leaf.numel
    if not as_array and is_better_threaded(<double>numel * first.itemsize):
        return None

    for d in range(ndim):
        shape[d] = length if d == dim else first.shape[d - (stacking and d > dim)]
        outer *= shape[d] if d < dim else 1
    cdef char* target
    if as_array:
        result = new_array(first.dtype, ndim, shape, &target)
    else:
        result = new_tensor(first.dtype, ndim, shape, &target)
    step = numel * first.itemsize // outer
    for k in range(count):
        size = leaves[k].numel * first.itemsize
        if outer == 1:
            read_all(target, leaves + k)
        else:
            size //= outer
            for block in range(outer):
                copy_bytes(target + block * step, leaves[k].data + block * size, size)
        target += size
    return result


cdef bint holds_cell(Call call, size_t position) except -1:
    cdef Py_ssize_t k
    for k in range(len(call.operands) if call.matcher.saw_trees else 0):
        if call.has_cell(k, position):
            return True
    return False


@cython.final
cdef class Join(Kernel):
    """Stack or concatenate the call's operands, which may hold arrays and numbers."""

    cdef bint stacking
    cdef Operator aten

    def __init__(self, bint stacking):
        self.reads_packs, self.stacking = True, stacking
        self.aten = Operator("stack" if stacking else "concat")

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef Py_ssize_t count = len(call.leaves), k
        dim = call.values[1] if len(call.values) == 2 else 0
        if len(call.values) > 2 or type(dim) is not int or not -MAX_DIMS <= dim <= MAX_DIMS:
            return 0
        if call.keywords not in (None, ("dim",), ("axis",)) or call.places[0].item < 0:
            return 0
        if count != len(call.values[0]):
            return 0
        cdef bint as_numpy = call.binding.data_tag == ARRAY
        cdef DType floats = FLOAT64 if as_numpy or "_collating" in call.options else default_float()
        cdef vector[Leaf] leaves
        cdef size_t i
        leaves.resize(count)
        for i in range(call.pending.size()):
            if call.unusual[i] and holds_cell(call, i):
                continue
            for k in range(count):
                if not describe_sample((<list>call.leaves[k])[i], &leaves[k], mode, floats):
                    break
            else:
                result = join_leaves(leaves.data(), count, dim, self.stacking, as_numpy)
                if result is not None:
                    call.settle(i, result)
            if call.pending[i] and not call.unusual[i] and not as_numpy:
                self.join_by_torch(call, i, dim)
        if call.labels and dim == 0 and not call.has_pending():
            join_columns(call, self.stacking)
        return 0

    cdef int join_by_torch(self, Call call, size_t position, int64_t dim) except -1:
        tensors = [(<list>leaves)[position] for leaves in call.leaves]
        try:
            if not is_on_device(tensors[0]):
                result = self.aten.join(tensors, dim)
            elif all([is_on_device(tensor) for tensor in tensors]):
                result = (torch_stack if self.stacking else torch_cat)(tensors, dim)
            else:
                return 0
        except (IndexError, RuntimeError):  # the leaves may be ragged; else this comes again
            return 0
        return 0 if result is None else call.settle(position, result)


def cat_items(list items not None):
    """The concatenation of tensors or arrays that differ only in length, and those lengths."""
    cdef Mode mode
    cdef vector[Leaf] leaves
    cdef Py_ssize_t k
    if not items or not read_mode(&mode):
        return None
    leaves.resize(len(items))
    for k in range(len(items)):
        if not describe_sample(items[k], &leaves[k], &mode, UNKNOWN):
            return None
    lengths = [leaves[k].shape[0] for k in range(len(items)) if leaves[k].ndim > 0]
    joined = join_leaves(leaves.data(), len(items), 0, False, False)
    return None if joined is None else (joined, lengths)
