from cpython.object cimport PyObject

from treetensor_cy._kernels.dlpack cimport DLExchangeTable
from treetensor_cy._kernels.impl cimport Fields
from treetensor_cy._kernels.symbols cimport Symbols


cdef struct Mode:
    bint grad       # gradients are being recorded
    bint inference  # inside torch.inference_mode


cdef struct Access:
    DLExchangeTable* table  # NULL if the fast paths cannot run on this torch
    PyObject* tensor_type
    PyObject* parameter_type
    Fields fields
    Symbols symbols


cdef Access* torch_access() noexcept
cdef bint is_on_general_path() noexcept
cdef bint read_mode(Mode* mode) except -1
cdef bint has_saved_tensor_hooks() except -1
