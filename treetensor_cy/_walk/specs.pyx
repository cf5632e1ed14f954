"""The walk over plain containers, as `ttorch.pytree` offers it."""

from cpython.object cimport PyObject

from treetensor_cy._walk.tags cimport CONSTANT, Rules
from treetensor_cy._walk.lists cimport replace
from treetensor_cy._walk.match cimport Matcher, new_matcher
from treetensor_cy._walk.structure cimport Entry, Structure, add_entry, new_structure

from treetensor_cy._walk import containers, errors
from treetensor_cy._walk.stored_names import stored_as


cdef Rules RULES = containers.PLAIN_RULES


cdef class TreeSpec(Structure):
    """The structure of a pytree: immutable, hashable and picklable.

    >>> ttorch.pytree.tree_structure({"a": [0, 0]}).unflatten("xy")
    {'a': ['x', 'y']}
    """

    def __init__(self):
        raise TypeError("a TreeSpec comes from tree_flatten or tree_structure")

    @property
    def num_nodes(self):
        return self.entries.size()

    @property
    def num_children(self):
        return self.entries.at(0).arity

    @property
    def type(self):
        return None if self.is_leaf() else <object>self.entries[0].cls

    @property
    def context(self):
        """The keys of a mapping, the context of a registered type, else None."""
        cdef Entry root = self.entries.at(0)
        if root.keyed:
            return [key for key, _ in self.children_at(0)]
        return <object>root.context if root.context != NULL else None

    def is_leaf(self):
        return self.entries.at(0).tag == CONSTANT

    def children(self):
        return [self.subtree(child) for _, child in self.children_at(0)]

    cdef TreeSpec subtree(self, Py_ssize_t at):
        if self.entries[at].tag == CONSTANT:
            return LeafSpec()
        cdef TreeSpec spec = TreeSpec.__new__(TreeSpec)
        cdef Py_ssize_t first = self.entries[at].first, i
        cdef Entry entry
        spec.rules, spec.owned, spec.runs_user_code = self.rules, self.owned, self.runs_user_code
        spec.num_leaves = self.leaves_end(at) - first
        for i in range(at, self.entries[at].end):
            entry = self.entries[i]
            entry.end, entry.first = entry.end - at, entry.first - first
            spec.entries.push_back(entry)
        spec.entries[0].key = NULL
        return spec

    def unflatten(self, leaves):
        return self.build(list(leaves))

    def flatten_up_to(self, tree):
        """The subtrees of `tree` that face this spec's leaves. Dicts pair by key."""
        return match_or_raise(new_matcher(self, False), tree)

    def __eq__(self, other):
        return self.same_as(other) if isinstance(other, TreeSpec) else NotImplemented

    def __hash__(self):
        # Without contexts, which need not be hashable.
        cdef Entry entry
        return hash(tuple([
            (<size_t>entry.cls, entry.end, <object>entry.key if entry.key != NULL else None)
            for entry in self.entries
        ]))

    def __reduce__(self):
        return restore_spec, (self.fold(lambda position: None, lambda *node: node),)

    def __repr__(self):
        return f"TreeSpec({self.fold(lambda position: '*', show_node)})"


def show_node(cls, children, context):
    if isinstance(children, dict):
        inner = "{" + ", ".join([f"{key!r}: {child}" for key, child in children.items()]) + "}"
    else:
        inner = "[" + ", ".join(children) + "]"
    return inner if cls is dict or cls is list else f"{cls.__name__}({inner})"


cdef class LeafSpec(TreeSpec):
    """The structure of a single leaf.

    >>> ttorch.pytree.LeafSpec().num_leaves
    1
    """

    def __init__(self):
        if self.entries.empty():
            self.read(None, RULES, None)

    def __repr__(self):
        return "LeafSpec()"


@stored_as("treetensor_cy._core.specs")
def restore_spec(folded):
    """Named in pickles: keep its parameter. Builds no user object."""
    if folded is None:
        return LeafSpec()
    cdef TreeSpec spec = TreeSpec.__new__(TreeSpec)
    spec.rules, spec.owned, spec.runs_user_code = RULES, [], True
    restore_node(spec, folded, None, False, 0)
    return spec


