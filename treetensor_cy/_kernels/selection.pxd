from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from treetensor_cy._kernels.descriptor cimport MAX_DIMS, Leaf
from treetensor_cy._kernels.torch_state cimport Mode


cdef class Selection:
    cdef object index
    cdef Mode mode
    cdef int depth              # how many dimensions the index covers: 1 or 2
    cdef bint is_index          # `index_select` takes no mask and no negative number
    cdef object repeats         # if not None, there is no index: each row is taken this often
    # For the leaf that was last fitted:
    cdef int64_t lengths[2]     # its first dimensions
    cdef bint is_valid
    cdef vector[int64_t] rows   # the chosen ones, counted through both dimensions
    cdef int ndim
    cdef int64_t shape[MAX_DIMS]  # in which they are arranged
    cdef int64_t row_stride     # in bytes
    cdef int64_t row_numel
    cdef bint has_dense_rows

    cdef bint fit(self, Leaf* leaf) except -1
    cdef bint has_repeats(self) except -1
    cdef bint read_index(self) except -1
    cdef int read_part(self, part, int64_t length, vector[int64_t]& rows) except -1
    cdef bint read_repeats(self) except -1


cdef Selection select_rows(index, Mode* mode, bint with_slices)
cdef Selection select_repeats(repeats, Mode* mode)
cdef bint read_slice(index, int64_t length, int64_t* start, int64_t* step, int64_t* count) except -1
cdef object rows_of(Selection selection)
