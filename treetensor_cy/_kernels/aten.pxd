from libc.stdint cimport int64_t

from treetensor_cy._kernels.descriptor cimport DType, Leaf
from treetensor_cy._kernels.torch_state cimport Mode
from treetensor_cy._walk.call cimport Call
from treetensor_cy._walk.flat cimport FlatCall


cdef class Operator:
    cdef str name
    cdef void* function
    cdef int arity  # 0 if torch has no such function, and -1 before it was looked for
    cdef bint takes_alpha, takes_number, in_place

    cdef bint exists(self) except -1
    cdef int find(self) except -1
    cdef object call(self, list values)
    cdef object join(self, list tensors, int64_t dim)
    cdef bint read_operands(
        self, FlatCall* call, size_t position, list operands, list made
    ) except -1
    cdef int run_flat(self, FlatCall* call) except -1
    cdef int run(self, Call call) except -1


cdef bint describe_small(tensor, Leaf* leaf) except -1
cdef object new_on_device(Leaf* beside, DType dtype, int ndim, int64_t* shape)
