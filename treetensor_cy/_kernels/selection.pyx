"""An index on the first dimension, read once for all leaves."""

cimport cython
from libc.stdint cimport int32_t

from treetensor_cy._kernels.descriptor cimport BOOL, INT32, INT64
from treetensor_cy._kernels.leaf cimport describe_data


@cython.final
cdef class Selection:
    cdef bint fits(self, Leaf* leaf) noexcept:
        """Whether every row is in range for the leaf."""
        if leaf.ndim == 0 or (self.length >= 0 and self.length != leaf.shape[0]):
            return False
        return -leaf.shape[0] <= self.lowest and self.highest < leaf.shape[0]


cdef Selection finished(Selection selection):
    if selection.rows.empty():
        return None
    cdef int64_t row, lowest = selection.rows[0], highest = lowest
    for row in selection.rows:
        lowest, highest = min(lowest, row), max(highest, row)
    selection.lowest, selection.highest = lowest, highest
    return selection


cdef Selection select_rows(index, Mode* mode):
    """Integers (one, a list, a tensor, an array) or a mask; None for any other index."""
    cdef Selection selection = Selection.__new__(Selection)
    cdef Leaf leaf
    cdef int64_t i
    selection.length = -1
    if type(index) is list:
        for item in <list>index:
            if type(item) is not int or not describe_data(item, &leaf, mode):
                return None
            selection.rows.push_back(leaf.scratch[0])
        selection.shape.push_back(selection.rows.size())
        return finished(selection)

    if not describe_data(index, &leaf, mode) or not leaf.dense:
        return None
    if leaf.dtype == BOOL and leaf.ndim == 1:
        selection.length = leaf.numel
        for i in range(leaf.numel):
            if leaf.data[i]:
                selection.rows.push_back(i)
        selection.shape.push_back(selection.rows.size())
        return finished(selection)
    if leaf.dtype == INT64:
        selection.rows.assign(<int64_t*>leaf.data, <int64_t*>leaf.data + leaf.numel)
    elif leaf.dtype == INT32:
        selection.rows.assign(<int32_t*>leaf.data, <int32_t*>leaf.data + leaf.numel)
    for i in range(leaf.ndim):
        selection.shape.push_back(leaf.shape[i])
    return finished(selection)


cdef Selection select_slice(index, int64_t length):
    cdef Selection selection = Selection.__new__(Selection)
    cdef int64_t row, step, stop
    for bound in (index.start, index.stop, index.step):
        if bound is not None and (type(bound) is not int or abs(bound) > length):
            return None
    if index.step is not None and index.step <= 0:
        return None
    row, stop, step = index.indices(length)
    while row < stop:
        selection.rows.push_back(row)
        row += step
    selection.shape.push_back(selection.rows.size())
    selection.length = length
    return finished(selection)
