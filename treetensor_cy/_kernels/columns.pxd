from cpython.object cimport PyObject

from treetensor_cy._kernels.descriptor cimport Leaf
from treetensor_cy._kernels.geometry cimport Geometry
from treetensor_cy._kernels.selection cimport Selection
from treetensor_cy._kernels.torch_state cimport Mode
from treetensor_cy._walk.call cimport Call
from treetensor_cy._walk.small cimport SmallCall


cdef class CellWrites:
    cdef Selection selection
    cdef list columns
    cdef list values  # per Column, a list with the value of each chosen row

    cdef int commit(self) except -1
    cpdef int show(self) except -1


cdef bint describe_slots(column, Leaf* slots) except -1
cdef bint has_rows_of(Call call, Leaf* slots, int rank, Leaf* leaf, list leaves=*) except -1
cdef Py_ssize_t first_of_rows(
    PyObject** leaves, size_t count, int data_tag, Leaf* slots, int rank, Leaf* leaf
) except -2
cdef bint columns_have_rank(Call call, int rank) except -1
cdef object column_view(column, Geometry* view)
cdef object with_row_major_slots(column, Geometry* view)
cdef int copy_columns(Call call) except -1
cdef int gather_columns(Call call, Selection selection) except -1
cdef int join_columns(Call call, bint stacking) except -1
cdef bint pass_columns_on(Call call) except -1
cdef bint pass_small_labels_on(SmallCall* call) except -1
cpdef int link_constants(Call call, list outputs, result) except -1
cdef CellWrites plan_cell_writes(Call call, Selection selection)
cdef CellWrites plan_cell_copies(Call call, Mode* mode)
cpdef list unlike_positions(Call call)
cdef bint keep_columns_along(Call call, Py_ssize_t at, per_output) except -1
