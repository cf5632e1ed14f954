"""`tree[index] = value` as checked copies, planned first and committed later."""

cimport cython
from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from treetensor_cy._kernels cimport loops
from treetensor_cy._kernels.columns cimport CellWrites, plan_cell_writes
from treetensor_cy._kernels.copying cimport (
    MAX_STRIDED_NUMEL,
    copy_bytes,
    is_readable,
    move_strided,
    read_all,
)
from treetensor_cy._kernels.descriptor cimport (
    BFLOAT16,
    FLOAT16,
    FROM_NUMBER,
    FROM_TENSOR,
    Leaf,
)
from treetensor_cy._kernels.device_rows cimport plan_launches
from treetensor_cy._kernels.hazards cimport are_apart, find_shared, loses_nothing
from treetensor_cy._kernels.kernel cimport Kernel
from treetensor_cy._kernels.leaf cimport (
    bump_version,
    can_write,
    describe,
    describe_data,
    is_better_threaded,
    is_plain_type,
    same_shape,
    torch_dtype_of,
)
from treetensor_cy._kernels.selection cimport Selection, select_rows
from treetensor_cy._kernels.torch_state cimport Mode
from treetensor_cy._walk.call cimport Call, Planned
from treetensor_cy._walk.lists cimport push, roomy_list
from treetensor_cy._walk.node cimport open_node, pack_of
from treetensor_cy._walk.tags cimport DICT, TENSOR, TREE, Rules, tag_of

import torch

from treetensor_cy._walk import containers


cdef Rules RULES = containers.TREE_RULES


cdef struct Copy:
    size_t position
    Leaf target
    Leaf source  # a value for each chosen row, one row for all of them, or one number
    int64_t row_stride
    int64_t row_numel
    bint has_dense_rows


# Most plans live for one call, so each hands its memory on to the next.
cdef vector[Copy] spare_copies
cdef size_t MAX_SPARE_COPIES = 256

cdef enum:
    MAX_UNBOUND_LEAVES = 16


cdef bint can_copy(Copy* copy, Selection selection) except -1:
    cdef Leaf* target = &copy.target
    cdef Leaf* source = &copy.source
    cdef int features = target.ndim - selection.depth, rank = source.ndim - features, dim
    if not is_readable(source) or not loses_nothing(source, target.dtype):
        return False
    if source.ndim > 0:
        if rank not in (0, selection.ndim) or not same_shape(source.shape, selection.shape, rank):
            return False
        if not same_shape(source.shape + rank, target.shape + selection.depth, features):
            return False
    for dim in range(0 if target.dense else target.ndim):
        if target.strides[dim] == 0:  # expanded
            return False
    if not selection.has_dense_rows and selection.row_numel > MAX_STRIDED_NUMEL:
        return False
    copy.row_stride, copy.row_numel = selection.row_stride, selection.row_numel
    copy.has_dense_rows = selection.has_dense_rows
    cdef double size = <double>selection.rows.size() * copy.row_numel * target.itemsize
    return not is_better_threaded(size / 2)  # torch's indexed writes are slower than its copies


cdef inline bint is_half(Leaf* leaf) noexcept:
    return leaf.origin == FROM_TENSOR and (leaf.dtype == FLOAT16 or leaf.dtype == BFLOAT16)


cdef inline void cast_or_copy(
    char* out, Leaf* target, char* values, Leaf* source, int64_t count
) noexcept:
    if source.dtype == target.dtype:
        copy_bytes(out, values, count * target.itemsize)
    else:
        loops.cast(out, target.dtype, values, source.dtype, count)


