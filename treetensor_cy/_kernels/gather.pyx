"""Copying chosen rows: indexing, `index_select` and `repeat_interleave`."""

cimport cython
from libc.stdint cimport int64_t

from treetensor_cy._kernels.aten cimport Operator
from treetensor_cy._kernels.columns cimport columns_have_rank, gather_columns
from treetensor_cy._kernels.copying cimport (
    MAX_STRIDED_NUMEL,
    copy_bytes,
    move_strided,
    prefetch_all,
)
from treetensor_cy._kernels.descriptor cimport (
    FLOAT32,
    FLOAT64,
    FROM_TENSOR,
    MAX_DIMS,
    UINT16,
    UINT64,
    Leaf,
)
from treetensor_cy._kernels.device_rows cimport (
    follow_torch,
    gather_on_device,
    on_host,
    starts_on_device,
)
from treetensor_cy._kernels.kernel cimport Kernel
from treetensor_cy._kernels.leaf cimport (
    describe,
    describe_anywhere,
    is_better_threaded,
    is_on_device,
    is_plain_type,
    read_array,
)
from treetensor_cy._kernels.making cimport new_array, new_tensor
from treetensor_cy._kernels.selection cimport Selection, rows_of, select_repeats, select_rows
from treetensor_cy._kernels.torch_state cimport Mode, has_saved_tensor_hooks
from treetensor_cy._kernels.view_requests cimport is_basic_index
from treetensor_cy._kernels.views cimport index_small_views, index_views
from treetensor_cy._walk.call cimport Call
from treetensor_cy._walk.flat cimport FlatCall, is_on_one_tree, settle
from treetensor_cy._walk.small cimport SmallCall, has_labels
from treetensor_cy._walk.tags cimport ARRAY


cdef enum:
    # Rows of a leaf this large may well not be in the cache, so they are asked for in advance.
    MIN_PREFETCHED_BYTES = 1 << 16
    MAX_PREFETCHED_ROW = 1024
    MAX_ROWS_AHEAD = 128
    MAX_BYTES_AHEAD = 1 << 14  # they have to stay in the first cache until they are copied
    MAX_DIRECT_BYTES = 1 << 17  # beyond this, torch's binding lets other threads run

cdef Operator INDEX_SELECT = Operator("index_select")


