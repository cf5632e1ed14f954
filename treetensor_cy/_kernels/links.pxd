from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libcpp.map cimport multimap

from treetensor_cy._walk.structure cimport Structure


cdef class Viewers:
    cdef multimap[int64_t, PyObject*] by_slot  # the living `CellView`s of one Column's cells

    cdef int show(self, int64_t slot, value) except -1


cdef class CellView:
    cdef Viewers viewers
    cdef multimap[int64_t, PyObject*].iterator entry
    cdef object value
    cdef dict children  # of the nearest tree node above the value
    cdef object place   # a key of `children`, or a path from there


cdef CellView new_cell_view(Viewers viewers, int64_t slot, value)
cpdef object build_rows(Structure structure, list leaves, labels, family)
cpdef link_aliases(Structure structure, positions, source, result, shared_leaf)
