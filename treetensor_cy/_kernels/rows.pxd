from libc.stdint cimport int64_t

from treetensor_cy._kernels.descriptor cimport DType, Leaf
from treetensor_cy._kernels.torch_state cimport Mode


cdef bint describe_sample(obj, Leaf* leaf, Mode* mode, DType floats) except -1
cdef object join_leaves(Leaf* leaves, Py_ssize_t count, int64_t dim, bint stacking, bint as_array)
