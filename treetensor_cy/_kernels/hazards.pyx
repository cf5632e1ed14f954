"""Before a write: which leaves need the full checks in Python.

The first operand is the destination. Nothing is decided here; a position is only ever
cleared when it plainly has no hazard.
"""

from libc.stdint cimport uint64_t
from libcpp.algorithm cimport find, sort

from treetensor_cy._walk.tags cimport ARRAY, TENSOR, tag_of
from treetensor_cy._kernels cimport loops
from treetensor_cy._kernels.descriptor cimport BOOL, FLOAT16, FROM_NUMBER, FROM_PACK, FROM_TENSOR
from treetensor_cy._kernels.leaf cimport (
    describe_anywhere,
    find_extent,
    locate,
    may_be_refused_by_autograd,
)
from treetensor_cy._kernels.torch_state cimport Mode

from torch import is_grad_enabled, is_inference_mode_enabled


cdef struct Span:
    size_t start
    size_t stop
    Py_ssize_t position  # -1 for an argument that is not a tree
    bint written


cdef size_t MAX_UNSORTED_SPANS = 32
# Every type has been classified by the time it is filled, so no Python code runs meanwhile.
cdef vector[Span] spans
# A training loop writes the same leaves again and again, and checking an order beats sorting.
cdef size_t ORDERS = 13, MAX_REMEMBERED_SPANS = 4096
cdef vector[vector[size_t]] orders = vector[vector[size_t]](ORDERS)


cdef cppclass StartsBefore:
    bint compare "operator()"(const Span& left, const Span& right) noexcept nogil:
        return left.start < right.start


cdef cppclass IsEarlier:
    bint compare "operator()"(size_t left, size_t right) noexcept nogil:
        return spans[left].start < spans[right].start


cdef bint add_span(Call call, obj, Py_ssize_t position, bint written) except -1:
    """False if `obj` has memory that cannot be located."""
    cdef Leaf leaf
    cdef int tag
    if not locate(obj, &leaf):
        tag = tag_of(call.structure.rules, obj)
        return tag != TENSOR and tag != ARRAY
    add_extent(&leaf, position, written)
    return True


cdef bint add_other_arguments(Call call) except -1:
    cdef bint located = True
    for value in call.values:
        if type(value) is list or type(value) is tuple:
            for item in value:
                located &= add_span(call, item, -1, False)
        elif ARRAY <= tag_of(call.structure.rules, value) <= TENSOR:
            located &= add_span(call, value, -1, False)
    return located


cdef inline void add_extent(Leaf* leaf, Py_ssize_t position, bint written) noexcept:
    cdef Span* span
    cdef bint is_number = leaf.origin == FROM_NUMBER or leaf.data == <char*>leaf.scratch
    if leaf.numel > 0 and leaf.origin != FROM_PACK and not is_number:
        spans.emplace_back()  # filled in place: copying fresh fields stalls the processor
        span = &spans.back()
        span.position, span.written = position, written
        find_extent(leaf, &span.start, &span.stop)


cdef bint are_apart(Leaf** leaves, size_t written, size_t count) noexcept:
    """Whether none of the first few, which are written, overlaps another."""
    cdef size_t i
    spans.clear()
    for i in range(count):
        add_extent(leaves[i], i, i < written)
    return are_plainly_apart()


cdef bint are_plainly_apart() noexcept:
    """For a few spans, comparing all pairs is quicker than sorting."""
    cdef size_t i, k
    cdef bint overlap = False
    if spans.size() > MAX_UNSORTED_SPANS:
        return spans.size() <= MAX_REMEMBERED_SPANS and are_apart_when_sorted()
    for i in range(spans.size()):
        if spans[i].written:
            for k in range(i + 1, spans.size()):
                overlap |= (spans[i].start < spans[k].stop) & (spans[k].start < spans[i].stop)
    return not overlap


