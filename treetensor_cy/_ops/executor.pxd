cimport cython
from cpython.object cimport PyObject

from treetensor_cy._kernels.kernel cimport Kernel
from treetensor_cy._kernels.torch_state cimport Mode
from treetensor_cy._walk.call cimport Binding, Call
from treetensor_cy._walk.small cimport SmallCall


@cython.final
cdef class Executor:
    cdef void* vectorcall
    cdef object __weakref__
    cdef object method  # the Python function that it stands in for, if any
    cdef readonly object op
    cdef object procedure, name, target, choose, family, own_keywords
    cdef dict variants, overrides
    cdef Kernel kernel
    cdef Binding binding
    cdef Py_ssize_t dim_argument  # of an operation along a dim, on one operand; else -1
    cdef bint checks_pending, checks_labels, writes, builds_tree, keeps_shapes, returns_nothing
    cdef bint moves_rows, moves_constants, stacks, joins
    cdef bint takes_small_calls, takes_small_labels
    cdef bint gave_data  # last time; a small call that gives tuples would be bound twice
    cdef bint maps  # its second argument is what each leaf gets

    cdef int load(self) except -1
    cdef object dispatch(self, tuple args, dict kwargs)
    cdef Executor variant_for(self, tuple args, dict kwargs)
    cdef object execute(self, target, tuple args, dict kwargs)
    cdef object run_small(self, target, tuple args, dict kwargs, Mode* mode)
    cdef object execute_small(self, SmallCall* small, dict kwargs, Mode* mode)
    cdef int settle_the_rest(self, Call call) except -1
    cdef bint needs_preparing(self, Call call) except -1
    cdef int run_pending(self, Call call) except -1
    cdef bint follow_plainly(self, Call call) except -1
    cdef object result_of(self, Call call)


cdef object call_with_vector(Executor executor, PyObject** values, size_t count, PyObject* names)
