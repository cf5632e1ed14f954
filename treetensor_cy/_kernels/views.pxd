from treetensor_cy._kernels.torch_state cimport Mode
from treetensor_cy._walk.call cimport Call
from treetensor_cy._walk.small cimport SmallCall


cdef int index_views(Call call, index, Mode* mode) except -1
cdef bint index_small_views(SmallCall* call, index, Mode* mode) except -1