cdef bint are_apart_when_sorted() noexcept:
    cdef vector[size_t]* order = &orders[(spans[0].start + spans.size()) % ORDERS]
    cdef IsEarlier by_start
    cdef size_t i
    if order.size() == spans.size() and are_apart_in(order):
        return True
    order.resize(spans.size())
    for i in range(spans.size()):
        order[0][i] = i
    sort(order.begin(), order.end(), by_start)
    return are_apart_in(order)


cdef bint are_apart_in(vector[size_t]* order) noexcept:
    """True in any order means apart: each written span ends before all the later ones start."""
    cdef size_t reach = 0, written_reach = 0, number
    cdef Span* span
    for number in order[0]:
        span = &spans[number]
        if span.start < (reach if span.written else written_reach):
            return False
        reach = max(reach, span.stop)
        written_reach = span.stop if span.written else written_reach
    return True


cdef bint find_shared(Call call, bint same_place_is_safe, vector[char]& shared) except -1:
    """Whether memory is written and also used elsewhere. If so, `shared` marks the positions."""
    cdef size_t count = call.pending.size(), i, start = 0, stop, reach
    cdef Py_ssize_t k
    cdef bint located = True, written, harmless, found = False
    spans.clear()
    for k in range(len(call.leaves)):  # the written ones first
        for i in range(count):
            if call.pending[i]:
                located &= add_span(call, (<list>call.leaves[k])[i], i, k == 0)
    located &= add_other_arguments(call)
    if located and are_plainly_apart():
        return False
    shared.assign(count, not located)
    if not located:
        return True

    cdef StartsBefore by_start
    sort(spans.begin(), spans.end(), by_start)
    while start < spans.size():
        stop, reach = start + 1, spans[start].stop
        written, harmless = spans[start].written, True
        while stop < spans.size() and spans[stop].start < reach:
            reach = max(reach, spans[stop].stop)
            written |= spans[stop].written
            harmless &= same_place_is_safe and is_self_operand(call, spans[start], spans[stop])
            stop += 1
        if written and not harmless:
            found = True
            for i in range(start, stop):
                if spans[i].position >= 0:
                    shared[spans[i].position] = True
        start = stop
    return found


cdef bint is_self_operand(Call call, Span& left, Span& right) except -1:
    """As in `t.mul_(t)`."""
    if left.position != right.position or left.position < 0 or len(call.leaves) != 2:
        return False
    return (<list>call.leaves[0])[left.position] is (<list>call.leaves[1])[left.position]


def shared_positions(Call call not None, bint same_place_is_safe):
    cdef vector[char] shared
    cdef size_t i
    if not find_shared(call, same_place_is_safe, shared):
        return []
    return [i for i in range(shared.size()) if shared[i] and call.pending[i]]


def outputs_overlap(Call call not None, list outputs not None):
    """Whether these operands may share memory with anything but their own position's inputs."""
    cdef bint located = True
    cdef list positions = call.pending_positions()
    cdef list written = [(<object>call.leaves)[k] for k in outputs]
    cdef list read = [leaves for k, leaves in enumerate(call.leaves) if k not in outputs]
    spans.clear()
    for leaves in written:
        for i in positions:
            located &= add_span(call, leaves[i], i, True)
    for leaves in read:
        for i in positions:
            if not any([leaves[i] is output[i] for output in written]):
                located &= add_span(call, leaves[i], i, False)
    return not (add_other_arguments(call) and located and are_plainly_apart())


cdef bint loses_nothing(Leaf* source, DType target) noexcept:
    """A float may be rounded, but a number must not overflow, nor an integer change."""
    if source.dtype == target:
        return True
    if not loops.can_cast(source.dtype, target) or (source.dtype >= FLOAT16 and target == BOOL):
        return False
    if target >= FLOAT16 and source.origin != FROM_NUMBER:
        return True
    return source.dense and loops.fits(source.data, source.dtype, source.numel, target)


