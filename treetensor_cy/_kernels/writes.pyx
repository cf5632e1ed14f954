"""`tree[index] = value` as checked copies, planned first and committed later."""

cimport cython
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from treetensor_cy._kernels cimport loops
from treetensor_cy._kernels.columns cimport CellWrites, plan_cell_writes
from treetensor_cy._kernels.copying cimport (
    MAX_STRIDED_NUMEL,
    copy_bytes,
    is_readable,
    move_strided,
    read_all,
)
from treetensor_cy._kernels.descriptor cimport (
    BFLOAT16,
    FLOAT16,
    FROM_NUMBER,
    FROM_TENSOR,
    Leaf,
)
from treetensor_cy._kernels.device_rows cimport plan_launches
from treetensor_cy._kernels.hazards cimport are_apart, find_shared, loses_nothing
from treetensor_cy._kernels.kernel cimport Kernel
from treetensor_cy._kernels.leaf cimport (
    bump_version,
    can_write,
    describe,
    describe_data,
    is_better_threaded,
    is_plain_type,
    may_be_refused_by_autograd,
    same_shape,
    torch_dtype_of,
)
from treetensor_cy._kernels.selection cimport Selection, select_rows
from treetensor_cy._kernels.torch_state cimport Mode
from treetensor_cy._walk.call cimport Call, Planned
from treetensor_cy._walk.flat cimport Argument, value_at
from treetensor_cy._walk.small cimport MAX_SMALL_LEAVES, SmallCall
from treetensor_cy._walk.tags cimport TENSOR

import torch


cdef struct Copy:
    size_t position
    Leaf target
    Leaf source  # a value for each chosen row, one row for all of them, or one number
    int64_t row_stride
    int64_t row_numel
    bint has_dense_rows


# Most plans live for one call, so each hands its memory on to the next.
cdef vector[Copy] spare_copies
cdef size_t MAX_SPARE_COPIES = 256


cdef bint can_copy(Copy* copy, Selection selection) except -1:
    cdef Leaf* target = &copy.target
    cdef Leaf* source = &copy.source
    cdef int features = target.ndim - selection.depth, rank = source.ndim - features, dim
    if not is_readable(source) or not loses_nothing(source, target.dtype):
        return False
    if source.ndim > 0:
        if rank not in (0, selection.ndim) or not same_shape(source.shape, selection.shape, rank):
            return False
        if not same_shape(source.shape + rank, target.shape + selection.depth, features):
            return False
    for dim in range(0 if target.dense else target.ndim):
        if target.strides[dim] == 0:  # expanded
            return False
    if not selection.has_dense_rows and selection.row_numel > MAX_STRIDED_NUMEL:
        return False
    copy.row_stride, copy.row_numel = selection.row_stride, selection.row_numel
    copy.has_dense_rows = selection.has_dense_rows
    cdef double size = <double>selection.rows.size() * copy.row_numel * target.itemsize
    return not is_better_threaded(size / 2)  # torch's indexed writes are slower than its copies


cdef inline bint is_half(Leaf* leaf) noexcept:
    return leaf.origin == FROM_TENSOR and (leaf.dtype == FLOAT16 or leaf.dtype == BFLOAT16)


cdef inline void cast_or_copy(
    char* out, Leaf* target, char* values, Leaf* source, int64_t count
) noexcept:
    if source.dtype == target.dtype:
        copy_bytes(out, values, count * target.itemsize)
    else:
        loops.cast(out, target.dtype, values, source.dtype, count)


cdef void copy_rows(Copy* copy, Selection selection) noexcept:
    cdef Leaf* target = &copy.target
    cdef Leaf* given = &copy.source
    cdef int64_t width = copy.row_numel, size = width * target.itemsize, row
    cdef bint has_own_rows = given.ndim > target.ndim - selection.depth
    cdef char* source = given.data
    cdef char* place
    cdef char* first = NULL  # a written row that the others copy, if they are all the same
    cdef double unstrided[2 * MAX_STRIDED_NUMEL]
    cdef double staged[2 * MAX_STRIDED_NUMEL]
    cdef double number[2]
    if not given.dense:
        source = <char*>unstrided
        read_all(source, given)
    for row in selection.rows:
        place = target.data + row * copy.row_stride if copy.has_dense_rows else <char*>staged
        if first != NULL:
            if place != first:
                copy_bytes(place, first, size)
        elif given.ndim == 0 and width > 1:
            cast_or_copy(<char*>number, target, source, given, 1)
            loops.repeat(place, <char*>number, 1, 1, width, target.itemsize)
        else:
            cast_or_copy(place, target, source, given, width)
        if has_own_rows:
            source += width * given.itemsize
        elif first == NULL:
            first = place
        if not copy.has_dense_rows:
            move_strided(place, target, target.data + row * copy.row_stride, selection.depth, True)


