"""The one walk: a nested object becomes a `Structure` and a list of leaves, and back."""

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.list cimport PyList_AsTuple
from cpython.object cimport Py_SIZE, Py_TYPE
from cpython.sequence cimport PySequence_Fast_GET_ITEM
from cpython.type cimport PyType_IsSubtype

from treetensor_cy._walk.tags cimport (
    ARRAY,
    COLUMN,
    CONSTANT,
    DICT,
    LIST,
    OTHER,
    TENSOR,
    TREE,
    TUPLE,
    known_tag,
    tag_of,
)
from treetensor_cy._walk.lists cimport empty, push, roomy_list
from treetensor_cy._walk.node cimport new_node, open_node

from collections import OrderedDict

from treetensor_cy._walk import containers, errors
from treetensor_cy._walk.node import Node


cdef extern from "Python.h":
    Py_ssize_t PyDict_GET_SIZE(object)


cdef object node_type = Node
cdef int MAX_DEPTH = errors.MAX_DEPTH
cdef Rules TREE_RULES = containers.TREE_RULES

# Most structures live for one call, so each hands its memory on to the next.
cdef vector[Entry] spare_entries
cdef size_t MAX_SPARE_ENTRIES = 512
cdef list spare_owned = None
cdef Py_ssize_t likely_leaves = 24  # programs read one kind of tree again and again


cdef object take_apart(container, obj, list context_out):
    children, context = container.take(obj)
    if type(children) not in (dict, list, tuple):
        raise TypeError(f"the children of {type(obj).__name__} must be a dict, list or tuple")
    context_out.append(context)
    return children


cdef inline Py_ssize_t size_of(children) noexcept:
    """Of a dict, a list or a tuple."""
    return PyDict_GET_SIZE(children) if isinstance(children, dict) else Py_SIZE(children)


cdef inline bint is_list(Rules rules, obj, int tag) except -1:
    return tag == LIST or (tag == OTHER and rules.container_of(obj).is_list)


cdef bint holds_tensor(Rules rules, obj, int depth, bint or_array=True) except -1:
    """Or a Column, a tree or a registered node: anything but plain values."""
    cdef int tag = tag_of(rules, obj)
    if tag <= TREE:
        return tag > ARRAY or (tag == ARRAY and or_array)
    if depth >= MAX_DEPTH:
        raise errors.too_deep()
    if tag == OTHER:
        container = rules.container_of(obj)
        if container.is_always_node and container is not containers.NAMEDTUPLE:
            return True
        obj = take_apart(container, obj, [])
    for child in obj.values() if isinstance(obj, dict) else obj:
        if type(child) is not int and holds_tensor(rules, child, depth + 1, or_array):
            return True
    return False


cdef bint is_dict_cell(Rules rules, tree, value) except -1:
    """For a value in a tree. Its mappings were converted, so a plain dict came from a Column."""
    return type(value) is dict and not holds_tensor(rules, value, 0, type(tree)._walks_to_arrays)


cdef bint is_cell(Rules rules, cls, leaf) except -1:
    """For a leaf below a tree node. A batch's data was converted, so this came from a Column."""
    cdef int tag = tag_of(rules, leaf)
    if tag == TENSOR or tag == COLUMN or (tag == CONSTANT and not isinstance(leaf, tuple)):
        return False
    return not (tag == ARRAY and cls._walks_to_arrays) and cls._is_cell(leaf)


cdef inline bint stays_whole(Rules rules, node, key, child) except -1:
    """For a tree node's child: whether it is one row's cell, even if it is a container."""
    if not rules.lists_need_data or tag_of(rules, child) <= TREE:
        return False
    cls = type(node)
    if cls._is_declared and cls._declares_column(key):
        return True
    return is_dict_cell(rules, node, child)


