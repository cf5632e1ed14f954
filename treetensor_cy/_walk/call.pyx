"""Recursive apply: one call whose arguments hold trees becomes one call per leaf."""

cimport cython
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport Py_SIZE, PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from cpython.tuple cimport PyTuple_GET_ITEM

from treetensor_cy._walk.flat cimport MAX_ARGUMENTS, Argument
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
    Rules,
    tag_of,
)
from treetensor_cy._walk.lists cimport empty, is_only_mine, pop, push, replace, roomy_list
from treetensor_cy._walk.match cimport Matcher, is_label, is_node
from treetensor_cy._walk.node cimport pack_of
from treetensor_cy._walk.structure cimport Packed, StandIn, is_cell, is_dict_cell, new_structure
from treetensor_cy._walk.targets cimport call_target, in_tuple_like

from treetensor_cy._walk import containers, errors
from treetensor_cy._walk.containers import is_tuple_of_parts


cdef Rules TREE_RULES = containers.TREE_RULES
cdef object Leading = containers.Leading, PerOutput = containers.PerOutput

# Making a call's objects would take longer than the work on a small tree, so they are used again.
cdef Call spare_call = None
cdef size_t MAX_RECYCLED_LEAVES = 256
cdef size_t full_bindings = 0


cdef inline bint is_mapping(obj, int tag) except -1:
    if tag == OTHER:
        return TREE_RULES.container_of(obj).is_mapping
    return tag == TREE or tag == DICT


cdef inline bint is_argument_list(obj, int tag) except -1:
    return tag == LIST or tag == TUPLE or (tag == OTHER and isinstance(obj, (list, tuple)))


cdef bint holds_tree(obj) except -1:
    cdef int tag = tag_of(TREE_RULES, obj)
    if tag < TREE:
        return False
    if is_argument_list(obj, tag):
        for item in obj:
            if is_mapping(item, tag_of(TREE_RULES, item)):
                return True
    return is_mapping(obj, tag)


def is_tree(obj):
    """Whether `obj` is a tree or any other mapping."""
    return is_mapping(obj, tag_of(TREE_RULES, obj))


def has_tree(tuple args not None, dict kwargs not None):
    for value in args:
        if holds_tree(value):
            return True
    for value in kwargs.values():
        if holds_tree(value):
            return True
    return False


cdef inline bint takes_cells(leaf) except -1:
    """Whether whatever faces this leaf is one value, even a mapping."""
    return type(leaf) is dict or tag_of(TREE_RULES, leaf) == COLUMN


cdef inline Packed peek_at(obj):
    return <Packed>pack_of(obj) if tag_of(TREE_RULES, obj) == TREE else None


cdef inline object call_with(target, list values, tuple keywords):
    cdef size_t positional = len(values) - (0 if keywords is None else len(keywords))
    return call_target(target, PySequence_Fast_ITEMS(values), positional, keywords)


cdef class Planned:
    cdef int commit(self) except -1:
        raise NotImplementedError


