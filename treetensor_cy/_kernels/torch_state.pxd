from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from treetensor_cy._kernels.dlpack cimport DLExchangeTable


cdef struct Mode:
    bint grad       # gradients are being recorded
    bint inference  # inside torch.inference_mode


cdef struct Access:
    DLExchangeTable* table    # NULL if this torch offers none that we can use
    PyObject* tensor_type
    PyObject* parameter_type
    size_t keys_word          # word of a TensorImpl that holds its dispatch keys
    size_t autograd_word      # word that points to its autograd record, or is 0
    uint64_t normal_keys      # dispatch keys of a plain CPU tensor
    uint64_t inference_keys   # and of one made in inference mode


cdef Access* torch_access() noexcept
cdef bint read_mode(Mode* mode) except -1


cdef inline uint64_t* impl_of(PyObject* tensor) noexcept:
    return (<uint64_t**>(<char*>tensor + sizeof(PyObject)))[0]
