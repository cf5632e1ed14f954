"""Loops over the items of a ragged buffer. Each gives None for what only torch can do.

Item `i` is rows `offsets[i]:offsets[i + 1]`.
"""

from cpython.slice cimport PySlice_Unpack
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from treetensor_cy._kernels cimport loops
from treetensor_cy._kernels.copying cimport copy_bytes
from treetensor_cy._kernels.descriptor cimport (
    FLOAT32,
    FLOAT64,
    FROM_TENSOR,
    INT64,
    MAX_DIMS,
    Leaf,
)
from treetensor_cy._kernels.leaf cimport describe, is_better_threaded, read_array
from treetensor_cy._kernels.making cimport new_array, new_tensor
from treetensor_cy._kernels.loops cimport Runs, Ufunc
from treetensor_cy._kernels.torch_state cimport Mode, read_mode


cdef dict ARITHMETIC = {
    "add": loops.ADD, "sub": loops.SUBTRACT, "mul": loops.MULTIPLY, "div": loops.DIVIDE
}

ctypedef fused Number:
    float
    double
    int64_t


cdef struct Items:
    Mode mode
    Leaf values
    int64_t* offsets
    int64_t count
    int64_t row_size  # in bytes


cdef int64_t* read_numbers(array, int64_t count) except? NULL:
    cdef Leaf leaf
    if not read_array(array, &leaf) or leaf.dtype != INT64 or not leaf.dense or leaf.numel != count:
        return NULL
    return <int64_t*>leaf.data


cdef bint read_items(values, offsets, Items* items) except -1:
    cdef Mode* mode = &items.mode
    cdef Leaf* leaf = &items.values
    cdef int64_t i
    if not read_mode(mode) or not describe(values, leaf, mode) or leaf.origin != FROM_TENSOR:
        return False
    items.count = len(offsets) - 1
    items.offsets = read_numbers(offsets, items.count + 1)
    if not leaf.dense or not 0 < leaf.ndim <= MAX_DIMS or items.offsets == NULL:
        return False
    items.row_size = leaf.numel // leaf.shape[0] * leaf.itemsize
    for i in range(items.count):
        if items.offsets[i] > items.offsets[i + 1]:
            return False
    cdef double size = <double>items.offsets[items.count] * items.row_size
    return items.offsets[0] == 0 and size > 0 and not is_better_threaded(size)


cdef inline bint is_whole_buffer(Items* items) noexcept:
    return items.offsets[items.count] == items.values.shape[0]


cdef object new_rows(Items* items, char** data):
    cdef int64_t shape[MAX_DIMS]
    memcpy(shape, items.values.shape, items.values.ndim * sizeof(int64_t))
    shape[0] = items.offsets[items.count]
    return new_tensor(items.values.dtype, items.values.ndim, shape, data)


def join_runs(buffer, starts, offsets):
    """The items end to end, from a buffer in which they begin at `starts`."""
    cdef Items items
    cdef int64_t i, length
    cdef char* out
    cdef int64_t* first = read_numbers(starts, len(offsets) - 1)
    if first == NULL or not read_items(buffer, offsets, &items):
        return None
    result = new_rows(&items, &out)
    for i in range(items.count):
        length = items.offsets[i + 1] - items.offsets[i]
        if not 0 <= first[i] <= items.values.shape[0] - length:
            return None
        if length:
            source = items.values.data + first[i] * items.row_size
            copy_bytes(out + items.offsets[i] * items.row_size, source, length * items.row_size)
    return result


def repeat_rows(values, offsets):
    """Row `i` of `values` for each row of item `i`."""
    cdef Items items
    cdef int64_t i, length, width
    cdef char* out
    if not read_items(values, offsets, &items) or items.values.shape[0] != items.count:
        return None
    result, width = new_rows(&items, &out), items.row_size // items.values.itemsize
    for i in range(items.count):
        length = items.offsets[i + 1] - items.offsets[i]
        place = out + items.offsets[i] * items.row_size
        source = items.values.data + i * items.row_size
        if length and width == 1:
            loops.repeat(place, source, 1, 1, length, items.values.itemsize)
        elif length:
            loops.repeat(place, source, length, width, 1, items.values.itemsize)
    return result


