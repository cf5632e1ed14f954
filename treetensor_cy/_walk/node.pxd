from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF


cdef class Deferred:
    # The children of a packed node, which exist only once something reads them.
    cdef dict unfold(self)
    cdef bint has_key(self, name) except -1


cdef object new_node(cls, dict children)
cdef object new_packed_node(cls, Deferred pack)
cdef Deferred pack_of(node)
cdef dict open_node(node)
cdef PyObject* children_if_open(PyObject* node) noexcept
cdef list links_of(node)
cdef bint skips_python_frames() noexcept
cdef Py_ssize_t offset_of(cls, name) except -1


cdef inline PyObject** slot(instance, Py_ssize_t offset) noexcept:
    """One of a plain Python class's `__slots__`."""
    return <PyObject**>(<char*><PyObject*>instance + offset)


cdef inline void fill(instance, Py_ssize_t offset, value) noexcept:
    cdef PyObject* old = slot(instance, offset)[0]
    Py_INCREF(value)
    slot(instance, offset)[0] = <PyObject*>value
    Py_XDECREF(old)
