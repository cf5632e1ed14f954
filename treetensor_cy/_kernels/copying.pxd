# Moving bytes between leaves.

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from treetensor_cy._kernels.descriptor cimport MAX_DIMS, Leaf


cdef extern from *:
    """
    #if defined(__GNUC__)
    #define prefetch(address) __builtin_prefetch(address)
    #else
    #define prefetch(address)
    #endif
    """
    void prefetch(const char* address) noexcept nogil


cdef enum:
    # Beyond this many elements, torch's strided loops beat an element-by-element copy.
    MAX_STRIDED_NUMEL = 512


cdef inline void prefetch_all(char* start, int64_t size) noexcept nogil:
    cdef int64_t line
    for line in range((size + 62) // 64):
        prefetch(start + line * 64)
    prefetch(start + size - 1)


cdef inline void copy_ends(char* target, char* source, int64_t size, size_t end) noexcept nogil:
    memcpy(target, source, end)
    memcpy(target + size - end, source + size - end, end)


cdef inline void copy_bytes(char* target, char* source, int64_t size) noexcept nogil:
    # Most rows are short, and a copy of constant size compiles to one move.
    cdef int64_t done = 0
    if size > 1024:
        memcpy(target, source, size)
    elif size > 128:  # where the compiler would choose `rep movs`, which is slow to start
        while done < size - 64:
            memcpy(target + done, source + done, 64)
            done += 64
        memcpy(target + size - 64, source + size - 64, 64)
    elif size > 64:
        copy_ends(target, source, size, 64)
    elif size > 32:
        copy_ends(target, source, size, 32)
    elif size >= 16:
        copy_ends(target, source, size, 16)
    elif size >= 8:
        copy_ends(target, source, size, 8)
    elif size >= 4:
        copy_ends(target, source, size, 4)
    elif size >= 2:
        copy_ends(target, source, size, 2)
    else:
        target[0] = source[0]


cdef inline bint is_readable(Leaf* leaf) noexcept nogil:
    """Whether `read_all` takes it."""
    return leaf.dense or (leaf.numel <= MAX_STRIDED_NUMEL and leaf.ndim <= MAX_DIMS)


cdef inline char* move_strided(
    char* dense, Leaf* leaf, char* place, int dim, bint writing
) noexcept nogil:
    """Between row-major memory and the part of `leaf` at `place` that starts with `dim`."""
    cdef int64_t i, step, size = leaf.itemsize
    if dim == leaf.ndim:
        copy_bytes(place if writing else dense, dense if writing else place, size)
        return dense + size
    step = leaf.strides[dim] * leaf.stride_unit
    if dim < leaf.ndim - 1:
        for i in range(leaf.shape[dim]):
            dense = move_strided(dense, leaf, place + i * step, dim + 1, writing)
        return dense
    for _ in range(leaf.shape[dim]):
        copy_bytes(place if writing else dense, dense if writing else place, size)
        dense += size
        place += step
    return dense


cdef inline void read_all(char* target, Leaf* leaf) noexcept nogil:
    """The leaf's elements in row-major order."""
    if leaf.dense:
        copy_bytes(target, leaf.data, leaf.numel * leaf.itemsize)
    else:
        move_strided(target, leaf, leaf.data, 0, False)
