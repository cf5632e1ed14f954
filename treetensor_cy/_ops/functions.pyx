"""From a call of one of our Python functions straight to the executor.

The functions stay Python's, since torch.compile traces their code. Only the C entry through which
Python calls them is replaced. Python before 3.12 does not always use it, and then runs the code.
"""

from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM

from treetensor_cy._ops.executor cimport Executor, call_with_vector
from treetensor_cy._walk.call cimport holds_tree
from treetensor_cy._walk.node cimport skips_python_frames


cdef extern from *:
    """
    static void set_entry(PyObject* function, void* entry) {
    #if PY_VERSION_HEX >= 0x030C0000
        PyFunction_SetVectorcall((PyFunctionObject*)function, (vectorcallfunc)entry);
    #else
        ((PyFunctionObject*)function)->vectorcall = (vectorcallfunc)entry;
    #endif
    }
    static int are_frames_watched() {
        PyInterpreterState* interpreter = PyInterpreterState_Get();
        return _PyInterpreterState_GetEvalFrameFunc(interpreter) != _PyEval_EvalFrameDefault;
    }
    """
    void set_entry(object, void*)
    bint are_frames_watched()  # as they are inside a compiled function
    void* PyVectorcall_Function(object)
    bint PyFunction_Check(object)
    PyObject* PyFunction_GET_CLOSURE(object)
    PyObject* PyCell_GET(PyObject*)
    Py_ssize_t PyVectorcall_NARGS(size_t)
    object PyObject_Vectorcall(object, PyObject**, size_t, PyObject*)

ctypedef object (*Entry)(object, PyObject**, size_t, PyObject*)

cdef Entry run_python_code = NULL


cdef inline bint is_eager() noexcept:
    return skips_python_frames() and not are_frames_watched()


cdef inline PyObject* first_cell_of(function) noexcept:
    return PyCell_GET(PyTuple_GET_ITEM(<object>PyFunction_GET_CLOSURE(function), 0))


cdef int replace_entry(function, Entry entry) except -1:
    global run_python_code
    if not PyFunction_Check(function):
        raise TypeError(f"expected a Python function, got {function!r}")
    if run_python_code == NULL:
        run_python_code = <Entry>PyVectorcall_Function(function)
    set_entry(function, <void*>entry)
    return 0


cdef object call_mirrored(function, PyObject** values, size_t count, PyObject* names):
    cdef PyObject* found = first_cell_of(function)
    if found == NULL or type(<object>found) is not Executor or not is_eager():
        return run_python_code(function, values, count, names)
    cdef Executor executor = <Executor>found
    cdef Py_ssize_t k
    for k in range(PyVectorcall_NARGS(count) + (0 if names == NULL else len(<tuple>names))):
        if holds_tree(<object>values[k]):
            return call_with_vector(executor, values, count, names)
    return PyObject_Vectorcall(executor.target, values, count, names)


def speed_up_function(function):
    """For one that does `executor.run_if_tree`, and has the executor first in its closure."""
    if not function.__closure__ or type(function.__closure__[0].cell_contents) is not Executor:
        raise TypeError(f"{function} does not close over an executor")
    replace_entry(function, call_mirrored)


cdef object executor_for_torch, left_to_python, wrapper_for_ufunc


cdef object call_torch_function(function, PyObject** values, size_t count, PyObject* names):
    """`(cls, func, types, args, kwargs)`; torch leaves out the last if there are none."""
    cdef Py_ssize_t given = PyVectorcall_NARGS(count)
    if names == NULL and 4 <= given <= 5 and values[1] != <PyObject*>left_to_python and is_eager():
        args, kwargs = <object>values[3], <object>values[4] if given == 5 else None
        if type(args) is tuple and (kwargs is None or type(kwargs) is dict):
            return (<Executor?>executor_for_torch(<object>values[1])).dispatch(args, kwargs)
    return run_python_code(function, values, count, names)


def speed_up_torch_function(function, executor_for, exception):
    """For each `func` but the `exception`, it runs `executor_for(func)`."""
    global executor_for_torch, left_to_python
    executor_for_torch, left_to_python = executor_for, exception
    replace_entry(function, call_torch_function)


cdef object call_array_ufunc(function, PyObject** values, size_t count, PyObject* names):
    """`(self, ufunc, method, *inputs)`."""
    cdef Py_ssize_t inputs = PyVectorcall_NARGS(count) - 3
    if inputs < 1 or not is_eager():
        return run_python_code(function, values, count, names)
    wrapper = wrapper_for_ufunc(<object>values[1], <object>values[2])
    return PyObject_Vectorcall(wrapper, values + 3, inputs, names)


def speed_up_array_ufunc(function, wrapper_for):
    global wrapper_for_ufunc
    wrapper_for_ufunc = wrapper_for
    replace_entry(function, call_array_ufunc)