@cython.freelist(8)
cdef class Structure:
    """The shape of a nested object, without its leaves."""

    def __dealloc__(self):
        global spare_owned
        cdef bint is_own = self.owned is not None and (<PyObject*>self.owned).ob_refcnt == 1
        if is_own and self.entries.size() <= MAX_SPARE_ENTRIES:
            empty(self.owned)
            spare_owned = self.owned
        if spare_entries.capacity() < self.entries.capacity() <= MAX_SPARE_ENTRIES:
            self.entries.clear()
            self.entries.swap(spare_entries)

    cdef list read(self, obj, Rules rules, is_leaf):
        global likely_leaves
        cdef list leaves = self.read_into(roomy_list(likely_leaves), obj, rules, is_leaf)
        likely_leaves = min(max(len(leaves), 24), 256)
        return leaves

    @cython.final
    cdef list read_into(self, list leaves, obj, Rules rules, is_leaf):
        global spare_owned
        self.rules = rules
        rules.refresh()
        if self.owned is None:
            self.owned, spare_owned = roomy_list(32) if spare_owned is None else spare_owned, None
            self.entries.swap(spare_entries)
        self.read_node(obj, NULL, leaves, is_leaf, 0)
        self.num_leaves = len(leaves)
        return leaves

    @cython.final
    cdef void clear(self) noexcept:
        """To be read into again."""
        self.entries.clear()
        self.runs_user_code = self.has_lists = self.has_trees = False
        empty(self.owned)

    @cython.final
    cdef int read_node(self, obj, PyObject* key, list leaves, is_leaf, int depth) except -1:
        """Append `obj`. Returns whether it holds data rather than only plain values."""
        cdef int tag = tag_of(self.rules, obj)
        cdef Py_ssize_t at = self.entries.size(), first = len(leaves), size, i = 0
        cdef Entry* node = add_entry(self, key, first)
        if is_leaf is not None and is_leaf(obj):
            tag = ARRAY
        if tag < TREE:
            leaves.append(obj)
            return tag >= ARRAY
        if depth >= MAX_DEPTH:
            raise errors.too_deep()
        if self.rules.lists_need_data and is_list(self.rules, obj, tag):
            if not holds_tensor(self.rules, obj, depth):
                leaves.append(obj)
                return False
            self.has_lists = True

        node.tag = tag
        node.cls = <PyObject*>Py_TYPE(obj)
        if tag == TREE or tag == OTHER:  # the others are built in
            push(self.owned, node.cls)
        node.mapping = tag == TREE or tag == DICT
        cdef bint holds_data = node.mapping
        if tag == OTHER:
            container = self.rules.container_of(obj)
            self.owned.append(container)
            children = take_apart(container, obj, self.owned)
            node.container = <PyObject*>container
            node.context = <PyObject*>self.owned[len(self.owned) - 1]
            node.mapping = container.is_mapping
            holds_data = node.mapping or container.is_always_node
            if not node.mapping and container is not containers.NAMEDTUPLE:
                self.runs_user_code = True
        else:
            children = open_node(obj) if tag == TREE else obj
            self.has_trees |= tag == TREE
        node.keyed = isinstance(children, dict)
        node.arity = size = size_of(children)
        # Until the subtree is complete, `entry_path` must see it as reaching to the end.
        node.end = -1

        if node.keyed:
            i = read_keyed(self, at, obj, children, leaves, is_leaf, depth, &holds_data)
        else:
            while i < size and i < Py_SIZE(children):
                value = <object>PySequence_Fast_GET_ITEM(children, i)
                holds_data |= self.read_node(value, NULL, leaves, is_leaf, depth + 1)
                i += 1
        if i != size or size_of(children) != size:
            where = errors.format_path(self.entry_path(at))
            raise RuntimeError(f"the container at {where} changed size during the walk")

        if holds_data or not self.rules.lists_need_data:
            self.entries[at].end = self.entries.size()
            return holds_data
        self.entries.resize(at)
        add_entry(self, key, first)
        del leaves[first:]
        leaves.append(obj)
        return False

    cdef int check_filled(self) except -1:
        if self.entries.empty():
            raise ValueError("this structure was not made from a tree")
        return 0

    cdef Py_ssize_t leaves_end(self, Py_ssize_t at) noexcept:
        cdef size_t end = self.entries[at].end
        return self.num_leaves if end == self.entries.size() else self.entries[end].first

    cdef list children_at(self, Py_ssize_t at):
        """The `(key or index, entry)` of each child."""
        self.check_filled()
        cdef list found = []
        cdef Py_ssize_t child = at + 1, i
        for i in range(self.entries[at].arity):
            if child < 0 or child >= <Py_ssize_t>self.entries.size():
                break
            found.append((<object>self.entries[child].key if self.entries[at].keyed else i, child))
            child = self.entries[child].end
        return found

    cdef tuple entry_path(self, Py_ssize_t target):
        cdef Py_ssize_t at = 0
        path = []
        while at != target:
            key, at = [pair for pair in self.children_at(at) if pair[1] <= target].pop()
            path.append(key)
        return tuple(path)

    cpdef tuple path(self, Py_ssize_t position):
        """The keys and indices that lead to one leaf."""
        cdef size_t at
        for at in range(self.entries.size()):
            if self.entries[at].tag == CONSTANT and self.entries[at].first == position:
                return self.entry_path(at)
        raise IndexError(f"no leaf {position}")

    cdef int collect_paths(
        self, Py_ssize_t at, tuple prefix, list out, bint with_empty
    ) except -1:
        if self.entries[at].tag == CONSTANT or (with_empty and self.entries[at].arity == 0):
            out.append(prefix)
            return 0
        for key, child in self.children_at(at):
            self.collect_paths(child, prefix + (key,), out, with_empty)
        return 0

    def paths(self, bint with_empty_nodes=False):
        cdef list out = []
        self.check_filled()
        self.collect_paths(0, (), out, with_empty_nodes)
        return out

    cpdef object build(self, list leaves, family=None):
        """Put `leaves` into new containers.

        Mappings become `family`, a tree class or `dict`, unless their type is a subclass of
        that tree class. With no family every node gets its original type.
        """
        self.check_filled()
        if len(leaves) != self.num_leaves:
            raise ValueError(f"expected {self.num_leaves} leaves, got {len(leaves)}")
        if not (family is None or family is dict or is_subtype(family, node_type)):
            raise TypeError(f"{family} is not a tree class")
        return self.build_node(0, leaves, family)

    @cython.final
    cdef object build_children(self, Py_ssize_t at, list leaves, family):
        cdef Entry* entries = self.entries.data()
        cdef Py_ssize_t child = at + 1
        keyed = None
        cdef list ordered = None
        if entries[at].keyed:
            keyed = OrderedDict() if self.rules.ordered_dicts and entries[at].tag == DICT else {}
        else:
            ordered = []
        while child < entries[at].end:
            if entries[child].tag == CONSTANT:
                value = leaves[entries[child].first]
            else:
                value = self.build_node(child, leaves, family)
            if type(keyed) is dict:
                (<dict>keyed)[<object>entries[child].key] = value
            elif keyed is not None:
                keyed[<object>entries[child].key] = value
            else:
                ordered.append(value)
            child = entries[child].end
        if entries[at].keyed:
            return keyed
        return ordered

    @cython.final
    cdef object node_type(self, Py_ssize_t at, family):
        cls = <object>self.entries[at].cls
        if cls is family or family is None:
            return cls
        return cls if self.entries[at].tag == TREE and issubclass(cls, family) else family

    @cython.final
    cdef object build_node(self, Py_ssize_t at, list leaves, family):
        cdef Entry* entry = &self.entries[at]
        if entry.tag == CONSTANT:
            return leaves[entry.first]
        children = self.build_children(at, leaves, family)
        if entry.mapping and family is dict:
            return children
        if entry.tag == TREE or (entry.mapping and family is not None):
            return new_node(self.node_type(at, family), children)
        if entry.tag == DICT or entry.tag == LIST:
            return children
        if entry.tag == TUPLE:
            return PyList_AsTuple(children)
        container = <object>entry.container
        return container.rebuild(<object>entry.cls, children, <object>entry.context)

    cpdef set cells(self, list leaves):
        """The positions at which a tree holds one row's value, which is never converted."""
        cdef set found = set()
        cdef size_t at = 0
        cdef Py_ssize_t position
        while self.has_trees and at < self.entries.size():
            if self.entries[at].tag != TREE:
                at += 1
                continue
            for position in range(self.entries[at].first, self.leaves_end(at)):
                if is_cell(self.rules, <object>self.entries[at].cls, leaves[position]):
                    found.add(position)
            at = self.entries[at].end
        return found

    cdef set declared_cells(self, list leaves):
        """The positions at which a Schema's Column holds one row's value."""
        cdef set found = set()
        cdef size_t at
        cdef Entry* entry
        for at in range(self.entries.size()):
            if self.entries[at].tag != TREE or not (<object>self.entries[at].cls)._is_declared:
                continue
            for key, child in self.children_at(at):
                entry = &self.entries[child]
                if entry.tag == CONSTANT and tag_of(self.rules, leaves[entry.first]) != COLUMN:
                    if (<object>self.entries[at].cls)._declares_column(key):
                        found.add(entry.first)
        return found

    cdef object tree_above(self, obj, Py_ssize_t position):
        """The first tree node on the way to a leaf in `obj`, which matches this; or None."""
        cdef Py_ssize_t at = 0, index
        cdef int tag = tag_of(self.rules, obj)
        while tag > TREE and self.entries[at].tag != CONSTANT:
            at, index = at + 1, 0
            while self.leaves_end(at) <= position:
                at, index = self.entries[at].end, index + 1
            if tag == OTHER:
                obj = take_apart(self.rules.container_of(obj), obj, [])
            if isinstance(obj, dict) and self.entries[at].key != NULL:
                obj = obj.get(<object>self.entries[at].key)
            else:  # or a list of numbers, which was spread over the subtree
                obj = obj[index] if not isinstance(obj, dict) and index < len(obj) else None
            tag = tag_of(self.rules, obj)
        return obj if tag == TREE else None

    cdef bint same_as(self, Structure other) except -1:
        """Equal node types, keys, order and contexts."""
        cdef size_t at
        cdef Entry* mine
        cdef Entry* theirs
        if self is other:
            return True
        if self.entries.size() != other.entries.size():
            return False
        for at in range(self.entries.size()):
            mine, theirs = &self.entries[at], &other.entries[at]
            if mine.cls != theirs.cls or mine.end != theirs.end:
                return False
            if not (equal(mine.key, theirs.key) and equal(mine.context, theirs.context)):
                return False
        return True

    def fold(self, on_leaf, on_node):
        """Reduce bottom-up: `on_leaf(position)` and `on_node(cls, children, context)`."""
        self.check_filled()
        return fold_node(self, 0, on_leaf, on_node)


