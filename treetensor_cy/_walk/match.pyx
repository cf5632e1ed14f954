"""The lock-step half of the walk: read another object in the order of a known structure."""

cimport cython
from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from cpython.object cimport Py_SIZE, Py_TYPE, PyObject
from cpython.sequence cimport PySequence_Fast_GET_ITEM

from treetensor_cy._walk.tags cimport COLUMN, CONSTANT, DICT, OTHER, TREE, Rules, tag_of
from treetensor_cy._walk.lists cimport push, replace, roomy_list
from treetensor_cy._walk.node cimport open_node
from treetensor_cy._walk.structure cimport Entry, new_structure, take_apart

from treetensor_cy._walk import containers, errors


cdef Rules TREE_RULES = containers.TREE_RULES


@cython.final
@cython.freelist(4)
cdef class Matcher:
    cdef list match(self, obj):
        """The values of `obj` at each leaf position. Raises `Mismatch` with all differences."""
        return self.match_into(roomy_list(self.structure.num_leaves), obj)

    cdef list match_into(self, list out, obj):
        for _ in range(self.structure.num_leaves):
            push(out, <PyObject*>None)
        self.out = out
        self.missing = None
        self.match_node(0, obj)
        if self.missing is not None:
            raise errors.Mismatch(self.missing, self.extra, self.clashes)
        return self.out

    cdef int match_node(self, Py_ssize_t at, obj) except -1:
        cdef Entry* entries = self.structure.entries.data()
        cdef Entry* entry = entries + at
        if entry.tag == CONSTANT:
            self.saw_others |= Py_TYPE(obj) != self.structure.rules.tensor_type
            self.out[entry.first] = obj
            return 0
        cdef int tag = tag_of(self.structure.rules, obj)
        if tag < TREE or (self.is_leaf is not None and self.is_leaf(obj)):
            return self.spread(at, obj)

        cdef bint lenient = self.structure.rules.for_tensors
        cdef bint same_type = <PyObject*>Py_TYPE(obj) == entry.cls
        cdef bint mapping = tag == TREE or tag == DICT
        if tag == OTHER:
            container = self.structure.rules.container_of(obj)
            context = []
            children = take_apart(container, obj, context)
            mapping = container.is_mapping
            if container.has_context:
                if not same_type or context[0] != <object>entry.context:
                    return self.clash(at, obj)
            elif entry.tag == OTHER and not same_type and not mapping:
                lenient = lenient and containers.have_same_fields(type(obj), <object>entry.cls)
        else:
            children = open_node(obj) if tag == TREE else obj
            self.saw_trees |= tag == TREE
        if not (same_type or lenient or (mapping and entry.mapping)):
            return self.clash(at, obj)

        if entry.keyed and isinstance(children, dict):
            return self.match_keyed(at, children)
        if entry.keyed or isinstance(children, dict) or len(children) != entry.arity:
            return self.clash(at, obj) if is_node(self.structure, obj) else self.spread(at, obj)
        cdef Py_ssize_t child = at + 1, i
        for i in range(entry.arity):
            if i >= Py_SIZE(children):
                return self.clash(at, obj)
            value = <object>PySequence_Fast_GET_ITEM(children, i)
            self.match_node(child, value)
            child = entries[child].end
        return 0

    cdef int match_keyed(self, Py_ssize_t at, dict children) except -1:
        cdef Entry* entries = self.structure.entries.data()
        cdef Py_ssize_t child = at + 1, cursor = 0
        cdef PyObject* key = NULL
        cdef PyObject* found = NULL
        cdef bint complete = len(children) == entries[at].arity
        while child < entries[at].end:
            if not PyDict_Next(children, &cursor, &key, &found) or key != entries[child].key:
                found = PyDict_GetItemWithError(children, <object>entries[child].key)
            if found == NULL:
                complete = False
            elif entries[child].tag == CONSTANT:
                self.saw_others |= found.ob_type != self.structure.rules.tensor_type
                replace(self.out, entries[child].first, found)
            else:
                value = <object>found
                self.match_node(child, value)
            child = entries[child].end
        return 0 if complete else self.report_keys(at, children)

    cdef int spread(self, Py_ssize_t at, obj) except -1:
        """Apply a leaf to the whole subtree that it faces, but not to its constants."""
        cdef Py_ssize_t position
        if not self.broadcast:
            return self.clash(at, obj)
        self.saw_others = True
        for position in range(self.structure.entries[at].first, self.structure.leaves_end(at)):
            self.out[position] = obj
            if self.keep is not None:
                own = self.keep[position]
                if is_label(own):
                    self.out[position] = own
        return 0

    cdef void start_report(self) except *:
        if self.missing is None:
            self.missing, self.extra, self.clashes = [], [], []

    cdef int report_keys(self, Py_ssize_t at, dict children) except -1:
        cdef Structure unexpected
        self.start_report()
        prefix = self.structure.entry_path(at)
        expected = dict(self.structure.children_at(at))
        for key, child in expected.items():
            if key not in children:
                self.structure.collect_paths(child, prefix + (key,), self.missing, True)
        for key, value in list(children.items()):
            if key not in expected:
                if self.structure.rules.for_tensors and not isinstance(key, str):
                    raise errors.bad_key(key, prefix)
                unexpected = new_structure()
                unexpected.read(value, self.structure.rules, None)
                unexpected.collect_paths(0, prefix + (key,), self.extra, True)
        return 0

    cdef int clash(self, Py_ssize_t at, obj) except -1:
        cdef Entry* entry = &self.structure.entries[at]
        self.start_report()
        size = f" of {len(obj)}" if isinstance(obj, (list, tuple)) else ""
        self.clashes.append(
            f"{errors.format_path(self.structure.entry_path(at))} should be a node "
            f"({(<object>entry.cls).__name__} of {entry.arity}) but is {type(obj).__name__}{size}"
        )
        return 0


cdef Matcher new_matcher(Structure structure, bint broadcast):
    structure.check_filled()
    cdef Matcher matcher = Matcher.__new__(Matcher)
    matcher.structure = structure
    matcher.broadcast = broadcast
    return matcher


cdef bint is_label(leaf) except -1:
    """Whether it is a constant or a Column. A size is not: factories work on it."""
    return tag_of(TREE_RULES, leaf) in (CONSTANT, COLUMN) and not isinstance(leaf, tuple)


cdef bint is_node(Structure structure, obj) except -1:
    """Whether a walk under the structure's rules would descend into `obj`."""
    if tag_of(structure.rules, obj) < TREE:
        return False
    cdef Structure inner = new_structure()
    rules = TREE_RULES if structure.rules.for_tensors else structure.rules
    inner.read(obj, rules, None)
    return inner.entries[0].tag != CONSTANT
