"""What the kernels do to the labels of a call, in the plain cases.

Each function handles all the labels, or leaves all of them to `_leaves/labels.py`.
"""

cimport cython
cimport numpy as cnp
from cpython.list cimport PyList_GET_ITEM, PyList_SET_ITEM
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport int64_t

from treetensor_cy._kernels.cells cimport (
    blank_like,
    cells_of_column,
    copy_column,
    is_freely_writable,
    owning,
    slots_of,
    view_cell,
    view_column,
    viewers_of,
    writable_cells,
)
from treetensor_cy._kernels.copying cimport prefetch
from treetensor_cy._kernels.descriptor cimport FROM_PACK, MAX_DIMS
from treetensor_cy._kernels.leaf cimport (
    is_new_and_alike,
    is_plain_type,
    locate,
    read_array,
    same_shape,
    storage_of,
)
from treetensor_cy._kernels.links cimport Viewers, link_aliases
from treetensor_cy._kernels.selection cimport select_rows
from treetensor_cy._walk.flat cimport FlatCall, settle
from treetensor_cy._walk.tags cimport COLUMN, Rules, tag_of

import torch

from treetensor_cy._walk import containers


cdef extern from "numpy/arrayobject.h":
    object PyArray_New(
        type, int, cnp.npy_intp*, int, cnp.npy_intp*, void*, int, int, PyObject*
    )

cnp.import_array()
cdef Rules RULES = containers.TREE_RULES
cdef Py_ssize_t MAX_UNCACHED_LABELS = 8  # with more, looking at all the data for each would add up


cdef inline bint is_column(value) except -1:
    return tag_of(RULES, value) == COLUMN


cdef bint describe_slots(column, Leaf* slots) except -1:
    return read_array(slots_of(column), slots) and slots.ndim <= MAX_DIMS


cdef inline PyObject** items_of(cnp.ndarray cells) noexcept:
    return <PyObject**>cnp.PyArray_DATA(cells)


cdef inline int64_t slot_at(Leaf* slots, Selection selection, size_t number) noexcept:
    return (<int64_t*>(slots.data + selection.rows[number] * selection.row_stride))[0]


cdef inline void put(PyObject** cell, PyObject* value) noexcept:
    cdef PyObject* old = cell[0]
    Py_INCREF(<object>value)
    cell[0] = value
    Py_XDECREF(old)


cdef cnp.ndarray new_cells(cnp.npy_intp count):
    return cnp.PyArray_SimpleNew(1, &count, cnp.NPY_OBJECT)


cdef bint has_rows_of(Call call, Leaf* slots, int rank, Leaf* leaf, list leaves=None) except -1:
    """Whether all data has the Column's rows, and the same first `rank` dimensions as `leaf`.

    The data is the first operand's, or that among `leaves`.
    """
    leaves = call.leaves[0] if leaves is None else leaves
    cdef PyObject** items = PySequence_Fast_ITEMS(leaves)
    cdef int data_tag = call.binding.data_tag
    if len(call.labels) <= MAX_UNCACHED_LABELS:
        return first_of_rows(items, len(leaves), data_tag, slots, rank, leaf) >= 0
    key = id(leaves), rank, (<char*>slots.shape)[: slots.ndim * sizeof(int64_t)]
    call.known_rows = call.known_rows or {}
    if key not in call.known_rows:
        call.known_rows[key] = first_of_rows(items, len(leaves), data_tag, slots, rank, leaf)
    cdef Py_ssize_t first = call.known_rows[key]
    return first >= 0 and locate(leaves[first], leaf)


cdef Py_ssize_t first_of_rows(
    PyObject** leaves, size_t count, int data_tag, Leaf* slots, int rank, Leaf* leaf
) except -2:
    """The position of `leaf` if the answer of `has_rows_of` is yes; else -1."""
    cdef Leaf other
    cdef Py_ssize_t first = -1, i
    for i in range(<Py_ssize_t>count):
        value = <object>leaves[i]
        if tag_of(RULES, value) != data_tag:
            continue
        if not locate(value, &other) or other.ndim < max(rank, slots.ndim):
            return -1
        if first < 0:
            leaf[0], first = other, i
        if not same_shape(other.shape, slots.shape, slots.ndim):
            return -1
        if not same_shape(other.shape, leaf.shape, rank):
            return -1
    return first


cdef bint columns_have_rank(Call call, int rank) except -1:
    """Whether each Column covers just these first dimensions of all the data."""
    cdef Leaf slots, leaf
    for position in call.labels:
        label = (<list>call.leaves[0])[position]
        if is_column(label) and not (
            describe_slots(label, &slots)
            and slots.ndim == rank
            and has_rows_of(call, &slots, rank, &leaf)
        ):
            return False
    return not call.irregular


