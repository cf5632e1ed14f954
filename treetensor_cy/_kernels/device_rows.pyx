"""Rows of leaves on a GPU. torch moves the data; the checks and the Columns are done here.

An index crosses between host and device at most once each way, however many leaves there are.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcmp
from libcpp.vector cimport vector

from treetensor_cy._kernels.aten cimport Operator
from treetensor_cy._kernels.columns cimport (
    CellWrites,
    columns_have_rank,
    gather_columns,
    plan_cell_writes,
)
from treetensor_cy._kernels.descriptor cimport (
    BOOL,
    FROM_NUMBER,
    FROM_TENSOR,
    INT64,
    MAX_DIMS,
    UINT16,
    UINT64,
    Leaf,
)
from treetensor_cy._kernels.geometry cimport Geometry, numel_of, remove_dim, select, start_from
from treetensor_cy._kernels.hazards cimport are_apart, broadcasts_to, loses_nothing
from treetensor_cy._kernels.leaf cimport (
    bump_version,
    describe_anywhere,
    describe_on_device,
    find_extent,
    is_on_device,
    read_array,
    read_number,
    same_shape,
)
from treetensor_cy._kernels.making cimport can_make_views, new_view
from treetensor_cy._kernels.selection cimport rows_of, select_rows
from treetensor_cy._kernels.view_requests cimport index_geometry, is_basic_index
from treetensor_cy._walk.call cimport Planned

import torch


cdef Operator INDEX_SELECT = Operator("index_select")
# From so many leaves on, two launches that make an index fit for `index_select` are repaid.
cdef size_t MIN_LEAVES_TO_WRAP = 5


cdef bint starts_on_device(Call call) except -1:
    cdef size_t i
    for i in range(call.pending.size()):
        if call.pending[i]:
            return is_on_device((<list>call.leaves[0])[i])
    return False


cdef object on_host(index):
    is_rows = is_on_device(index) and not index.is_floating_point()
    return index.numpy(force=True) if is_rows else index


cdef bint describe_all(Call call, int depth, Leaf* first, Mode* mode) except -1:
    """Whether the pending leaves are on one device, and agree in so many first dimensions."""
    cdef Leaf leaf
    cdef size_t i
    first.device = 0
    for i in range(call.pending.size()):
        if not call.pending[i]:
            continue
        if not describe_on_device((<list>call.leaves[0])[i], &leaf, mode) or leaf.ndim < depth:
            return False
        if first.device == 0:
            first[0] = leaf
        if leaf.device != first.device or not same_shape(leaf.shape, first.shape, depth):
            return False
        if UINT16 <= leaf.dtype <= UINT64:  # which CUDA's indexing lacks
            return False
    return first.device != 0 and not call.irregular and call.places[0].argument == 0


cdef object uploaded_rows(Selection selection, given, Call call):
    """The chosen rows as an index on the leaves' device: the `given` one, if it is just that."""
    cdef Leaf read
    cdef size_t size = selection.rows.size() * sizeof(int64_t)
    if given is not selection.index and read_array(selection.index, &read) and read.dense:
        if read.dtype == INT64 and memcmp(read.data, selection.rows.data(), size) == 0:
            return given
    return rows_of(selection).to((<list>call.leaves[0])[call.pending_positions()[0]].device)


cdef int gather_on_device(Call call, index, Mode* mode) except -1:
    """`tree[index]` for a list, an array or a tensor with one dimension."""
    cdef Leaf first, given, leaf
    cdef Selection selection = None
    cdef size_t i
    if len(call.operands) > 1 or type(index) is tuple or not describe_all(call, 1, &first, mode):
        return 0
    cdef bint is_there = describe_on_device(index, &given, mode)
    if is_there and (given.ndim != 1 or given.device != first.device):
        return 0
    if call.has_columns and not columns_have_rank(call, 1):
        return 0
    if call.has_columns or not is_there:
        selection = select_rows(on_host(index), mode, False)
        if selection is None or selection.depth != 1 or not selection.fit(&first):
            return 0
        if selection.ndim != 1:
            return 0
        rows = uploaded_rows(selection, index, call)
    elif given.dtype == BOOL and given.numel == first.shape[0]:
        rows = index.nonzero().view(-1)
    elif given.dtype == INT64 and call.pending.size() >= MIN_LEAVES_TO_WRAP:
        rows = index.add(index < 0, alpha=first.shape[0])
    else:
        call.is_vouched_for = True
        return 0
    for i in range(call.pending.size()):
        if call.pending[i] and describe_on_device(call.results[i], &leaf, mode):
            tensor = call.results[i]
            if leaf.dense_rows and INDEX_SELECT.exists():
                call.settle(i, INDEX_SELECT.call([tensor, 0, rows]))
            else:
                call.settle(i, tensor[rows])
    return gather_columns(call, selection) if call.has_columns else 0


cdef int follow_torch(Call call, Selection selection, Mode* mode) except -1:
    """Call torch on the data, and take the same rows of the Columns."""
    cdef Leaf first
    if selection is None or len(call.operands) > 1 or not describe_all(call, 1, &first, mode):
        return 0
    if selection.depth == 1 and selection.fit(&first) and columns_have_rank(call, 1):
        call.run(call.target)
        gather_columns(call, selection)
    return 0


