from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from treetensor_cy._walk.structure cimport Packed, Structure
from treetensor_cy._kernels.descriptor cimport MAX_DIMS, Leaf


cdef struct Cell:
    int buffer       # index of the buffer that holds this leaf
    int ndim
    int64_t offset   # within that buffer, in elements
    int64_t numel
    int64_t shape[MAX_DIMS]


cdef class Layout:
    cdef vector[Cell] cells  # one per leaf position; never changed, so results share it

    cdef bint same_as(self, Layout other) noexcept


cdef class Buffers:
    cdef Layout layout
    cdef list tensors           # one-dimensional
    cdef vector[Leaf] memory    # their descriptors

    cdef int add(self, tensor, Leaf* memory) except -1
    cdef void describe_cell(self, size_t position, Leaf* leaf) noexcept
    cdef object stand_in(self, size_t position)


cdef class Pack(Packed):
    cdef Buffers whole   # if every leaf is in these; `leaves` is then made on demand
    cdef list leaves     # tensors, constants and stand-ins
    cdef bint inference  # the mode in which the operation ran
    cdef object family

    cdef list tensors(self)


cdef Buffers new_buffers(Layout layout)
cdef object packed_tree(Structure structure, family, list leaves, Buffers whole)
