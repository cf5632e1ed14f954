"""Tree storage. A node is open (a dict of children) or packed (a `Deferred`).

Nodes are instances of a plain Python class, because torch.compile cannot construct a class
with a C base. This module reaches their slots by offset.
"""

from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport Py_TYPE, PyObject, PyObject_GenericGetAttr, PyTypeObject
from cpython.type cimport PyType_Modified
from cpython.unicode cimport PyUnicode_GET_LENGTH, PyUnicode_READ_CHAR


cdef extern from "structmember.h":
    ctypedef struct PyMemberDef:
        Py_ssize_t offset

cdef extern from "Python.h":
    ctypedef struct PyMemberDescrObject:
        PyMemberDef* d_member

    ctypedef struct TypeSlots "PyTypeObject":
        object (*tp_getattro)(object, object)
        object (*tp_descr_get)(object, object, object)

    ctypedef struct PyGetSetDef:
        const char* name
        object (*get)(object, void*)

    object PyMethod_New(object, object)
    object PyDescr_NewGetSet(PyTypeObject*, PyGetSetDef*)
    object PyType_GenericAlloc(PyTypeObject*, Py_ssize_t)
    PyObject* _PyType_Lookup(PyTypeObject*, object)


cdef class Deferred:
    cdef dict unfold(self):
        raise NotImplementedError

    cdef bint has_key(self, name) except -1:
        raise NotImplementedError


class Node:
    """Base of every tree class."""

    __slots__ = ("__children__", "__pack__", "__links__", "__weakref__")


class Shadowable:
    """Base of the descriptors that yield to a key.

    `target` is a function or a property. `native` is None, or does the same without Python code.
    """

    __slots__ = ("target", "native")


cdef Py_ssize_t offset_of(cls, name) except -1:
    descriptor = cls.__dict__[name]
    return (<PyMemberDescrObject*><PyObject*>descriptor).d_member.offset


cdef Py_ssize_t CHILDREN = offset_of(Node, "__children__")
cdef Py_ssize_t PACK = offset_of(Node, "__pack__")
cdef Py_ssize_t LINKS = offset_of(Node, "__links__")
cdef Py_ssize_t TARGET = offset_of(Shadowable, "target")
cdef Py_ssize_t NATIVE = offset_of(Shadowable, "native")
cdef object shadowable_type = Shadowable
cdef bint is_native = True


cdef bint skips_python_frames() noexcept:
    return is_native


def use_native_calls(bint enabled):
    """Off, calls go through the Python methods, as they do under torch.compile. For tests."""
    global is_native
    is_native = enabled


cdef object new_node(cls, dict children):
    node = PyType_GenericAlloc(<PyTypeObject*>cls, 0)
    fill(node, CHILDREN, children)
    return node


cdef object new_packed_node(cls, Deferred pack):
    node = PyType_GenericAlloc(<PyTypeObject*>cls, 0)
    fill(node, PACK, pack)
    return node


cdef Deferred pack_of(node):
    cdef PyObject* pack = slot(node, PACK)[0]
    if pack == NULL or slot(node, CHILDREN)[0] != NULL:
        return None
    return <object>pack


cdef dict open_node(node):
    cdef Deferred pack
    if slot(node, CHILDREN)[0] == NULL:
        pack = pack_of(node)
        unfolded = {} if pack is None else pack.unfold()
        # Another thread may have opened the node meanwhile; its leaves are then the truth.
        if slot(node, CHILDREN)[0] == NULL:
            fill(node, CHILDREN, unfolded)
            fill(node, PACK, None)
    return <object>slot(node, CHILDREN)[0]


cdef PyObject* children_if_open(PyObject* node) noexcept:
    return slot(<object>node, CHILDREN)[0]


cdef list links_of(node):
    """What `_kernels/links.pyx` keeps alive for as long as the node lives."""
    if slot(node, LINKS)[0] == NULL:
        fill(node, LINKS, [])
    return <object>slot(node, LINKS)[0]


cdef object get_opened(node, void* closure):
    open_node(node)
    return True


# Dynamo reads slots directly, so traced code first reads `node.__opened__`, which opens it.
cdef PyGetSetDef opened
opened.name = "__opened__"
opened.get = get_opened
Node.__opened__ = PyDescr_NewGetSet(<PyTypeObject*>Node, &opened)


cdef int check_node(node) except -1:
    if not isinstance(node, Node):
        raise TypeError(f"expected a tree, got {type(node).__name__}")
    return 0


def children(node):
    """The node's own dict of children."""
    check_node(node)
    return open_node(node)


def set_children(node, dict children not None):
    check_node(node)
    fill(node, CHILDREN, children)
    fill(node, PACK, None)


def is_packed(node):
    check_node(node)
    return pack_of(node) is not None


cdef bint reserved_in(PyTypeObject* cls, name) except -1:
    """Whether the attribute `name` never means a key."""
    cdef Py_ssize_t length = PyUnicode_GET_LENGTH(name)
    if length < 2:
        return False
    cdef Py_UCS4 first = PyUnicode_READ_CHAR(name, 0)
    if first == u"_":
        if name.startswith("__") and name.endswith("__"):
            return True
        return _PyType_Lookup(cls, name) != NULL
    return (first == u"k" and name == "keys") or (first == u"i" and name == "items")


cdef object get_attribute(node, name):
    cdef PyTypeObject* cls = Py_TYPE(node)
    cdef PyObject* found = slot(node, CHILDREN)[0]
    cdef Deferred pack
    if found == NULL:
        pack = pack_of(node)
        if pack is None or name == "__children__" or pack.has_key(name):
            open_node(node)
            found = slot(node, CHILDREN)[0]
    if found != NULL:
        found = PyDict_GetItemWithError(<object>found, name)
        if found != NULL:
            child = <object>found
            if not reserved_in(cls, name):
                return child

    found = _PyType_Lookup(cls, name)
    if found != NULL and Py_TYPE(<object>found).tp_base == <PyTypeObject*>shadowable_type:
        native = slot(<object>found, NATIVE)[0]
        if is_native and native != NULL and native != <PyObject*>None:
            return PyMethod_New(<object>native, node)
        found = slot(<object>found, TARGET)[0]
        if found != NULL and Py_TYPE(<object>found).tp_descr_get != NULL:
            target = <object>found
            return (<TypeSlots*>Py_TYPE(target)).tp_descr_get(target, node, <object>cls)
    try:
        return PyObject_GenericGetAttr(node, name)
    except AttributeError:
        if found != NULL:
            raise
    return (<object>cls).__getattr__(node, name)


def speed_up_attributes(cls):
    """Give a tree class the C attribute lookup, which tries keys first."""
    if issubclass(cls, Node) and cls.__getattribute__ is object.__getattribute__:
        (<TypeSlots*><PyObject*>cls).tp_getattro = get_attribute
        PyType_Modified(<type>cls)
