from libc.stdint cimport int64_t

from treetensor_cy._kernels.descriptor cimport MAX_DIMS
from treetensor_cy._kernels.geometry cimport Geometry


cdef enum Change:
    INDEX
    UNSQUEEZE
    FLATTEN
    RESHAPE
    UNBIND
    SPLIT
    CHUNK


cdef struct Request:
    Change change
    int count                    # of `numbers`
    int64_t numbers[MAX_DIMS]    # the call's integer arguments
    int64_t piece                # which output
    # Set by `apply`: the dimensions from `first` up to `stop` changed.
    int first
    int stop


cdef bint is_basic_index(index) except -1
cdef bint index_geometry(index, Geometry* view) except -1
cdef int64_t piece_size(Request* request, int64_t length) noexcept
cdef bint apply(Request* request, index, Geometry* view, bint is_dense) except -1


cdef inline bint is_small_int(value) except -1:
    return type(value) is int and -(1 << 40) < value < 1 << 40


cdef inline int wrapped(int64_t dim, int ndim) noexcept:
    """-1 if it is out of range."""
    return -1 if not -ndim <= dim < ndim else dim + ndim if dim < 0 else dim


cdef inline int split_dim(Request* request, int ndim) noexcept:
    cdef int at = request.change != UNBIND
    return wrapped(request.numbers[at] if request.count > at else 0, ndim)
