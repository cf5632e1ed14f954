"""Views, made by torch's `as_strided` from the geometry of a `Request`.

They are torch's own views, without the cost of its Python bindings. A Column's slots get the same
geometry as the tensors beside them.
"""

cimport cython
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from treetensor_cy._kernels.aten cimport Operator, describe_small
from treetensor_cy._kernels.cells cimport showing_less
from treetensor_cy._kernels.columns cimport (
    column_view,
    describe_slots,
    first_of_rows,
    has_rows_of,
    link_constants,
    with_row_major_slots,
)
from treetensor_cy._kernels.descriptor cimport FROM_TENSOR, MAX_DIMS, Leaf
from treetensor_cy._kernels.geometry cimport Geometry, make_row_major, numel_of, start_from
from treetensor_cy._kernels.kernel cimport Kernel
from treetensor_cy._kernels.leaf cimport describe_anywhere, locate
from treetensor_cy._kernels.making cimport can_make_views, detached, new_view
from treetensor_cy._kernels.links cimport build_rows
from treetensor_cy._kernels.view_requests cimport (
    CHUNK,
    FLATTEN,
    INDEX,
    RESHAPE,
    SPLIT,
    UNBIND,
    UNSQUEEZE,
    Change,
    Request,
    apply,
    is_small_int,
    piece_size,
    split_dim,
    wrapped,
)
from treetensor_cy._walk.flat cimport FlatCall, count_pending, is_on_one_tree, set_result, settle
from treetensor_cy._walk.small cimport build_small, set_answer
from treetensor_cy._walk.tags cimport COLUMN, TENSOR, Rules, tag_of

import torch

from treetensor_cy._walk import containers


cdef Rules RULES = containers.TREE_RULES
cdef Operator ATEN_UNSQUEEZE = Operator("unsqueeze")


cdef inline bint is_viewable(tensor, Leaf* leaf, Mode* mode) except -1:
    if not describe_anywhere(tensor, leaf, mode):
        return False
    return leaf.origin == FROM_TENSOR and leaf.ndim <= MAX_DIMS


cdef struct Outcome:
    # What all the data leaves have in common; `first` is -1 if they differ.
    int first
    int stop
    bint shows_less  # some view has fewer elements than its leaf


cdef bint view_all(
    FlatCall* call, Request* request, index, Outcome* outcome, Mode* mode
) except -1:
    """Settles each pending position that allows a view. True if all do."""
    cdef Leaf leaf
    cdef Geometry view
    cdef size_t i
    cdef bint is_complete = True, is_first = True
    outcome[0] = Outcome(-1, 0, False)
    for i in range(call.size):
        if not call.pending[i]:
            continue
        tensor = <object>call.leaves[i]
        if is_viewable(tensor, &leaf, mode):
            start_from(&view, &leaf)
            if apply(request, index, &view, leaf.dense):
                settle(call, i, new_view(tensor, &view))
                if is_first:
                    outcome.first, outcome.stop, is_first = request.first, request.stop, False
                elif request.first != outcome.first:
                    outcome.first = -1
                outcome.stop = outcome.stop if request.stop == outcome.stop else MAX_DIMS + 1
                outcome.shows_less |= numel_of(&view, 0) < leaf.numel
                continue
        is_complete = False
    return is_complete


cdef bint has_rows(FlatCall* call, Call whole, Leaf* slots, int rank, Leaf* leaf) except -1:
    """The `whole` call, if there is one, remembers the answer for its other Columns."""
    if whole is not None:
        return has_rows_of(whole, slots, rank, leaf)
    return first_of_rows(call.leaves, call.size, TENSOR, slots, rank, leaf) >= 0


cdef object view_column(
    FlatCall* call, Call whole, column, Request* request, index, Outcome* outcome
):
    """The Column of the views in `call.results`; NotImplemented if Python has to find it."""
    cdef Leaf slots, leaf
    cdef Geometry view
    cdef int dim
    if outcome.first < 0 or not describe_slots(column, &slots):
        return NotImplemented
    if outcome.first >= slots.ndim:
        return showing_less(column) if outcome.shows_less else column
    start_from(&view, &slots)
    if request.change == RESHAPE:
        return reshape_column(call, whole, column, &slots)
    if request.change == FLATTEN and outcome.stop <= MAX_DIMS:
        # It may reach beyond the Column, whose values then repeat.
        if not has_rows(call, whole, &slots, outcome.stop, &leaf):
            return NotImplemented
        for dim in range(slots.ndim, outcome.stop):
            view.shape[dim], view.strides[dim] = leaf.shape[dim], 0
        view.ndim = max(view.ndim, outcome.stop)
        if view.ndim > slots.ndim or not slots.dense:
            column = with_row_major_slots(column, &view)
            view.offset = 0
    elif outcome.stop > slots.ndim or not has_rows(call, whole, &slots, slots.ndim, &leaf):
        return NotImplemented
    if has_negative(request) or (request.change == INDEX and has_ellipsis(index)):
        return NotImplemented
    if request.change == INDEX and type(index) is tuple:
        index = index[: count_parts(index, outcome.stop)]
    return column_view(column, &view) if apply(request, index, &view, True) else NotImplemented