cdef cnp.ndarray slots_view(cnp.ndarray slots, Geometry* view):
    cdef cnp.npy_intp strides[MAX_DIMS]
    cdef int dim
    for dim in range(view.ndim):
        strides[dim] = view.strides[dim] * sizeof(int64_t)
    cdef cnp.ndarray result = PyArray_New(
        cnp.ndarray,
        view.ndim,
        <cnp.npy_intp*>view.shape,
        cnp.NPY_INT64,
        strides,
        <int64_t*>cnp.PyArray_DATA(slots) + view.offset,
        0,
        cnp.NPY_ARRAY_WRITEABLE,
        NULL,
    )
    cnp.set_array_base(result, slots)
    return result


cdef object column_view(column, Geometry* view):
    """The rows that `view` shows of its slots; a `CellView` if that is one row."""
    cdef cnp.ndarray slots = slots_of(column)
    if view.ndim > 0:
        return view_column(column, slots_view(slots, view), False)
    return view_cell(column, (<int64_t*>cnp.PyArray_DATA(slots))[view.offset])


cdef object with_row_major_slots(column, Geometry* view):
    cdef cnp.ndarray slots = cnp.PyArray_NewCopy(slots_view(slots_of(column), view), cnp.NPY_CORDER)
    return view_column(column, slots, cnp.PyArray_SIZE(slots) > cnp.PyArray_SIZE(slots_of(column)))


cdef int copy_columns(Call call) except -1:
    cdef Py_ssize_t position
    for position in call.labels:
        if is_column(call.results[position]):
            call.results[position] = copy_column(call.results[position])
    call.has_columns = False
    return 0


cdef int gather_columns(Call call, Selection selection) except -1:
    """For Columns that have the rank of the selection."""
    cdef Leaf slots
    cdef size_t i, count = selection.rows.size()
    cdef PyObject** source
    cdef PyObject** out
    for position in call.labels:
        column = call.results[position]
        if is_column(column) and not (describe_slots(column, &slots) and selection.fit(&slots)):
            return 0
    for position in call.labels:
        column = call.results[position]
        if not is_column(column):
            continue
        describe_slots(column, &slots)
        selection.fit(&slots)
        cells, stored = new_cells(count), cells_of_column(column)
        source, out = items_of(stored), items_of(cells)
        for i in range(count):  # apart from the counting, so that the cache misses overlap
            Py_XDECREF(out[i])
            out[i] = source[slot_at(&slots, selection, i)]
            prefetch(<char*>out[i])
        for i in range(count):
            Py_INCREF(<object>out[i])
        call.results[position] = owning(blank_like(column), cells, selection.ndim, selection.shape)
    call.has_columns = False
    return 0


cdef int joined_shape(Call call, Py_ssize_t position, bint stacking, int64_t* shape) except -1:
    """Fills `shape`, and returns its length; or 0 for labels that are not of the plain cases."""
    cdef Leaf slots, leaf
    cdef int64_t strings = 0, rows = 0, count = len(call.leaves)
    for leaves in call.leaves:
        label = (<list>leaves)[position]
        if stacking and type(label) is str:
            strings += 1
        elif not is_column(label) or not describe_slots(label, &slots) or slots.ndim != 1:
            return 0
        elif stacking and (call.options or call.irregular):  # it may be one sample's list
            return 0
        elif not has_rows_of(call, &slots, 1, &leaf, leaves):
            return 0
        else:
            rows += slots.numel
    shape[0], shape[1] = count if stacking else rows, rows // count
    return 1 if strings == count or not stacking else 0 if strings else 2


cdef bint all_none(Call call, Py_ssize_t position) except -1:
    for leaves in call.leaves:
        if (<list>leaves)[position] is not None:
            return False
    return True


cdef int join_columns(Call call, bint stacking) except -1:
    """Along the first dimension: a stack of strings, or Columns of one dimension."""
    cdef Leaf slots
    cdef int64_t shape[2]
    cdef int64_t i
    cdef int ndim
    cdef PyObject** out
    for position in call.labels:
        if not all_none(call, position) and not joined_shape(call, position, stacking, shape):
            return 0
    for position in call.labels:
        ndim = joined_shape(call, position, stacking, shape)
        if ndim == 0:
            continue
        cells = new_cells(shape[0] * (shape[1] if ndim == 2 else 1))
        out = items_of(cells)
        for leaves in call.leaves:
            label = (<list>leaves)[position]
            if type(label) is str:
                put(out, <PyObject*>label)
                out += 1
                continue
            describe_slots(label, &slots)
            source = items_of(cells_of_column(label))
            for i in range(slots.numel):
                put(out + i, source[(<int64_t*>(slots.data + i * slots.strides[0]))[0]])
            out += slots.numel
        column = object.__new__(call.op.library.column)
        call.results[position] = owning(column, cells, ndim, shape)
    call.labels = ()
    return 0


