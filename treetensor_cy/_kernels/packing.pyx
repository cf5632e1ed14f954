"""Packed execution: many small leaves, one buffer, one of torch's kernels."""

cimport cython
from libc.string cimport memcpy

from treetensor_cy._walk.tags cimport TREE, Rules, tag_of
from treetensor_cy._walk.node cimport pack_of
from treetensor_cy._kernels.descriptor cimport COMPLEX64, Leaf
from treetensor_cy._kernels.leaf cimport bump_version, can_write
from treetensor_cy._kernels.pack cimport Buffers, Layout, Pack, new_buffers, packed_tree
from treetensor_cy._kernels.pack_plan cimport (
    COMPUTING,
    REDUCING,
    UPDATING,
    Group,
    is_buffer,
    plan_for,
)

import torch

from treetensor_cy._walk import containers
from treetensor_cy._walk.traced import invoke


cdef Rules RULES = containers.TREE_RULES
cdef object dtype_type = torch.dtype


cdef int compute_packed(Call call, family, DType unchanged, Mode* mode) except -1:
    """Run an elementwise call on its small leaves. If that is all of them, set its answer.

    Leaves whose dtype is already `unchanged` stay pending: torch returns them as they are.
    """
    cdef Plan plan = plan_for(call, mode, COMPUTING, unchanged)
    if plan is None:
        return 0
    cdef Buffers buffers = new_buffers(Layout.__new__(Layout))
    cdef vector[size_t] computed
    cdef Leaf output
    cdef size_t g, i, packed = 0
    buffers.layout.cells.resize(call.pending.size())
    for g in range(plan.groups.size()):
        if plan.is_worthwhile(&plan.groups[g]):
            buffer = plan.compute(&plan.groups[g], call.target, &output)
            if buffer is not None:
                plan.place(&plan.groups[g], buffers.layout, computed.size())
                buffers.add(buffer, &output)
                computed.push_back(g)
                packed += plan.groups[g].positions.size()
    if packed == call.pending.size():
        call.answer = packed_tree(call.structure, family, None, buffers)
        return 0
    for g in computed:
        for i in plan.groups[g].positions:
            call.settle(i, buffers.stand_in(i))
    call.has_packed_results = packed > 0
    return 0


cdef inline bint is_plain_value(value):
    cls = type(value)
    return cls is float or cls is int or cls is bool or value is None or cls is dtype_type


cdef object continue_chain(target, family, DType unchanged, tuple args, dict kwargs, Mode* mode):
    """`compute_packed`, without a look at any leaf, for numbers and trees wholly packed alike."""
    cdef Pack lead = None, pack
    cdef list packs = []
    cdef size_t g
    for value in args:
        pack = <Pack>pack_of(value) if tag_of(RULES, value) == TREE else None
        if not is_plain_value(value) if pack is None else pack.whole is None:
            return None
        lead = pack if lead is None else lead
        packs.append(pack)
        if pack is not None and not are_packed_alike(lead, pack):
            return None
    if lead is None or not all([is_plain_value(value) for value in kwargs.values()]):
        return None

    cdef Buffers buffers = new_buffers(lead.whole.layout)
    cdef Leaf output
    for g in range(lead.whole.memory.size()):
        if lead.whole.memory[g].dtype == unchanged or lead.whole.memory[g].dtype >= COMPLEX64:
            return None
        values = [
            value if pack is None else pack.whole.tensors[g] for value, pack in zip(args, packs)
        ]
        try:
            result = invoke(target, values, kwargs)
        except Exception:
            return None  # the general path meets the same error, and knows the leaf's path
        if not is_buffer(result, lead.whole.memory[g].numel, &output, mode):
            return None
        buffers.add(result, &output)
    return packed_tree(lead.structure, family, None, buffers)


cdef bint are_packed_alike(Pack left, Pack right) except -1:
    cdef size_t g
    if not left.whole.layout.same_as(right.whole.layout):
        return False
    for g in range(left.whole.memory.size()):
        if left.whole.memory[g].dtype != right.whole.memory[g].dtype:
            return False
    return left.structure.same_as(right.structure)


cdef PackedUpdate plan_packed_update(Call call, Mode* mode):
    """Compute an in-place call on copies of its small leaves, which are then no longer pending."""
    cdef Plan plan = plan_for(call, mode, UPDATING)
    if plan is None:
        return None
    cdef PackedUpdate update = PackedUpdate.__new__(PackedUpdate)
    cdef size_t g, i
    cdef Leaf output
    cdef Group* group
    update.plan, update.buffers = plan, []
    for g in range(plan.groups.size()):
        group = &plan.groups[g]
        # With several dtypes, even a small group is cheaper than checking it in advance.
        if plan.groups.size() == 1 and not plan.is_worthwhile(group):
            continue
        buffer = plan.compute(group, call.target, &output) if is_writable(plan, group) else None
        if buffer is not None:
            update.buffers.append(buffer)
            update.groups.push_back(g)
            update.sources.push_back(output.data)
            for i in group.positions:
                call.pending[i] = 0
    return update if update.buffers else None


cdef bint is_writable(Plan plan, Group* group) except -1:
    cdef size_t i
    cdef list destinations = plan.call.leaves[0]
    for i in group.positions:
        if not can_write(destinations[i], &plan.leaves[i * plan.operands]):
            return False
    return True


@cython.final
cdef class PackedUpdate(Planned):
    cdef int commit(self) except -1:
        cdef size_t g, i
        cdef Leaf* leaf
        cdef char* source
        for g in range(self.groups.size()):
            source = self.sources[g]
            for i in self.plan.groups[self.groups[g]].positions:
                leaf = &self.plan.leaves[i * self.plan.operands]
                memcpy(leaf.data, source, leaf.numel * leaf.itemsize)
                source += leaf.numel * leaf.itemsize
                bump_version((<list>self.plan.call.leaves[0])[i])
        return 0


cdef list join_small(Call call, Mode* mode, bint one_dtype):
    """For reductions: the small leaves joined into buffers, one tuple of operands per group."""
    cdef Plan plan = plan_for(call, mode, REDUCING)
    cdef size_t g, i
    cdef Group* group
    cdef list joined = []
    for g in range(0 if plan is None else plan.groups.size()):
        group = &plan.groups[g]
        if one_dtype and group.dtypes >> 8 != group.dtypes & 255:
            continue
        if group.any_packed or group.positions.size() > 1:
            joined.append(tuple([plan.buffer(group, k) for k in range(plan.operands)]))
            for i in group.positions:
                call.settle(i, None)
    return joined
