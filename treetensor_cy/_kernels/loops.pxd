from libc.stdint cimport int64_t

from treetensor_cy._kernels.descriptor cimport DType


cdef enum Ufunc:
    ADD
    SUBTRACT
    MULTIPLY
    DIVIDE
    ABSOLUTE
    NEGATIVE
    INVERT
    AND
    OR
    XOR
    EQUAL
    NOT_EQUAL
    LESS
    LESS_EQUAL
    GREATER
    GREATER_EQUAL
    UFUNC_COUNT


cdef struct Stream:
    char* data
    int64_t step  # in bytes: the itemsize, or 0 for one value that stands for all


cdef struct Runs:
    int64_t* ends  # in rows
    int64_t count
    int64_t width  # elements in a row


cdef bint has_loops(DType dtype) noexcept
cdef bint has_ufunc(Ufunc ufunc, DType dtype) noexcept
cdef bint can_cast(DType source, DType target) noexcept
cdef bint fits(char* values, DType source, int64_t count, DType target) noexcept

cdef void run_ufunc(Ufunc ufunc, DType dtype, Stream* inputs, Stream output, int64_t count) noexcept
cdef void cast(char* out, DType target, char* values, DType source, int64_t count) noexcept
cdef void repeat(
    char* out, char* values, int64_t outer, int64_t count, int64_t inner, int itemsize
) noexcept
cdef void select(char* out, char* mask, char* yes, char* no, int64_t count, int itemsize) noexcept
cdef void clamp(char* out, char* values, char* low, char* high, int64_t count, DType dtype) noexcept
cdef bint extreme(
    char* out, char* left, char* right, int64_t count, DType dtype, bint largest
) noexcept
cdef void lerp(
    char* out, char* start, char* end, double weight, int64_t count, DType dtype
) noexcept
cdef void combine_runs(
    Ufunc ufunc, DType dtype, char* out, char* values, char* numbers, Runs runs
) noexcept
cdef bint differ(char* left, char* right, int64_t count, DType dtype, int itemsize) noexcept
cdef double total(char* values, int64_t count, DType dtype, bint of_squares) noexcept
cdef void sum_rows(
    char* out, char* values, int64_t rows, int64_t width, DType dtype, double divisor
) noexcept
