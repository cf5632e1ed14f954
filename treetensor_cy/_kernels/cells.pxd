cimport numpy as cnp
from libc.stdint cimport int64_t

from treetensor_cy._kernels.links cimport Viewers


cdef class Sealed:
    cdef readonly cnp.ndarray array


cdef object blank_like(column)
cdef cnp.ndarray slots_of(column)
cdef cnp.ndarray cells_of_column(column)
cdef object owning(column, cnp.ndarray cells, int ndim, int64_t* shape)
cdef object showing_less(column)
cdef bint is_freely_writable(column) except -1
cdef cnp.ndarray writable_cells(column)
cpdef object view_column(column, cnp.ndarray slots, bint covers_more)
cpdef object view_cell(column, int64_t number)
cdef Viewers viewers_of(column)
cpdef object copy_column(column)
cpdef bint is_entangled(column) except -1