cdef bint select_blindly(index, Geometry* view, int device, Mode* mode) except -1:
    """The shape of `leaf[i, ..., tensor]`, without reading the tensor. A mask counts as one row."""
    cdef Leaf chosen
    cdef tuple parts = index if type(index) is tuple else (index,)
    if not parts or not describe_on_device(parts[len(parts) - 1], &chosen, mode):
        return False
    for part in parts[: len(parts) - 1]:
        if type(part) is not int or abs(part) >> 40 or not select(view, 0, part):
            return False
    if chosen.device != device or not 0 < chosen.ndim <= view.ndim:
        return False
    if chosen.dtype == BOOL and same_shape(chosen.shape, view.shape, chosen.ndim):
        for _ in range(1, chosen.ndim):
            remove_dim(view, 0)
        view.shape[0] = 1
        return True
    view.shape[0] = chosen.numel
    return chosen.dtype == INT64 and chosen.ndim == 1


cdef Leaf run_of(Leaf* leaf) noexcept:
    """The bytes between its first and last, in a form that borrows nothing."""
    cdef Leaf run = leaf[0]
    cdef size_t start, stop
    find_extent(leaf, &start, &stop)
    run.data, run.numel, run.itemsize, run.dense = <char*>start, stop - start, 1, True
    return run


@cython.final
cdef class Launches(Planned):
    cdef dict copies  # per dtype and device: views of the rows, and their new values
    cdef list writes  # the others, as the arguments of `__setitem__`
    cdef CellWrites cells
    cdef vector[Leaf] written, read  # as runs of bytes

    cdef bint add(self, tensor, index, source, Mode* mode) except -1:
        """False unless this leaf's write cannot fail."""
        cdef Leaf target, given, rows
        cdef Geometry view
        cdef int dim
        cdef bint is_basic = is_basic_index(index)
        if not describe_anywhere(tensor, &target, mode) or target.origin != FROM_TENSOR:
            return False
        if target.frozen or target.ndim > MAX_DIMS or UINT16 <= target.dtype <= UINT64:
            return False
        for dim in range(target.ndim):
            if target.strides[dim] == 0:  # expanded
                return False
        start_from(&view, &target)
        if is_basic and not index_geometry(index, &view):
            return False
        if not is_basic and not select_blindly(index, &view, target.device, mode):
            return False
        if read_number(source, &given):
            if given.origin != FROM_NUMBER or not loses_nothing(&given, target.dtype):
                return False
        elif not describe_anywhere(source, &given, mode) or given.origin != FROM_TENSOR:
            return False
        elif given.dtype != target.dtype or (given.device != target.device and not is_basic):
            return False
        rows.ndim, rows.shape = view.ndim, &view.shape[0]
        if not broadcasts_to(&given, &rows):
            return False
        if is_basic:  # then `t[0] = t[-1]` overlaps nowhere
            target.data += view.offset * target.itemsize
            target.ndim, target.shape, target.strides = view.ndim, view.shape, view.strides
            target.dense = False
        self.written.push_back(run_of(&target))
        if given.origin == FROM_TENSOR:
            self.read.push_back(run_of(&given))
        if is_basic and given.origin == FROM_TENSOR and given.device == target.device:
            if given.ndim == view.ndim and given.numel == numel_of(&view, 0):
                group = self.copies.setdefault(target.device << 8 | <int>target.dtype, ([], []))
                (<list>group[0]).append(new_view(tensor, &view))
                (<list>group[1]).append(source)
                return True
        self.writes.append((tensor, index, source))
        return True

    cdef bint overlaps(self, index, Mode* mode) except -1:
        cdef vector[Leaf*] runs
        cdef Leaf leaf
        cdef size_t i
        for part in index if type(index) is tuple else (index,):
            if describe_on_device(part, &leaf, mode):
                self.read.push_back(run_of(&leaf))
        for i in range(self.written.size()):
            runs.push_back(&self.written[i])
        for i in range(self.read.size()):
            runs.push_back(&self.read[i])
        return not are_apart(runs.data(), self.written.size(), runs.size())

    cdef int commit(self) except -1:
        if self.cells is not None:
            self.cells.commit()
        for views, sources in self.copies.values():
            if len(<list>views) == 1:
                views[0].copy_(sources[0])
                continue
            torch._foreach_copy_(views, sources)
            for view in <list>views if views[0].is_cuda else ():  # its kernel may bump none
                bump_version(view)
        for tensor, index, source in self.writes:
            tensor[index] = source
        return 0 if self.cells is None else self.cells.show()


cdef int plan_launches(Call call, index, value, Mode* mode) except -1:
    """`tree[index] = value`, if all of it can be planned. It also serves large CPU leaves."""
    cdef Launches plan = Launches.__new__(Launches)
    cdef Selection selection = None
    cdef Leaf first
    cdef size_t i
    cdef bint has_rows = len(call.operands) == 2, has_cells = has_rows and bool(call.labels)
    cdef bint is_from_host = not (is_basic_index(index) or is_on_device(index))
    is_from_host &= type(index) is not tuple
    if not can_make_views():
        return 0
    if has_cells or is_from_host:
        selection = select_rows(on_host(index), mode, True)
        if selection is None or not describe_all(call, selection.depth, &first, mode):
            return 0
        if not selection.fit(&first):
            return 0
        if not is_basic_index(index):
            if selection.depth != 1 or selection.ndim != 1 or selection.has_repeats():
                return 0
            index = uploaded_rows(selection, index, call)
    plan.copies, plan.writes = {}, []
    for i in range(call.pending.size()):
        source = (<list>call.leaves[1])[i] if has_rows else value
        if call.pending[i] and not plan.add((<list>call.leaves[0])[i], index, source, mode):
            return 0
    if plan.overlaps(index, mode):
        return 0
    if has_cells:
        plan.cells = plan_cell_writes(call, selection)
        if plan.cells is None:
            return 0
    call.planned, call.labels = plan, ()
    call.pending.assign(call.pending.size(), 0)
    return 0
