"""The call on one position's leaves, and the tuple in which several outputs go back."""

from cpython.object cimport Py_SIZE
from cpython.ref cimport Py_DECREF, Py_INCREF
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_SET_ITEM

from treetensor_cy._walk.lists cimport is_only_mine

import operator

from treetensor_cy._walk.containers import is_return_type, like_outputs


cdef extern from "Python.h":
    ctypedef object (*WithKeywords "PyCFunctionWithKeywords")(PyObject*, object, PyObject*)
    int METH_VARARGS, METH_KEYWORDS, METH_STATIC
    object PyStructSequence_New(type)
    void PyStructSequence_SetItem(object, Py_ssize_t, object)
    bint PyObject_GC_IsTracked(object)
    void PyObject_GC_Track(void*)
    bint PyCFunction_CheckExact(object)
    int PyCFunction_GET_FLAGS(object)
    void* PyCFunction_GET_FUNCTION(object)
    PyObject* PyCFunction_GET_SELF(object)
    object PyObject_Vectorcall(object, PyObject**, size_t, PyObject*)
    object PyObject_VectorcallMethod(object, PyObject**, size_t, PyObject*)


cdef object getitem = operator.getitem, last_return_type = None
cdef tuple spare_tuple = None


cdef inline bint takes_a_tuple(function) noexcept:
    """As torch's functions do. Python would make a new one for each call."""
    if not PyCFunction_CheckExact(function):
        return False
    return PyCFunction_GET_FLAGS(function) & ~METH_STATIC == METH_VARARGS | METH_KEYWORDS


cdef inline object call_on(function, leaf):
    global spare_tuple
    cdef tuple args = spare_tuple or tuple([None])
    spare_tuple = None
    swap_in(args, leaf)
    result = (<WithKeywords>PyCFunction_GET_FUNCTION(function))(
        PyCFunction_GET_SELF(function), args, NULL
    )
    if is_only_mine(args):
        swap_in(args, None)
        spare_tuple = args
    return result


cdef inline void swap_in(tuple args, value) noexcept:
    cdef PyObject* old = PyTuple_GET_ITEM(args, 0)
    Py_INCREF(value)
    PyTuple_SET_ITEM(args, 0, value)
    Py_DECREF(<object>old)


cdef object call_target(target, PyObject** values, size_t positional, tuple keywords):
    """`target` is a function, or the name of a method."""
    cdef PyObject* names = <PyObject*>NULL if keywords is None else <PyObject*>keywords
    if type(target) is str:
        if positional == 0:
            raise TypeError(f"{target}() needs a tensor to be called on")
        return PyObject_VectorcallMethod(target, values, positional, names)
    if positional == 1 and keywords is None and takes_a_tuple(target):
        return call_on(target, <object>values[0])
    if target is getitem and positional == 2:
        return (<object>values[0])[<object>values[1]]
    return PyObject_Vectorcall(target, values, positional, names)


cdef object in_tuple_like(example, list trees):
    """As `like_outputs`. The constructor of a `torch.return_types` class is slow."""
    global last_return_type
    cdef Py_ssize_t k
    cls = type(example)
    if cls is not last_return_type:
        if cls is tuple or not is_return_type(cls):
            return like_outputs(example, trees)
        last_return_type = cls
    outputs = PyStructSequence_New(cls)
    for k in range(Py_SIZE(outputs)):
        Py_INCREF(trees[k])
        PyStructSequence_SetItem(outputs, k, trees[k])
    if not PyObject_GC_IsTracked(outputs):
        PyObject_GC_Track(<PyObject*>outputs)
    return outputs
