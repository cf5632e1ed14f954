"""The kernels of elementwise operations, casts and clones."""

cimport cython
from libcpp.vector cimport vector

from treetensor_cy._kernels.aten cimport Operator
from treetensor_cy._kernels.columns cimport CellWrites, plan_cell_copies
from treetensor_cy._kernels.descriptor cimport UNKNOWN, DType, Leaf
from treetensor_cy._kernels.device_rows cimport starts_on_device
from treetensor_cy._kernels.direct cimport Loop
from treetensor_cy._kernels.foreach cimport Foreach
from treetensor_cy._kernels.hazards cimport doubtful_positions, find_shared
from treetensor_cy._kernels.kernel cimport Kernel, has_plain_keywords
from treetensor_cy._kernels.leaf cimport Slot, describe, dtype_of, is_on_device, is_small_block
from treetensor_cy._kernels.making cimport copy_of
from treetensor_cy._kernels.pack_plan cimport MIN_LEAVES
from treetensor_cy._kernels.packing cimport compute_packed, continue_chain, plan_packed_update
from treetensor_cy._kernels.torch_state cimport Mode
from treetensor_cy._walk.call cimport Call, Planned
from treetensor_cy._walk.flat cimport (
    FlatCall,
    count_pending,
    first_pending,
    is_named,
    may_be,
    settle,
)
from treetensor_cy._walk.node cimport pack_of
from treetensor_cy._walk.small cimport SmallCall
from treetensor_cy._walk.tags cimport TREE, Rules, tag_of

import torch

from treetensor_cy._walk import containers


cdef Rules RULES = containers.TREE_RULES
# From here on a result stays packed, which saves a chain of operations its tensors in between.
cdef size_t MIN_LAZY_LEAVES = 16
cdef object device_type = torch.device, dtype_type = torch.dtype, CPU = torch.device("cpu")


cdef inline bint is_cpu(value) except -1:
    global CPU
    if value is not CPU and type(value) is device_type and value == CPU:
        CPU = value  # programs pass one object again and again, and comparing devices is slow
    return value is CPU or (type(value) is str and value == "cpu")


cdef inline bint is_already(tensor, DType dtype) except -1:
    """On the CPU, and of this dtype if one is given."""
    cdef Leaf leaf
    cdef Mode without_grad = Mode(False, True)
    return describe(tensor, &leaf, &without_grad) and dtype in (UNKNOWN, leaf.dtype)


cdef inline bint any_packed(tuple args) except -1:
    for value in args:
        if tag_of(RULES, value) == TREE:
            return pack_of(value) is not None
    return False


cdef inline bint can_pack(Call call) except -1:
    return call.pending.size() >= MIN_LEAVES and not call.leading and has_plain_keywords(call)


cdef inline bint can_group(Call call) except -1:
    if call.pending.size() < MIN_LEAVES and not starts_on_device(call):
        return False
    return not call.leading and has_plain_keywords(call)


cdef bint gains_from_groups(FlatCall* call, Mode* mode) except -1:
    """Whether a buffer or a foreach kernel may take the leaves that are still pending."""
    cdef Leaf leaf
    cdef size_t waiting = count_pending(call)
    if waiting < 2:
        return False
    tensor = <object>call.leaves[first_pending(call)]
    return is_on_device(tensor) or (waiting >= MIN_LEAVES and describe(tensor, &leaf, mode))


cdef int run_loop(Call call, Loop loop, DType cast_to, Mode* mode) except -1:
    cdef FlatCall flat
    return loop.run(&flat, mode, cast_to) if loop is not None and call.flatten(&flat) else 0


cdef int compute(Call call, family, Loop loop, DType cast_to, Mode* mode) except -1:
    """The cheapest way that each leaf allows: a direct loop, or one call for a buffer of many."""
    if starts_on_device(call) and call.peeked.empty():
        return 0
    cdef bint is_lazy = call.pending.size() >= MIN_LAZY_LEAVES or not call.peeked.empty()
    if not is_lazy:
        run_loop(call, loop, cast_to, mode)
    if call.has_pending() and can_pack(call):
        compute_packed(call, family, cast_to, mode)
    if is_lazy and call.answer is None:
        run_loop(call, loop, cast_to, mode)
    return 0


cdef bint compute_small(FlatCall* call, Loop loop, DType cast_to, Mode* mode) except -1:
    """False if it has done nothing, and `compute` may do better."""
    cdef size_t waiting = count_pending(call)
    if waiting > 0 and loop is not None and call.size < MIN_LAZY_LEAVES:
        loop.run(call, mode, cast_to)
    return count_pending(call) < waiting or not gains_from_groups(call, mode)


