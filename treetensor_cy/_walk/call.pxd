cimport cython
from cpython.object cimport PyObject
from libcpp.vector cimport vector

from treetensor_cy._walk.flat cimport FlatCall
from treetensor_cy._walk.match cimport Matcher
from treetensor_cy._walk.structure cimport Structure
from treetensor_cy._walk.tags cimport Rules


cdef struct Place:
    Py_ssize_t argument  # index into `Call.values`
    Py_ssize_t item      # index within that argument if it is a list, else -1


cdef struct Binding:
    int data_tag  # the `Tag` of the leaves that the operation works on
    bint peek     # packed trees stay closed
    bint strict   # no leaf spreads over a subtree


cdef class Planned:
    # The part of a write that a kernel has checked, and that can no longer fail.
    cdef int commit(self) except -1


@cython.final
cdef class Call:
    # The public fields are described in call.pyi.
    cdef readonly Structure structure
    cdef readonly list operands, leaves, results
    cdef public object op, target, answer, options, labels, commits, joined
    cdef readonly object irregular
    cdef readonly tuple leading
    cdef readonly bint was_spread, results_are_data, has_packed_results
    cdef readonly Planned planned

    cdef list values                # positional, then keyword arguments
    cdef tuple keywords             # names of the keyword arguments, or None
    cdef vector[Place] places       # where each operand stands among the arguments
    cdef vector[char] pending       # per position: its result is still to come
    cdef vector[Py_ssize_t] peeked  # operands whose leaves include stand-ins for packed ones
    cdef vector[char] unusual       # per position: some operand has no data there
    cdef Binding binding
    cdef Matcher matcher
    cdef list spare_lists
    cdef dict known_rows            # what `has_rows_of` has found, or None
    cdef bint was_seen              # by a procedure's Python code
    cdef bint has_arrays            # an argument outside the trees is a numpy array
    cdef bint has_columns           # a label is a Column that nothing has moved yet
    cdef bint is_vouched_for        # a kernel found that the pending positions need no checks

    cdef int align(self, lead, Rules rules) except -1
    cdef list read_operand(self, Py_ssize_t k, bint peek)
    cdef object spread_lead(self, list other_leaves, set cells)
    cdef list new_list(self)
    cdef int keep_list(self, PyObject* items) except -1
    cdef int sort_unusual(self) except -1
    cdef int fill(self, list values, list leaves_by_operand, Py_ssize_t position) except -1
    cdef bint flatten(self, FlatCall* flat) except -1
    cdef object invoke(self, target, list values)
    cdef int settle(self, Py_ssize_t position, result) except -1
    cdef bint has_pending(self) noexcept
    cpdef bint has_cell(self, Py_ssize_t operand, Py_ssize_t position) except -1
    cpdef object build_each(self, family)
    cpdef open(self)
    cpdef open_pending(self)
    cpdef run(self, target, list only=*)


cdef Call bind_call(tuple args, dict kwargs, Binding binding, Rules rules)
cdef int recycle(Call call) except -1
cdef bint holds_tree(obj) except -1
