from libcpp.vector cimport vector

from treetensor_cy._core.kinds cimport Rules
from treetensor_cy._core.structure cimport Structure


cdef struct Place:
    Py_ssize_t argument  # index into `Call.values`
    Py_ssize_t item      # index within that argument if it is a list, else -1


cdef class Call:
    cdef readonly Structure structure  # of the first tree operand
    cdef readonly list operands        # the trees among the arguments
    cdef readonly list columns         # per operand, its value at each leaf position
    cdef readonly list results         # per position; starts as the first operand's leaves
    cdef readonly object odd           # positions where some operand is not of the wanted kind
    cdef readonly bint grown           # a leaf of the first operand was spread over a subtree
    cdef readonly bint uniform         # every result so far is of the wanted kind
    cdef public bint has_packed_results
    cdef list values                   # positional, then keyword arguments
    cdef tuple keywords                # names of the keyword arguments, or None
    cdef vector[Place] places          # where each operand stands among the arguments
    cdef vector[char] pending          # per position: its result is still to come
    cdef vector[Py_ssize_t] peeked     # operands whose columns hold stand-ins for packed leaves
    cdef bint strict                   # no leaf spreads over a subtree
    cdef int wanted                    # the `Kind` of leaf that the operation works on

    cdef int align(self, lead, rules, bint peek) except -1
    cdef list read_operand(self, matcher, Py_ssize_t k, bint peek)
    cdef object grow(self, list column)
    cdef int fill(self, list values, list leaves_by_operand, Py_ssize_t position) except -1
    cdef object invoke(self, target, list values)
    cdef int finish(self, Py_ssize_t position, result) except -1
    cpdef open(self)
    cpdef open_pending(self)
    cpdef run(self, target, list only=*)
    cpdef run_writes(self, target, carried)


cdef Call bind_call(tuple args, dict kwargs, bint peek, int wanted, Rules rules, bint strict=*)