cdef Py_ssize_t count_parts(tuple index, int dims) except -1:
    """How many of the parts it takes to cover these dimensions."""
    cdef Py_ssize_t count = 0
    while count < len(index) and dims > 0:
        dims -= index[count] is not None
        count += 1
    return count


cdef inline bint has_ellipsis(index) except -1:
    return type(index) is tuple and any([part is Ellipsis for part in <tuple>index])


cdef bint has_negative(Request* request) noexcept:
    """A dim that is counted from the end means another in the slots than in the leaf."""
    cdef int k
    for k in range(request.count):
        if request.numbers[k] < 0:
            return True
    return request.change == FLATTEN and request.count < 2


cdef object reshape_column(FlatCall* call, Call whole, column, Leaf* slots):
    """Only where the rows fill the first dimensions exactly, with none of length 1 near."""
    cdef Leaf leaf
    cdef Geometry view
    cdef size_t i
    cdef int64_t count = 1
    cdef int dim
    if not slots.dense or not has_rows(call, whole, slots, slots.ndim, &leaf):
        return NotImplemented
    view.ndim, view.offset = 0, 0
    for i in range(call.size):
        if call.results[i] == call.leaves[i] or not locate(<object>call.results[i], &leaf):
            continue
        while count < slots.numel and view.ndim < leaf.ndim:
            view.shape[view.ndim] = leaf.shape[view.ndim]
            count *= leaf.shape[view.ndim]
            view.ndim += 1
        if count != slots.numel or count == 1 or leaf.ndim < view.ndim:
            return NotImplemented
        for dim in range(min(view.ndim + 1, leaf.ndim)):
            if leaf.shape[dim] == 1 or (dim < view.ndim and leaf.shape[dim] != view.shape[dim]):
                return NotImplemented
    make_row_major(&view)
    return column_view(column, &view)


cdef bint view_columns(
    FlatCall* call, Call whole, Request* request, index, Outcome* outcome
) except -1:
    """All of them, or none."""
    cdef size_t i, done
    for i in range(call.size):
        if tag_of(RULES, <object>call.leaves[i]) != COLUMN:
            continue
        column = view_column(call, whole, <object>call.leaves[i], request, index, outcome)
        if column is NotImplemented:
            for done in range(i):
                if tag_of(RULES, <object>call.leaves[done]) == COLUMN:
                    settle(call, done, <object>call.leaves[done])
            return False
        settle(call, i, column)
    return True


cdef inline bint is_plain_call(FlatCall* call) except -1:
    return is_on_one_tree(call) and call.data_tag == TENSOR and can_make_views()


cdef bint make_views(
    FlatCall* call, Call whole, Request* request, index, bint has_columns, Mode* mode
) except -1:
    """Returns whether Columns are still to be moved."""
    cdef Outcome outcome
    if not is_plain_call(call):
        return has_columns
    if not view_all(call, request, index, &outcome, mode):
        if request.change == UNSQUEEZE:
            unsqueeze_others(call, request.numbers[0])
        return has_columns
    return has_columns and not view_columns(call, whole, request, index, &outcome)


cdef int index_views(Call call, index, Mode* mode) except -1:
    cdef FlatCall flat
    cdef Request request
    request.change, request.count = INDEX, 0
    call.open()
    if call.flatten(&flat):
        call.has_columns = make_views(&flat, call, &request, index, call.has_columns, mode)
    return 0


cdef bint index_small_views(SmallCall* call, index, Mode* mode) except -1:
    """Not for a single row of a Column, whose node must be linked to its cell."""
    cdef Request request
    request.change, request.count = INDEX, 0
    if call.has_constants or call.has_columns and not starts_with_slice(index):
        return False
    call.has_columns = make_views(&call.flat, None, &request, index, call.has_columns, mode)
    return True


cdef inline bint starts_with_slice(index) except -1:
    return type(index[0] if type(index) is tuple and index else index) is slice


cdef bint read_numbers(FlatCall* call, Request* request, tuple keywords) except -1:
    """The arguments after the tree, all integers. `keywords` names them in order."""
    cdef Py_ssize_t k, count = call.count - 1
    if call.positional == 0:
        return False
    for k in range(call.positional - 1, count):
        if k >= len(keywords) or <object>call.arguments[k + 1].name != keywords[k]:
            return False
    sizes = <object>call.arguments[1].value if request.change == RESHAPE and count == 1 else None
    cdef bint has_sizes = sizes is not None and type(sizes) in (tuple, list, torch.Size)
    if has_sizes:
        count = len(sizes)
    elif request.change == RESHAPE and type(<object>call.target) is not str:
        return False
    if count > (MAX_DIMS if request.change == RESHAPE else len(keywords)):
        return False
    request.count = count
    for k in range(count):
        number = sizes[k] if has_sizes else <object>call.arguments[k + 1].value
        if not is_small_int(number):
            return False
        request.numbers[k] = number
    return count > 0 or request.change == FLATTEN or request.change == UNBIND