cdef inline Py_ssize_t read_keyed(
    Structure into, Py_ssize_t at, obj, children, list leaves, is_leaf, int depth, bint* holds_data
) except -1:
    """The hot loop of `read_node`. Returns how many children it read."""
    cdef PyObject* rules = <PyObject*>into.rules  # borrowed, which saves counting references
    cdef PyObject* owned = <PyObject*>into.owned
    cdef PyObject* key
    cdef PyObject* child
    cdef Py_ssize_t size = into.entries[at].arity, i = 0, cursor = 0
    cdef bint is_tree = into.entries[at].tag == TREE, needs_names = (<Rules>rules).for_tensors
    cdef int tag
    while i < size and PyDict_Next(children, &cursor, &key, &child):
        i += 1
        push(<list>owned, key)
        if needs_names and not isinstance(<object>key, str):
            raise errors.bad_key(<object>key, into.entry_path(at))
        tag = known_tag(<Rules>rules, child)
        if tag < TREE and is_leaf is None:
            holds_data[0] |= tag >= ARRAY
        elif not (is_tree and stays_whole(<Rules>rules, obj, <object>key, <object>child)):
            value = <object>child
            holds_data[0] |= into.read_node(value, key, leaves, is_leaf, depth + 1)
            continue
        add_entry(into, key, Py_SIZE(leaves))
        push(leaves, child)
    return i


