"""From Python's operators straight to the executor.

A tree class keeps its Python methods, which are what torch.compile traces. Here its C slots are
pointed past them, so that eager code runs no Python frame on the way.
"""

from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport (
    Py_EQ,
    Py_GE,
    Py_GT,
    Py_LE,
    Py_LT,
    Py_NE,
    Py_TYPE,
    PyObject,
    PyTypeObject,
)
from cpython.type cimport PyType_Modified

from treetensor_cy._kernels.converting cimport to_tensors
from treetensor_cy._ops.executor cimport Executor
from treetensor_cy._walk.node cimport new_node, open_node, skips_python_frames

import sys

from treetensor_cy._walk.node import Node


cdef extern from "Python.h":
    ctypedef object (*Binary)(object, object)

    ctypedef struct PyNumberMethods:
        Binary nb_add, nb_subtract, nb_multiply, nb_true_divide
        Binary nb_inplace_add, nb_inplace_subtract, nb_inplace_multiply, nb_inplace_true_divide

    ctypedef struct PyMappingMethods:
        int (*mp_ass_subscript)(object, object, PyObject*) except -1

    ctypedef struct TypeSlots "PyTypeObject":
        PyNumberMethods* tp_as_number
        PyMappingMethods* tp_as_mapping
        object (*tp_richcompare)(object, object, int)
        void* tp_vectorcall

    PyObject* _PyType_Lookup(PyTypeObject*, object)
    Py_ssize_t PyVectorcall_NARGS(size_t)


# The executor behind each generated method.
EXECUTORS = {}
cdef dict executors = EXECUTORS
cdef object node_type = Node, type_call = type.__call__
cdef dict COMPARISONS = {
    Py_LT: "__lt__",
    Py_LE: "__le__",
    Py_EQ: "__eq__",
    Py_NE: "__ne__",
    Py_GT: "__gt__",
    Py_GE: "__ge__",
}


cdef inline Executor executor_of(tree, str name):
    """None if that method is not a generated one."""
    cdef PyObject* method = _PyType_Lookup(Py_TYPE(tree), name)
    if method == NULL or not skips_python_frames():
        return None
    cdef PyObject* found = PyDict_GetItemWithError(executors, <object>method)
    return None if found == NULL else <Executor>found


cdef object run(tree, str name, tuple args):
    cdef Executor executor = executor_of(tree, name)
    return getattr(type(tree), name)(*args) if executor is None else executor.dispatch(args, None)


cdef inline object binary(left, right, str name, str reflected):
    """Python calls a slot for either side. The left one has had its turn unless it is ours."""
    if isinstance(left, node_type) and executors.get(getattr(type(left), name, None)) is not None:
        return run(left, name, (left, right))
    cdef Executor executor = executor_of(right, name)
    if executor is None:
        return getattr(type(right), reflected)(right, left)
    return executor.dispatch((left, right), None)


cdef inline object either_side(left, right, str name, str reflected):
    cdef Executor executor = executor_of(left, name)
    if executor is None:
        return binary(left, right, name, reflected)
    return executor.dispatch((left, right), None)


cdef object add(left, right):
    return either_side(left, right, "__add__", "__radd__")


cdef object subtract(left, right):
    return either_side(left, right, "__sub__", "__rsub__")


cdef object multiply(left, right):
    return either_side(left, right, "__mul__", "__rmul__")


cdef object divide(left, right):
    return either_side(left, right, "__truediv__", "__rtruediv__")


cdef object add_in_place(left, right):
    return run(left, "__iadd__", (left, right))


cdef object subtract_in_place(left, right):
    return run(left, "__isub__", (left, right))


cdef object multiply_in_place(left, right):
    return run(left, "__imul__", (left, right))


cdef object divide_in_place(left, right):
    return run(left, "__itruediv__", (left, right))


cdef object compare(left, right, int how):
    return run(left, COMPARISONS[how], (left, right))


cdef inline bint means_rows(key) except -1:
    if type(key) is tuple:
        return len(<tuple>key) == 0 or not isinstance((<tuple>key)[0], str)
    return not isinstance(key, (str, tuple))


def get_item(tree, key):
    """`tree[key]`, for a key, a path or an index of rows."""
    if means_rows(key):
        return run(tree, "_index", (tree, key))
    cdef PyObject* found = NULL
    if type(key) is str and isinstance(tree, node_type):
        found = PyDict_GetItemWithError(open_node(tree), key)
    return tree._at_path(key) if found == NULL else <object>found


