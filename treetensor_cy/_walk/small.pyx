"""The commonest call, bound on the C stack: a few leaves, under nodes with the same keys.

On such a tree a `Call`, with its structure and lists, would cost more than the work. This binding
finds no fault with a call: whatever it does not recognise is left to `bind_call`.
"""

from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from cpython.object cimport Py_SIZE
from cpython.ref cimport Py_DECREF, Py_INCREF
from cpython.sequence cimport PySequence_Fast_ITEMS
from cpython.type cimport PyType_IsSubtype
from libc.string cimport memcpy

from treetensor_cy._walk.call cimport bind_call, holds_tree
from treetensor_cy._walk.flat cimport Argument, count_pending, settle, value_at
from treetensor_cy._walk.node cimport children_if_open, new_node
from treetensor_cy._walk.tags cimport ARRAY, COLUMN, DICT, TREE, Rules, known_tag, tag_of
from treetensor_cy._walk.targets cimport call_target

from treetensor_cy._walk import containers
from treetensor_cy._walk.structure import flatten


cdef extern from "Python.h":
    Py_ssize_t PyDict_GET_SIZE(PyObject*)


cdef Rules RULES = containers.TREE_RULES
cdef object Leading = containers.Leading
cdef bint is_enabled = True


def use_small_calls(bint enabled):
    """Off, the kernels get every call bound in full, as they do for a larger tree. For tests."""
    global is_enabled
    is_enabled = enabled


cdef inline PyObject* own(SmallCall* call, PyObject* obj) noexcept:
    Py_INCREF(<object>obj)
    call.owned[call.owned_count] = obj
    call.owned_count += 1
    return obj


cdef void release(SmallCall* call) noexcept:
    cdef int i
    for i in range(<int>call.flat.size):
        Py_DECREF(<object>call.results[i])
    for i in range(call.owned_count):
        Py_DECREF(<object>call.owned[i])


cdef inline PyObject* children_of(PyObject* node) noexcept:
    """NULL unless it is a dict or an open tree."""
    cdef int tag = known_tag(RULES, node)
    return children_if_open(node) if tag == TREE else node if tag == DICT else NULL


cdef inline bint add_leaf(SmallCall* call, PyObject* key, PyObject** values, int tag) noexcept:
    cdef size_t position = call.flat.size
    cdef bint is_constant
    cdef int k
    if position == MAX_SMALL_LEAVES:
        return False
    call.pending[position] = tag == call.flat.data_tag or call.flat.data_tag == ANY_LEAF
    if not call.pending[position]:
        is_constant = values[0] == <PyObject*>None or type(<object>values[0]) is str
        if call.flat.operands > 1 or not (is_constant or tag == COLUMN):
            return False
        call.has_constants |= is_constant
        call.has_columns |= not is_constant
    call.entries[position + call.nodes] = SmallEntry(own(call, key), NULL, 0)
    for k in range(call.flat.operands):
        call.leaves[k][position] = own(call, values[k])
    Py_INCREF(<object>values[0])
    call.results[position] = values[0]
    call.flat.size += 1
    return True


cdef bint add_node(SmallCall* call, PyObject* key, PyObject** nodes, family) except -1:
    cdef PyObject* dicts[MAX_SMALL_OPERANDS]
    cdef PyObject* values[MAX_SMALL_OPERANDS]
    cdef PyObject* cls = <PyObject*>nodes[0].ob_type
    cdef Py_ssize_t cursor = 0
    cdef int k, tag, own_tag = known_tag(RULES, nodes[0])
    if call.nodes == MAX_SMALL_NODES:
        return False
    for k in range(call.flat.operands):
        dicts[k] = children_of(nodes[k])
        if dicts[k] == NULL or PyDict_GET_SIZE(dicts[k]) != PyDict_GET_SIZE(dicts[0]):
            return False
        call.has_trees |= dicts[k] != nodes[k]
        own(call, dicts[k])
    cdef Py_ssize_t arity = PyDict_GET_SIZE(dicts[0])
    if call.flat.size + arity > MAX_SMALL_LEAVES:
        return False
    if cls != <PyObject*>family and not PyType_IsSubtype(<type>cls, <type>family):
        cls = <PyObject*>family
    call.entries[call.flat.size + call.nodes] = SmallEntry(own(call, key), own(call, cls), arity)
    call.nodes += 1
    for _ in range(arity):
        if not PyDict_Next(<object>dicts[0], &cursor, &key, &values[0]):
            return False
        if type(<object>key) is not str:
            return False
        for k in range(1, call.flat.operands):
            values[k] = PyDict_GetItemWithError(<object>dicts[k], <object>key)
            if values[k] == NULL:
                return False
        tag = known_tag(RULES, values[0])
        if tag < TREE:
            if not add_leaf(call, key, values, tag):
                return False
        # A dict in a tree may be one row's cell, and a tree in a dict may have such cells.
        elif tag != own_tag or not add_node(call, key, values, family):
            return False
    return True