cdef object fold_node(Structure structure, Py_ssize_t at, on_leaf, on_node):
    cdef Entry entry = structure.entries[at]
    if entry.tag == CONSTANT:
        return on_leaf(entry.first)
    folded = {
        key: fold_node(structure, child, on_leaf, on_node)
        for key, child in structure.children_at(at)
    }
    context = <object>entry.context if entry.context != NULL else None
    return on_node(<object>entry.cls, folded if entry.keyed else list(folded.values()), context)


cdef inline bint is_subtype(cls, base) noexcept:
    return isinstance(cls, type) and PyType_IsSubtype(<type>cls, <type>base)


cdef inline bint equal(PyObject* left, PyObject* right) except -1:
    return left == right or (left != NULL and right != NULL and <object>left == <object>right)


cdef class StandIn:
    is_tensor_stand_in = True


cdef class Packed(Deferred):
    cdef list peek(self):
        raise NotImplementedError

    cdef bint has_key(self, name) except -1:
        cdef Entry* entries = self.structure.entries.data()
        cdef Py_ssize_t child = 1
        cdef Py_hash_t wanted = hash(name)
        while child < entries[0].end:
            if hash(<object>entries[child].key) == wanted and <object>entries[child].key == name:
                return True
            child = entries[child].end
        return False


