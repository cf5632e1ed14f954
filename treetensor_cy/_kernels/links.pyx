"""Keeps plain values, such as strings, true to tensors that other trees share.

A plain value has no view. So a row's node owns a `CellView` for each value that it read from a
Column, through which later writes reach it. And each node with a constant beside shared memory owns
an `Alias`, so that a write that would leave its constant behind can be refused.
"""

cimport cython
from cython.operator cimport dereference, preincrement
from libcpp.utility cimport pair

from treetensor_cy._kernels.descriptor cimport Leaf
from treetensor_cy._kernels.leaf cimport find_extent, is_plain_type, locate, storage_of
from treetensor_cy._walk.node cimport links_of, open_node
from treetensor_cy._walk.structure cimport Entry
from treetensor_cy._walk.tags cimport CONSTANT, TREE, tag_of

from torch import strided
from torch._C import _has_storage as has_storage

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
    cdef list views = None
    cdef Py_ssize_t position
    for position in labels:
        if type(leaves[position]) is CellView:
            view = leaves[position]
            view.place, leaves[position] = position, view.value
            views = views or []
            views.append(view)
    tree = structure.build(leaves, family)
    for view in views or ():
        node, view.place = nearest_node(structure, tree, view.place)
        view.children = open_node(node)
        links_of(node).append(view)
    return tree


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Alias:
    """One of a ring of living nodes, with the extent of one of the leaves that its tree shows."""

    cdef PyObject* before
    cdef PyObject* after
    cdef size_t start, stop
    cdef public tuple pins  # see `_leaves/pins.py`; None for most
    cdef object __weakref__

    def __cinit__(self):
        self.before = self.after = <PyObject*>self
        self.stop = <size_t>-1

    def __dealloc__(self):
        (<Alias>self.before).after, (<Alias>self.after).before = self.after, self.before

    cdef int cover(self, data) except -1:
        """Until then, and for a leaf that cannot be located, it covers all memory."""
        cdef Leaf leaf
        if locate(data, &leaf) and leaf.numel:
            find_extent(&leaf, &self.start, &self.stop)
        elif storage_of(data) == NULL and is_plain_type(data) and data.is_cpu:  # an older torch
            if data.layout is strided and data.is_contiguous() and has_storage(data):
                self.start, self.stop = data.data_ptr(), data.data_ptr() + data.nbytes
        return 0

    def overlaps(self, list memory):
        cdef Alias part
        for data in memory:
            part = Alias.__new__(Alias)
            part.cover(data)
            if part.start < self.stop and self.start < part.stop:
                return True
        return False

    def others(self):
        cdef list found = []
        cdef Alias other = <Alias>self.after
        while other is not self:
            found.append(other)
            other = <Alias>other.after
        return found


cdef Alias alias_of(node):
    for link in links_of(node):
        if type(link) is Alias:
            return link
    links_of(node).append(Alias.__new__(Alias))
    return alias_of(node)


cpdef link_aliases(Structure structure, positions, source, result, shared_leaf):
    """For a result with constants at these positions, and a leaf over its source's memory."""
    cdef CellView view
    cdef Alias old, new
    if tag_of(structure.rules, source) != TREE:
        return
    for position in positions:
        node, place = nearest_node(structure, source, position)
        other = nearest_node(structure, result, position)[0]
        old, new = alias_of(node), alias_of(other)
        if new.after == <PyObject*>new:
            new.cover(shared_leaf)
            new.before, new.after = <PyObject*>old, old.after
            (<Alias>old.after).before = <PyObject*>new
            old.after = <PyObject*>new
            new.pins = old.pins
            for pins in old.pins or ():
                pins[new] = pins[old]
        for link in links_of(node):
            if type(link) is CellView and (<CellView>link).place == place:
                view = link
                view = new_cell_view(view.viewers, dereference(view.entry).first, view.value)
                view.place, view.children = place, open_node(other)
                links_of(other).append(view)


def alias_at(Structure structure not None, Py_ssize_t position, tree):
    """That of the node which holds this leaf; None for a plain dict."""
    if tag_of(structure.rules, tree) != TREE:
        return None
    return alias_of(nearest_node(structure, tree, position)[0])
