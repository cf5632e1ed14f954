"""Loops over contiguous memory: numpy's where it has them, and a few plain ones.

Only what gives torch's result bit for bit is here, apart from the order of a sum.
"""

cimport numpy as cnp
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, fabs, fma, fmaf
from libc.stdint cimport int8_t, int16_t, int32_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memchr, memcpy, memset

from treetensor_cy._kernels.descriptor cimport (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
)

import numpy as np


cdef extern from "numpy/ufuncobject.h":
    ctypedef void (*Inner "PyUFuncGenericFunction")(
        char**, const cnp.npy_intp*, const cnp.npy_intp*, void*
    ) noexcept

    ctypedef struct PyUFuncObject:
        Inner* functions
        void** data


cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GLIBC__)
    #define fusing_void __attribute__((target_clones("fma", "default"))) void
    #else
    #define fusing_void void
    #endif
    """
    # What a function returns that is also compiled for processors with a fused multiply-add.
    ctypedef void fusing_void


cdef struct Loop:
    Inner function
    void* data


ctypedef fused Source:
    uint8_t
    int8_t
    int16_t
    int32_t
    int64_t
    float
    double

ctypedef fused Target:
    uint8_t
    int8_t
    int16_t
    int32_t
    int64_t
    float
    double

ctypedef fused Real:
    float
    double

ctypedef fused Bits:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef enum:
    LANES = 16  # independent partial sums, so that the compiler can use vectors
    MAX_ROUNDS = 16  # of additions to each, before they go into the sum in double precision
    MAX_SUMMED_WIDTH = 256

cdef Loop LOOPS[<int>UFUNC_COUNT][16]
cdef bint SUPPORTED[16]


cdef int find_loops() except -1:
    names = "add subtract multiply divide absolute negative invert bitwise_and bitwise_or "
    names += "bitwise_xor equal not_equal less less_equal greater greater_equal"
    dtypes = {BOOL: "?", UINT8: "u1", INT8: "i1", INT16: "i2", INT32: "i4", INT64: "i8"}
    dtypes.update({FLOAT32: "f4", FLOAT64: "f8"})
    cdef PyUFuncObject* table
    cdef int number, dtype, at
    for number, name in enumerate(names.split()):
        ufunc = getattr(np, name)
        table = <PyUFuncObject*><void*>ufunc
        for dtype, code in dtypes.items():
            SUPPORTED[dtype] = True
            letter = np.dtype(code).char
            signature = f"{letter * ufunc.nin}->{'?' if number >= EQUAL else letter}"
            if signature in ufunc.types:
                at = ufunc.types.index(signature)
                LOOPS[number][dtype].function = table.functions[at]
                LOOPS[number][dtype].data = NULL if table.data == NULL else table.data[at]
    return 0


find_loops()


cdef bint has_loops(DType dtype) noexcept:
    return SUPPORTED[<int>dtype]


cdef bint has_ufunc(Ufunc ufunc, DType dtype) noexcept:
    return LOOPS[<int>ufunc][<int>dtype].function != NULL


cdef void run_ufunc(
    Ufunc ufunc, DType dtype, Stream* inputs, Stream output, int64_t count
) noexcept:
    cdef int arity = 1 if ABSOLUTE <= ufunc <= INVERT else 2, k
    cdef char* data[3]
    cdef cnp.npy_intp steps[3]
    cdef cnp.npy_intp length = count
    cdef Loop loop = LOOPS[<int>ufunc][<int>dtype]
    for k in range(arity):
        data[k], steps[k] = inputs[k].data, inputs[k].step
    data[arity], steps[arity] = output.data, output.step
    loop.function(data, &length, steps, loop.data)


cdef bint can_cast(DType source, DType target) noexcept:
    """A float that does not fit an integer has no defined result, so that is left to torch."""
    if source == target:
        return True
    is_truncation = source >= FLOAT32 and BOOL < target < FLOAT32
    return has_loops(source) and has_loops(target) and not is_truncation


cdef inline void convert(Target* out, Source* values, int64_t count) noexcept:
    cdef int64_t i
    for i in range(count):
        out[i] = <Target>values[i]


cdef void cast_from(char* out, DType target, Source* values, int64_t count) noexcept:
    cdef int64_t i
    if target == FLOAT32:
        convert(<float*>out, values, count)
    elif target == FLOAT64:
        convert(<double*>out, values, count)
    elif target == BOOL:
        for i in range(count):
            out[i] = values[i] != 0
    elif Source is float or Source is double:
        pass
    elif target == INT64:
        convert(<int64_t*>out, values, count)
    elif target == INT32:
        convert(<int32_t*>out, values, count)
    elif target == INT16:
        convert(<int16_t*>out, values, count)
    else:
        convert(<uint8_t*>out, values, count)


cdef void cast(char* out, DType target, char* values, DType source, int64_t count) noexcept:
    """For two dtypes that `can_cast` and have loops."""
    if source == FLOAT64:
        cast_from(out, target, <double*>values, count)
    elif source == FLOAT32:
        cast_from(out, target, <float*>values, count)
    elif source == INT64:
        cast_from(out, target, <int64_t*>values, count)
    elif source == INT32:
        cast_from(out, target, <int32_t*>values, count)
    elif source == INT16:
        cast_from(out, target, <int16_t*>values, count)
    elif source == INT8:
        cast_from(out, target, <int8_t*>values, count)
    else:
        cast_from(out, target, <uint8_t*>values, count)


cdef inline int integer_size(DType dtype) noexcept:
    return 8 if dtype == INT64 else 4 if dtype == INT32 else 2 if dtype == INT16 else 1


cdef bint fits(char* values, DType source, int64_t count, DType target) noexcept:
    """Whether no integer changes in the cast, and no finite float becomes infinite."""
    cdef int64_t i, value, low, high
    cdef double real
    if source == FLOAT64 and target == FLOAT32:
        for i in range(count):
            real = fabs((<double*>values)[i])
            if FLT_MAX < real < INFINITY:
                return False
        return True
    if source == target or source == BOOL or target >= INT64:
        return True
    if source >= FLOAT32:
        return False
    if target <= UINT8:
        low, high = 0, 1 if target == BOOL else 255
    else:
        low = -(1LL << (8 * integer_size(target) - 1))
        high = -low - 1
    for i in range(count):
        if source == INT64:
            value = (<int64_t*>values)[i]
        else:
            cast(<char*>&value, INT64, values + i * integer_size(source), source, 1)
        if not low <= value <= high:
            return False
    return True


cdef inline void repeat_each(Bits* out, Bits* values, int64_t count, int64_t times) noexcept:
    cdef int64_t i, k
    cdef Bits value
    cdef int64_t padded = (times + 7) // 8 * 8
    for i in range(count):
        value = values[i]
        # Whole vectors, as long as the next values will overwrite what is too much.
        if (count - i) * times >= padded:
            for k in range(0, padded, 8):
                out[k] = out[k + 1] = out[k + 2] = out[k + 3] = value
                out[k + 4] = out[k + 5] = out[k + 6] = out[k + 7] = value
        else:
            for k in range(times):
                out[k] = value
        out += times


cdef void repeat(
    char* out, char* values, int64_t outer, int64_t count, int64_t inner, int itemsize
) noexcept:
    """Each of `count` values `inner` times, and all that `outer` times."""
    cdef int64_t done = count * inner * itemsize, size = done * outer, i
    if inner == 1:
        memcpy(out, values, done)
    elif itemsize == 1 and count == 1:
        memset(out, values[0], done)
    elif itemsize == 1:
        repeat_each(<uint8_t*>out, <uint8_t*>values, count, inner)
    elif itemsize == 2:
        repeat_each(<uint16_t*>out, <uint16_t*>values, count, inner)
    elif itemsize == 4:
        repeat_each(<uint32_t*>out, <uint32_t*>values, count, inner)
    elif itemsize == 8:
        repeat_each(<uint64_t*>out, <uint64_t*>values, count, inner)
    else:
        for i in range(count * inner):
            memcpy(out + i * itemsize, values + i // inner * itemsize, itemsize)
    while done < size:
        memcpy(out + done, out, min(done, size - done))
        done *= 2


cdef fusing_void lerp_reals(Real* out, Real* start, Real* end, Real weight, int64_t count) noexcept:
    cdef Real* base = start if weight < 0.5 else end
    cdef Real factor = weight if weight < 0.5 else weight - <Real>1
    cdef int64_t i
    for i in range(count):
        if Real is float:
            out[i] = fmaf(factor, end[i] - start[i], base[i])
        else:
            out[i] = fma(factor, end[i] - start[i], base[i])


cdef void lerp(
    char* out, char* start, char* end, double weight, int64_t count, DType dtype
) noexcept:
    """For a weight between 0 and 1. It rounds once, as torch does on a processor that can."""
    if dtype == FLOAT32:
        lerp_reals(<float*>out, <float*>start, <float*>end, <float>weight, count)
    else:
        lerp_reals(<double*>out, <double*>start, <double*>end, weight, count)


cdef fusing_void combine_runs_as(
    Ufunc ufunc, Real* out, Real* values, Real* numbers, Runs runs
) noexcept:
    cdef int64_t run, start = 0, stop, i, k, last = runs.ends[runs.count - 1] * runs.width - LANES
    cdef Real number
    cdef Real lanes[LANES]
    for run in range(runs.count):
        number, stop = numbers[run], runs.ends[run] * runs.width
        # Whole vectors, as long as the next runs will overwrite what is too much.
        while start < stop and start <= last:
            for k in range(LANES):
                lanes[k] = combined(ufunc, values[start + k], number)
            for k in range(LANES):
                out[start + k] = lanes[k]
            start += LANES
        for i in range(start, stop):
            out[i] = combined(ufunc, values[i], number)
        start = stop


cdef inline Real combined(Ufunc ufunc, Real left, Real right) noexcept:
    if ufunc <= SUBTRACT:
        return left + right if ufunc == ADD else left - right
    return left * right if ufunc == MULTIPLY else left / right


cdef void combine_runs(
    Ufunc ufunc, DType dtype, char* out, char* values, char* numbers, Runs runs
) noexcept:
    """Floating arithmetic with a number for each run: too many short calls for numpy's loops."""
    if dtype == FLOAT32:
        combine_runs_as(ufunc, <float*>out, <float*>values, <float*>numbers, runs)
    else:
        combine_runs_as(ufunc, <double*>out, <double*>values, <double*>numbers, runs)


