from libc.stdint cimport int64_t
from libc.string cimport memcpy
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


cdef inline void copy_ends(char* target, char* source, int64_t size, size_t end) noexcept nogil:
    memcpy(target, source, end)
    memcpy(target + size - end, source + size - end, end)


cdef inline void copy_bytes(char* target, char* source, int64_t size) noexcept nogil:
    # Most rows are short, and a copy of constant size compiles to one move.
    if size > 32:
        memcpy(target, source, size)
    elif size >= 16:
        copy_ends(target, source, size, 16)
    elif size >= 8:
        copy_ends(target, source, size, 8)
    elif size >= 4:
        copy_ends(target, source, size, 4)
    elif size >= 2:
        copy_ends(target, source, size, 2)
    else:
        target[0] = source[0]
