"""A lock among processes, which the system releases when its holder dies.

It is a POSIX record lock, so it belongs to the process: a forked child does not inherit it, and
closing any descriptor of the file drops it. Threads are kept apart by the GIL, which is held
from `acquire` to `release`, and while the file is opened or closed.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EACCES, EAGAIN, EINTR, errno

import os


cdef extern from *:
    """
    enum { TO_READ, TO_WRITE, TO_RELEASE };
    #ifdef _WIN32
    #define open_file(path, to_write) (errno = ENOSYS, -1)
    #define close_file(file)
    #define size_of_file(file) -1
    #define lock_bytes(file, purpose, start, count, waits) -1
    #else
    #include <fcntl.h>
    #include <unistd.h>
    #define open_file(path, to_write) open(path, O_CLOEXEC | ((to_write) ? O_RDWR : O_RDONLY))
    #define close_file(file) close(file)
    #define size_of_file(file) lseek(file, 0, SEEK_END)
    static int lock_bytes(int file, int purpose, int start, int count, int waits) {
        struct flock request = {};
        request.l_type = purpose == TO_READ ? F_RDLCK : purpose == TO_WRITE ? F_WRLCK : F_UNLCK;
        request.l_start = start;
        request.l_len = count;
        return fcntl(file, waits ? F_SETLKW : F_SETLK, &request);
    }
    #endif
    """
    enum:
        TO_READ
        TO_WRITE
        TO_RELEASE
        EDEADLK

    int open_file(const char* path, bint to_write)
    void close_file(int file)
    long long size_of_file(int file)
    int lock_bytes(int file, int purpose, int start, int count, bint waits)


cdef enum:
    # A waiting writer holds the gate, so that a stream of readers cannot keep it out for ever.
    GATE
    DATA


@cython.final
cdef class FileLock:
    """`watched` are the descriptors of the two mapped files, which must keep their sizes."""

    def __cinit__(self):
        self.descriptor = -1

    def __init__(self, path, bint may_write, watched):
        self.name = os.path.dirname(path)
        for k in range(2):
            self.watched[k] = watched[k]
            self.sizes[k] = size_of_file(watched[k])
        self.descriptor = open_file(os.fsencode(path), may_write)
        cdef int code = errno
        if self.descriptor < 0:
            raise OSError(code, os.strerror(code), path)

    def __dealloc__(self):
        if self.descriptor >= 0:
            close_file(self.descriptor)

    cdef bint acquire(self, bint to_write) except -1:
        """False if it has to be tried again, since Python code may have run in between."""
        cdef int file = self.descriptor, failed, code
        if to_write:
            failed = lock_bytes(file, TO_WRITE, GATE, 2, False)
            if failed and errno in (EACCES, EAGAIN):
                failed = lock_bytes(file, TO_WRITE, GATE, 1, True)
                failed = failed or lock_bytes(file, TO_WRITE, DATA, 1, True)
        else:
            failed = lock_bytes(file, TO_READ, GATE, 2, True)
            failed = failed or lock_bytes(file, TO_RELEASE, GATE, 1, False)
        if failed:
            code = errno
            self.release()
            if code != EINTR and code != EDEADLK:
                raise OSError(code, os.strerror(code), self.name)
            PyErr_CheckSignals()
            return False
        # Reading a mapping beyond the end of its file would kill the process.
        for k in range(2):
            if size_of_file(self.watched[k]) < self.sizes[k]:
                self.release()
                raise ValueError(f"the buffer at {self.name!r} was truncated while it was open")
        return True

    cdef void release(self) noexcept:
        lock_bytes(self.descriptor, TO_RELEASE, GATE, 2, False)
