from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t

from treetensor_cy._kernels.dlpack cimport DLExchangeTable
from treetensor_cy._kernels.impl cimport Fields


cdef struct Mode:
    bint grad       # gradients are being recorded
    bint inference  # inside torch.inference_mode


cdef struct Access:
    DLExchangeTable* table  # NULL if the fast paths cannot run on this torch
    PyObject* tensor_type
    PyObject* parameter_type
    Fields fields
    # torch's own allocation, from its stable C interface. NULL where `wrap` cannot be found.
    int32_t (*allocate)(int64_t, int64_t*, int64_t*, int32_t, int32_t, int32_t, void**) noexcept
    int32_t (*release)(void*) noexcept
    object (*wrap)(void*)


cdef Access* torch_access() noexcept
cdef bint read_mode(Mode* mode) except -1
