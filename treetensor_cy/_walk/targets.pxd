from cpython.object cimport PyObject


cdef object call_target(target, PyObject** values, size_t positional, tuple keywords)
cdef object in_tuple_like(example, list trees)
