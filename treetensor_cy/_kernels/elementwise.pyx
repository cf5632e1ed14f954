"""The kernels of elementwise operations, casts and clones."""

cimport cython
from libcpp.vector cimport vector

from treetensor_cy._kernels.descriptor cimport UNKNOWN, DType, Leaf
from treetensor_cy._kernels.foreach cimport Foreach
from treetensor_cy._kernels.hazards cimport doubtful_positions, find_shared
from treetensor_cy._kernels.kernel cimport Kernel, has_plain_keywords
from treetensor_cy._kernels.leaf cimport Slot, copy_of, describe, dtype_of, is_small_block
from treetensor_cy._kernels.pack_plan cimport MIN_LEAVES
from treetensor_cy._kernels.packing cimport compute_packed, continue_chain, plan_packed_update
from treetensor_cy._kernels.torch_state cimport Mode
from treetensor_cy._walk.call cimport Call, Planned

import torch


cdef inline bint can_pack(Call call) except -1:
    return call.pending.size() >= MIN_LEAVES and not call.leading and has_plain_keywords(call)


@cython.final
cdef class Elementwise(Kernel):
    """Small leaves share one call to torch in a buffer, and larger ones in a foreach kernel."""

    cdef Foreach foreach

    def __init__(self, Foreach foreach=None):
        self.reads_packs = self.has_shortcut = True
        self.foreach = foreach

    cdef object shortcut(self, target, family, tuple args, dict kwargs, Mode* mode):
        return continue_chain(target, family, UNKNOWN, args, kwargs, mode)

    cdef int run(self, Call call, family, Mode* mode) except -1:
        if can_pack(call):
            compute_packed(call, family, UNKNOWN, mode)
            if self.foreach is not None and call.answer is None:
                self.foreach.run(call, mode, False)
        return 0


@cython.final
cdef class Cast(Kernel):
    """To one dtype, or with none to that of the call's only other argument."""

    cdef DType dtype

    def __init__(self, dtype=None):
        self.reads_packs = self.has_shortcut = True
        self.dtype = dtype_of(dtype)

    cdef DType wanted(self, values) except? UNKNOWN:
        if self.dtype != UNKNOWN:
            return self.dtype if len(values) == 1 else UNKNOWN
        is_dtype = len(values) == 2 and type(values[1]) is torch.dtype
        return dtype_of(values[1]) if is_dtype else UNKNOWN

    cdef object shortcut(self, target, family, tuple args, dict kwargs, Mode* mode):
        cdef DType dtype = UNKNOWN if kwargs else self.wanted(args)
        return None if dtype == UNKNOWN else continue_chain(target, family, dtype, args, {}, mode)

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef DType dtype = self.wanted(call.values)
        if dtype != UNKNOWN and not call.options:
            call.is_vouched_for = True
            if call.pending.size() >= MIN_LEAVES:
                compute_packed(call, family, dtype, mode)
        return 0


@cython.final
cdef class Clone(Kernel):
    cdef Foreach foreach

    def __init__(self, Foreach foreach not None):
        self.reads_packs, self.foreach = True, foreach

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef Leaf leaf
        cdef size_t i
        cdef list leaves = call.leaves[0]
        if len(call.values) != 1:
            return 0
        for i in range(call.pending.size()):
            if type(leaves[i]) is Slot:  # for free: a pack's buffer never changes
                call.settle(i, leaves[i])
                call.has_packed_results = True
            elif describe(leaves[i], &leaf, mode) and is_small_block(&leaf):
                call.settle(i, copy_of(&leaf))
        return self.foreach.run(call, mode, False)


@cython.final
cdef class PlannedUpdate(Planned):
    cdef Planned packed
    cdef Foreach foreach
    cdef Call call
    cdef Mode mode

    cdef int commit(self) except -1:
        if self.packed is not None:
            self.packed.commit()
        return 0 if self.foreach is None else self.foreach.run(self.call, &self.mode, True)


@cython.final
cdef class Update(Kernel):
    """An elementwise operation in place. It vouches for the call if no write can fail."""

    cdef Foreach foreach
    cdef bint packs

    def __init__(self, Foreach foreach=None, bint packs=True):
        self.reads_packs, self.foreach, self.packs = packs, foreach, packs

    cdef int run(self, Call call, family, Mode* mode) except -1:
        cdef vector[char] shared
        cdef size_t i
        cdef PlannedUpdate planned = None
        if call.was_spread or call.irregular or call.has_arrays:
            return 0
        cdef bint any_shared = call.pending.size() > 1 and find_shared(call, True, shared)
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
            call.planned = planned
        cdef bint others_go_first = planned is not None and planned.packed is not None
        if not any_shared and (call.pending.size() == 1 or call.count_pending() == 0):
            call.is_vouched_for = True
        elif not any_shared:
            call.is_vouched_for = not doubtful_positions(call, others_go_first)
        return 0
