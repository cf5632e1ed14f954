# For users' own Cython kernels: `from treetensor_cy.leaf cimport Leaf, read_leaf, FLOAT32`.
# `Leaf` and the dtypes are declared in _kernels/descriptor.pxd.

from treetensor_cy._kernels.descriptor cimport (
    BFLOAT16, BOOL, COMPLEX64, COMPLEX128, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64,
    UINT8, UINT16, UINT32, UINT64, DType, Leaf,
)


cdef int read_leaf(tensor, Leaf* leaf, bint writable) except -1
