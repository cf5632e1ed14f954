# List operations for the hot loops, without the checks and regrowth of the general ones.

from cpython.list cimport PyList_GET_ITEM, PyList_New, PyList_SET_ITEM
from cpython.object cimport Py_SIZE, PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF


cdef extern from "Python.h":
    ctypedef struct PyListObject:
        Py_ssize_t allocated

    ctypedef struct PyVarObject:
        Py_ssize_t ob_size


cdef extern from *:
    """
    // In C, since Cython's code for errors would make it too long to inline.
    static inline int push(PyObject* items, PyObject* item) {
        Py_ssize_t size = Py_SIZE(items);
        if (size >= ((PyListObject*)items)->allocated) return PyList_Append(items, item);
        Py_INCREF(item);
        Py_SET_SIZE(items, size + 1);
        PyList_SET_ITEM(items, size, item);
        return 0;
    }
    """
    int push(list items, PyObject* item) except -1


cdef inline list roomy_list(Py_ssize_t room):
    cdef list items = PyList_New(room)
    (<PyVarObject*>items).ob_size = 0
    return items


cdef inline object pop(list items):
    """From a list that is not empty, which keeps its memory."""
    (<PyVarObject*>items).ob_size -= 1
    item = <object>PyList_GET_ITEM(items, Py_SIZE(items))
    Py_XDECREF(<PyObject*>item)
    return item


cdef inline void replace(list items, Py_ssize_t index, void* item) noexcept:
    cdef PyObject* old = PyList_GET_ITEM(items, index)
    Py_INCREF(<object>item)
    PyList_SET_ITEM(items, index, <object>item)
    Py_XDECREF(old)


cdef inline void empty(list items) noexcept:
    """Keeps the list's memory. Nothing else may refer to the list."""
    cdef Py_ssize_t size = Py_SIZE(items), i
    (<PyVarObject*>items).ob_size = 0
    for i in range(size):
        Py_XDECREF(PyList_GET_ITEM(items, i))


cdef inline bint is_only_mine(obj) noexcept:
    """For an object that the caller reaches through one reference of its own."""
    return (<PyObject*>obj).ob_refcnt == 1
