from cpython.object cimport PyObject
from libc.stdint cimport int64_t


cdef struct Fields:
    # Where a TensorImpl keeps each field, counted in 64-bit words.
    size_t keys       # dispatch keys
    size_t autograd   # null if the tensor has never met autograd
    size_t storage
    size_t ndim
    size_t sizes
    size_t strides
    size_t offset
    size_t dtype      # in the word's low byte
    size_t data       # within the StorageImpl
    size_t deleter    # within the StorageImpl
    size_t device     # within the StorageImpl, in the word's low two bytes; 0 if not found
    int64_t lazy_deleter    # that of copy-on-write memory
    int64_t max_ndim        # more dimensions than this are stored elsewhere
    int64_t normal_keys     # of a plain CPU tensor
    int64_t inference_keys  # and of one made in inference mode


cdef size_t search(int64_t* words, size_t limit, int64_t value) except? 0
cdef bint find_fields(Fields* fields) except -1


cdef inline int64_t* impl_of(PyObject* tensor) noexcept:
    return (<int64_t**>(<char*>tensor + sizeof(PyObject)))[0]
