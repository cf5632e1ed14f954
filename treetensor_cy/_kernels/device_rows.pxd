from treetensor_cy._kernels.selection cimport Selection
from treetensor_cy._kernels.torch_state cimport Mode
from treetensor_cy._walk.call cimport Call


cdef bint starts_on_device(Call call) except -1
cdef int gather_on_device(Call call, index, Mode* mode) except -1
cdef int follow_torch(Call call, Selection selection, Mode* mode) except -1
cdef int plan_launches(Call call, index, value, Mode* mode) except -1
cdef object on_host(index)
