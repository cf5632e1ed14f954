# The parts of DLPack's C ABI, major version 1, that the kernels use.

from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef enum:
    DL_MAJOR = 1
    DL_CPU = 1

cdef enum:
    DL_INT = 0
    DL_UINT = 1
    DL_FLOAT = 2
    DL_BFLOAT = 4
    DL_COMPLEX = 5
    DL_BOOL = 6


cdef struct DLTensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset


cdef struct DLManagedTensor:
    uint32_t major
    uint32_t minor
    void* context
    void (*deleter)(DLManagedTensor*) noexcept nogil
    uint64_t flags
    DLTensor tensor


cdef struct DLExchangeTable:
    uint32_t major
    uint32_t minor
    void* previous
    void* allocate
    void* export_owned
    int (*wrap)(DLManagedTensor*, PyObject**) except -1
    int (*describe)(PyObject*, DLTensor*) noexcept
    void* current_stream