cdef bint differ(char* left, char* right, int64_t count, DType dtype, int itemsize) noexcept:
    """As `!=` has it: NaN differs from itself, and the two zeros do not differ."""
    cdef char flags[1024]
    cdef Stream inputs[2]
    cdef int64_t done = 0, size
    while done < count:
        size = min(count - done, <int64_t>sizeof(flags))
        inputs[0] = Stream(left + done * itemsize, itemsize)
        inputs[1] = Stream(right + done * itemsize, itemsize)
        run_ufunc(NOT_EQUAL, dtype, inputs, Stream(&flags[0], 1), size)
        if memchr(flags, 1, size) != NULL:
            return True
        done += size
    return False


cdef inline void select_bits(Bits* out, uint8_t* mask, Bits* yes, Bits* no, int64_t count) noexcept:
    cdef int64_t i
    cdef Bits chosen
    for i in range(count):
        chosen = <Bits>(-<Bits>(mask[i] != 0))  # without a branch, which a random mask would miss
        out[i] = (yes[i] & chosen) | (no[i] & ~chosen)


cdef void select(char* out, char* mask, char* yes, char* no, int64_t count, int itemsize) noexcept:
    cdef uint8_t* flags = <uint8_t*>mask
    if itemsize == 4:
        select_bits(<uint32_t*>out, flags, <uint32_t*>yes, <uint32_t*>no, count)
    elif itemsize == 8:
        select_bits(<uint64_t*>out, flags, <uint64_t*>yes, <uint64_t*>no, count)
    elif itemsize == 2:
        select_bits(<uint16_t*>out, flags, <uint16_t*>yes, <uint16_t*>no, count)
    else:
        select_bits(<uint8_t*>out, flags, <uint8_t*>yes, <uint8_t*>no, count)