cdef bint bind_small(
    SmallCall* call, target, tuple args, dict kwargs, int data_tag, family, bint is_join
) except -1:
    cdef FlatCall* flat = &call.flat
    cdef Argument* argument
    cdef PyObject* roots[MAX_SMALL_OPERANDS]
    cdef Py_ssize_t cursor = 0, named = 0 if kwargs is None else PyDict_GET_SIZE(<PyObject*>kwargs)
    cdef int k
    flat.size = flat.operands = call.nodes = call.owned_count = 0
    if len(args) + named > MAX_ARGUMENTS or not is_enabled:
        return False
    call.has_constants = call.has_columns = call.is_vouched_for = call.has_trees = False
    call.needs_preparing = False
    call.answer = NULL
    flat.target, flat.data_tag = <PyObject*>target, data_tag
    flat.positional, flat.count = len(args), len(args) + named
    flat.leaves, flat.results, flat.pending = call.leaves[0], call.results, call.pending
    for k in range(flat.count):
        argument = &flat.arguments[k]
        argument.name = NULL
        argument.leaves = NULL
        if k < flat.positional:
            argument.value = <PyObject*>args[k]
        else:
            PyDict_Next(kwargs, &cursor, &argument.name, &argument.value)
        argument.is_leading = type(<object>argument.value) is Leading
        if argument.is_leading:
            value = (<object>argument.value).value
            argument.value = own(call, <PyObject*>value)
        if known_tag(RULES, argument.value) in (TREE, DICT):
            if flat.operands == MAX_SMALL_OPERANDS:
                return False
            argument.leaves, roots[flat.operands] = call.leaves[flat.operands], argument.value
            flat.operands += 1
    if is_join:
        if flat.operands or not args or type(args[0]) not in (list, tuple):
            return False
        if Py_SIZE(args[0]) > MAX_SMALL_OPERANDS:
            return False
        flat.operands = Py_SIZE(args[0])
        memcpy(roots, PySequence_Fast_ITEMS(args[0]), flat.operands * sizeof(PyObject*))
    if flat.operands == 0 or not add_node(call, <PyObject*>None, roots, family):
        return False
    return count_pending(flat) > 0


cdef bint is_regular(SmallCall* call) except -1:
    """Whether all operands have data where the first has, and no other argument hides a tree."""
    cdef Argument* argument
    cdef size_t i
    cdef int k, tag
    for k in range(call.flat.count):
        argument = &call.flat.arguments[k]
        call.needs_preparing |= argument.is_leading
        if argument.leaves == NULL:
            tag = tag_of(RULES, <object>argument.value)
            call.needs_preparing |= tag == ARRAY
            if tag >= TREE and holds_tree(<object>argument.value):
                return False
        elif argument.leaves != call.flat.leaves:
            for i in range(call.flat.size):
                if known_tag(RULES, argument.leaves[i]) != call.flat.data_tag:
                    return False
    return True


cdef bint run_target(SmallCall* call, dict kwargs) except -1:
    """At the pending positions. Returns whether all its results are data."""
    cdef FlatCall* flat = &call.flat
    cdef PyObject* values[MAX_ARGUMENTS]
    cdef tuple keywords = tuple(kwargs) if flat.positional < flat.count else None
    cdef bint are_data = True
    cdef size_t i
    cdef int k
    for i in range(flat.size):
        if flat.pending[i]:
            for k in range(flat.count):
                values[k] = value_at(flat, k, i)
            result = call_target(<object>flat.target, values, flat.positional, keywords)
            are_data &= tag_of(RULES, result) == flat.data_tag
            settle(flat, i, result)
    return are_data


cdef void set_answer(SmallCall* call, answer) noexcept:
    call.answer = own(call, <PyObject*>answer)


cdef tuple path_in(SmallCall* call, size_t position):
    cdef PyObject* blanks[MAX_SMALL_LEAVES]
    cdef size_t i
    for i in range(call.flat.size):
        blanks[i] = <PyObject*>None
    return flatten(build_small(call, blanks))[1].path(position)


cdef Call bound_in_full(SmallCall* small, Binding binding):
    """With the results so far. It binds new nodes, since a user's function may change the old."""
    cdef Argument* argument
    cdef list args = [], trees = []
    cdef dict kwargs = {}
    cdef size_t i
    cdef int k
    for k in range(small.flat.count):
        argument = &small.flat.arguments[k]
        value = <object>argument.value
        if argument.leaves != NULL:
            trees.append(value)
            value = build_small(small, argument.leaves)
        value = Leading(value) if argument.is_leading else value
        if argument.name == NULL:
            args.append(value)
        else:
            kwargs[<object>argument.name] = value
    cdef Call call = bind_call(tuple(args), kwargs, binding, RULES)
    call.operands[0] = trees[0]  # an alias is linked to the constants of this one
    call.target = <object>small.flat.target
    call.has_columns, call.is_vouched_for = small.has_columns, small.is_vouched_for
    for i in range(small.flat.size):
        if not small.pending[i]:
            call.settle(i, <object>small.results[i])
    return call


cdef object build_node(SmallEntry** next_entry, PyObject*** next_leaf):
    cdef SmallEntry* node = next_entry[0]
    cdef SmallEntry* child
    cdef dict children = {}
    next_entry[0] += 1
    for _ in range(node.arity):
        child = next_entry[0]
        if child.cls != NULL:
            children[<object>child.key] = build_node(next_entry, next_leaf)
            continue
        children[<object>child.key] = <object>next_leaf[0][0]
        next_entry[0] += 1
        next_leaf[0] += 1
    return new_node(<object>node.cls, children)


cdef object build_small(SmallCall* call, PyObject** leaves):
    cdef SmallEntry* entry = call.entries
    return build_node(&entry, &leaves)