cdef void copy_rows(Copy* copy, Selection selection) noexcept:
    cdef Leaf* target = &copy.target
    cdef Leaf* given = &copy.source
    cdef int64_t width = copy.row_numel, size = width * target.itemsize, row
    cdef bint has_own_rows = given.ndim > target.ndim - selection.depth
    cdef char* source = given.data
    cdef char* place
    cdef char* first = NULL  # a written row that the others copy, if they are all the same
    cdef double unstrided[2 * MAX_STRIDED_NUMEL]
    cdef double staged[2 * MAX_STRIDED_NUMEL]
    cdef double number[2]
    if not given.dense:
        source = <char*>unstrided
        read_all(source, given)
    for row in selection.rows:
        place = target.data + row * copy.row_stride if copy.has_dense_rows else <char*>staged
        if first != NULL:
            if place != first:
                copy_bytes(place, first, size)
        elif given.ndim == 0 and width > 1:
            cast_or_copy(<char*>number, target, source, given, 1)
            loops.repeat(place, <char*>number, 1, 1, width, target.itemsize)
        else:
            cast_or_copy(place, target, source, given, width)
        if has_own_rows:
            source += width * given.itemsize
        elif first == NULL:
            first = place
        if not copy.has_dense_rows:
            move_strided(place, target, target.data + row * copy.row_stride, selection.depth, True)


@cython.final
@cython.no_gc
cdef class RowCopies(Planned):
    cdef Selection selection
    cdef vector[Copy] copies
    cdef size_t count
    cdef list targets
    cdef list rounded  # keeps alive the tensors that were made of numbers
    cdef CellWrites cells

    def __cinit__(self):
        self.copies.swap(spare_copies)

    def __dealloc__(self):
        if spare_copies.size() < self.copies.size() <= MAX_SPARE_COPIES:
            self.copies.swap(spare_copies)

    cdef int start(self, Selection selection, list targets) except -1:
        self.selection, self.targets = selection, targets
        # Sized once: a number's Leaf points into itself.
        if self.copies.size() < <size_t>len(targets):
            self.copies.resize(len(targets))
        return 0

    cdef bint add(self, size_t position, source, Mode* mode) except -1:
        """False, and nothing is added, unless this leaf's write is a copy that cannot fail."""
        cdef Copy* copy = &self.copies[self.count]
        cdef int depth = self.selection.depth
        target = self.targets[position]
        if not describe_data(target, &copy.target, mode) or not can_write(target, &copy.target):
            return False
        if not describe_data(source, &copy.source, mode) or copy.target.ndim < depth:
            return False
        # The selection holds its rows for one length at a time.
        if self.count and not same_shape(copy.target.shape, self.selection.lengths, depth):
            return False
        if copy.source.origin == FROM_NUMBER and is_half(&copy.target) and abs(source) <= 65504:
            dtype = torch_dtype_of(copy.target.dtype)  # which we have no loop for
            source = torch.scalar_tensor(source, dtype=dtype, device="cpu")
            self.rounded = [source, self.rounded]
            describe(source, &copy.source, mode)
        if not self.selection.fit(&copy.target) or not can_copy(copy, self.selection):
            return False
        copy.position = position
        self.count += 1
        return True

    cdef int commit(self) except -1:
        cdef size_t i
        if self.cells is not None:
            self.cells.commit()
        for i in range(self.count):
            copy_rows(&self.copies[i], self.selection)
            if self.copies[i].target.origin == FROM_TENSOR:
                bump_version(self.targets[self.copies[i].position])
        return 0 if self.cells is None else self.cells.show()


cdef RowCopies plan_copies(Call call, index, value, Mode* mode):
    """The part of a write that cannot fail. The call's other positions stay pending."""
    cdef RowCopies plan = RowCopies.__new__(RowCopies)
    cdef vector[char] shared
    cdef size_t i
    cdef Selection selection = select_rows(index, mode, True)
    if selection is None:
        return None
    plan.start(selection, call.leaves[0])
    cdef bint any_shared = find_shared(call, False, shared)
    for i in range(call.pending.size()):
        if call.pending[i] and not (any_shared and shared[i]):
            source = value if len(call.leaves) == 1 else (<list>call.leaves[1])[i]
            call.pending[i] = not plan.add(i, source, mode)
    return plan if plan.count else None