cdef inline void clamp_as(Source* out, char* values, char* low, char* high, int64_t count) noexcept:
    cdef int64_t i
    cdef Source value, least = 0, most = 0
    cdef Source* given = <Source*>values
    if low != NULL:
        least = (<Source*>low)[0]
    if high != NULL:
        most = (<Source*>high)[0]
    # Written so that a NaN, and a zero of either sign, stays as it is.
    if low != NULL and high != NULL:
        for i in range(count):
            value = least if given[i] < least else given[i]
            out[i] = most if most < value else value
    elif low != NULL:
        for i in range(count):
            out[i] = least if given[i] < least else given[i]
    else:
        for i in range(count):
            out[i] = most if most < given[i] else given[i]


cdef void clamp(
    char* out, char* values, char* low, char* high, int64_t count, DType dtype
) noexcept:
    """Between two numbers, of which one may be NULL. For floats, int64 and int32."""
    if dtype == FLOAT32:
        clamp_as(<float*>out, values, low, high, count)
    elif dtype == FLOAT64:
        clamp_as(<double*>out, values, low, high, count)
    elif dtype == INT64:
        clamp_as(<int64_t*>out, values, low, high, count)
    else:
        clamp_as(<int32_t*>out, values, low, high, count)


cdef inline bint extreme_as(
    Source* out, Source* left, Source* right, int64_t count, bint largest
) noexcept:
    cdef int64_t i
    cdef Source a, b
    cdef int is_unclear = 0
    for i in range(count):
        a, b = left[i], right[i]
        if Source is float:
            is_unclear |= (b != b) | (a == b) & ((<int32_t*>left)[i] != (<int32_t*>right)[i])
        elif Source is double:
            is_unclear |= (b != b) | (a == b) & ((<int64_t*>left)[i] != (<int64_t*>right)[i])
    if largest:
        for i in range(count):
            out[i] = right[i] if left[i] < right[i] else left[i]
    else:
        for i in range(count):
            out[i] = right[i] if right[i] < left[i] else left[i]
    return not is_unclear


