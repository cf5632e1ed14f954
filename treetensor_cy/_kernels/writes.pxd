from treetensor_cy._kernels.descriptor cimport DType, Leaf


cdef bint loses_nothing(Leaf* source, DType target) noexcept
