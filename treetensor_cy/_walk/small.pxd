from cpython.object cimport PyObject

from treetensor_cy._walk.call cimport Binding, Call
from treetensor_cy._walk.flat cimport MAX_ARGUMENTS, FlatCall


cdef enum:
    MAX_SMALL_OPERANDS = 8
    MAX_SMALL_LEAVES = 16
    MAX_SMALL_NODES = 16
    MAX_SMALL_ENTRIES = MAX_SMALL_LEAVES + MAX_SMALL_NODES
    # For each entry a key, a class, and a value in each operand.
    MAX_OWNED = MAX_SMALL_ENTRIES * (2 + MAX_SMALL_OPERANDS) + MAX_ARGUMENTS + 1

    ANY_LEAF = -1  # as the tag of data


cdef struct SmallEntry:
    PyObject* key
    PyObject* cls  # of the node to build; NULL for a leaf
    Py_ssize_t arity


cdef struct SmallCall:
    FlatCall flat
    bint has_constants
    bint has_columns     # that nothing has moved yet
    bint is_vouched_for  # as in a `Call`
    bint needs_preparing  # an argument is an array or `leading`; `is_regular` finds out
    bint has_trees       # some node is a tree, not a dict
    PyObject* answer     # if a kernel has the whole result; else NULL
    int nodes, owned_count
    PyObject* leaves[MAX_SMALL_OPERANDS][MAX_SMALL_LEAVES]
    PyObject* results[MAX_SMALL_LEAVES]
    char pending[MAX_SMALL_LEAVES]
    SmallEntry entries[MAX_SMALL_ENTRIES]  # in pre-order
    PyObject* owned[MAX_OWNED]             # keeps all but the results alive


# Whatever it returns, `release` must follow. A join has its operands in a list.
cdef bint bind_small(
    SmallCall* call, target, tuple args, dict kwargs, int data_tag, family, bint is_join
) except -1
cdef void release(SmallCall* call) noexcept
cdef bint is_regular(SmallCall* call) except -1
cdef bint run_target(SmallCall* call, dict kwargs) except -1
cdef object build_small(SmallCall* call, PyObject** leaves)
cdef void set_answer(SmallCall* call, answer) noexcept
cdef tuple path_in(SmallCall* call, size_t position)
cdef Call bound_in_full(SmallCall* small, Binding binding)


cdef inline bint has_labels(SmallCall* call) noexcept:
    return call.has_constants or call.has_columns
