"""An index on the first one or two dimensions, read once for all the leaves that share those."""

cimport cython
from cpython.slice cimport PySlice_AdjustIndices, PySlice_Unpack
from libc.stdint cimport int32_t
from libc.string cimport memcpy
from libcpp.algorithm cimport sort, unique

from treetensor_cy._kernels.descriptor cimport BOOL, INT32, INT64
from treetensor_cy._kernels.leaf cimport describe_data, same_shape
from treetensor_cy._kernels.making cimport new_tensor


cdef enum:  # what `read_part` found
    UNREADABLE
    BASIC
    ADVANCED

# Most selections live for one call, so each hands its memory on to the next.
cdef vector[int64_t] spare_rows
cdef size_t MAX_SPARE_ROWS = 1 << 14
cdef int64_t MAX_REPEATED_ROWS = 1 << 24


cdef bint read_slice(
    index, int64_t length, int64_t* start, int64_t* step, int64_t* count
) except -1:
    """False for what torch refuses or reads in its own way, such as a step below 1."""
    cdef Py_ssize_t first, stop, stride
    for bound in ((<slice>index).start, (<slice>index).stop, (<slice>index).step):
        if bound is not None and type(bound) is not int:
            return False
    if (<slice>index).step is not None and not 0 < (<slice>index).step < 1 << 31:
        return False
    PySlice_Unpack(index, &first, &stop, &stride)
    count[0] = PySlice_AdjustIndices(length, &first, &stop, stride)
    start[0], step[0] = first, stride
    return True


cdef void read_mask(Leaf* mask, vector[int64_t]& rows) noexcept:
    cdef int64_t i, count = 0
    rows.resize(mask.numel + 1)
    cdef int64_t* chosen = rows.data()
    for i in range(mask.numel):  # without a branch, which a random mask would miss
        chosen[count] = i
        count += mask.data[i] != 0
    rows.resize(count)