@cython.final
cdef class Elementwise(Kernel):
    cdef Foreach foreach
    cdef Loop loop
    cdef Operator aten

    def __init__(self, Foreach foreach=None, Loop loop=None, Operator aten=None):
        self.reads_packs = self.has_shortcut = self.takes_small_calls = True
        self.foreach, self.loop, self.aten = foreach, loop, aten

    cdef bint run_small(self, SmallCall* call, Mode* mode) except -1:
        if not compute_small(&call.flat, self.loop, UNKNOWN, mode):
            return False
        if self.aten is not None and count_pending(&call.flat):
            self.aten.run_flat(&call.flat)
        return True

    cdef object shortcut(self, target, family, tuple args, dict kwargs, Mode* mode):
        if not any_packed(args):
            return None
        return continue_chain(target, family, UNKNOWN, args, kwargs or {}, mode)

    cdef int run(self, Call call, family, Mode* mode) except -1:
        compute(call, family, self.loop, UNKNOWN, mode)
        if self.foreach is not None and call.has_pending() and can_group(call):
            self.foreach.run(call, mode, False)
        if self.aten is not None and call.answer is None and call.has_pending():
            self.aten.run(call)
        return 0


@cython.final
cdef class Cast(Kernel):
    """To one dtype; or with none, as the arguments of `to` say. A leaf that is so already stays."""

    cdef DType dtype
    cdef Loop loop
    cdef bint to_cpu

    def __init__(self, dtype=None, bint to_cpu=False):
        self.reads_packs = self.has_shortcut = self.takes_small_calls = True
        self.dtype, self.loop, self.to_cpu = dtype_of(dtype), Loop("cast"), to_cpu

    cdef object shortcut(self, target, family, tuple args, dict kwargs, Mode* mode):
        if not any_packed(args) or kwargs or self.to_cpu:
            return None
        if len(args) != 1 + (self.dtype == UNKNOWN):
            return None
        cdef DType dtype = self.dtype
        if dtype == UNKNOWN and type(args[1]) is dtype_type:
            dtype = dtype_of(args[1])
        return None if dtype == UNKNOWN else continue_chain(target, family, dtype, args, {}, mode)

    cdef bint read_arguments(self, FlatCall* call, DType* dtype, bint* has_device) except -1:
        """False unless they are at most the CPU, then a dtype, and `non_blocking`."""
        cdef int k
        dtype[0], has_device[0] = self.dtype, self.to_cpu
        if self.dtype != UNKNOWN or self.to_cpu or call.positional == 0:
            return call.count == 1
        for k in range(1, call.count):
            value = <object>call.arguments[k].value
            if type(value) is dtype_type and dtype[0] == UNKNOWN and may_be(call, k, "dtype"):
                dtype[0] = dtype_of(value)
                if dtype[0] == UNKNOWN:
                    return False
            elif type(value) is bool and is_named(call, k, "non_blocking"):
                continue
            elif has_device[0] or not (k == 1 < call.positional or is_named(call, k, "device")):
                return False
            elif is_cpu(value):
                has_device[0] = True
            else:
                return False
        return True

    cdef bint run_small(self, SmallCall* call, Mode* mode) except -1:
        cdef DType dtype
        cdef bint has_device
        if call.has_constants or not self.read_arguments(&call.flat, &dtype, &has_device):
            return False
        call.is_vouched_for = not has_device
        keep_unchanged(&call.flat, dtype)
        return dtype == UNKNOWN or compute_small(&call.flat, self.loop, dtype, mode)

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef FlatCall flat
        cdef DType dtype
        cdef bint has_device
        cdef size_t i
        if call.options or not call.flatten(&flat):
            return 0
        if not self.read_arguments(&flat, &dtype, &has_device):
            return 0
        call.is_vouched_for = not has_device
        for i in range(call.pending.size() if not call.peeked.empty() else 0):
            if is_already(call.results[i], dtype):
                call.open()  # the result must have the very same tensor
                break
        keep_unchanged(&flat, dtype)
        if dtype != UNKNOWN and call.has_pending():
            compute(call, family, self.loop, dtype, mode)
        return 0


cdef int keep_unchanged(FlatCall* call, DType dtype) except -1:
    cdef size_t i
    for i in range(call.size):
        if is_already(<object>call.results[i], dtype):
            call.pending[i] = 0
    return 0


