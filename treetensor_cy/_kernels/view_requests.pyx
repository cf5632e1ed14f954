"""What an index, a reshape or a split does to a shape and its strides. No tensor is touched."""

from treetensor_cy._kernels.geometry cimport (
    make_row_major,
    narrow,
    numel_of,
    remove_dim,
    select,
    unsqueeze,
)
from treetensor_cy._kernels.selection cimport read_slice


cdef bint is_basic_index(index) except -1:
    if type(index) is not tuple:
        return type(index) is int or type(index) is slice or index is None or index is Ellipsis
    for part in <tuple>index:
        if type(part) is tuple or not is_basic_index(part):
            return False
    return True


cdef bint apply_part(part, Geometry* view, int* dim, int* source, Request* request) except -1:
    """`dim` counts the result's dimensions, and `source` the leaf's."""
    cdef int64_t start, step, count
    if type(part) is slice:
        if dim[0] >= view.ndim or not read_slice(part, view.shape[dim[0]], &start, &step, &count):
            return False
        narrow(view, dim[0], start, count, step)
        dim[0] += 1
        if (<slice>part).start is (<slice>part).stop is (<slice>part).step is None:
            source[0] += 1
            return True
    elif part is None:
        if not unsqueeze(view, dim[0]):
            return False
        dim[0] += 1
    elif not is_small_int(part) or not select(view, dim[0], part):
        return False
    request.first, request.stop = min(request.first, source[0]), source[0] + 1
    source[0] += part is not None
    return True


cdef bint apply_index(index, Geometry* view, Request* request) except -1:
    cdef int dim = 0, source = 0, skipped
    request.first, request.stop = MAX_DIMS, 0
    if type(index) is not tuple:
        return index is Ellipsis or apply_part(index, view, &dim, &source, request)
    skipped = view.ndim
    for part in <tuple>index:
        skipped -= part is not None and part is not Ellipsis
    for part in <tuple>index:
        if part is not Ellipsis:
            if not apply_part(part, view, &dim, &source, request):
                return False
        elif skipped < 0:
            return False
        else:
            dim, source, skipped = dim + skipped, source + skipped, -1
    return True


cdef bint index_geometry(index, Geometry* view) except -1:
    cdef Request request
    return apply_index(index, view, &request)


cdef bint reshape(Geometry* view, Request* request) noexcept:
    cdef int64_t numel = numel_of(view, 0), known = 1
    cdef int dim, unknown = -1
    for dim in range(request.count):
        if request.numbers[dim] == -1 and unknown < 0:
            unknown = dim
        elif not 0 < request.numbers[dim] <= numel // known:
            return False
        else:
            known *= request.numbers[dim]
        view.shape[dim] = request.numbers[dim]
    if unknown >= 0:
        view.shape[unknown] = numel // known
    view.ndim = request.count
    return numel_of(view, 0) == numel


cdef int64_t piece_size(Request* request, int64_t length) noexcept:
    cdef int64_t given = request.numbers[0]
    if request.change == CHUNK:
        return (length - 1) // given + 1
    return given if request.change == SPLIT else 1


cdef bint apply(Request* request, index, Geometry* view, bint is_dense) except -1:
    cdef int64_t size, start
    cdef int dim, last
    if request.change == INDEX:
        return apply_index(index, view, request)
    if request.change == RESHAPE:
        request.first, request.stop = 0, MAX_DIMS + 1
        if not is_dense or not reshape(view, request):
            return False
        make_row_major(view)
        return True
    if request.change == UNSQUEEZE:
        dim = last = wrapped(request.numbers[0], view.ndim + 1)
        if dim < 0 or not unsqueeze(view, dim):
            return False
    elif request.change == FLATTEN:
        dim = wrapped(request.numbers[0] if request.count > 0 else 0, view.ndim)
        last = wrapped(request.numbers[1] if request.count > 1 else -1, view.ndim)
        if not is_dense or not 0 <= dim < last:
            return False
        for _ in range(dim, last):
            view.shape[dim] *= view.shape[dim + 1]
            remove_dim(view, dim + 1)
        make_row_major(view)
    else:
        dim = last = split_dim(request, view.ndim)
        size = piece_size(request, view.shape[dim])
        if request.change == UNBIND:
            select(view, dim, request.piece)
        else:
            start = request.piece * size
            narrow(view, dim, start, min(size, view.shape[dim] - start), 1)
    request.first, request.stop = dim, last + 1
    return True
