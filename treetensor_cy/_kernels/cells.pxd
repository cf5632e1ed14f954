cimport numpy as cnp

from treetensor_cy._walk.call cimport Call


cdef class Sealed:
    cdef readonly cnp.ndarray array


cpdef object copy_column(column)
cdef bint pass_columns_on(Call call) except -1
