# A bound call as plain C arrays. A kernel that works on this serves a `Call` and a `SmallCall`.

from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF


cdef enum:
    MAX_ARGUMENTS = 10


cdef struct Argument:
    PyObject* value
    PyObject* name     # NULL if it is positional
    PyObject** leaves  # by position; NULL unless it is a tree
    bint is_leading


cdef struct FlatCall:
    # All is borrowed from the call.
    PyObject* target
    int count, positional, operands  # of arguments
    Argument arguments[MAX_ARGUMENTS]
    int data_tag
    size_t size         # the number of positions
    PyObject** leaves   # the first operand's
    PyObject** results  # those leaves, until they are settled
    char* pending


cdef inline void set_result(FlatCall* call, size_t position, result) noexcept:
    cdef PyObject* old = call.results[position]
    Py_INCREF(result)
    call.results[position] = <PyObject*>result
    Py_DECREF(<object>old)


cdef inline void settle(FlatCall* call, size_t position, result) noexcept:
    call.pending[position] = 0
    set_result(call, position, result)


cdef inline size_t count_pending(FlatCall* call) noexcept:
    cdef size_t i, count = 0
    for i in range(call.size):
        count += call.pending[i]
    return count


cdef inline size_t first_pending(FlatCall* call) noexcept:
    """Or else the last position."""
    cdef size_t i = 0
    while i + 1 < call.size and not call.pending[i]:
        i += 1
    return i


cdef inline PyObject* value_at(FlatCall* call, int k, size_t position) noexcept:
    """What the call on one leaf gets as its argument `k`."""
    cdef Argument* argument = &call.arguments[k]
    return argument.value if argument.leaves == NULL else argument.leaves[position]


cdef inline bint is_on_one_tree(FlatCall* call) noexcept:
    """Whether the first argument is a tree, and no other is."""
    return call.operands == 1 and call.arguments[0].leaves != NULL


cdef inline bint is_named(FlatCall* call, int k, str name) except -1:
    return k >= call.positional and <object>call.arguments[k].name == name


cdef inline bint may_be(FlatCall* call, int k, str name) except -1:
    """Whether that argument has this name, or none."""
    return k < call.positional or <object>call.arguments[k].name == name
