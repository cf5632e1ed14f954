from libc.stdint cimport int64_t

from treetensor_cy._kernels.descriptor cimport DType, Leaf
from treetensor_cy._kernels.geometry cimport Geometry


cdef object new_tensor(DType dtype, int ndim, int64_t* shape, char** data)
cdef object new_strided_tensor(DType dtype, int ndim, int64_t* shape, int64_t* strides, char** data)
cdef object new_array(DType dtype, int ndim, int64_t* shape, char** data)
cdef object copy_of(Leaf* leaf)
cdef object tensor_over(array, Leaf* leaf)
cdef bint can_make_views() noexcept
cdef object new_view(tensor, Geometry* view)
cdef object detached(tensor)