@cython.final
cdef class Clone(Kernel):
    cdef Foreach foreach
    cdef Operator aten

    def __init__(self, Foreach foreach not None):
        self.reads_packs = self.takes_small_calls = True
        self.foreach, self.aten = foreach, Operator("clone")

    cdef bint run_small(self, SmallCall* call, Mode* mode) except -1:
        if call.flat.count != 1 or is_on_device(<object>call.results[first_pending(&call.flat)]):
            return False
        copy_blocks(&call.flat, mode)
        if count_pending(&call.flat):
            self.aten.run_flat(&call.flat)
        return True

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef FlatCall flat
        cdef size_t i
        if len(call.values) != 1 or not call.flatten(&flat):
            return 0
        for i in range(0 if call.peeked.empty() else flat.size):
            if type(<object>flat.leaves[i]) is Slot:  # for free: a pack's buffer never changes
                flat.pending[i], call.has_packed_results = 0, True
        copy_blocks(&flat, mode)
        if call.has_pending():
            self.foreach.run(call, mode, False)
            self.aten.run(call)
        return 0


cdef int copy_blocks(FlatCall* call, Mode* mode) except -1:
    cdef Leaf leaf
    cdef size_t i
    for i in range(call.size):
        if call.pending[i] and describe(<object>call.leaves[i], &leaf, mode):
            if is_small_block(&leaf):
                settle(call, i, copy_of(&leaf))
    return 0


@cython.final
cdef class PlannedUpdate(Planned):
    cdef Planned packed
    cdef Foreach foreach
    cdef Operator aten
    cdef Call call
    cdef Mode mode

    cdef int commit(self) except -1:
        if self.packed is not None:
            self.packed.commit()
        if self.foreach is not None:
            self.foreach.run(self.call, &self.mode, True)
        return 0 if self.aten is None else self.aten.run(self.call)


@cython.final
cdef class Update(Kernel):
    """An elementwise operation in place. It vouches for the call if no write can fail."""

    cdef Foreach foreach
    cdef Loop loop
    cdef Operator aten
    cdef bint packs

    def __init__(self, Foreach foreach=None, Loop loop=None, Operator aten=None, bint packs=True):
        self.reads_packs, self.foreach, self.loop, self.packs = packs, foreach, loop, packs
        self.aten, self.takes_small_calls = aten, loop is not None

    cdef bint run_small(self, SmallCall* call, Mode* mode) except -1:
        return self.loop.run_in_place(&call.flat, mode, None)

    cdef bint run_loop(self, Call call, Mode* mode) except -1:
        cdef FlatCall flat
        if not call.flatten(&flat):
            return False
        if not call.labels or self.loop.name != "copy":
            return self.loop.run_in_place(&flat, mode, call)
        cdef CellWrites cells = plan_cell_copies(call, mode)
        if cells is None or not self.loop.run_in_place(&flat, mode, call):
            return False
        cells.commit()
        call.labels, call.commits = (), ((<object>cells).show,)
        return True

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef vector[char] shared
        cdef size_t i
        cdef PlannedUpdate planned = None
        if call.was_spread or call.irregular or call.has_arrays:
            return 0
        if self.loop is not None and self.run_loop(call, mode):
            call.is_vouched_for = True
            return 0
        cdef bint any_shared = call.pending.size() > 1 and find_shared(call, True, shared)
        if self.foreach is not None and not any_shared and not call.labels and can_group(call):
            is_few = call.pending.size() < MIN_LAZY_LEAVES and call.peeked.empty()
            if (is_few or starts_on_device(call)) and self.foreach.update_all(call, mode):
                return 0
        if self.packs and can_pack(call):
            planned = PlannedUpdate.__new__(PlannedUpdate)
            planned.call, planned.mode = call, mode[0]
            # Leaves that share memory stay pending, and are written in order, as the loop would.
            for i in range(shared.size() if any_shared else 0):
                shared[i] = shared[i] and call.pending[i]
                call.pending[i] &= not shared[i]
            planned.packed = plan_packed_update(call, mode)
            for i in range(shared.size() if any_shared else 0):
                call.pending[i] |= shared[i]
            planned.foreach = None if any_shared else self.foreach
            planned.aten, call.planned = self.aten, planned
        cdef bint others_go_first = planned is not None and planned.packed is not None
        if not any_shared and (call.pending.size() == 1 or not call.has_pending()):
            call.is_vouched_for = True
        elif not any_shared:
            call.is_vouched_for = not doubtful_positions(call, others_go_first)
        return 0
