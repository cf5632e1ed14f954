"""Recursive apply: one call whose arguments hold trees becomes one call per leaf."""

cimport cython
from cpython.object cimport Py_TYPE, PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS

from treetensor_cy._core.kinds cimport (
    DICT,
    LIST,
    OTHER,
    TENSOR,
    TREE,
    TUPLE,
    Rules,
    kind_of,
)
from treetensor_cy._core.lists cimport push, replace, roomy_list
from treetensor_cy._core.match cimport Matcher, is_carried, is_node, new_matcher
from treetensor_cy._core.node cimport pack_of
from treetensor_cy._core.structure cimport Packed, StandIn, new_structure

import operator

from treetensor_cy._core import containers, errors


cdef extern from "Python.h":
    object PyObject_Vectorcall(object, PyObject**, size_t, PyObject*)
    object PyObject_VectorcallMethod(object, PyObject**, size_t, PyObject*)


cdef Rules TREE_RULES = containers.TREE_RULES
cdef object TensorLike = containers.TensorLike
cdef object getitem = operator.getitem


cdef inline bint is_mapping(obj, int kind) except -1:
    if kind == OTHER:
        return TREE_RULES.container_of(obj).is_mapping
    return kind == TREE or kind == DICT


cdef inline bint is_argument_list(obj, int kind) except -1:
    return kind == LIST or kind == TUPLE or (kind == OTHER and isinstance(obj, (list, tuple)))


cdef bint holds_tree(obj) except -1:
    cdef int kind = kind_of(TREE_RULES, obj)
    if kind < TREE:
        return False
    if is_argument_list(obj, kind):
        for item in obj:
            if is_mapping(item, kind_of(TREE_RULES, item)):
                return True
    return is_mapping(obj, kind)


def is_tree(obj):
    """Whether `obj` is a tree or any other mapping."""
    return is_mapping(obj, kind_of(TREE_RULES, obj))


def has_tree(tuple args not None, dict kwargs not None):
    for value in args:
        if holds_tree(value):
            return True
    for value in kwargs.values():
        if holds_tree(value):
            return True
    return False


cdef inline Packed peek_at(obj):
    return <Packed>pack_of(obj) if kind_of(TREE_RULES, obj) == TREE else None


