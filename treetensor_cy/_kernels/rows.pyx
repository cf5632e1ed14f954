"""Stack, cat, gather and split."""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from treetensor_cy._walk.call cimport Call
from treetensor_cy._walk.tags cimport ARRAY
from treetensor_cy._walk.structure cimport Structure, new_structure
from treetensor_cy._kernels.copying cimport copy_bytes, is_readable, read_all
from treetensor_cy._kernels.descriptor cimport (
    FLOAT32,
    FLOAT64,
    FROM_NUMBER,
    FROM_TENSOR,
    INT64,
    MAX_DIMS,
    UINT16,
    UINT64,
    UNKNOWN,
    DType,
    Leaf,
)
from treetensor_cy._kernels.kernel cimport Kernel
from treetensor_cy._kernels.leaf cimport (
    copy_of,
    describe,
    describe_data,
    dtype_of,
    is_small_block,
    new_tensor,
    row_stride,
)
from treetensor_cy._kernels.selection cimport Selection, select_rows
from treetensor_cy._kernels.torch_state cimport Mode, read_mode

import torch

from treetensor_cy._walk import containers


# Larger outputs go to torch's kernels, which use its threads.
cdef int64_t MAX_COPY_BYTES = 1 << 19
cdef object get_default_dtype = torch.get_default_dtype


cdef inline bint is_better_threaded(double size) except -1:
    """Few threads need a larger copy to repay waking them."""
    if size <= MAX_COPY_BYTES:
        return False
    cdef int threads = torch.get_num_threads()
    return threads > 1 and size * threads > 8 * MAX_COPY_BYTES


cdef inline bint describe_sample(obj, Leaf* leaf, Mode* mode, DType floats) except -1:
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


cdef object join_leaves(Leaf* leaves, Py_ssize_t count, int64_t dim, bint stacking):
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
    if is_better_threaded(<double>numel * first.itemsize):
        return None

    for d in range(ndim):
        shape[d] = length if d == dim else first.shape[d - (stacking and d > dim)]
        outer *= shape[d] if d < dim else 1
    cdef char* target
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


@cython.final
cdef class Join(Kernel):
    """Stack or concatenate the call's operands, which may hold arrays and numbers."""

    cdef bint stacking

    def __init__(self, bint stacking):
        self.reads_packs, self.stacking = True, stacking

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
        cdef DType floats = FLOAT64 if as_numpy else dtype_of(get_default_dtype())
        cdef vector[Leaf] leaves
        cdef size_t i
        leaves.resize(count)
        for i in range(call.pending.size()):
            for k in range(count):
                if not describe_sample((<list>call.leaves[k])[i], &leaves[k], mode, floats):
                    break
            else:
                result = join_leaves(leaves.data(), count, dim, self.stacking)
                if result is not None:
                    call.settle(i, result.numpy() if as_numpy else result)
        return 0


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
    joined = join_leaves(leaves.data(), len(items), 0, False)
    return None if joined is None else (joined, lengths)


cdef inline void copy_selected(
    char* target, Leaf* leaf, vector[int64_t]& rows, int64_t size
) noexcept:
    cdef int64_t length = leaf.shape[0], stride = row_stride(leaf), row
    cdef char* source = leaf.data
    cdef int64_t* chosen = rows.data()
    cdef size_t i, count = rows.size()
    for i in range(count):
        row = chosen[i] + (length if chosen[i] < 0 else 0)
        copy_bytes(target + i * size, source + row * stride, size)