@cython.final
@cython.no_gc
cdef class RowCopies(Planned):
    cdef Selection selection
    cdef vector[Copy] copies
    cdef size_t count
    cdef PyObject** targets  # by position
    cdef list owner  # of the targets, unless the plan is committed at once
    cdef list rounded  # keeps alive the tensors that were made of numbers
    cdef CellWrites cells

    def __cinit__(self):
        self.copies.swap(spare_copies)

    def __dealloc__(self):
        if spare_copies.size() < self.copies.size() <= MAX_SPARE_COPIES:
            self.copies.swap(spare_copies)

    cdef int start(self, Selection selection, PyObject** targets, size_t count) except -1:
        self.selection, self.targets = selection, targets
        # Sized once: a number's Leaf points into itself.
        if self.copies.size() < count:
            self.copies.resize(count)
        return 0

    cdef bint add(self, size_t position, source, Mode* mode) except -1:
        """False, and nothing is added, unless this leaf's write is a copy that cannot fail."""
        cdef Copy* copy = &self.copies[self.count]
        cdef int depth = self.selection.depth
        target = <object>self.targets[position]
        if not describe_data(target, &copy.target, mode) or not can_write(target, &copy.target):
            return False
        if not describe_data(source, &copy.source, mode) or copy.target.ndim < depth:
            return False
        # The selection holds its rows for one length at a time.
        if self.count and not same_shape(copy.target.shape, self.selection.lengths, depth):
            return False
        if copy.source.origin == FROM_NUMBER and is_half(&copy.target) and abs(source) <= 65504:
            dtype = torch_dtype_of(copy.target.dtype)  # which we have no loop for
            source = torch.scalar_tensor(source, dtype=dtype, device="cpu")
            self.rounded = [source, self.rounded]
            describe(source, &copy.source, mode)
        if not self.selection.fit(&copy.target) or not can_copy(copy, self.selection):
            return False
        copy.position = position
        self.count += 1
        return True

    cdef int commit(self) except -1:
        cdef size_t i
        if self.cells is not None:
            self.cells.commit()
        for i in range(self.count):
            copy_rows(&self.copies[i], self.selection)
            if self.copies[i].target.origin == FROM_TENSOR:
                bump_version(<object>self.targets[self.copies[i].position])
        return 0 if self.cells is None else self.cells.show()


cdef RowCopies plan_copies(Call call, index, value, Mode* mode):
    """The part of a write that cannot fail. The call's other positions stay pending."""
    cdef RowCopies plan = RowCopies.__new__(RowCopies)
    cdef vector[char] shared
    cdef size_t i
    cdef Selection selection = select_rows(index, mode, True)
    if selection is None:
        return None
    plan.owner = call.leaves[0]
    plan.start(selection, PySequence_Fast_ITEMS(plan.owner), len(plan.owner))
    cdef bint any_shared = find_shared(call, False, shared)
    for i in range(call.pending.size()):
        if call.pending[i] and not (any_shared and shared[i]):
            source = value if len(call.leaves) == 1 else (<list>call.leaves[1])[i]
            call.pending[i] = not plan.add(i, source, mode)
    return plan if plan.count else None


cdef bint torch_cannot_fail(Call call, index, value, Mode* mode) except -1:
    """Whether the pending writes are plain copies, but for the gradients that they record."""
    cdef Mode without_grad = Mode(False, mode.inference)
    cdef Selection selection = select_rows(index, mode, True)
    cdef vector[char] shared
    cdef Copy copy
    cdef size_t i
    if not (type(index) is int or type(index) is slice or is_plain_type(index)):
        return False
    if selection is None or find_shared(call, False, shared):
        return False
    for i in range(call.pending.size()):
        target = (<list>call.leaves[0])[i]
        source = value if len(call.leaves) == 1 else (<list>call.leaves[1])[i]
        if not call.pending[i]:
            continue
        if not describe(target, &copy.target, &without_grad) or not can_write(target, &copy.target):
            return False
        if not describe_data(source, &copy.source, &without_grad):
            return False
        if copy.source.origin != FROM_NUMBER and (
            copy.source.origin != FROM_TENSOR or copy.source.dtype != copy.target.dtype
        ):
            return False
        if not selection.fit(&copy.target) or not can_copy(&copy, selection):
            return False
        if selection.ndim > 1:  # torch might take repeated numbers in another order for each leaf
            return False
        if copy.target.origin != FROM_TENSOR or may_be_refused_by_autograd(target):
            return False
    return True


@cython.final
cdef class RowWrite(Kernel):
    cdef int data_tag

    def __init__(self, int data_tag):
        self.takes_small_calls, self.data_tag = True, data_tag

    cdef bint run_small(self, SmallCall* call, Mode* mode) except -1:
        cdef Leaf* memory[2 * MAX_SMALL_LEAVES]
        cdef Argument* arguments = call.flat.arguments
        cdef size_t i, count = call.flat.size
        if call.flat.positional != 3 or arguments[0].leaves == NULL or arguments[1].leaves != NULL:
            return False
        cdef Selection selection = select_rows(<object>arguments[1].value, mode, True)
        if selection is None or arguments[1].is_leading or arguments[2].is_leading:
            return False
        if arguments[2].leaves == NULL and type(<object>arguments[2].value) not in (int, float):
            return False
        cdef RowCopies plan = RowCopies.__new__(RowCopies)
        plan.start(selection, call.flat.leaves, count)
        for i in range(count):
            if not plan.add(i, <object>value_at(&call.flat, 2, i), mode):
                return False
            memory[i], memory[count + i] = &plan.copies[i].target, &plan.copies[i].source
        if not are_apart(memory, count, 2 * count):
            return False
        plan.commit()
        return True

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef bint has_rows = len(call.operands) == 2
        index, value = call.values[1], call.values[2]
        if call.was_spread or call.places[0].argument != 0 or len(call.operands) > 2:
            return 0
        if has_rows and (call.places[1].argument != 2 or call.places[1].item >= 0):
            return 0
        cdef RowCopies plan = plan_copies(call, index, value, mode)
        call.planned = plan
        if plan is not None:
            if call.labels and not call.has_pending():
                plan.cells = plan_cell_writes(call, plan.selection) if has_rows else None
                call.labels = () if plan.cells is not None or not has_rows else call.labels
        elif mode.grad and not call.labels and torch_cannot_fail(call, index, value, mode):
            call.is_vouched_for = True
        elif call.has_pending() and self.data_tag == TENSOR:
            plan_launches(call, index, value, mode)
        return 0
