cdef class FileLock:
    cdef int descriptor
    cdef int[2] watched       # the mapped files' descriptors
    cdef long long[2] sizes   # and what their sizes must be
    cdef object name

    cdef bint acquire(self, bint to_write) except -1
    cdef void release(self) noexcept
