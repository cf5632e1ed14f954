"""Arithmetic on numpy trees: numpy's own loops, without its dispatch for each leaf."""

cimport cython
cimport numpy as cnp

from treetensor_cy._kernels cimport loops
from treetensor_cy._kernels.descriptor cimport BOOL, FLOAT32, FROM_NUMBER, Leaf
from treetensor_cy._kernels.kernel cimport Kernel
from treetensor_cy._kernels.leaf cimport read_array, read_number, same_shape
from treetensor_cy._kernels.loops cimport Stream, Ufunc
from treetensor_cy._kernels.torch_state cimport Mode
from treetensor_cy._walk.call cimport Call
from treetensor_cy._walk.flat cimport FlatCall, settle, value_at
from treetensor_cy._walk.small cimport SmallCall

import operator

import numpy as np


cdef extern from "<fenv.h>":
    int FE_DIVBYZERO, FE_INVALID, FE_OVERFLOW, FE_UNDERFLOW
    int fetestexcept(int)
    int feclearexcept(int)


cnp.import_array()
cdef int TROUBLE = FE_DIVBYZERO | FE_INVALID | FE_OVERFLOW | FE_UNDERFLOW
# A larger leaf is worth numpy's call, which lets other threads run meanwhile.
cdef Py_ssize_t MAX_NUMEL = 4096
UFUNCS = {
    id(target): ufunc
    for ufunc, targets in {
        loops.ADD: (operator.add, np.add),
        loops.SUBTRACT: (operator.sub, np.subtract),
        loops.MULTIPLY: (operator.mul, np.multiply),
        loops.DIVIDE: (operator.truediv, np.divide),
        loops.ABSOLUTE: (operator.abs, np.absolute),
        loops.NEGATIVE: (operator.neg, np.negative),
    }.items()
    for target in targets
}
cdef dict ufuncs = UFUNCS


@cython.final
cdef class Arithmetic(Kernel):
    """For a contiguous array, with another just like it, or floats with a number."""

    def __init__(self):
        self.takes_small_calls = True

    cdef bint run_small(self, SmallCall* call, Mode* mode) except -1:
        compute_all(&call.flat)
        return True

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef FlatCall flat
        return compute_all(&flat) if call.flatten(&flat) else 0


cdef int compute_all(FlatCall* call) except -1:
    cdef size_t i
    found = ufuncs.get(<size_t>call.target)  # its id
    if found is None or call.positional != call.count:
        return 0
    cdef Ufunc ufunc = found
    cdef int last = call.count - 1
    if last != (ufunc < loops.ABSOLUTE):
        return 0
    if call.arguments[0].is_leading or call.arguments[last].is_leading:
        return 0
    for i in range(call.size):
        right = <object>value_at(call, last, i)
        if call.pending[i] and (type(right) is cnp.ndarray or call.arguments[last].leaves == NULL):
            result = compute(ufunc, <object>value_at(call, 0, i), right)
            if result is not None:
                settle(call, i, result)
    return 0


cdef object compute(Ufunc ufunc, left, right):
    cdef Leaf first, second
    cdef Stream inputs[2]
    cdef double number
    if not read_array(left, &first) or first.ndim == 0:
        return None
    cdef cnp.ndarray array = left
    cdef int order = cnp.NPY_ARRAY_C_CONTIGUOUS if first.dense else cnp.NPY_ARRAY_F_CONTIGUOUS
    if not cnp.PyArray_CHKFLAGS(array, order):
        return None
    if first.numel > MAX_NUMEL or first.dtype == BOOL or not loops.has_ufunc(ufunc, first.dtype):
        return None
    inputs[0] = Stream(first.data, first.itemsize)
    if fetestexcept(TROUBLE):
        feclearexcept(TROUBLE)
    if ufunc >= loops.ABSOLUTE:
        pass
    elif read_array(right, &second):
        if second.dtype != first.dtype or second.ndim != first.ndim:
            return None
        if not cnp.PyArray_CHKFLAGS(right, order):
            return None
        if not same_shape(first.shape, second.shape, first.ndim):
            return None
        inputs[1] = Stream(second.data, second.itemsize)
    elif first.dtype >= FLOAT32 and is_modest_number(right, &second):
        loops.cast(<char*>&number, first.dtype, second.data, second.dtype, 1)
        inputs[1] = Stream(<char*>&number, 0)
    else:
        return None
    result = cnp.PyArray_EMPTY(first.ndim, array.shape, cnp.PyArray_TYPE(array), not first.dense)
    cdef char* out = cnp.PyArray_BYTES(result)
    loops.run_ufunc(ufunc, first.dtype, inputs, Stream(out, first.itemsize), first.numel)
    return None if fetestexcept(TROUBLE) else result  # numpy warns or raises, as it was told to


cdef inline bint is_modest_number(value, Leaf* number) except -1:
    """One of Python's that leaves the dtype alone in any version of numpy."""
    return read_number(value, number) and number.origin == FROM_NUMBER and -1e38 < value < 1e38
