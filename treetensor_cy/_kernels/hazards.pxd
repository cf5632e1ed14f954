from libcpp.vector cimport vector

from treetensor_cy._kernels.descriptor cimport DType, Leaf
from treetensor_cy._walk.call cimport Call


cdef bint find_shared(Call call, bint same_place_is_safe, vector[char]& shared) except -1
cpdef list doubtful_positions(Call call, bint others_go_first)
cdef bint are_apart(Leaf** leaves, size_t written, size_t count) noexcept
cdef bint loses_nothing(Leaf* source, DType target) noexcept
cdef bint broadcasts_to(Leaf* source, Leaf* target) noexcept
