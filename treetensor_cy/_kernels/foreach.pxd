from treetensor_cy._kernels.torch_state cimport Mode
from treetensor_cy._walk.call cimport Call


cdef class Foreach:
    cdef object function
    cdef bint takes_tensor_scalar
    cdef bint any_dtype  # else only floats, on which no value can make it fail

    cdef int run(self, Call call, Mode* mode, bint in_place) except -1
    cdef bint update_all(self, Call call, Mode* mode) except -1
    cdef bint run_group(self, Call call, list positions, Mode* mode, bint in_place) except -1