cdef Structure new_structure():
    return Structure.__new__(Structure)


def flatten(obj, Rules rules not None=containers.TREE_RULES):
    """Returns `(leaves, structure)`."""
    cdef Structure structure = new_structure()
    return structure.read(obj, rules, None), structure


cdef bint add_plain_leaves(node, list leaves, int depth) except -1:
    """For tree nodes over leaves of types that were met lately, which need no `Structure`."""
    cdef Py_ssize_t cursor = 0
    cdef PyObject* child
    cdef dict children = open_node(node)
    cdef int tag
    while PyDict_Next(children, &cursor, NULL, &child):
        tag = known_tag(TREE_RULES, child)
        if tag < TREE:
            push(leaves, child)
        elif tag > TREE or depth + 1 >= MAX_DEPTH:
            return False
        else:
            value = <object>child
            if not add_plain_leaves(value, leaves, depth + 1):
                return False
    return True


@cython.binding(False)
@cython.always_allow_keywords(False)
def leaves_of(obj):
    cdef list leaves = roomy_list(16)
    TREE_RULES.refresh()
    if known_tag(TREE_RULES, <PyObject*>obj) == TREE and add_plain_leaves(obj, leaves, 0):
        return leaves
    return new_structure().read(obj, TREE_RULES, None)


def convert(obj, family, function, ready):
    """New nodes over `function(leaf)`. A row's cells, and leaves of the type `ready`, stay."""
    cdef Structure structure = new_structure()
    cdef list leaves = structure.read(obj, TREE_RULES, None)
    cdef set cells = structure.cells(leaves) if family._holds_data else None
    cdef Py_ssize_t position = 0
    try:
        for position in range(len(leaves)):
            if type(leaves[position]) is not ready and not (cells and position in cells):
                leaves[position] = function(leaves[position])
    except Exception as error:
        errors.add_path(error, structure.path(position))
        raise
    return structure.build(leaves, family)
