from libc.stdint cimport int64_t


# A row-major tensor of `size` bytes, or None. `code` is torch's number for the dtype.
cdef object take_spare(int code, int ndim, int64_t* shape, int64_t size)
# For the tensor that was made because there was none.
cdef int note_new(tensor) except -1
