"""Keeps plain values, such as strings, true to tensors that other trees share.

A plain value has no view. So a row's node owns a `CellView` for each value that it read from a
Column, through which later writes reach it. And nodes with a constant beside the same memory own
one `Aliases`, so that a write that would change the constant in only one can be refused.
"""

cimport cython
from cython.operator cimport dereference, preincrement
from libcpp.utility cimport pair

from treetensor_cy._walk.node cimport links_of, open_node
from treetensor_cy._walk.structure cimport Entry
from treetensor_cy._walk.tags cimport CONSTANT, TREE, tag_of

from treetensor_cy._walk import paths


cdef object ABSENT = object()


@cython.final
cdef class Viewers:
    cdef int show(self, int64_t slot, value) except -1:
        """After a write to a cell. A row in which the user has put another value keeps that."""
        cdef CellView view
        cdef list views = []
        entry = self.by_slot.lower_bound(slot)
        while entry != self.by_slot.end() and dereference(entry).first == slot:
            views.append(<object>dereference(entry).second)
            preincrement(entry)
        for view in views:
            if type(view.place) is tuple:
                if paths.find(view.children, view.place)[0] is view.value:
                    paths.replace(view.children, view.place, value)
            elif view.children is not None and view.children.get(view.place, ABSENT) is view.value:
                view.children[view.place] = value
            view.value = value
        return 0


@cython.final
@cython.no_gc_clear
@cython.freelist(8)
cdef class CellView:
    """Stands for one row's value among the results of a call, until `build_rows` puts that in."""

    def __dealloc__(self):
        if self.viewers is not None:
            self.viewers.by_slot.erase(self.entry)


cdef CellView new_cell_view(Viewers viewers, int64_t slot, value):
    cdef CellView view = CellView.__new__(CellView)
    cdef pair[int64_t, PyObject*] item
    item.first, item.second = slot, <PyObject*>view
    view.entry = viewers.by_slot.insert(item)
    view.viewers, view.value = viewers, value
    return view


cdef tuple nearest_node(Structure structure, tree, Py_ssize_t position):
    """The last tree node on the way to a leaf, and the key or path from there."""
    cdef Entry* entries = structure.entries.data()
    cdef Py_ssize_t at = 0, depth = 0
    while True:
        at += 1
        while structure.leaves_end(at) <= position:
            at = entries[at].end
        key = <object>entries[at].key
        if entries[at].tag == CONSTANT:
            return tree, key
        child = open_node(tree).get(key)
        if tag_of(structure.rules, child) != TREE:
            return tree, structure.path(position)[depth:]
        tree, depth = child, depth + 1


cpdef object build_rows(Structure structure, list leaves, labels, family):
    """`structure.build`, where the leaves at the positions `labels` may be `CellView`s."""
    cdef CellView view
    cdef list views = []
    for position in labels:
        if type(leaves[position]) is CellView:
            view = leaves[position]
            view.place, leaves[position] = position, view.value
            views.append(view)
    tree = structure.build(leaves, family)
    for view in views:
        node, view.place = nearest_node(structure, tree, view.place)
        view.children = open_node(node)
        links_of(node).append(view)
    return tree


@cython.final
cdef class Aliases:
    """Its references count the living nodes."""


cdef Aliases aliases_of(node):
    for link in links_of(node):
        if type(link) is Aliases:
            return link
    links_of(node).append(Aliases.__new__(Aliases))
    return aliases_of(node)


cpdef link_aliases(Structure structure, positions, source, alias):
    """For two trees of one structure that share memory, with constants at these positions."""
    if tag_of(structure.rules, source) != TREE:
        return
    for position in positions:
        shared = aliases_of(nearest_node(structure, source, position)[0])
        links = links_of(nearest_node(structure, alias, position)[0])
        if shared not in links:
            links.append(shared)


def has_alias(Structure structure not None, tree, Py_ssize_t position):
    """Whether another living tree has the constant at this position beside the same memory."""
    if tag_of(structure.rules, tree) != TREE:
        return False
    shared = aliases_of(nearest_node(structure, tree, position)[0])
    return (<PyObject*>shared).ob_refcnt > 2  # the node's, and this function's