@cython.final
@cython.freelist(4)
cdef class Call:
    """The arguments of one call, with their trees aligned leaf by leaf."""

    cdef int align(self, lead, rules, bint peek) except -1:
        cdef Packed pack = peek_at(lead) if peek else None
        cdef list leaves, column
        if pack is None:
            self.structure = new_structure()
            leaves = self.structure.read(lead, rules, None)
        else:
            self.structure, leaves = pack.structure, pack.peek()
            self.peeked.push_back(0)
        self.columns = roomy_list(len(self.operands))
        push(self.columns, <PyObject*>leaves)
        self.pending.assign(len(leaves), 1)
        cdef vector[Py_ssize_t] odd
        cdef Py_ssize_t i, k
        for i in range(len(leaves)):
            if kind_of(TREE_RULES, leaves[i]) != self.wanted:
                odd.push_back(i)

        cdef Matcher matcher = None
        for k in range(1, len(self.operands)):
            matcher = new_matcher(self.structure, False) if k == 1 else matcher
            column = self.read_operand(matcher, k, peek)
            push(self.columns, <PyObject*>column)
            if not matcher.saw_others and self.wanted == TENSOR:
                continue
            for i in range(len(leaves)):
                if kind_of(TREE_RULES, column[i]) == self.wanted:
                    continue
                odd.push_back(i)
                if not is_node(self.structure, column[i]):
                    continue
                if self.strict or self.places[k].item >= 0:
                    clash = f"{errors.format_path(self.structure.path(i))} should be a leaf"
                    raise errors.differs(errors.Mismatch([], [], [clash]), k, True)
                self.open()
                self.grown = True
                return self.align(self.grow(self.columns[k]), rules, False)
        self.results = leaves[:]
        self.odd = () if odd.empty() else sorted({i for i in odd})
        return 0

    cdef list read_operand(self, matcher, Py_ssize_t k, bint peek):
        cdef Matcher reader = <Matcher>matcher
        cdef bint in_list = self.places[k].item >= 0
        operand = self.operands[k]
        cdef Packed pack = peek_at(operand) if peek else None
        reader.saw_others = pack is not None
        if pack is not None:
            self.peeked.push_back(k)
            if pack.structure.same_as(self.structure):
                return pack.peek()
            operand = pack.structure.build(pack.peek(), dict)
        reader.broadcast = not (in_list or self.strict)
        reader.keep = self.columns[0]
        try:
            return reader.match(operand)
        except errors.Mismatch as mismatch:
            raise errors.differs(mismatch, self.places[k].item if in_list else k, in_list) from None

    cdef object grow(self, list column):
        """The first operand, with each leaf that faces a subtree in `column` spread over it."""
        cdef Structure inner
        cdef list leaves = list(self.columns[0])
        for i, other in enumerate(column):
            if is_node(self.structure, other):
                inner = new_structure()
                spread = [
                    value if is_carried(value) else leaves[i]
                    for value in inner.read(other, TREE_RULES, None)
                ]
                leaves[i] = inner.build(spread, dict)
                if not is_node(self.structure, leaves[i]):
                    where = errors.format_path(self.structure.path(i))
                    raise KeyError(f"{where} is a node in one operand and a constant in another")
        # Only the root's class matters to the result; foreign mappings may not be constructible.
        family = type(self.operands[0]) if kind_of(TREE_RULES, self.operands[0]) == TREE else dict
        return self.structure.build(leaves, family)

    cpdef open(self):
        """Replace the stand-ins for packed leaves by the real tensors."""
        cdef Py_ssize_t i, k
        cdef Matcher matcher
        if self.peeked.empty():
            return
        matcher = new_matcher(self.structure, False)
        for k in self.peeked:
            self.columns[k] = self.read_operand(matcher, k, False)
        self.peeked.clear()
        if self.results is not None:
            for i in range(len(self.results)):
                if self.pending[i]:
                    self.results[i] = self.columns[0][i]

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

    cdef object invoke(self, target, list values):
        cdef size_t positional = len(values)
        cdef PyObject* names = NULL
        if self.keywords is not None:
            positional -= len(self.keywords)
            names = <PyObject*>self.keywords
        if type(target) is str:
            if positional == 0:
                raise TypeError(f"{target}() needs a tensor to be called on")
            if Py_TYPE(values[0]) != TREE_RULES.tensor_type and isinstance(values[0], TensorLike):
                return self.invoke(type(values[0]).call_method, [values[0], target, *values[1:]])
            return PyObject_VectorcallMethod(
                target, PySequence_Fast_ITEMS(values), positional, names
            )
        if target is getitem and positional == 2:
            return values[0][values[1]]
        return PyObject_Vectorcall(target, PySequence_Fast_ITEMS(values), positional, names)

    cdef int finish(self, Py_ssize_t position, result) except -1:
        replace(self.results, position, <PyObject*>result)
        self.pending[position] = 0
        return 0

    cpdef run(self, target, list only=None):
        """Call `target`, a function or the name of a method, at the pending positions."""
        cdef Py_ssize_t i = 0, step, count = self.pending.size() if only is None else len(only)
        cdef list values = self.values[:]
        self.open_pending()
        try:
            for step in range(count):
                i = step if only is None else only[step]
                if self.pending.at(i):
                    self.fill(values, self.columns, i)
                    result = self.invoke(target, values)
                    self.uniform &= kind_of(TREE_RULES, result) == self.wanted
                    self.finish(i, result)
        except Exception as error:
            errors.add_path(error, self.structure.path(i))
            raise

    cpdef run_writes(self, target, carried):
        """`run`, whose error also says which leaves were written. `carried` never are."""
        try:
            self.run(target)
        except Exception as error:
            errors.add_written(error, self.structure.paths(), {*self.todo(), *carried})
            raise

    def put(self, Py_ssize_t position, result):
        """Settle one position without a call."""
        self.pending.at(position)
        self.finish(position, result)

    def run_at(self, target, list positions not None):
        """Call `target` once, with a list of leaves in place of each operand."""
        cdef list values = list(self.values)
        lists = [[[(<object>column)[i] for i in positions]] for column in self.columns]
        self.fill(values, lists, 0)
        return self.invoke(target, values)

    def set_argument(self, Py_ssize_t argument, value):
        """Change an argument that holds no tree."""
        for place in self.places:
            if place.argument == argument:
                raise ValueError("this argument holds a tree")
        (<object>self.values)[argument] = value

    def todo(self):
        return [i for i in range(<Py_ssize_t>self.pending.size()) if self.pending[i]]

    def arguments(self, Py_ssize_t position, list leaves=None):
        """The `(args, kwargs)` at one position, or with `leaves` in place of the operands."""
        cdef list values = list(self.values)
        self.pending.at(position)
        if leaves is None:
            self.fill(values, self.columns, position)
        elif len(leaves) == len(self.columns):
            self.fill(values, [[leaf] for leaf in leaves], 0)
        else:
            raise ValueError("expected one leaf per operand")
        if self.keywords is None:
            return tuple(values), {}
        positional = len(values) - len(self.keywords)
        return tuple(values[:positional]), dict(zip(self.keywords, values[positional:]))

    def build_each(self, family):
        """One tree per output, if each result is a tuple of as many tensors; else None."""
        cdef list leaves = list(self.results), trees = []
        cdef Py_ssize_t i, k
        for result in self.results:
            if not isinstance(result, tuple) or len(result) != len(self.results[0]):
                return None
        for k in range(len(self.results[0]) if leaves else 0):
            for i in range(len(leaves)):
                leaf = self.results[i][k]
                if kind_of(TREE_RULES, leaf) != self.wanted:
                    return None
                replace(leaves, i, <PyObject*>leaf)
            trees.append(self.structure.build(leaves, family))
        return tuple(trees)

    def build(self, family):
        return self.structure.build(self.results, family)


