from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from treetensor_cy._walk.structure cimport StandIn
from treetensor_cy._kernels.descriptor cimport MAX_DIMS, UNKNOWN, DType, Leaf, Origin
from treetensor_cy._kernels.dlpack cimport DL_CPU
from treetensor_cy._kernels.torch_state cimport Mode


# By DType.
cdef int SIZES[16]
cdef int DLPACK_CODES[16]
cdef int TORCH_CODES[16]
cdef int NUMPY_TYPES[16]


cdef class Slot(StandIn):
    cdef object buffer       # the one-dimensional tensor that owns the memory
    cdef int64_t buffer_numel
    cdef Leaf leaf
    cdef int64_t shape[MAX_DIMS]


# Each of these fills `leaf`, and returns False for an object that it cannot describe.
cdef bint describe(obj, Leaf* leaf, Mode* mode) except -1
cdef bint describe_on_device(obj, Leaf* leaf, Mode* mode) except -1
cdef bint is_new_and_alike(result, tensor) noexcept
cdef bint describe_data(obj, Leaf* leaf, Mode* mode) except -1
cdef bint locate(obj, Leaf* leaf) except -1
cdef bint read_array(obj, Leaf* leaf) except -1
cdef bint read_number(obj, Leaf* leaf) except -1

cdef bint find_twins(PyObject*** operands, size_t count, size_t position, char** data) except -1
cdef bint may_be_refused_by_autograd(tensor) except -1
cdef bint can_write(obj, Leaf* leaf) noexcept
cdef void* storage_of(obj) noexcept
cdef DType dtype_of(torch_dtype) except? UNKNOWN
cdef object torch_dtype_of(DType dtype)
cdef uint64_t view_keys(tensor) noexcept
cdef bint is_plain_type(obj) noexcept
cdef bint is_on_device(obj) noexcept
cdef int bump_version(tensor) except -1
cdef DType default_float() except? UNKNOWN
cdef bint is_better_threaded(double size) except -1


cdef inline int itemsize_of(DType dtype) noexcept:
    return SIZES[<int>dtype]


cdef inline bint describe_anywhere(obj, Leaf* leaf, Mode* mode) except -1:
    return describe(obj, leaf, mode) or describe_on_device(obj, leaf, mode)


cdef inline bint is_in_host_memory(Leaf* leaf) noexcept:
    """Also while tests take the CPU as a device."""
    return leaf.device == 0 or leaf.device_type == DL_CPU


cdef inline void* as_argument(tensor) noexcept:
    """The C++ tensor inside a plain tensor's Python object."""
    return <char*><PyObject*>tensor + sizeof(PyObject)


cdef inline bint same_shape(int64_t* left, int64_t* right, int ndim) noexcept nogil:
    cdef int dim
    for dim in range(ndim):
        if left[dim] != right[dim]:
            return False
    return True


cdef inline bint is_small_block(Leaf* leaf) noexcept nogil:
    """Whether one `memcpy` clones it sooner than torch's threads would."""
    return leaf.dense and leaf.numel * leaf.itemsize <= 1 << 16


cdef inline void find_extent(Leaf* leaf, size_t* start, size_t* stop) noexcept nogil:
    """The addresses between which its elements lie."""
    cdef int64_t reach
    cdef int dim
    start[0] = <size_t>leaf.data
    stop[0] = start[0] + (leaf.numel if leaf.dense else 1) * leaf.itemsize
    for dim in range(0 if leaf.dense else leaf.ndim):
        reach = (leaf.shape[dim] - 1) * leaf.strides[dim] * leaf.stride_unit
        start[0], stop[0] = start[0] + min(reach, 0), stop[0] + max(reach, 0)
