from cpython.object cimport PyObject
from libcpp cimport bool
from libcpp.vector cimport vector

from treetensor_cy._walk.tags cimport Rules
from treetensor_cy._walk.node cimport Deferred


cdef struct Entry:
    int tag               # a `Tag`; every leaf is CONSTANT
    bool keyed            # children pair by key, not by position
    bool mapping          # becomes a tree node when a tree is built
    Py_ssize_t arity      # number of children
    Py_ssize_t end        # index of the entry after this subtree
    Py_ssize_t first      # position of this subtree's first leaf
    PyObject* key         # key in a keyed parent, else NULL
    PyObject* cls         # type of a node
    PyObject* container   # for OTHER: its `Container`
    PyObject* context     # for OTHER: what `Container.rebuild` needs


cdef class Structure:
    cdef vector[Entry] entries            # in pre-order
    cdef list owned                       # owns every object that `entries` points to
    cdef readonly Rules rules
    cdef readonly Py_ssize_t num_leaves
    cdef readonly bint has_lists          # some node is a list of tensors
    cdef bint has_trees                   # some node is a tree, not a plain container
    cdef bint runs_user_code              # building calls a user's constructor

    cdef list read(self, obj, Rules rules, is_leaf)
    cdef list read_into(self, list leaves, obj, Rules rules, is_leaf)
    cdef void clear(self) noexcept
    cdef int read_node(self, obj, PyObject* key, list leaves, is_leaf, int depth) except -1
    cdef int check_filled(self) except -1
    cdef Py_ssize_t leaves_end(self, Py_ssize_t at) noexcept
    cdef list children_at(self, Py_ssize_t at)
    cdef tuple entry_path(self, Py_ssize_t target)
    cdef int collect_paths(self, Py_ssize_t at, tuple prefix, list out, bint with_empty) except -1
    cdef object build_children(self, Py_ssize_t at, list leaves, family)
    cdef object build_node(self, Py_ssize_t at, list leaves, family)
    cdef object node_type(self, Py_ssize_t at, family)
    cpdef set cells(self, list leaves)
    cdef set declared_cells(self, list leaves)
    cdef object tree_above(self, obj, Py_ssize_t position)
    cdef bint same_as(self, Structure other) except -1
    cpdef object build(self, list leaves, family=*)
    cpdef tuple path(self, Py_ssize_t position)


cdef class StandIn:
    # Takes the place of a packed leaf, and is classified as a tensor.
    pass


cdef class Packed(Deferred):
    cdef Structure structure

    # Its tensors and constants, with stand-ins for the packed leaves.
    cdef list peek(self)


cdef Structure new_structure()
cdef object take_apart(container, obj, list context_out)
cdef bint is_dict_cell(Rules rules, tree, value) except -1
cdef bint is_cell(Rules rules, cls, leaf) except -1


cdef inline Entry* add_entry(Structure structure, PyObject* key, Py_ssize_t first) except NULL:
    """A leaf, until the caller says otherwise. The pointer lasts until the next entry."""
    structure.entries.emplace_back()
    cdef Entry* entry = &structure.entries.back()
    entry.end, entry.first, entry.key = structure.entries.size(), first, key
    return entry