cdef int restore_node(TreeSpec spec, folded, key, bint has_key, int depth) except -1:
    cdef Py_ssize_t at = spec.entries.size()
    spec.owned.append(key)
    cdef Entry* entry = add_entry(spec, <PyObject*>key if has_key else NULL, spec.num_leaves)
    if folded is None:
        spec.num_leaves += 1
        return 0
    if depth >= errors.MAX_DEPTH:
        raise errors.too_deep()
    cls, children, context = folded
    tag, container = RULES.lookup(cls)
    keyed = isinstance(children, dict)
    fits = container is not None or keyed == (tag in (containers.TREE, containers.DICT))
    if tag < containers.TREE or not fits:
        raise ValueError(f"{cls.__name__} is not a pytree node here; register it first")
    spec.owned += (cls, container, context)
    entry.tag, entry.cls, entry.arity, entry.keyed = tag, <PyObject*>cls, len(children), keyed
    entry.mapping = keyed if container is None else container.is_mapping
    if container is not None:
        entry.container, entry.context = <PyObject*>container, <PyObject*>context
    for child_key, child in children.items() if keyed else enumerate(children):
        restore_node(spec, child, child_key, keyed, depth + 1)
    spec.entries[at].end = spec.entries.size()
    return 0


cdef list match_or_raise(Matcher matcher, tree):
    try:
        return matcher.match(tree)
    except errors.Mismatch as mismatch:
        raise ValueError(f"the trees differ in structure: {mismatch}") from None


def tree_flatten(tree, is_leaf=None):
    """The leaves of `tree`, and the `TreeSpec` that puts them back.

    >>> ttorch.pytree.tree_flatten({"a": [1, 2], "b": 3})[0]
    [1, 2, 3]
    """
    cdef TreeSpec spec = TreeSpec.__new__(TreeSpec)
    leaves = spec.read(tree, RULES, is_leaf)
    return leaves, LeafSpec() if spec.entries[0].tag == CONSTANT else spec


def tree_leaves(tree, is_leaf=None):
    """The leaves of `tree`, in order.

    >>> ttorch.pytree.tree_leaves([1, {"a": (2, 3)}])
    [1, 2, 3]
    """
    return new_structure().read(tree, RULES, is_leaf)


def tree_map(func, tree, *rests, is_leaf=None):
    """`func` of each leaf and of what faces it in `rests`. Dicts pair by key.

    >>> ttorch.pytree.tree_map(max, {"a": [1, 5]}, {"a": [3, 3]})
    {'a': [3, 5]}
    """
    cdef Structure structure = new_structure()
    cdef list leaves = structure.read(tree, RULES, is_leaf), other
    cdef Py_ssize_t i
    if not rests:
        for i in range(len(leaves)):
            result = func(leaves[i])
            replace(leaves, i, <PyObject*>result)
        return structure.build(leaves)
    cdef Matcher matcher = new_matcher(structure, False)
    if len(rests) == 1:
        other = match_or_raise(matcher, rests[0])
        for i in range(len(leaves)):
            result = func(leaves[i], other[i])
            replace(leaves, i, <PyObject*>result)
        return structure.build(leaves)
    return structure.build(list(map(func, leaves, *[match_or_raise(matcher, r) for r in rests])))


def broadcast_to_and_flatten(tree, TreeSpec treespec not None, is_leaf=None):
    """One value of the prefix `tree` per leaf of `treespec`; None if it is no prefix.

    >>> spec = ttorch.pytree.tree_structure([[0, 0], 0])
    >>> ttorch.pytree.broadcast_to_and_flatten([1, 2], spec)
    [1, 1, 2]
    """
    cdef Matcher matcher = new_matcher(treespec, True)
    matcher.is_leaf = is_leaf
    try:
        values = matcher.match(tree)
    except errors.Mismatch:
        return None
    for value in values:
        if not tree_flatten(value, is_leaf)[1].is_leaf():
            return None
    return values