cdef enum Kinship:  # of an elementwise call's results to its first operand's data
    UNCLEAR
    FRESH
    ALIASED


cdef Kinship kinship_of(FlatCall* call, bint has_packed_results) except? UNCLEAR:
    cdef Leaf before, after
    cdef size_t i, aliased = 0, fresh = 0
    for i in range(call.size):
        leaf, result = <object>call.leaves[i], <object>call.results[i]
        if is_new_and_alike(result, leaf):
            fresh += 1
        elif tag_of(RULES, leaf) != call.data_tag:
            if leaf is not result:
                return UNCLEAR
        elif leaf is result and not has_packed_results:
            aliased += 1
        elif not locate(leaf, &before) or not locate(result, &after):
            return UNCLEAR
        elif before.ndim != after.ndim or not same_shape(before.shape, after.shape, after.ndim):
            return UNCLEAR
        elif after.origin == FROM_PACK:
            fresh += 1
        elif storage_of(result) == NULL:
            return UNCLEAR
        else:
            aliased += storage_of(leaf) == storage_of(result)
            fresh += storage_of(leaf) != storage_of(result)
    return FRESH if not aliased else UNCLEAR if fresh else ALIASED


cdef bint pass_columns_on(Call call) except -1:
    """After an elementwise call."""
    cdef FlatCall flat
    call.flatten(&flat)
    cdef Kinship kinship = kinship_of(&flat, call.has_packed_results)
    if kinship == FRESH:
        copy_columns(call)
    return kinship != UNCLEAR


cdef bint pass_small_labels_on(SmallCall* call) except -1:
    """The same for a small call, which cannot link the constants of an alias."""
    cdef Kinship kinship = kinship_of(&call.flat, False)
    cdef size_t i
    for i in range(call.flat.size if kinship == FRESH else 0):
        if is_column(<object>call.results[i]):
            settle(&call.flat, i, copy_column(<object>call.results[i]))
    return kinship == FRESH or (kinship == ALIASED and not call.has_constants)


cdef PyObject* owner_of(cnp.ndarray array) noexcept:
    """The last array in its chain of bases."""
    cdef PyObject* base = cnp.PyArray_BASE(array)
    if base == NULL or not isinstance(<object>base, cnp.ndarray):
        return <PyObject*>array
    return owner_of(<cnp.ndarray>base)


cdef inline bint share_storage(left, right) except -1:
    if storage_of(left) != NULL:
        return storage_of(left) == storage_of(right)
    if isinstance(left, cnp.ndarray) and isinstance(right, cnp.ndarray):
        return owner_of(left) == owner_of(right)
    return is_plain_type(left) and is_plain_type(right) and torch._C._is_alias_of(left, right)


cpdef int link_constants(Call call, list outputs, result) except -1:
    """For the tree of these outputs, which may be over the memory of the call's first operand."""
    cdef list inputs = call.leaves[0]
    cdef list constants = None
    cdef Py_ssize_t position
    cdef size_t i
    for position in call.labels:
        if not is_column(inputs[position]):
            constants = [*(constants or ()), position]
    for i in range(0 if constants is None or call.was_spread else call.pending.size()):
        leaf, output = inputs[i], outputs[i]
        if tag_of(RULES, leaf) != call.binding.data_tag:
            continue
        if leaf is output or share_storage(leaf, output):
            link_aliases(call.structure, constants, call.operands[0], result, output)
            break
    return 0


def pass_on(Call call not None):
    return pass_columns_on(call)


@cython.final
cdef class CellWrites:
    cdef int commit(self) except -1:
        """The old values go into `values`, so that freeing one runs no code in mid-write."""
        cdef Leaf slots
        cdef size_t i
        cdef PyObject** cell
        cdef PyObject* old
        cdef list values
        for column in self.columns:
            writable_cells(column)  # may run out of memory, so before any write
        for column, values in zip(self.columns, self.values):
            describe_slots(column, &slots)
            self.selection.fit(&slots)
            cells = writable_cells(column)
            for i in range(self.selection.rows.size()):
                cell = items_of(cells) + slot_at(&slots, self.selection, i)
                old, cell[0] = cell[0], PyList_GET_ITEM(values, i)
                PyList_SET_ITEM(values, i, <object>old)
        return 0

    cpdef int show(self) except -1:
        """To the single rows that view the written cells. It may run Python code."""
        cdef Leaf slots
        cdef Viewers viewers
        cdef size_t i
        for column in self.columns:
            viewers = viewers_of(column)
            if viewers is not None and describe_slots(column, &slots):
                self.selection.fit(&slots)
                for i in range(self.selection.rows.size()):
                    slot = slot_at(&slots, self.selection, i)
                    viewers.show(slot, <object>items_of(cells_of_column(column))[slot])
        return 0


