from libc.stdint cimport int64_t

from treetensor_cy._core.structure cimport StandIn
from treetensor_cy._kernels.torch_state cimport Mode


cdef enum DType:
    UNKNOWN
    BOOL
    UINT8
    UINT16
    UINT32
    UINT64
    INT8
    INT16
    INT32
    INT64
    FLOAT16
    BFLOAT16
    FLOAT32
    FLOAT64
    COMPLEX64
    COMPLEX128

cdef enum:
    MAX_DIMS = 8  # of packed leaves, arrays and the outputs of row copies

cdef enum Origin:
    FROM_TENSOR
    FROM_PACK
    FROM_ARRAY
    FROM_NUMBER


cdef struct Leaf:
    char* data         # first element
    int64_t* shape     # borrowed from the described object
    int64_t* strides   # in elements; NULL means row-major
    int64_t numel
    int ndim
    int itemsize
    DType dtype
    Origin origin
    int device         # 0 for the CPU
    bint dense         # has exactly the strides of a new row-major tensor
    bint dense_rows    # so has each row, and rows do not overlap
    bint frozen        # an inference tensor, seen from outside inference mode
    int64_t scratch[2]  # holds the value of a number, so do not copy such a Leaf


cdef class Slot(StandIn):
    cdef object buffer       # the one-dimensional tensor that owns the memory
    cdef int64_t buffer_numel
    cdef Leaf leaf
    cdef int64_t shape[MAX_DIMS]


# Each of these fills `leaf`, and returns False for an object that it cannot describe.
cdef bint describe(obj, Leaf* leaf, Mode* mode) except -1
cdef bint describe_data(obj, Leaf* leaf, Mode* mode) except -1
cdef bint locate(obj, Leaf* leaf) except -1

cdef bint can_write(obj, Leaf* leaf) noexcept
cdef DType dtype_of(torch_dtype) except? UNKNOWN
cdef object torch_dtype_of(DType dtype)
cdef bint is_plain_type(obj) noexcept
cdef object new_tensor(DType dtype, int ndim, int64_t* shape, char** data)
cdef object copy_of(Leaf* leaf)


cdef inline bint same_shape(int64_t* left, int64_t* right, int ndim) noexcept nogil:
    cdef int dim
    for dim in range(ndim):
        if left[dim] != right[dim]:
            return False
    return True


cdef inline int64_t row_stride(Leaf* leaf) noexcept nogil:
    """In bytes, for a leaf with at least one dimension and one element."""
    return leaf.itemsize * (leaf.numel // leaf.shape[0] if leaf.dense else leaf.strides[0])
