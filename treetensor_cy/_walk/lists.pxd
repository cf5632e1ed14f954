# List operations for the hot loops, without the checks and regrowth of the general ones.

from cpython.list cimport PyList_GET_ITEM, PyList_New, PyList_SET_ITEM
from cpython.object cimport Py_SIZE, PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF


cdef extern from "Python.h":
    ctypedef struct PyListObject:
        Py_ssize_t allocated

    ctypedef struct PyVarObject:
        Py_ssize_t ob_size


cdef inline list roomy_list(Py_ssize_t room):
    cdef list items = PyList_New(room)
    (<PyVarObject*>items).ob_size = 0
    return items


cdef inline int push(list items, PyObject* item) except -1:
    cdef Py_ssize_t size = Py_SIZE(items)
    if size < (<PyListObject*>items).allocated:
        Py_INCREF(<object>item)
        (<PyVarObject*>items).ob_size = size + 1
        PyList_SET_ITEM(items, size, <object>item)
    else:
        items.append(<object>item)
    return 0


cdef inline void replace(list items, Py_ssize_t index, PyObject* item) noexcept:
    cdef PyObject* old = PyList_GET_ITEM(items, index)
    Py_INCREF(<object>item)
    PyList_SET_ITEM(items, index, <object>item)
    Py_XDECREF(old)