cdef bint any_pending_stand_in(Call call) except -1:
    cdef size_t i
    for i in range(call.pending.size()):
        if call.pending[i]:
            for column in call.columns:
                if isinstance((<list>column)[i], StandIn):
                    return True
    return False


def bind(
    tuple args not None,
    dict kwargs not None,
    bint peek=False,
    int wanted=TENSOR,
    Rules rules not None=TREE_RULES,
    bint strict=False,
):
    """Align the trees among the arguments.

    With `peek`, packed trees stay closed. With `strict`, as always among the trees of a list,
    a leaf does not spread over a subtree.
    """
    return bind_call(args, kwargs, peek, wanted, rules, strict)


cdef Call bind_call(tuple args, dict kwargs, bint peek, int wanted, Rules rules, bint strict=False):
    cdef Call call = Call.__new__(Call)
    cdef Py_ssize_t argument, item
    cdef int kind
    call.wanted, call.strict = wanted, strict
    call.uniform = True
    call.operands = roomy_list(4)
    call.places.reserve(4)
    call.values = list(args)
    if kwargs:
        call.keywords = tuple(kwargs)
        call.values.extend(kwargs.values())
    for argument in range(len(call.values)):
        value = call.values[argument]
        kind = kind_of(TREE_RULES, value)
        if is_mapping(value, kind):
            push(call.operands, <PyObject*>value)
            call.places.push_back(Place(argument, -1))
        elif is_argument_list(value, kind) and holds_tree(value):
            # A private copy: the caller's list may change while the leaves are computed.
            value = list(value) if isinstance(value, list) else tuple(value)
            call.values[argument] = value
            for item, member in enumerate(value):
                if is_mapping(member, kind_of(TREE_RULES, member)):
                    call.operands.append(member)
                    call.places.push_back(Place(argument, item))
    if not call.operands:
        raise TypeError("expected a tree among the arguments")
    call.align(call.operands[0], rules, peek)
    return call
