# A view of a leaf's memory, and the changes that torch's view operations make to one.

from libc.stdint cimport int64_t

from treetensor_cy._kernels.descriptor cimport MAX_DIMS, Leaf


cdef struct Geometry:
    int ndim
    int64_t offset  # from the leaf's first element. Like the strides, it counts elements
    int64_t shape[MAX_DIMS]
    int64_t strides[MAX_DIMS]


cdef inline void start_from(Geometry* view, Leaf* leaf) noexcept:
    """For a tensor or an array of up to MAX_DIMS dimensions."""
    cdef int dim
    view.ndim, view.offset = leaf.ndim, 0
    for dim in range(leaf.ndim):
        view.shape[dim], view.strides[dim] = leaf.shape[dim], leaf.strides[dim]
        if leaf.stride_unit != leaf.itemsize:
            view.strides[dim] //= leaf.itemsize


cdef inline int64_t numel_of(Geometry* view, int first) noexcept:
    cdef int64_t numel = 1
    cdef int dim
    for dim in range(first, view.ndim):
        numel *= view.shape[dim]
    return numel


cdef inline void remove_dim(Geometry* view, int removed) noexcept:
    cdef int dim
    view.ndim -= 1
    for dim in range(removed, view.ndim):
        view.shape[dim], view.strides[dim] = view.shape[dim + 1], view.strides[dim + 1]


cdef inline bint select(Geometry* view, int dim, int64_t index) noexcept:
    if dim >= view.ndim or not -view.shape[dim] <= index < view.shape[dim]:
        return False
    view.offset += (index + view.shape[dim] if index < 0 else index) * view.strides[dim]
    remove_dim(view, dim)
    return True


cdef inline void narrow(
    Geometry* view, int dim, int64_t start, int64_t count, int64_t step
) noexcept:
    view.offset += start * view.strides[dim]
    view.shape[dim] = count
    view.strides[dim] *= step


cdef inline bint unsqueeze(Geometry* view, int added) noexcept:
    cdef int dim
    if added > view.ndim or view.ndim == MAX_DIMS:
        return False
    cdef int64_t stride = view.shape[added] * view.strides[added] if added < view.ndim else 1
    for dim in range(view.ndim, added, -1):
        view.shape[dim], view.strides[dim] = view.shape[dim - 1], view.strides[dim - 1]
    view.shape[added], view.strides[added] = 1, stride
    view.ndim += 1
    return True


cdef inline void make_row_major(Geometry* view) noexcept:
    cdef int64_t stride = 1
    cdef int dim
    for dim in range(view.ndim - 1, -1, -1):
        view.strides[dim] = stride
        stride *= view.shape[dim]