cdef bint pair_up(tree, value, int data_tag, list targets, list sources, int depth) except -1:
    """Whether these are few open nodes and data leaves, with the same keys on both sides."""
    cdef PyObject* key
    cdef PyObject* child
    cdef PyObject* found
    cdef Py_ssize_t cursor = 0
    cdef int tag = tag_of(RULES, value)
    if tag_of(RULES, tree) != TREE or depth > MAX_UNBOUND_LEAVES:
        return False
    if tag != DICT and (tag != TREE or pack_of(value) is not None):
        return False
    cdef dict children = open_node(tree), given = open_node(value) if tag == TREE else value
    if len(children) != len(given) or len(targets) + len(children) > MAX_UNBOUND_LEAVES:
        return False
    while PyDict_Next(children, &cursor, &key, &child):
        target = <object>child
        found = PyDict_GetItemWithError(given, <object>key)
        if found == NULL:
            return False
        source = <object>found
        if tag_of(RULES, target) == data_tag:
            push(targets, <PyObject*>target)
            push(sources, <PyObject*>source)
        elif not pair_up(target, source, data_tag, targets, sources, depth + 1):
            return False
    return len(targets) <= MAX_UNBOUND_LEAVES


cdef bint write_unbound(tree, index, value, int data_tag, Mode* mode) except -1:
    """The whole write, if it is a few plain copies: binding would take longer. Else nothing."""
    cdef list targets = roomy_list(MAX_UNBOUND_LEAVES), sources = roomy_list(MAX_UNBOUND_LEAVES)
    cdef Leaf* memory[2 * MAX_UNBOUND_LEAVES]
    cdef size_t i
    if not pair_up(tree, value, data_tag, targets, sources, 0):
        return False
    cdef size_t count = len(targets)
    cdef Selection selection = select_rows(index, mode, True)
    if selection is None or count == 0:
        return False
    cdef RowCopies plan = RowCopies.__new__(RowCopies)
    plan.start(selection, targets)
    for i in range(count):
        if not plan.add(i, sources[i], mode):
            return False
        memory[i], memory[count + i] = &plan.copies[i].target, &plan.copies[i].source
    if not are_apart(memory, count, 2 * count):
        return False
    plan.commit()
    return True


cdef bint torch_cannot_fail(Call call, index, value, Mode* mode) except -1:
    """Whether the pending writes are plain copies, but for the gradients that they record."""
    cdef Mode without_grad = Mode(False, mode.inference)
    cdef Selection selection = select_rows(index, mode, True)
    cdef vector[char] shared
    cdef Copy copy
    cdef size_t i
    if not (type(index) is int or type(index) is slice or is_plain_type(index)):
        return False
    if selection is None or find_shared(call, False, shared):
        return False
    for i in range(call.pending.size()):
        target = (<list>call.leaves[0])[i]
        source = value if len(call.leaves) == 1 else (<list>call.leaves[1])[i]
        if not call.pending[i]:
            continue
        if not describe(target, &copy.target, &without_grad) or not can_write(target, &copy.target):
            return False
        if not describe_data(source, &copy.source, &without_grad):
            return False
        if copy.source.origin != FROM_NUMBER and (
            copy.source.origin != FROM_TENSOR or copy.source.dtype != copy.target.dtype
        ):
            return False
        if not selection.fit(&copy.target) or not can_copy(&copy, selection):
            return False
        if selection.ndim > 1:  # torch might take repeated numbers in another order for each leaf
            return False
        if target._base is not None or (target.is_leaf and target.requires_grad):
            return False
    return True


@cython.final
cdef class RowWrite(Kernel):
    cdef int data_tag

    def __init__(self, int data_tag):
        self.has_shortcut, self.data_tag = True, data_tag

    cdef object shortcut(self, target, family, tuple args, dict kwargs, Mode* mode):
        if kwargs or len(args) != 3:
            return None
        return True if write_unbound(args[0], args[1], args[2], self.data_tag, mode) else None

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef bint has_rows = len(call.operands) == 2
        index, value = call.values[1], call.values[2]
        if call.was_spread or call.places[0].argument != 0 or len(call.operands) > 2:
            return 0
        if has_rows and (call.places[1].argument != 2 or call.places[1].item >= 0):
            return 0
        cdef RowCopies plan = plan_copies(call, index, value, mode)
        call.planned = plan
        if plan is not None:
            if call.labels and not call.has_pending():
                plan.cells = plan_cell_writes(call, plan.selection) if has_rows else None
                call.labels = () if plan.cells is not None or not has_rows else call.labels
        elif mode.grad and not call.labels and torch_cannot_fail(call, index, value, mode):
            call.is_vouched_for = True
        elif call.has_pending() and self.data_tag == TENSOR:
            plan_launches(call, index, value, mode)
        return 0