cdef inline void copy_rows(char* out, Leaf* leaf, Selection selection, int64_t size) noexcept:
    cdef int64_t* rows = selection.rows.data()
    cdef int64_t stride = selection.row_stride, count = selection.rows.size(), i
    cdef char* source = leaf.data
    if leaf.numel * leaf.itemsize < MIN_PREFETCHED_BYTES or size > MAX_PREFETCHED_ROW:
        for i in range(count):
            copy_bytes(out + i * size, source + rows[i] * stride, size)
        return
    cdef int64_t lead = min(<int64_t>MAX_ROWS_AHEAD, MAX_BYTES_AHEAD // size, count)
    for i in range(-lead, count):
        if i + lead < count:
            prefetch_all(source + rows[i + lead] * stride, size)
        if i >= 0:
            copy_bytes(out + i * size, source + rows[i] * stride, size)


cdef object gather_leaf(Leaf* leaf, Selection selection, bint as_array):
    cdef int64_t shape[MAX_DIMS]
    cdef int64_t size = selection.row_numel * leaf.itemsize, row
    cdef int ndim = selection.ndim + leaf.ndim - selection.depth, dim
    for dim in range(ndim):
        is_row = dim < selection.ndim
        shape[dim] = selection.shape[dim] if is_row else leaf.shape[dim - ndim + leaf.ndim]
    cdef char* out
    if as_array:
        result = new_array(leaf.dtype, ndim, shape, &out)
    else:
        result = new_tensor(leaf.dtype, ndim, shape, &out)
    if not selection.has_dense_rows:
        for row in selection.rows:
            out = move_strided(out, leaf, leaf.data + row * selection.row_stride, 1, False)
    # The constant sizes give scalar fields, the commonest, a loop without a branch.
    elif size == 4:
        copy_rows(out, leaf, selection, 4)
    elif size == 8:
        copy_rows(out, leaf, selection, 8)
    elif size == 1:
        copy_rows(out, leaf, selection, 1)
    else:
        copy_rows(out, leaf, selection, size)
    return result


cdef inline bint gives_row_major(Leaf* leaf, Selection selection) noexcept:
    """Whether torch surely would too, and the rows are dense or short."""
    if selection.has_dense_rows:
        return selection.row_stride >= selection.row_numel * leaf.itemsize
    is_matrix = leaf.ndim == 2 and selection.depth == selection.ndim == 1
    if not is_matrix or selection.rows.size() == 1 or leaf.strides[1] == 0:
        return False
    return 1 < selection.row_numel <= MAX_STRIDED_NUMEL


cdef bint suits_index_select(Leaf* leaf, Selection selection) except -1:
    if leaf.origin != FROM_TENSOR or UINT16 <= leaf.dtype <= UINT64:
        return False
    return selection.depth == selection.ndim == 1


cdef bint describe_with_gradient(tensor, Leaf* leaf, Mode* mode) except -1:
    """Not in half precision, where the two gathers' gradients round apart."""
    cdef Mode without_grad = Mode(False, mode.inference)
    if not describe(tensor, leaf, &without_grad) or leaf.dtype not in (FLOAT32, FLOAT64):
        return False
    return not has_saved_tensor_hooks()


cdef object index_select(tensor, rows, double size):
    if size <= MAX_DIRECT_BYTES and INDEX_SELECT.exists():
        return INDEX_SELECT.call([tensor, 0, rows])
    return tensor.index_select(0, rows)


cdef int gather_data(FlatCall* call, Selection selection, Mode* mode) except -1:
    cdef Leaf leaf
    cdef size_t i
    cdef bint as_array = call.data_tag == ARRAY, is_plain
    cdef double size
    cdef int64_t length = -1  # of the leaves that `rows` is for
    rows = None
    if selection is None or not is_on_one_tree(call):
        return 0
    for i in range(call.size):
        if not call.pending[i]:
            continue
        tensor = <object>call.leaves[i]
        is_plain = read_array(tensor, &leaf) if as_array else describe(tensor, &leaf, mode)
        if not is_plain and (as_array or not describe_with_gradient(tensor, &leaf, mode)):
            continue
        if not selection.fit(&leaf) or selection.ndim == 0:
            continue
        if not gives_row_major(&leaf, selection):
            continue
        size = <double>selection.row_numel * leaf.itemsize * selection.rows.size()
        # torch's quickest gather, for its threads or for a gradient.
        if (not is_plain or is_better_threaded(size)) and suits_index_select(&leaf, selection):
            if leaf.shape[0] != length:
                rows, length = rows_of(selection), leaf.shape[0]
            settle(call, i, index_select(tensor, rows, size))
        elif is_plain:
            settle(call, i, gather_leaf(&leaf, selection, as_array))
    return 0


cdef int gather(Call call, Selection selection, Mode* mode) except -1:
    cdef FlatCall flat
    if selection is None or not call.flatten(&flat) or not is_on_one_tree(&flat):
        return 0
    gather_data(&flat, selection, mode)
    if call.has_columns and not call.has_pending() and columns_have_rank(call, selection.depth):
        gather_columns(call, selection)
    return 0


@cython.final
cdef class Index(Kernel):
    """`tree[index]`: views for integers and slices, else copies."""

    def __init__(self):
        self.reads_packs = self.takes_small_calls = self.moves_small_columns = True

    cdef bint run_small(self, SmallCall* call, Mode* mode) except -1:
        if call.flat.count != 2 or call.flat.arguments[1].is_leading:
            return False
        index = <object>call.flat.arguments[1].value
        if is_basic_index(index):
            call.is_vouched_for = True
            return index_small_views(call, index, mode)
        if has_labels(call) or is_on_device(<object>call.flat.leaves[0]):
            return False
        gather_data(&call.flat, select_rows(index, mode, False), mode)
        return True

    cdef int run(self, Call call, family, Mode* mode) except -1:
        index = call.values[1]
        if not is_basic_index(index):
            if starts_on_device(call) and call.binding.data_tag != ARRAY:
                return gather_on_device(call, index, mode)
            return gather(call, select_rows(index, mode, False), mode)
        call.is_vouched_for = True
        return index_views(call, index, mode)


cdef bint is_along_rows(Call call, dim) except -1:
    return type(dim) is int and dim == 0 and len(call.values) == 3


@cython.final
cdef class IndexSelect(Kernel):
    def __init__(self):
        self.reads_packs = True

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef Leaf leaf
        if len(call.values) != 3 or call.keywords not in (None, ("index",), ("dim", "index")):
            return 0
        cdef bint on_device = starts_on_device(call)
        if on_device and not call.has_columns:
            return 0
        index = call.values[2]
        if not is_along_rows(call, call.values[1]) or not describe_anywhere(index, &leaf, mode):
            return 0
        index = on_host(index) if on_device else index
        cdef Selection selection = select_rows(index, mode, False) if leaf.ndim == 1 else None
        if selection is not None:
            selection.is_index = False
        return follow_torch(call, selection, mode) if on_device else gather(call, selection, mode)


@cython.final
cdef class RepeatInterleave(Kernel):
    def __init__(self):
        self.reads_packs = True

    cdef int run(self, Call call, family, Mode* mode) except -1:
        if len(call.values) != 3 or call.keywords not in (None, ("dim",), ("repeats", "dim")):
            return 0
        repeats = call.values[1]
        if type(repeats) is not int and not is_plain_type(repeats):
            return 0
        if not is_along_rows(call, call.values[2]):
            return 0
        if not starts_on_device(call):
            return gather(call, select_repeats(repeats, mode), mode)
        if call.has_columns:
            follow_torch(call, select_repeats(on_host(repeats), mode), mode)
        return 0
