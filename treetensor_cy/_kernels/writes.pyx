"""`tree[index] = value` as checked copies, planned first and committed later."""

cimport cython
from libc.float cimport FLT_MAX
from libc.math cimport fabs
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from treetensor_cy._core.call cimport Call, bind_call
from treetensor_cy._core.kinds cimport TENSOR, Rules
from treetensor_cy._kernels.hazards cimport find_shared
from treetensor_cy._kernels.copying cimport (
    MAX_STRIDED_NUMEL,
    copy_bytes,
    is_readable,
    move_strided,
    read_all,
)
from treetensor_cy._kernels.descriptor cimport FLOAT32, FLOAT64, FROM_NUMBER, FROM_TENSOR, Leaf
from treetensor_cy._kernels.leaf cimport can_write, describe_data, row_stride, same_shape
from treetensor_cy._kernels.selection cimport Selection, select_rows, select_slice
from treetensor_cy._kernels.torch_state cimport Mode, read_mode

import torch

from treetensor_cy._core import containers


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
cdef class RowWrite:
    """The part of a write that cannot fail. The call's other positions stay pending."""

    cdef Selection selection
    cdef vector[Copy] copies
    cdef readonly bint is_complete
    cdef size_t planned
    cdef list targets  # the tensors whose version to bump
    cdef list sources  # with the destinations: keeps their memory alive

    def __cinit__(self, Call call not None, index):
        cdef Mode mode
        cdef vector[char] shared
        cdef size_t i, planned = 0
        cdef Copy* copy
        cdef list targets = call.columns[0], sources = call.columns[len(call.columns) - 1]
        self.targets, self.sources = [], sources + targets
        if len(call.columns) != 2 or not read_mode(&mode):
            return
        if type(index) is not slice:
            self.selection = select_rows(index, &mode)
            if self.selection is None:
                return
        find_shared(call, False, shared)
        # Sized once: a number's Leaf points into itself.
        self.copies.resize(call.pending.size())
        for i in range(call.pending.size()):
            copy = &self.copies[planned]
            if shared[i] or not describe_data(targets[i], &copy.target, &mode):
                continue
            if copy.target.ndim == 0 or not can_write(targets[i], &copy.target):
                continue
            if not describe_data(sources[i], &copy.source, &mode):
                continue
            if self.selection is None:
                self.selection = select_slice(index, copy.target.shape[0])
            if self.selection is not None and can_copy(copy, self.selection):
                planned += 1
                self.planned = planned
                if copy.target.origin == FROM_TENSOR:
                    self.targets.append(targets[i])
                call.finish(i, targets[i])
        self.is_complete = planned == call.pending.size()

    cpdef commit(self):
        cdef size_t i
        for i in range(self.planned):
            copy_rows(&self.copies[i], self.selection)
        if self.targets:
            increment_version(self.targets)


def start_write(tree, index, value):
    """Make the write and return None if it is nothing but row copies.

    Otherwise nothing is written yet, and the result is the call with its `RowWrite` or None.
    """
    cdef Call call = bind_call((tree, index, value), None, False, TENSOR, RULES)
    if len(call.operands) != 2 or call.operands[1] is not value or call.grown:
        return call, None
    cdef RowWrite planned = RowWrite(call, index)
    return planned.commit() if planned.is_complete else (call, planned)