cdef object gather_leaf(Leaf* leaf, Selection selection):
    cdef int64_t shape[MAX_DIMS]
    cdef int64_t size = leaf.numel // leaf.shape[0] * leaf.itemsize
    cdef int leading = selection.shape.size(), d
    for d in range(leading + leaf.ndim - 1):
        shape[d] = selection.shape[d] if d < leading else leaf.shape[d - leading + 1]
    cdef char* target
    result = new_tensor(leaf.dtype, leading + leaf.ndim - 1, shape, &target)
    # The constant sizes give scalar fields, the commonest, a loop without a branch.
    if size == 4:
        copy_selected(target, leaf, selection.rows, 4)
    elif size == 8:
        copy_selected(target, leaf, selection.rows, 8)
    elif size == 1:
        copy_selected(target, leaf, selection.rows, 1)
    else:
        copy_selected(target, leaf, selection.rows, size)
    return result


cdef object gather_large(tensor, Leaf* leaf, index, Selection selection):
    cdef int64_t count = selection.rows.size(), i, row
    cdef char* data
    if type(index) is torch.Tensor and selection.length < 0 and selection.lowest >= 0:
        return tensor.index_select(0, index)
    rows = new_tensor(INT64, 1, &count, &data)
    for i in range(count):
        row = selection.rows[i]
        (<int64_t*>data)[i] = row + leaf.shape[0] if row < 0 else row
    return tensor.index_select(0, rows)


cdef bint suits_index_select(Leaf* leaf, Selection selection) except -1:
    if leaf.origin != FROM_TENSOR or UINT16 <= leaf.dtype <= UINT64 or selection.shape.size() > 1:
        return False
    cdef double row_size = leaf.numel // leaf.shape[0] * leaf.itemsize
    return row_size * selection.rows.size() > MAX_COPY_BYTES


cdef bint is_basic_index(index) except -1:
    if type(index) is not tuple:
        return type(index) is int or type(index) is slice or index is None or index is Ellipsis
    for part in <tuple>index:
        if type(part) is tuple or not is_basic_index(part):
            return False
    return True


@cython.final
cdef class Gather(Kernel):
    """`leaf[index]` for an index that copies rows."""

    def __init__(self):
        self.reads_packs = True

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef Leaf leaf
        cdef size_t i
        index = call.values[1]
        if is_basic_index(index):
            call.is_vouched_for = True
            return 0
        cdef Selection selection = select_rows(index, mode)
        if selection is None or selection.shape.empty():
            return 0
        cdef list leaves = call.leaves[0]
        for i in range(call.pending.size()):
            tensor = leaves[i]
            if not describe(tensor, &leaf, mode) or not leaf.dense_rows:
                continue
            if not selection.fits(&leaf) or leaf.ndim + selection.shape.size() > MAX_DIMS:
                continue
            if suits_index_select(&leaf, selection):
                call.settle(i, gather_large(tensor, &leaf, index, selection))
            else:
                call.settle(i, gather_leaf(&leaf, selection))
        return 0


def copy_tree(data, family):
    """New nodes over detached copies, if every leaf is a small plain tensor; else None."""
    cdef Structure structure = new_structure()
    cdef list leaves = structure.read(data, containers.TREE_RULES, None)
    cdef Leaf leaf
    cdef Mode mode
    cdef Py_ssize_t i
    if not read_mode(&mode):
        return None
    mode.grad = False
    for i in range(len(leaves)):
        if not describe(leaves[i], &leaf, &mode) or not is_small_block(&leaf):
            return None
        leaves[i] = copy_of(&leaf)
    return structure.build(leaves, family)


@cython.final
cdef class Split(Kernel):
    """Gives torch the sizes of the pieces, with which it makes the same views in half the time."""

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef Leaf leaf
        cdef size_t i
        cdef Mode without_grad = Mode(False, mode.inference)
        size = call.values[1] if len(call.values) == 2 and call.keywords is None else 0
        if type(size) is not int or size <= 0:
            return 0
        for i in range(call.pending.size()):
            tensor = call.results[i]
            if describe(tensor, &leaf, &without_grad) and leaf.ndim > 0:
                whole, rest = divmod(<object>leaf.shape[0], size)
                call.settle(i, tensor.split_with_sizes([size] * whole + [rest] * (rest > 0)))
                call.results_are_data = False
        return 0
