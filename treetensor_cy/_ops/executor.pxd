cimport cython

from treetensor_cy._kernels.kernel cimport Kernel
from treetensor_cy._walk.call cimport Binding, Call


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
    cdef bint moves_rows, moves_constants, stacks
    cdef bint maps  # its second argument is what each leaf gets

    cdef int load(self) except -1
    cdef object dispatch(self, tuple args, dict kwargs)
    cdef Executor variant_for(self, tuple args, dict kwargs)
    cdef object execute(self, target, tuple args, dict kwargs)
    cdef bint needs_preparing(self, Call call) except -1
    cdef int run_pending(self, Call call) except -1
    cdef bint follow_plainly(self, Call call) except -1
    cdef object result_of(self, Call call)