@cython.final
@cython.freelist(4)
cdef class Call:
    """The arguments of one call, with their trees aligned leaf by leaf."""

    is_traced = False

    cdef int align(self, lead, Rules rules) except -1:
        cdef int data_tag = self.binding.data_tag
        cdef Packed pack = peek_at(lead) if self.binding.peek else None
        cdef list first, other
        cdef set cells = None
        if pack is None:
            if self.structure is None or self.was_spread:
                self.structure = new_structure()
            first = self.structure.read_into(self.new_list(), lead, rules, None)
        else:
            self.structure, first = pack.structure, pack.peek()
            self.peeked.push_back(0)
        if self.was_spread:
            self.leaves = []
        self.matcher.saw_trees |= self.structure.has_trees
        push(self.leaves, <PyObject*>first)
        self.pending.assign(len(first), 1)
        self.unusual.assign(len(first), 0)
        cdef bint any_unusual = False
        cdef Py_ssize_t i, k
        for i in range(len(first)):
            if tag_of(TREE_RULES, first[i]) != data_tag:
                self.unusual[i] = any_unusual = True

        for k in range(1, len(self.operands)):
            other = self.read_operand(k, self.binding.peek)
            push(self.leaves, <PyObject*>other)
            if not self.matcher.saw_others and data_tag == TENSOR:
                continue
            for i in range(len(first)):
                if tag_of(TREE_RULES, other[i]) == data_tag:
                    continue
                self.unusual[i] = any_unusual = True
                if tag_of(TREE_RULES, other[i]) < TREE or takes_cells(first[i]):
                    continue
                if self.matcher.saw_trees and tag_of(TREE_RULES, first[i]) != data_tag:
                    tree = self.structure.tree_above(self.operands[k], i)
                    if tree is not None and is_dict_cell(TREE_RULES, tree, other[i]):
                        continue
                if cells is None:
                    cells = self.structure.declared_cells(first)
                if (cells and i in cells) or not is_node(self.structure, other[i]):
                    continue
                may_spread = not self.binding.strict and self.places[k].item < 0
                if not may_spread and not is_tuple_of_parts(first[i], other[i]):
                    clash = f"{errors.format_path(self.structure.path(i))} should be a leaf"
                    raise errors.differs(errors.Mismatch([], [], [clash]), k, True)
                self.open()
                self.was_spread, self.binding.peek = True, False
                return self.align(self.spread_lead(self.leaves[k], cells), rules)
        for leaf in first:
            push(self.results, <PyObject*>leaf)
        return self.sort_unusual() if any_unusual else 0

    cdef list new_list(self):
        return pop(self.spare_lists) if self.spare_lists else roomy_list(16)

    cdef int keep_list(self, PyObject* items) except -1:
        """Empties it for `new_list`, unless someone besides the caller has it."""
        if items.ob_refcnt == 1 and type(<object>items) is list and len(self.spare_lists) < 64:
            empty(<list>items)
            push(self.spare_lists, items)
        return 0

    cdef int sort_unusual(self) except -1:
        """Labels are set aside. Any other position is left for the conversion rule."""
        cdef Py_ssize_t i
        cdef bint any_column
        for i in range(<Py_ssize_t>self.unusual.size()):
            if not self.unusual[i]:
                continue
            any_column = False
            for leaves in self.leaves:
                value = (<list>leaves)[i]
                if not is_label(value):
                    self.irregular = self.irregular or self.new_list()
                    (<list>self.irregular).append(i)
                    break
                any_column |= tag_of(TREE_RULES, value) == COLUMN
            else:
                self.labels = self.labels or self.new_list()
                (<list>self.labels).append(i)
                self.pending[i] = 0
                self.has_columns |= any_column
        return 0

    cdef list read_operand(self, Py_ssize_t k, bint peek):
        cdef Matcher reader = self.matcher
        cdef bint in_list = self.places[k].item >= 0
        operand = self.operands[k]
        cdef Packed pack = peek_at(operand) if peek else None
        reader.saw_others = pack is not None
        if pack is not None:
            reader.saw_trees = True
            self.peeked.push_back(k)
            if pack.structure.same_as(self.structure):
                return pack.peek()
            operand = pack.structure.build(pack.peek(), dict)
        reader.broadcast = not (in_list or self.binding.strict)
        reader.structure, reader.keep = self.structure, self.leaves[0]
        try:
            return reader.match_into(self.new_list(), operand)
        except errors.Mismatch as mismatch:
            raise errors.differs(mismatch, self.places[k].item if in_list else k, in_list) from None

    cdef object spread_lead(self, list other_leaves, set cells):
        """The first operand, with each leaf that faces a subtree spread over it."""
        cdef Structure inner
        cdef list leaves = list(self.leaves[0])
        for i, other in enumerate(other_leaves):
            if i not in cells and not takes_cells(leaves[i]) and is_node(self.structure, other):
                inner = new_structure()
                values = inner.read(other, TREE_RULES, None)
                if is_tuple_of_parts(leaves[i], other):
                    leaves[i] = containers.Fields(leaves[i])
                    continue
                spread = [value if is_label(value) else leaves[i] for value in values]
                leaves[i] = inner.build(spread, dict)
                if not is_node(self.structure, leaves[i]):
                    where = errors.format_path(self.structure.path(i))
                    raise KeyError(f"{where} is a node in one operand and a constant in another")
        # Only the root's class matters to the result; foreign mappings may not be constructible.
        family = type(self.operands[0]) if tag_of(TREE_RULES, self.operands[0]) == TREE else dict
        return self.structure.build(leaves, family)

    cpdef open(self):
        """Replace the stand-ins for packed leaves by the real tensors."""
        cdef Py_ssize_t i, k
        if self.peeked.empty():
            return
        for k in self.peeked:
            self.leaves[k] = self.read_operand(k, False)
        self.peeked.clear()
        self.known_rows = None
        for i in range(len(self.results)):
            if self.pending[i]:
                self.results[i] = self.leaves[0][i]

    cpdef open_pending(self):
        """Open, but only if a packed leaf is still to be worked on."""
        if not self.peeked.empty() and any_pending_stand_in(self):
            self.open()

    cdef int fill(self, list values, list leaves_by_operand, Py_ssize_t position) except -1:
        """Put each operand's leaf at `position` in its place among `values`."""
        cdef size_t k
        cdef Place place
        cdef list items
        for k in range(self.places.size()):
            place = self.places[k]
            leaf = (<list?>leaves_by_operand[k])[position]
            if place.item < 0:
                replace(values, place.argument, <PyObject*>leaf)
                continue
            if k == 0 or self.places[k - 1].argument != place.argument:
                items = list(self.values[place.argument])
            items[place.item] = leaf
            if k + 1 == self.places.size() or self.places[k + 1].argument != place.argument:
                is_list = type(self.values[place.argument]) is list
                values[place.argument] = items if is_list else tuple(items)
        return 0

    cdef bint flatten(self, FlatCall* flat) except -1:
        """False, with the positions alone, for many arguments or a list of trees.

        The leaves in it last until the call is opened.
        """
        cdef Argument* argument
        cdef Py_ssize_t k
        flat.target, flat.data_tag = <PyObject*>self.target, self.binding.data_tag
        flat.size, flat.pending = self.pending.size(), self.pending.data()
        flat.leaves = PySequence_Fast_ITEMS(self.leaves[0])
        flat.results = PySequence_Fast_ITEMS(self.results)
        if len(self.values) > MAX_ARGUMENTS:
            return False
        flat.count, flat.operands = len(self.values), self.places.size()
        flat.positional = flat.count - (0 if self.keywords is None else len(self.keywords))
        for k in range(flat.count):
            argument = &flat.arguments[k]
            argument[0] = Argument(PyList_GET_ITEM(self.values, k), NULL, NULL, False)
            if k >= flat.positional:
                argument.name = PyTuple_GET_ITEM(self.keywords, k - flat.positional)
        for k in self.leading:
            flat.arguments[k].is_leading = True
        for k in range(flat.operands):
            if self.places[k].item >= 0:
                return False
            flat.arguments[self.places[k].argument].leaves = PySequence_Fast_ITEMS(self.leaves[k])
        return True

    cdef object invoke(self, target, list values):
        return call_with(target, values, self.keywords)

    cdef int settle(self, Py_ssize_t position, result) except -1:
        replace(self.results, position, <PyObject*>result)
        self.pending[position] = 0
        return 0

    cpdef run(self, target, list only=None):
        """Call `target`, a function or the name of a method, at the pending positions."""
        cdef Py_ssize_t i = 0, step, count = self.pending.size() if only is None else len(only)
        if not self.has_pending():
            return
        cdef list values = self.new_list()
        for value in self.values:
            push(values, <PyObject*>value)
        self.open_pending()
        cdef list alone = self.leaves[0] if len(values) == 1 and self.places[0].item < 0 else None
        try:
            for step in range(count):
                i = step if only is None else only[step]
                if self.pending.at(i):
                    if alone is None:
                        self.fill(values, self.leaves, i)
                    else:
                        replace(values, 0, PyList_GET_ITEM(alone, i))
                    result = call_with(target, values, self.keywords)
                    self.results_are_data &= tag_of(TREE_RULES, result) == self.binding.data_tag
                    self.settle(i, result)
        except Exception as error:
            errors.add_path(error, self.structure.path(i))
            raise
        self.keep_list(<PyObject*>values)

    cdef bint has_pending(self) noexcept:
        cdef size_t i
        for i in range(self.pending.size()):
            if self.pending[i]:
                return True
        return False

    def pending_positions(self):
        return [i for i in range(<Py_ssize_t>self.pending.size()) if self.pending[i]]

    def set_result(self, Py_ssize_t position, result):
        self.pending.at(position)
        self.settle(position, result)

    def argument_of(self, size_t operand):
        """The number of the argument that is this operand; -1 if it stands in a list."""
        return self.places.at(operand).argument if self.places.at(operand).item < 0 else -1

    cpdef bint has_cell(self, Py_ssize_t operand, Py_ssize_t position) except -1:
        """Whether that leaf is one row's value in a tree, which is never converted."""
        if not self.matcher.saw_trees:
            return False
        leaf = (<object>self.leaves)[operand][position]
        if tag_of(TREE_RULES, leaf) == TENSOR:
            return False
        tree = self.structure.tree_above(self.operands[operand], position)
        return tree is not None and is_cell(TREE_RULES, type(tree), leaf)

    def values_at(self, Py_ssize_t position):
        """Each operand's leaf."""
        self.pending.at(position)
        return [(<list?>leaves)[position] for leaves in self.leaves]

    def run_at(self, target, list positions not None):
        """Call `target` once, with a list of leaves in place of each operand."""
        cdef list values = list(self.values)
        lists = [[[(<object>leaves)[i] for i in positions]] for leaves in self.leaves]
        self.fill(values, lists, 0)
        return self.invoke(target, values)

    def given(self):
        """The `(args, kwargs)` with their trees."""
        return split_values(self.values, self.keywords)

    def set_given(self, args, dict kwargs not None):
        """Change the other arguments. Each tree must keep its place."""
        cdef list values = [*args, *kwargs.values()]
        for place in self.places:
            if (<object>values)[place.argument] is not self.values[place.argument]:
                raise ValueError("a tree cannot change its place among the arguments")
        self.values, self.keywords = values, tuple(kwargs) or None

    def arguments(self, Py_ssize_t position, list leaves=None):
        """The `(args, kwargs)` at one position, or with `leaves` in place of the operands."""
        cdef list values = list(self.values)
        self.pending.at(position)
        if leaves is None:
            self.fill(values, self.leaves, position)
        elif len(leaves) == len(self.leaves):
            self.fill(values, [[leaf] for leaf in leaves], 0)
        else:
            raise ValueError("expected one leaf per operand")
        return split_values(values, self.keywords)

    cpdef object build_each(self, family):
        """One tree per output, if all results are tuples of as many tensors or Columns."""
        cdef list leaves = list(self.results), trees = []
        cdef Py_ssize_t i, k, count = 0
        example = ()
        for i in range(len(leaves)):
            if not isinstance(leaves[i], tuple) or (i > 0 and Py_SIZE(leaves[i]) != count):
                return None
            count = Py_SIZE(leaves[i])
            example = example if type(leaves[i]) is PerOutput else example or leaves[i]
        for i in self.labels:
            if type(leaves[i]) is not PerOutput:
                return None
        for k in range(count):
            for i in range(len(leaves)):
                leaf = <object>PyTuple_GET_ITEM(self.results[i], k)
                if tag_of(TREE_RULES, leaf) not in (self.binding.data_tag, COLUMN):
                    return None
                replace(leaves, i, <PyObject*>leaf)
            trees.append(self.structure.build(leaves, family))
        return in_tuple_like(example, trees) if trees else None

    def build(self, family):
        return self.structure.build(self.results, family)


