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

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef size_t i
        found = ufuncs.get(id(call.target))
        if found is None or call.keywords is not None or call.leading:
            return 0
        cdef Ufunc ufunc = found
        if len(call.values) != (1 if ufunc >= loops.ABSOLUTE else 2):
            return 0
        cdef list operands = call.values[:]
        for i in range(call.pending.size()):
            if call.pending[i] and not call.unusual[i]:
                call.fill(operands, call.leaves, i)
                result = compute(ufunc, operands)
                if result is not None:
                    call.settle(i, result)
        return 0


cdef object compute(Ufunc ufunc, list operands):
    cdef Leaf first, second
    cdef Stream inputs[2]
    cdef double number
    if not read_array(operands[0], &first) or first.ndim == 0:
        return None
    cdef cnp.ndarray array = operands[0]
    cdef int order = cnp.NPY_ARRAY_C_CONTIGUOUS if first.dense else cnp.NPY_ARRAY_F_CONTIGUOUS
    if not cnp.PyArray_CHKFLAGS(array, order):
        return None
    if first.numel > MAX_NUMEL or first.dtype == BOOL or not loops.has_ufunc(ufunc, first.dtype):
        return None
    inputs[0] = Stream(first.data, first.itemsize)
    if fetestexcept(TROUBLE):
        feclearexcept(TROUBLE)
    if len(operands) == 1:
        pass
    elif read_array(operands[1], &second):
        if second.dtype != first.dtype or second.ndim != first.ndim:
            return None
        if not cnp.PyArray_CHKFLAGS(operands[1], order):
            return None
        if not same_shape(first.shape, second.shape, first.ndim):
            return None
        inputs[1] = Stream(second.data, second.itemsize)
    elif first.dtype >= FLOAT32 and is_modest_number(operands[1], &second):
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
