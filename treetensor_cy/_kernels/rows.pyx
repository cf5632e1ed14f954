"""Stack and cat as checked copies."""

cimport cython
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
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
    find_twins,
    is_better_threaded,
    is_on_device,
)
from treetensor_cy._kernels.making cimport new_array, new_tensor
from treetensor_cy._kernels.torch_state cimport read_mode
from treetensor_cy._walk.call cimport Call
from treetensor_cy._walk.flat cimport may_be, settle
from treetensor_cy._walk.small cimport MAX_SMALL_OPERANDS, SmallCall
from treetensor_cy._walk.tags cimport ARRAY, NUMBER, Rules, known_tag

import torch

from treetensor_cy._walk import containers


ctypedef PyObject** Leaves  # of one operand, by position
ctypedef char* char_pointer

cdef Rules RULES = containers.TREE_RULES
cdef int64_t MAX_SMALL_BYTES = 1 << 15
cdef size_t twin_joins = 0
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
        if not leaf.dense and as_array and leaf.ndim > 1:  # numpy keeps their order in memory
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


cdef struct Joining:
    Leaves* operands
    Py_ssize_t count
    int64_t dim
    bint stacking, as_arrays
    DType floats     # the dtype that a Python float becomes
    Leaf* leaves     # room for one of each operand
    char** sources   # likewise


def count_twin_joins():
    """For tests, since the other copies give the same result."""
    return twin_joins


cdef object join_twins(Joining* job):
    """For tensors of one dtype and shape, whose data follow each other."""
    global twin_joins
    twin_joins += 1
    cdef Leaf* first = job.leaves
    cdef int64_t shape[MAX_DIMS]
    cdef int64_t size = first.numel * first.itemsize
    cdef Py_ssize_t k
    cdef char* target
    shape[0] = job.count if job.stacking else job.count * first.shape[0]
    for k in range(1, first.ndim + job.stacking):
        shape[k] = first.shape[k - job.stacking]
    result = new_tensor(first.dtype, first.ndim + job.stacking, shape, &target)
    for k in range(job.count):
        copy_bytes(target + k * size, job.sources[k], size)
    return result


cdef object join_at(Joining* job, size_t position, Mode* mode):
    cdef Leaf* first = job.leaves
    cdef Py_ssize_t k
    if not describe_sample(<object>job.operands[0][position], first, mode, job.floats):
        return None
    if job.dim == 0 and first.dense and 0 < first.ndim + job.stacking <= MAX_DIMS:
        if not job.as_arrays and find_twins(job.operands, job.count, position, job.sources):
            is_large = is_better_threaded(<double>job.count * first.numel * first.itemsize)
            return None if is_large else join_twins(job)
    for k in range(1, job.count):
        if not describe_sample(<object>job.operands[k][position], &job.leaves[k], mode, job.floats):
            return None
    return join_leaves(job.leaves, job.count, job.dim, job.stacking, job.as_arrays)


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
        self.takes_small_calls = True
        self.aten = Operator("stack" if stacking else "concat")

    cdef bint start(self, Joining* job, dim, int data_tag, bint is_collating) except -1:
        if type(dim) is not int or not -MAX_DIMS <= dim <= MAX_DIMS:
            return False
        job.dim, job.stacking, job.as_arrays = dim, self.stacking, data_tag == ARRAY
        job.floats = FLOAT64 if job.as_arrays or is_collating else default_float()
        return True

    cdef bint run_small(self, SmallCall* call, Mode* mode) except -1:
        cdef Leaves operands[MAX_SMALL_OPERANDS]
        cdef Leaf leaves[MAX_SMALL_OPERANDS]
        cdef char* sources[MAX_SMALL_OPERANDS]
        cdef Joining job
        cdef size_t i
        cdef int k, count = call.flat.count
        if count > 1 and not (may_be(&call.flat, 1, "dim") or may_be(&call.flat, 1, "axis")):
            return False
        dim = <object>call.flat.arguments[1].value if count == 2 else 0
        if count > 2 or not self.start(&job, dim, call.flat.data_tag, False):
            return False
        job.operands, job.leaves, job.sources = operands, leaves, sources
        job.count = call.flat.operands
        for k in range(job.count):
            operands[k] = call.leaves[k]
            for i in range(call.flat.size):
                tag = known_tag(RULES, operands[k][i])
                if tag != call.flat.data_tag and (call.has_trees or tag not in (NUMBER, ARRAY)):
                    return False  # a label, or in a tree a cell
        for i in range(call.flat.size):  # little is lost if a later leaf is declined
            if not describe_data(<object>operands[0][i], leaves, mode):
                return False
            if leaves[0].numel * leaves[0].itemsize * job.count > MAX_SMALL_BYTES:
                return False
        for i in range(call.flat.size):
            result = join_at(&job, i, mode)
            if result is None:
                return False
            settle(&call.flat, i, result)
        return True

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef Py_ssize_t count = len(call.leaves)
        cdef Joining job
        dim = call.values[1] if len(call.values) == 2 else 0
        if len(call.values) > 2 or call.keywords not in (None, ("dim",), ("axis",)):
            return 0
        if call.places[0].item < 0 or count != len(call.values[0]):
            return 0
        if not self.start(&job, dim, call.binding.data_tag, "_collating" in call.options):
            return 0
        cdef vector[Leaves] operands
        cdef vector[Leaf] leaves = vector[Leaf](count)
        cdef vector[char_pointer] sources = vector[char_pointer](count)
        cdef size_t i
        operands.reserve(count)
        for items in call.leaves:
            operands.push_back(PySequence_Fast_ITEMS(items))
        job.operands, job.leaves, job.sources = operands.data(), leaves.data(), sources.data()
        job.count, call.is_vouched_for = count, True  # plain leaves need no preparing
        for i in range(call.pending.size()):
            if call.unusual[i] and holds_cell(call, i):
                continue
            result = join_at(&job, i, mode)
            if result is not None:
                call.settle(i, result)
            elif call.pending[i] and not call.unusual[i] and not job.as_arrays:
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