CHANGES = {
    "unsqueeze": (UNSQUEEZE, ("dim",)),
    "flatten": (FLATTEN, ("start_dim", "end_dim")),
    "reshape": (RESHAPE, ()),
    "unbind": (UNBIND, ("dim",)),
    "split": (SPLIT, (None, "dim")),
    "chunk": (CHUNK, ("chunks", "dim")),
}


cdef class View(Kernel):
    """One of `CHANGES`."""

    cdef Change change
    cdef tuple keywords

    def __init__(self, str name):
        self.change, self.keywords = CHANGES[name]
        self.takes_small_calls, self.moves_small_columns = True, self.change != UNBIND

    cdef bint run_small(self, SmallCall* call, Mode* mode) except -1:
        cdef Request request
        request.change = self.change
        if call.has_constants or not read_numbers(&call.flat, &request, self.keywords):
            return False
        if self.change < UNBIND:
            call.has_columns = make_views(&call.flat, None, &request, None, call.has_columns, mode)
            return True
        trees = split(&call.flat, None, call, &request, None, mode)
        set_answer(call, trees)
        return trees is not None

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef FlatCall flat
        cdef Request request
        request.change = self.change
        if not call.flatten(&flat) or not read_numbers(&flat, &request, self.keywords):
            return 0
        if self.change < UNBIND:
            call.has_columns = make_views(&flat, call, &request, None, call.has_columns, mode)
        else:
            call.answer = split(&flat, call, NULL, &request, family, mode)
        return 0


cdef int unsqueeze_others(FlatCall* call, int64_t dim) except -1:
    """A leaf that records gradients needs the operator itself, for its `grad_fn`."""
    cdef Leaf leaf
    cdef size_t i
    if not ATEN_UNSQUEEZE.exists():
        return 0
    for i in range(call.size):
        if call.pending[i] and describe_small(<object>call.leaves[i], &leaf):
            if wrapped(dim, leaf.ndim + 1) >= 0:
                settle(call, i, ATEN_UNSQUEEZE.call([<object>call.leaves[i], dim]))
    return 0


cdef object split(
    FlatCall* call, Call whole, SmallCall* small, Request* request, family, Mode* mode
):
    """A tree for each piece, if all leaves have the same length to split; else None.

    The call is bound as a `whole`, or else as a `small` one.
    """
    cdef Leaf leaf
    cdef Outcome outcome = Outcome(-1, 0, False)
    cdef int64_t length = 0, size, piece
    cdef size_t i
    cdef int dim
    cdef vector[size_t] positions
    cdef vector[Geometry] sources
    cdef Geometry view
    if not is_plain_call(call) or (request.change != UNBIND and request.numbers[0] <= 0):
        return None
    positions.reserve(call.size)
    sources.reserve(call.size)
    for i in range(call.size):
        if not call.pending[i]:
            continue
        if not is_viewable(<object>call.leaves[i], &leaf, mode):
            return None
        dim = split_dim(request, leaf.ndim)
        if dim < 0 or length not in (0, leaf.shape[dim]):
            return None
        outcome.first = dim if length == 0 or dim == outcome.first else -1
        length = leaf.shape[dim]
        positions.push_back(i)
        start_from(&view, &leaf)
        sources.push_back(view)
    if length == 0:
        return None
    size = piece_size(request, length)
    outcome.stop, outcome.shows_less = outcome.first + 1, size < length

    cdef list trees = [], leaves = None if whole is None else whole.results[:]
    cdef bint has_columns = small.has_columns if whole is None else whole.has_columns
    if whole is not None:  # its own results stay, since this may yet decline
        call.results = PySequence_Fast_ITEMS(leaves)
    for piece in range((length - 1) // size + 1):
        request.piece = piece
        for i in range(positions.size()):
            view = sources[i]
            apply(request, None, &view, True)
            set_result(call, positions[i], new_view(<object>call.leaves[positions[i]], &view))
        if has_columns and not view_columns(call, whole, request, None, &outcome):
            return None
        if whole is None:
            trees.append(build_small(small, call.results))
            continue
        trees.append(build_rows(whole.structure, leaves, whole.labels, family))
        if whole.labels:
            link_constants(whole, leaves, trees[piece])
    return tuple(trees)


@cython.final
cdef class Detach(Kernel):
    def __init__(self):
        self.takes_small_calls = True

    cdef bint run_small(self, SmallCall* call, Mode* mode) except -1:
        if call.has_constants:
            return False
        call.has_columns &= not detach_all(&call.flat)
        return True

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef FlatCall flat
        call.has_columns &= not (call.flatten(&flat) and detach_all(&flat))
        return 0


cdef bint detach_all(FlatCall* call) except -1:
    """True if it settles all the data. Such an alias shares the Columns."""
    cdef Leaf leaf
    cdef size_t i
    cdef Mode without_grad = Mode(False, True)
    if call.count != 1 or not is_plain_call(call):
        return False
    for i in range(call.size):
        if describe_anywhere(<object>call.leaves[i], &leaf, &without_grad):
            settle(call, i, detached(<object>call.leaves[i]))
    return count_pending(call) == 0
