from treetensor_cy._walk.structure cimport Structure


cdef class Matcher:
    cdef Structure structure
    cdef bint broadcast     # a leaf may face a subtree
    cdef list keep          # leaves of the structure's own tree, or None
    cdef object is_leaf     # a user's predicate, or None
    cdef list out           # the result, filled by position
    cdef bint saw_others    # some value is not an exact `torch.Tensor`
    cdef bint saw_trees     # some node is a tree, not a plain container
    cdef list missing, extra, clashes

    cdef list match(self, obj)
    cdef list match_into(self, list out, obj)
    cdef int match_node(self, Py_ssize_t at, obj) except -1
    cdef int match_keyed(self, Py_ssize_t at, dict children) except -1
    cdef int report_keys(self, Py_ssize_t at, dict children) except -1
    cdef int spread(self, Py_ssize_t at, obj) except -1
    cdef int clash(self, Py_ssize_t at, obj) except -1
    cdef void start_report(self) except *


cdef Matcher new_matcher(Structure structure, bint broadcast)
cdef bint is_label(leaf) except -1
cdef bint is_node(Structure structure, obj) except -1
