from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from treetensor_cy._kernels.descriptor cimport Leaf
from treetensor_cy._kernels.torch_state cimport Mode


cdef class Selection:
    cdef vector[int64_t] rows    # as given: they may be negative
    cdef vector[int64_t] shape   # of the index; empty for one row
    cdef int64_t lowest, highest
    cdef int64_t length          # the only first dimension that it fits, or -1 for any

    cdef bint fits(self, Leaf* leaf) noexcept


cdef Selection select_rows(index, Mode* mode)
cdef Selection select_slice(index, int64_t length)