cdef list values_for(value, Selection selection):
    cdef Leaf slots
    cdef int64_t i
    if type(value) is str or value is None:
        return [value] * <Py_ssize_t>selection.rows.size()
    if not is_column(value) or not describe_slots(value, &slots) or not slots.dense:
        return None
    if slots.ndim != selection.ndim or not same_shape(slots.shape, selection.shape, slots.ndim):
        return None
    cells = cells_of_column(value)
    return [<object>items_of(cells)[(<int64_t*>slots.data)[i]] for i in range(slots.numel)]


cdef CellWrites plan_cell_writes(Call call, Selection selection):
    """For a write whose data is all planned."""
    cdef CellWrites plan = CellWrites.__new__(CellWrites)
    cdef Leaf slots
    plan.selection, plan.columns, plan.values = selection, [], []
    for position in call.labels:
        label, value = (<list>call.leaves[0])[position], (<list>call.leaves[1])[position]
        if not is_column(label):
            if label is value or (type(label) is type(value) is str and label == value):
                continue
            return None
        if label is value or not is_freely_writable(label) or not describe_slots(label, &slots):
            return None
        if slots.ndim != selection.depth:
            return None
        if not same_shape(slots.shape, selection.lengths, slots.ndim):
            return None
        values = values_for(value, selection) if selection.fit(&slots) else None
        if values is None:
            return None
        plan.columns.append(label)
        plan.values.append(values)
    return plan


cdef CellWrites plan_cell_copies(Call call, Mode* mode):
    """For `copy_` between two trees, whose Columns have one dimension."""
    cdef Leaf slots, leaf
    if len(call.leaves) != 2 or call.leading or not columns_have_rank(call, 1):
        return None
    cdef Selection selection = select_rows(slice(None), mode, True)
    for position in call.labels:
        label = (<list>call.leaves[0])[position]
        if is_column(label):
            describe_slots(label, &slots)
            if not selection.fit(&slots) or not has_rows_of(call, &slots, 1, &leaf, call.leaves[1]):
                return None
    cdef CellWrites plan = plan_cell_writes(call, selection)
    for column in plan.columns if plan is not None else ():
        writable_cells(column)  # may run out of memory, and the data is written first
    return plan


cpdef list unlike_positions(Call call):
    """One position for each shape of leaf, if all Columns, data and results have the same rows, and
    those results are new tensors; else None.
    """
    cdef Leaf leaf, output
    cdef dict by_shape = {}
    cdef size_t i
    if len(call.leaves) != 1 or not columns_have_rank(call, 1) or call.has_packed_results:
        return None
    for i in range(call.pending.size()):
        value, result = (<list>call.leaves[0])[i], call.results[i]
        if tag_of(RULES, value) != call.binding.data_tag:
            continue
        if storage_of(value) == NULL or not locate(value, &leaf):
            return None
        for part in result if isinstance(result, tuple) else (result,):
            if storage_of(part) in (NULL, storage_of(value)) or not locate(part, &output):
                return None
            if output.ndim == 0 or leaf.ndim == 0 or output.shape[0] != leaf.shape[0]:
                return None
        by_shape[(<char*>leaf.shape)[: leaf.ndim * sizeof(int64_t)]] = i
    return list(by_shape.values())


cdef bint keep_columns_along(Call call, Py_ssize_t at, per_output) except -1:
    """After a call along the dim in argument `at`, if that is plainly not the rows'."""
    cdef tuple keywords = call.keywords or ()
    cdef Py_ssize_t positional = len(call.values) - len(keywords), position
    if "dim" in keywords:
        at = positional + keywords.index("dim")
    elif at >= positional or "axis" in keywords:
        return False
    dim, inputs = call.values[at], <list>call.leaves[0]
    found = unlike_positions(call) if type(dim) is int and call.places[0].argument == 0 else None
    if not found or any([dim % inputs[position].ndim == 0 for position in found]):
        return False
    outputs = call.results[<Py_ssize_t>found[0]]
    for position in call.labels:
        column = inputs[position]
        if is_column(column) and isinstance(outputs, tuple):
            call.results[position] = per_output([copy_column(column) for _ in outputs])
        elif is_column(column):
            call.results[position] = copy_column(column)
    return True
