from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from treetensor_cy._kernels.descriptor cimport MAX_DIMS, DType, Leaf
from treetensor_cy._walk.structure cimport Structure


cpdef enum Form:
    DENSE    # always `size` bytes
    TEXT     # a string, as UTF-8, or None
    BYTES    # bytes or None
    ENCODED  # bytes that Python code makes and reads
    FIXED    # the same for all rows, and not stored


cdef struct Field:
    Form form
    int64_t offset
    int64_t size
    int64_t length_offset  # of an int32 that counts units of `unit` bytes, or is -1 for None
    int64_t unit
    DType dtype
    int ndim
    int64_t shape[MAX_DIMS]


cdef struct Source:
    bint is_given
    Leaf leaf
    int64_t step      # in bytes, from one row to the next
    PyObject* items   # for a field with a length: a list, with one item for each row or for all


cdef class Codec:
    cdef vector[Field] fields
    cdef readonly int64_t size   # of a record, in bytes
    cdef Structure structure
    cdef list specs              # each field's Python object
    cdef object family, column
    # The planned write. It borrows from the values, so no Python code may run until it is made.
    cdef vector[Source] sources
    cdef int64_t first_byte, stop_byte

    cdef list match(self, row, bint is_batch)
    cdef int64_t plan(self, list values, bint is_batch) except -2
    cdef int plan_encoded(self, list values, int64_t count) except -1
    cdef void put(self, char* record, int64_t row) noexcept
    cdef Reading start_reading(self, int ndim, int64_t* shape, bint with_dense)


cdef class Reading:
    cdef Codec codec
    cdef int ndim
    cdef int64_t shape[MAX_DIMS]
    cdef int64_t count
    cdef list leaves
    cdef vector[char*] outputs

    cdef void copy(self, char** records) noexcept
    cdef list finish(self)
    cdef object tree(self)