cdef bint any_pending_stand_in(Call call) except -1:
    cdef size_t i
    for i in range(call.pending.size()):
        if call.pending[i]:
            for leaves in call.leaves:
                if isinstance((<list>leaves)[i], StandIn):
                    return True
    return False


cdef tuple split_values(list values, tuple keywords):
    if keywords is None:
        return tuple(values), {}
    positional = len(values) - len(keywords)
    return tuple(values[:positional]), dict(zip(keywords, values[positional:]))


def bind(tuple args not None, dict kwargs, int data_tag, Rules rules not None, bint strict):
    return bind_call(args, kwargs, Binding(data_tag, False, strict), rules)


def count_bindings():
    """For tests: how many calls were not bound as a `SmallCall`."""
    return full_bindings


cdef Call new_call():
    cdef Call call = Call.__new__(Call)
    call.values, call.operands, call.leaves, call.results, call.spare_lists = [], [], [], [], []
    call.matcher = Matcher.__new__(Matcher)
    call.labels = call.irregular = call.leading = call.commits = call.joined = ()
    return call


cdef int recycle(Call call) except -1:
    """For a finished call. It is left to the collector if any Python code may still have it."""
    global spare_call
    cdef Py_ssize_t k
    if not is_only_mine(call) or call.was_seen or call.pending.size() > MAX_RECYCLED_LEAVES:
        return 0
    call.matcher.structure, call.matcher.keep, call.matcher.out = None, None, None
    call.planned, call.keywords, call.target, call.answer = None, None, None, None
    if (<PyObject*>call.structure).ob_refcnt == 1:
        call.structure.clear()
    else:
        call.structure = None
    if (<PyObject*>call.results).ob_refcnt > 1:
        call.results = []
    for k in range(len(call.leaves)):
        call.keep_list(PyList_GET_ITEM(call.leaves, k))
    call.keep_list(<PyObject*>call.labels)
    call.keep_list(<PyObject*>call.irregular)
    call.labels = call.irregular = call.leading = call.commits = call.joined = ()
    empty(call.values)
    empty(call.operands)
    empty(call.leaves)
    empty(call.results)
    call.places.clear()
    call.peeked.clear()
    spare_call = call
    return 0


