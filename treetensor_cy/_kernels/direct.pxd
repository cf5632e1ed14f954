from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from treetensor_cy._kernels.descriptor cimport DType, Leaf
from treetensor_cy._kernels.loops cimport Ufunc
from treetensor_cy._kernels.torch_state cimport Mode
from treetensor_cy._walk.call cimport Call
from treetensor_cy._walk.flat cimport FlatCall


cdef enum Form:
    UFUNC    # of one or two operands
    CLAMP    # (values, low, high), where a bound may be missing
    EXTREME  # the larger or the smaller of two tensors
    LERP     # (start, end, a number between 0 and 1)
    SELECT   # (mask, yes, no)
    COPY     # (shape and dtype, values): a cast, a fill or `copy_`


cdef struct Input:
    PyObject** leaves  # by position; NULL if it is `fixed`, or missing
    bint is_missing
    bint is_leading
    Leaf fixed


cdef struct Task:
    # The work at one position.
    Leaf inputs[3]
    int lead       # the input that has the result's shape
    DType dtype    # in which it computes
    DType result
    bint is_flat   # all inputs have the lead's strides, which are not row-major, or are scalars
    bint is_half   # it has no loop, and was planned as float32 only to see that it cannot fail


cdef struct Job:
    Input arguments[3]
    bint in_place
    DType cast_to
    # The last choice of dtypes, which most positions repeat.
    int last_types
    DType last_dtype
    DType last_result


cdef class Loop:
    cdef str name
    cdef Form form
    cdef Ufunc ufunc
    cdef int arity   # inputs of the loop
    cdef int wanted  # parameters of the operation
    cdef bint is_cast, is_largest, keeps_dtype, fills, has_no_gradient
    cdef int order[3]
    cdef tuple constants, keywords

    cdef bint number_arguments(self, FlatCall* call, int* numbers) except -1
    cdef bint read_arguments(self, FlatCall* call, Job* job, Mode* mode) except -1
    cdef bint plan(self, size_t position, Job* job, Task* task, Mode* mode) except -1
    cdef bint choose_dtypes(self, Job* job, Task* task) except -1
    cdef bint accepts(self, Job* job, Leaf* inputs, DType dtype) noexcept
    cdef bint compute(self, Job* job, Task* task, char* out) noexcept
    cdef int run(self, FlatCall* call, Mode* mode, DType cast_to) except -1
    cdef bint tasks_are_apart(self, FlatCall* call, vector[Task]& tasks) noexcept
    cdef bint run_in_place(self, FlatCall* call, Mode* mode, Call whole) except -1