def combine_items(str name, values, per_item, offsets):
    """Floating arithmetic with one number for each item, which saves repeating those."""
    cdef Items items
    cdef Leaf numbers
    cdef char* out
    if name not in ARITHMETIC or not read_items(values, offsets, &items):
        return None
    if not describe(per_item, &numbers, &items.mode) or not numbers.dense:
        return None
    if numbers.dtype != items.values.dtype or numbers.dtype not in (FLOAT32, FLOAT64):
        return None
    if numbers.numel != items.count or not is_whole_buffer(&items):
        return None
    cdef Ufunc ufunc = ARITHMETIC[name]
    cdef Runs runs = Runs(items.offsets + 1, items.count, items.row_size // numbers.itemsize)
    result = new_rows(&items, &out)
    loops.combine_runs(ufunc, numbers.dtype, out, items.values.data, numbers.data, runs)
    return result


def slice_runs(starts, lengths, slice part not None):
    """Where that slice of each item starts, how long it is, and the offsets of those lengths."""
    cdef const int64_t[:] first = starts, length = lengths
    cdef Py_ssize_t count = len(length), i, start, stop, step, begin, end
    cdef int64_t shape[2]
    cdef int64_t* out[3]
    PySlice_Unpack(part, &start, &stop, &step)
    if step < 1 or len(first) != count:
        raise ValueError("step must be greater than zero")
    shape[0], shape[1] = count, 1
    found = new_array(INT64, 1, shape, <char**>out), new_array(INT64, 2, shape, <char**>out + 1)
    shape[0] += 1
    offsets = new_array(INT64, 1, shape, <char**>out + 2)
    out[2][0] = 0
    for i in range(count):
        begin = max(0, start + length[i]) if start < 0 else min(start, length[i])
        end = max(0, stop + length[i]) if stop < 0 else min(stop, length[i])
        out[0][i], out[1][i] = first[i] + begin, max(0, end - begin)
        if step > 1 and end > begin:
            out[1][i] = (end - begin - 1) // step + 1
        out[2][i + 1] = out[2][i] + out[1][i]
    return *found, offsets


cdef void add_up(Number* out, Number* values, Items* items) noexcept:
    """Floats add up as doubles, as in torch; integers wrap."""
    cdef int64_t width = items.row_size // sizeof(Number), i, feature, row
    cdef double real
    cdef size_t whole
    for i in range(items.count):
        for feature in range(width):
            real, whole = 0, 0
            for row in range(items.offsets[i], items.offsets[i + 1]):
                if Number is int64_t:
                    whole += values[row * width + feature]
                    out[row * width + feature] = whole
                else:
                    real += values[row * width + feature]
                    out[row * width + feature] = real


def cumsum_items(values, offsets):
    cdef Items items
    cdef char* out
    if not read_items(values, offsets, &items):
        return None
    if items.values.dtype not in (FLOAT32, FLOAT64, INT64):
        return None
    if not is_whole_buffer(&items):
        return None
    result = new_rows(&items, &out)
    if items.values.dtype == FLOAT32:
        add_up(<float*>out, <float*>items.values.data, &items)
    elif items.values.dtype == FLOAT64:
        add_up(<double*>out, <double*>items.values.data, &items)
    else:
        add_up(<int64_t*>out, <int64_t*>items.values.data, &items)
    return result


def sum_items(values, offsets, bint is_mean):
    """One row for each item of floats."""
    cdef Items items
    cdef int64_t shape[MAX_DIMS]
    cdef int64_t i, length
    cdef char* out
    if not read_items(values, offsets, &items) or not is_whole_buffer(&items):
        return None
    cdef Leaf* leaf = &items.values
    if leaf.dtype not in (FLOAT32, FLOAT64):
        return None
    memcpy(shape, leaf.shape, leaf.ndim * sizeof(int64_t))
    shape[0] = items.count
    result = new_tensor(leaf.dtype, leaf.ndim, shape, &out)
    for i in range(items.count):
        length = items.offsets[i + 1] - items.offsets[i]
        loops.sum_rows(
            out + i * items.row_size,
            leaf.data + items.offsets[i] * items.row_size,
            length,
            items.row_size // leaf.itemsize,
            leaf.dtype,
            length if is_mean else 1,
        )
    return result


def pad_items(values, offsets, padded, bint on_left):
    """Copies each item into its row of `padded`, a new tensor. Returns that."""
    cdef Items items
    cdef Leaf target
    cdef int64_t i, length, width
    if not read_items(values, offsets, &items) or not describe(padded, &target, &items.mode):
        return None
    if target.ndim < 2 or target.shape[0] != items.count or not target.dense:
        return None
    width = target.shape[1]
    if target.numel * target.itemsize != items.count * width * items.row_size:
        return None
    if not is_whole_buffer(&items) or target.dtype != items.values.dtype:
        return None
    for i in range(items.count):
        length = items.offsets[i + 1] - items.offsets[i]
        if length > width:
            return None
        place = target.data + (i * width + (width - length if on_left else 0)) * items.row_size
        source = items.values.data + items.offsets[i] * items.row_size
        memcpy(place, source, length * items.row_size)
    return padded


def join_integer_lists(list items not None):
    """Lists of Python's integers as one tensor, and their lengths."""
    cdef Mode mode
    cdef int64_t total = 0
    cdef int64_t* out
    if not read_mode(&mode) or any([type(item) is not list for item in items]):
        return None
    lengths = [len(<list>item) for item in items]
    total = sum(lengths)
    if total == 0:
        return None
    result = new_tensor(INT64, 1, &total, <char**>&out)
    try:
        for item in items:
            for number in <list>item:
                total -= 1
                if type(number) is not int or total < 0:
                    return None
                out[0] = number
                out += 1
    except OverflowError:
        return None
    return (result, lengths) if total == 0 else None