cdef Call bind_call(tuple args, dict kwargs, Binding binding, Rules rules):
    global spare_call, full_bindings
    cdef Call call = new_call() if spare_call is None else spare_call
    cdef Py_ssize_t argument, item
    cdef int tag
    spare_call, full_bindings = None, full_bindings + 1
    call.binding, call.results_are_data = binding, True
    call.was_spread = call.has_packed_results = call.has_arrays = call.has_columns = False
    call.is_vouched_for, call.known_rows, call.matcher.saw_trees = False, None, False
    for value in args:
        push(call.values, <PyObject*>value)
    if kwargs:
        call.keywords = tuple(kwargs)
        call.values.extend(kwargs.values())
    for argument in range(len(call.values)):
        value = call.values[argument]
        tag = tag_of(TREE_RULES, value)
        if tag == CONSTANT and type(value) is Leading:
            call.leading += (argument,)
            value = call.values[argument] = value.value
            tag = tag_of(TREE_RULES, value)
        call.has_arrays |= tag == ARRAY
        if is_mapping(value, tag):
            push(call.operands, <PyObject*>value)
            call.places.push_back(Place(argument, -1))
        elif is_argument_list(value, tag) and holds_tree(value):
            # A private copy: the caller's list may change while the leaves are computed.
            value = list(value) if isinstance(value, list) else tuple(value)
            call.values[argument] = value
            for item, member in enumerate(value):
                if is_mapping(member, tag_of(TREE_RULES, member)):
                    call.operands.append(member)
                    call.places.push_back(Place(argument, item))
    if not call.operands:
        raise TypeError("expected a tree among the arguments")
    call.align(call.operands[0], rules)
    return call