cdef bint broadcasts_to(Leaf* source, Leaf* target) noexcept:
    cdef int dim, offset = target.ndim - source.ndim
    if offset < 0:
        return False
    for dim in range(source.ndim):
        if source.shape[dim] != 1 and source.shape[dim] != target.shape[dim + offset]:
            return False
    return True


cdef inline uint64_t type_code(Leaf* leaf) noexcept:
    """All that torch's type promotion and device checks look at."""
    cdef bint is_single_half = leaf.numel == 1 and leaf.itemsize == 2  # see `update._is_single`
    cdef int flags = (leaf.ndim == 0) | (leaf.origin == FROM_NUMBER) << 1 | is_single_half << 2
    return <int>leaf.dtype | flags << 4 | leaf.device << 7


cdef bint may_be_refused(tensor, Leaf* leaf, Mode* mode) except -1:
    """Whether it is expanded, an inference tensor, or possibly a leaf of autograd's graph."""
    cdef Leaf plain
    cdef int dim
    if leaf.origin != FROM_TENSOR:
        return False
    for dim in range(0 if leaf.dense else leaf.ndim):
        if leaf.strides[dim] == 0:
            return True
    if describe_anywhere(tensor, &plain, mode):
        return plain.frozen
    cdef Mode without_grad = Mode(False, mode.inference)
    if describe_anywhere(tensor, &plain, &without_grad):  # so it records gradients
        return plain.frozen or may_be_refused_by_autograd(tensor)
    if mode.grad and tensor.requires_grad:
        return tensor.is_leaf or tensor._base is not None
    return not mode.inference and tensor.is_inference()


cdef inline bint records_grad(tensor, Leaf* leaf, Mode* mode) except -1:
    cdef Leaf plain
    if not mode.grad or leaf.origin != FROM_TENSOR or describe_anywhere(tensor, &plain, mode):
        return False
    cdef Mode without_grad = Mode(False, mode.inference)
    return describe_anywhere(tensor, &plain, &without_grad) or tensor.requires_grad


cpdef list doubtful_positions(Call call, bint others_go_first):
    """Where an elementwise write might fail after another has succeeded.

    That is every position that may be unwritable or not broadcast, and one for each combination of
    dtypes if there are several.
    """
    cdef Leaf target, source
    cdef size_t i
    cdef Py_ssize_t k, operands = len(call.leaves)
    cdef uint64_t signature
    cdef bint clear
    cdef Mode mode = Mode(is_grad_enabled(), is_inference_mode_enabled())
    cdef list doubtful = []
    cdef vector[uint64_t] signatures
    cdef vector[size_t] examples
    cdef list extras = [
        value for value in call.values if tag_of(call.structure.rules, value) == TENSOR
    ]
    for i in range(call.pending.size()):
        if not call.pending[i]:
            continue
        destination = (<list>call.leaves[0])[i]
        clear = operands <= 4
        if not describe_anywhere(destination, &target, &mode) or target.frozen or not target.dense:
            clear = clear and locate(destination, &target)
            clear = clear and not may_be_refused(destination, &target, &mode)
        signature = type_code(&target) if clear else 0
        for k in range(1, operands + len(extras)):
            operand = (<list>call.leaves[k])[i] if k < operands else extras[k - operands]
            clear = clear and locate(operand, &source) and broadcasts_to(&source, &target)
            clear = clear and (not call.leading or source.ndim in (0, target.ndim))
            if clear and records_grad(operand, &source, &mode):
                clear = target.origin == FROM_TENSOR and not may_be_refused_by_autograd(destination)
            if clear and k < operands:
                signature = signature << 16 | type_code(&source)
        if not clear:
            doubtful.append(i)
        elif find(signatures.begin(), signatures.end(), signature) == signatures.end():
            signatures.push_back(signature)
            examples.push_back(i)
    if others_go_first or doubtful or examples.size() > 1:
        doubtful.extend([i for i in examples])
    return doubtful