@cython.final
@cython.freelist(4)
@cython.no_gc
cdef class Selection:
    def __cinit__(self):
        self.rows.swap(spare_rows)
        self.lengths[0] = -1

    def __dealloc__(self):
        if spare_rows.capacity() < self.rows.capacity() <= MAX_SPARE_ROWS:
            self.rows.swap(spare_rows)

    cdef bint fit(self, Leaf* leaf) except -1:
        """Whether it chooses rows of this leaf, all in range. The fields then describe them."""
        cdef int dim
        cdef int64_t numel = 1
        if leaf.ndim < self.depth:
            return False
        if not same_shape(leaf.shape, self.lengths, self.depth):
            for dim in range(self.depth):
                self.lengths[dim] = leaf.shape[dim]
            self.rows.clear()
            self.ndim = 0
            self.is_valid = self.read_index() if self.repeats is None else self.read_repeats()
            self.is_valid &= not self.rows.empty()
        self.has_dense_rows = True
        for dim in range(leaf.ndim - 1, self.depth - 1, -1):
            if not leaf.dense:
                self.has_dense_rows &= leaf.strides[dim] * leaf.stride_unit == numel * leaf.itemsize
            numel *= leaf.shape[dim]
        self.row_numel, self.row_stride = numel, numel * leaf.itemsize
        if not leaf.dense:
            self.row_stride = leaf.strides[self.depth - 1] * leaf.stride_unit
            if self.depth == 2 and leaf.strides[0] != leaf.strides[1] * leaf.shape[1]:
                return False
        return self.is_valid and self.ndim + leaf.ndim - self.depth <= MAX_DIMS

    cdef bint has_repeats(self) except -1:
        cdef vector[int64_t] rows = self.rows
        sort(rows.begin(), rows.end())
        return unique(rows.begin(), rows.end()) != rows.end()

    cdef bint read_index(self) except -1:
        cdef Leaf mask
        if self.depth == 1:
            part = self.index[0] if type(self.index) is tuple else self.index
            return self.read_part(part, self.lengths[0], self.rows) != UNREADABLE
        if type(self.index) is not tuple:
            if not describe_data(self.index, &mask, &self.mode) or not mask.dense:
                return False
            if mask.ndim != 2 or not same_shape(mask.shape, self.lengths, 2):
                return False
            read_mask(&mask, self.rows)
            self.ndim, self.shape[0] = 1, self.rows.size()
            return True

        cdef vector[int64_t] outer, inner
        cdef int first = self.read_part(self.index[0], self.lengths[0], outer), ndim = self.ndim
        cdef int second = self.read_part(self.index[1], self.lengths[1], inner)
        cdef size_t i
        cdef int64_t row, place
        if first == UNREADABLE or second == UNREADABLE:
            return False
        if first == ADVANCED and second == ADVANCED:  # they pair up
            if self.ndim != 2 * ndim or not same_shape(self.shape, self.shape + ndim, ndim):
                return False
            self.ndim = ndim
            for i in range(outer.size()):
                self.rows.push_back(outer[i] * self.lengths[1] + inner[i])
            return True
        self.rows.reserve(outer.size() * inner.size())
        for row in outer:
            for place in inner:
                self.rows.push_back(row * self.lengths[1] + place)
        return True

    cdef int read_part(self, part, int64_t length, vector[int64_t]& rows) except -1:
        """Fills `rows`, and adds the part's dimensions to the shape."""
        cdef Leaf leaf
        cdef int64_t i, start, step, count
        if type(part) is slice:
            if not read_slice(part, length, &start, &step, &count):
                return UNREADABLE
            rows.resize(count)
            for i in range(count):
                rows[i] = start + i * step
            self.shape[self.ndim] = count
            self.ndim += 1
            return BASIC

        if type(part) is list:
            for item in <list>part:
                if type(item) is not int or not describe_data(item, &leaf, &self.mode):
                    return UNREADABLE
                rows.push_back(leaf.scratch[0])
            leaf.ndim, leaf.dtype = 1, BOOL  # its shape is that of `rows`, as for a mask
        elif not describe_data(part, &leaf, &self.mode) or not leaf.dense or leaf.ndim > 3:
            return UNREADABLE
        elif leaf.dtype == INT64:
            rows.assign(<int64_t*>leaf.data, <int64_t*>leaf.data + leaf.numel)
        elif leaf.dtype == INT32:
            rows.assign(<int32_t*>leaf.data, <int32_t*>leaf.data + leaf.numel)
        elif leaf.dtype == BOOL and leaf.ndim == 1 and leaf.numel == length and self.is_index:
            read_mask(&leaf, rows)
        else:
            return UNREADABLE
        for i in range(leaf.ndim):
            self.shape[self.ndim] = rows.size() if leaf.dtype == BOOL else leaf.shape[i]
            self.ndim += 1
        if not normalise(rows.data(), rows.size(), length, self.is_index):
            return UNREADABLE
        return ADVANCED if leaf.ndim > 0 else BASIC

    cdef bint read_repeats(self) except -1:
        cdef Leaf counts
        cdef int64_t row, count, length = self.lengths[0]
        if not describe_data(self.repeats, &counts, &self.mode) or counts.dtype != INT64:
            return False
        if not counts.dense or counts.ndim > 1 or counts.numel not in (1, length):
            return False
        for row in range(length):
            count = (<int64_t*>counts.data)[row if counts.numel > 1 else 0]
            if not 0 <= count <= MAX_REPEATED_ROWS - <int64_t>self.rows.size():
                return False
            for _ in range(count):
                self.rows.push_back(row)
        self.ndim, self.shape[0] = 1, self.rows.size()
        return True


cdef inline bint normalise(
    int64_t* rows, size_t count, int64_t length, bint allows_negative
) noexcept:
    cdef size_t i
    cdef int64_t outside = 0
    for i in range(count):
        rows[i] += (rows[i] >> 63) & (length if allows_negative else 0)
        outside |= rows[i] | <int64_t>(<size_t>length - 1 - <size_t>rows[i])
    return outside >= 0


cdef Selection select_rows(index, Mode* mode, bint with_slices):
    """None for an index that plainly is not integers or a mask, or with `with_slices` slices."""
    cdef Selection selection = Selection.__new__(Selection)
    cdef Leaf leaf
    selection.index, selection.mode, selection.is_index = index, mode[0], True
    selection.depth = 1
    if type(index) is tuple:
        selection.depth = len(<tuple>index)
        for part in <tuple>index:
            if type(part) is slice and not with_slices:
                return None
    elif type(index) is slice:
        return selection if with_slices else None
    elif type(index) is not int and describe_data(index, &leaf, mode) and leaf.dtype == BOOL:
        selection.depth = leaf.ndim
    return selection if 1 <= selection.depth <= 2 else None


cdef Selection select_repeats(repeats, Mode* mode):
    cdef Selection selection = Selection.__new__(Selection)
    selection.repeats, selection.mode, selection.depth = repeats, mode[0], 1
    return selection


cdef object rows_of(Selection selection):
    cdef char* data
    rows = new_tensor(INT64, 1, selection.shape, &data)
    memcpy(data, selection.rows.data(), selection.rows.size() * sizeof(int64_t))
    return rows
