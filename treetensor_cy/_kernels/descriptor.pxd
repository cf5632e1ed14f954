from libc.stdint cimport int64_t


# The numbers are stored in pickles: only ever add to the end.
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
    int64_t* strides   # NULL means row-major
    int stride_unit    # bytes per unit of `strides`: for a tensor, its itemsize
    int64_t numel
    int ndim
    int itemsize
    DType dtype
    Origin origin
    int device         # 0 for the CPU, else one more than its index
    int device_type    # DLPack's, unless that is 0
    bint dense         # has exactly the strides of a new row-major tensor
    bint dense_rows    # so has each row, and rows do not overlap
    bint frozen        # a read-only array, or an inference tensor outside inference mode
    int64_t scratch[2]  # holds the value of a number, so do not copy such a Leaf
