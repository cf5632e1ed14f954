"""`tree[index] = value` as checked copies, planned first and committed later."""

cimport cython
from libc.float cimport FLT_MAX
from libc.math cimport fabs
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from treetensor_cy._walk.call cimport Binding, Call, Planned, bind_call
from treetensor_cy._walk.tags cimport TENSOR, Rules
from treetensor_cy._kernels.foreach cimport copy_all
from treetensor_cy._kernels.kernel cimport Kernel
from treetensor_cy._kernels.hazards cimport find_shared
from treetensor_cy._kernels.copying cimport (
    MAX_STRIDED_NUMEL,
    copy_bytes,
    is_readable,
    move_strided,
    read_all,
)
from treetensor_cy._kernels.descriptor cimport FLOAT32, FLOAT64, FROM_NUMBER, FROM_TENSOR, Leaf
from treetensor_cy._kernels.leaf cimport (
    can_write,
    describe_data,
    locate,
    row_stride,
    same_shape,
)
from treetensor_cy._kernels.selection cimport Selection, select_rows, select_slice
from treetensor_cy._kernels.torch_state cimport Mode, read_mode

import torch

from treetensor_cy._walk import containers


# A larger write goes to torch if that has threads to spend on it.
cdef int64_t MAX_WRITE_BYTES = 1 << 20
cdef Rules RULES = containers.TREE_RULES
cdef object increment_version = torch._C._increment_version


cdef struct Copy:
    Leaf target
    Leaf source


cdef bint is_small_and_unexpanded(Leaf* target, Leaf* source) noexcept:
    cdef int dim
    for dim in range(target.ndim):
        if target.strides[dim] == 0:
            return False
    return source.numel <= MAX_STRIDED_NUMEL and source.dtype == target.dtype


cdef bint can_copy(Copy* copy, Selection selection) except -1:
    cdef Leaf* target = &copy.target
    cdef Leaf* source = &copy.source
    cdef int leading = selection.shape.size()
    cdef double number
    if not is_readable(source) or not selection.fits(target):
        return False
    if not target.dense_rows and not is_small_and_unexpanded(target, source):
        return False
    if source.ndim != leading + target.ndim - 1:
        return False
    if not same_shape(source.shape, selection.shape.data(), leading):
        return False
    if target.ndim > 1 and not same_shape(
        source.shape + leading, target.shape + 1, target.ndim - 1
    ):
        return False
    if source.numel * source.itemsize > MAX_WRITE_BYTES and torch.get_num_threads() > 1:
        return False
    if source.dtype != FLOAT64 or target.dtype != FLOAT32:
        return source.dtype == target.dtype
    # torch refuses a Python float that overflows.
    memcpy(&number, source.data, sizeof(number))
    return source.origin != FROM_NUMBER or fabs(number) <= FLT_MAX


cdef void copy_rows(Copy* copy, Selection selection) noexcept:
    cdef Leaf* target = &copy.target
    cdef int64_t length = target.shape[0], stride = row_stride(target), row, i
    cdef int64_t width = target.numel // length
    cdef char* source = copy.source.data
    cdef char* place
    cdef double wide
    cdef float narrow
    cdef double unstrided[2 * MAX_STRIDED_NUMEL]
    if not copy.source.dense:
        source = <char*>unstrided
        read_all(source, &copy.source)
    for row in selection.rows:
        place = target.data + (row + length if row < 0 else row) * stride
        if not target.dense_rows:
            move_strided(source, target, place, 1, True)
        elif copy.source.dtype == target.dtype:
            copy_bytes(place, source, width * target.itemsize)
        else:
            for i in range(width):
                memcpy(&wide, source + i * sizeof(wide), sizeof(wide))
                narrow = <float>wide
                memcpy(place + i * sizeof(narrow), &narrow, sizeof(narrow))
        source += width * copy.source.itemsize


@cython.final
cdef class RowCopies(Planned):
    cdef Selection selection
    cdef vector[Copy] copies
    cdef size_t count
    cdef list targets  # the tensors whose version to bump
    cdef list alive    # keeps the memory of sources and destinations

    cdef int commit(self) except -1:
        cdef size_t i
        for i in range(self.count):
            copy_rows(&self.copies[i], self.selection)
        if self.targets:
            increment_version(self.targets)
        return 0


cdef RowCopies plan_copies(Call call, index, Mode* mode):
    """The part of a write that cannot fail. The call's other positions stay pending."""
    cdef RowCopies plan = RowCopies.__new__(RowCopies)
    cdef vector[char] shared
    cdef size_t i
    cdef Copy* copy
    cdef list targets = call.leaves[0], sources = call.leaves[1]
    plan.targets, plan.alive = [], sources + targets
    if type(index) is not slice:
        plan.selection = select_rows(index, mode)
        if plan.selection is None:
            return None
    find_shared(call, False, shared)
    # Sized once: a number's Leaf points into itself.
    plan.copies.resize(call.pending.size())
    for i in range(call.pending.size()):
        copy = &plan.copies[plan.count]
        if shared[i] or not describe_data(targets[i], &copy.target, mode):
            continue
        if copy.target.ndim == 0 or not can_write(targets[i], &copy.target):
            continue
        if not describe_data(sources[i], &copy.source, mode):
            continue
        if plan.selection is None:
            plan.selection = select_slice(index, copy.target.shape[0])
        if plan.selection is not None and can_copy(copy, plan.selection):
            plan.count += 1
            if copy.target.origin == FROM_TENSOR:
                plan.targets.append(targets[i])
            call.settle(i, targets[i])
    return plan if plan.count else None


cdef bint copy_into_views(Call call, index, Mode* mode) except -1:
    """Rows that are not plain CPU memory, as on a GPU: one foreach kernel per dtype."""
    cdef Leaf leaf
    cdef list targets = call.leaves[0]
    for target in targets:
        if not locate(target, &leaf) or leaf.origin != FROM_TENSOR or leaf.ndim == 0:
            return False
        if type(index) is int and not -leaf.shape[0] <= index < leaf.shape[0]:
            return False
        if mode.grad and target.requires_grad:
            return False
    views = call.structure.build([target[index] for target in targets], dict)
    return copy_all(bind_call((views, call.operands[1]), None, call.binding, RULES), mode)


@cython.final
cdef class RowWrite(Kernel):
    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef size_t i
        index = call.values[1]
        if len(call.operands) != 2 or call.places[1].argument != 2 or call.places[1].item >= 0:
            return 0
        if call.was_spread:
            return 0
        call.planned = plan_copies(call, index, mode)
        if call.planned is not None or call.labels or call.irregular:
            return 0
        if (type(index) is int or type(index) is slice) and copy_into_views(call, index, mode):
            for i in range(call.pending.size()):
                call.pending[i] = 0
        return 0


def scatter_rows(target, index, source):
    """`target[index] = source` if that is nothing but row copies; else nothing, and False."""
    cdef Mode mode
    if not read_mode(&mode):
        return False
    call = bind_call(({"": target}, {"": source}), None, Binding(TENSOR, False, True), RULES)
    cdef RowCopies plan = plan_copies(call, index, &mode)
    return plan is not None and plan.commit() == 0