cdef inline bint takes_as_it_is(cls, value) except -1:
    return type(value) is cls._ready and not cls._is_declared


cdef int set_item(tree, key, PyObject* value) except -1:
    if value == NULL:
        type(tree).__delitem__(tree, key)
    elif means_rows(key):
        run(tree, "_write", (tree, key, <object>value))
    elif type(key) is str and takes_as_it_is(type(tree), <object>value):
        open_node(tree)[key] = <object>value
    else:
        type(tree).__setitem__(tree, key, <object>value)
    return 0


cdef object construct(cls, PyObject** values, size_t count_and_flag, PyObject* names):
    cdef Py_ssize_t count = PyVectorcall_NARGS(count_and_flag)
    if count == 1 and names == NULL and type(<object>values[0]) is dict and skips_python_frames():
        return to_tensors(<object>values[0], cls, to_leaf, add_inner_dims)
    return construct_in_python(cls, values, count, names)


cdef object construct_in_python(cls, PyObject** values, Py_ssize_t count, PyObject* names):
    cdef Py_ssize_t k
    args = [<object>values[k] for k in range(count)]
    named = enumerate(<tuple>names if names != NULL else ())
    return type_call(cls, *args, **{name: <object>values[count + k] for k, name in named})


cdef object to_leaf, add_inner_dims


def speed_up_construction(cls, convert_leaf, convert_inner_lists):
    """For exactly `Tensor`: a subclass may have its own `__init__`."""
    global to_leaf, add_inner_dims
    to_leaf, add_inner_dims = convert_leaf, convert_inner_lists
    (<void**>&(<TypeSlots*><PyObject*>cls).tp_vectorcall)[0] = <void*>construct


cdef object construct_declared(cls, PyObject** values, size_t count_and_flag, PyObject* names):
    """Itself, if each value is already of its field's kind."""
    cdef Py_ssize_t count = PyVectorcall_NARGS(count_and_flag), k, used = 0
    cdef Py_ssize_t given = 0 if names == NULL else len(<tuple>names)
    cdef dict children = {}
    cdef tuple field
    for field in <list>cls._ready_fields if count == 0 and skips_python_frames() else ():
        name, kind, is_optional, is_none_by_default = field
        for k in range(given):
            if (<tuple>names)[k] is name:
                value, used = <object>values[k], used + 1
                break
        else:
            if not is_none_by_default:
                break
            value = None
        if type(value) is not kind and not (value is None and is_optional):
            break
        children[name] = value
    else:
        if children and used == given:
            return new_node(cls, children)
    return construct_in_python(cls, values, count, names)


def speed_up_fields(cls, list fields not None):
    """For a Schema with no code of its own to run: each field's name, kind and two flags."""
    cls._ready_fields = [(sys.intern(name), *facts) for name, *facts in fields]
    (<void**>&(<TypeSlots*><PyObject*>cls).tp_vectorcall)[0] = <void*>construct_declared


cdef bint are_generated(cls, str names) except -1:
    return all([getattr(cls, f"__{name}__", None) in executors for name in names.split()])


def speed_up_operators(cls, set_item_method):
    """Each slot only if the class has not overridden its methods. Python resets it if it does."""
    if not issubclass(cls, node_type):
        raise TypeError(f"{cls} is not a tree class")
    cdef TypeSlots* slots = <TypeSlots*><PyObject*>cls
    cdef PyNumberMethods* numbers = slots.tp_as_number
    if are_generated(cls, "add radd iadd sub rsub isub mul rmul imul truediv rtruediv itruediv"):
        numbers.nb_add, numbers.nb_inplace_add = add, add_in_place
        numbers.nb_subtract, numbers.nb_inplace_subtract = subtract, subtract_in_place
        numbers.nb_multiply, numbers.nb_inplace_multiply = multiply, multiply_in_place
        numbers.nb_true_divide, numbers.nb_inplace_true_divide = divide, divide_in_place
    if are_generated(cls, "lt le eq ne gt ge"):
        slots.tp_richcompare = compare
    if cls.__setitem__ is set_item_method:
        slots.tp_as_mapping.mp_ass_subscript = set_item
    PyType_Modified(<type>cls)