cdef bint extreme(
    char* out, char* left, char* right, int64_t count, DType dtype, bint largest
) noexcept:
    """False if 0.0 met -0.0, where torch's choice depends on the position, or `right` has a NaN."""
    if dtype == FLOAT32:
        return extreme_as(<float*>out, <float*>left, <float*>right, count, largest)
    if dtype == FLOAT64:
        return extreme_as(<double*>out, <double*>left, <double*>right, count, largest)
    if dtype == INT64:
        return extreme_as(<int64_t*>out, <int64_t*>left, <int64_t*>right, count, largest)
    return extreme_as(<int32_t*>out, <int32_t*>left, <int32_t*>right, count, largest)


cdef inline double total_as(Real* values, int64_t count, bint of_squares) noexcept:
    cdef Real lanes[LANES]
    cdef double result = 0
    cdef int64_t k, rounds
    while count >= LANES:
        rounds = min(count // LANES, <int64_t>MAX_ROUNDS)
        memset(lanes, 0, sizeof(lanes))
        for _ in range(rounds):
            for k in range(LANES):
                lanes[k] += values[k] * values[k] if of_squares else values[k]
            values += LANES
        count -= rounds * LANES
        for k in range(4):
            result += (lanes[k] + lanes[k + 4]) + (lanes[k + 8] + lanes[k + 12])
    for k in range(count):
        result += values[k] * values[k] if of_squares else values[k]
    return result


cdef double total(char* values, int64_t count, DType dtype, bint of_squares) noexcept:
    """For float32 and float64."""
    if dtype == FLOAT32:
        return total_as(<float*>values, count, of_squares)
    return total_as(<double*>values, count, of_squares)


cdef inline void sum_rows_as(
    Real* out, Real* values, int64_t rows, int64_t width, double divisor
) noexcept:
    cdef double sums[MAX_SUMMED_WIDTH]
    cdef int64_t start = 0, span, row, i
    cdef Real* line
    if width == 1:
        out[0] = <Real>(total_as(values, rows, False) / divisor)
        return
    while start < width:
        span = min(<int64_t>MAX_SUMMED_WIDTH, width - start)
        memset(sums, 0, span * sizeof(double))
        for row in range(0, rows - 3, 4):  # four at a time, for a quarter of the stores
            line = values + row * width + start
            for i in range(span):
                sums[i] += (<double>line[i] + line[i + width]) + (
                    <double>line[i + 2 * width] + line[i + 3 * width]
                )
        for row in range(rows // 4 * 4, rows):
            for i in range(span):
                sums[i] += values[row * width + start + i]
        for i in range(span):
            out[start + i] = <Real>(sums[i] / divisor)
        start += span


cdef void sum_rows(
    char* out, char* values, int64_t rows, int64_t width, DType dtype, double divisor
) noexcept:
    if dtype == FLOAT32:
        sum_rows_as(<float*>out, <float*>values, rows, width, divisor)
    else:
        sum_rows_as(<double*>out, <double*>values, rows, width, divisor)
