from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from treetensor_cy._walk.call cimport Call
from treetensor_cy._kernels.descriptor cimport DType, Leaf
from treetensor_cy._kernels.pack cimport Layout
from treetensor_cy._kernels.torch_state cimport Mode


cdef enum:
    MIN_LEAVES = 5  # fewer do not repay a buffer

cdef enum Purpose:
    COMPUTING
    UPDATING
    REDUCING


cdef struct Group:
    uint64_t dtypes  # one byte per operand
    int64_t numel
    bint any_packed
    vector[size_t] positions


cdef class Plan:
    cdef Call call
    cdef Mode mode
    cdef Py_ssize_t operands
    cdef vector[Leaf] leaves  # `operands` of them per position
    cdef vector[Group] groups
    cdef bint any_strides  # the result does not take its strides from the operands
    cdef DType scalar_dtype  # of the 0-d tensors among the other arguments

    cdef bint accepts_other_arguments(self) except -1
    cdef uint64_t describe_position(self, size_t i, int64_t limit) except? 0
    cdef int sort_positions(self, int64_t limit, DType unchanged) except -1
    cdef bint is_worthwhile(self, Group* group) noexcept
    cdef object existing_buffer(self, Group* group, Py_ssize_t k)
    cdef object buffer(self, Group* group, Py_ssize_t k)
    cdef object compute(self, Group* group, target, Leaf* output)
    cdef int place(self, Group* group, Layout layout, int buffer) except -1


cdef bint is_buffer(result, int64_t numel, Leaf* output, Mode* mode) except -1
cdef Plan plan_for(Call call, Mode* mode, Purpose purpose, DType unchanged=*)
