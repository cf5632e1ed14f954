from treetensor_cy._kernels.descriptor cimport DType
from treetensor_cy._kernels.pack_plan cimport Plan
from treetensor_cy._kernels.torch_state cimport Mode
from treetensor_cy._walk.call cimport Call, Planned
from libcpp.vector cimport vector


cdef class PackedUpdate(Planned):
    cdef Plan plan
    cdef vector[size_t] groups
    cdef vector[char*] sources
    cdef list buffers


cdef int compute_packed(Call call, family, DType unchanged, Mode* mode) except -1
cdef object continue_chain(target, family, DType unchanged, tuple args, dict kwargs, Mode* mode)
cdef PackedUpdate plan_packed_update(Call call, Mode* mode)
cdef list join_small(Call call, Mode* mode, bint one_dtype)
