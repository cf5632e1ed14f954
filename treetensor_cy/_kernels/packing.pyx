"""Packed execution: many small leaves, one buffer, one of torch's kernels."""

cimport cython
from libc.string cimport memcpy
from libcpp.vector cimport vector

from treetensor_cy._core.call cimport Call
from treetensor_cy._core.kinds cimport TREE, Rules, kind_of
from treetensor_cy._core.node cimport pack_of
from treetensor_cy._kernels.descriptor cimport COMPLEX64, UNKNOWN, DType, Leaf
from treetensor_cy._kernels.leaf cimport Slot, can_write, dtype_of
from treetensor_cy._kernels.pack cimport Buffers, Layout, Pack, new_buffers, packed_tree
from treetensor_cy._kernels.plan cimport (
    COMPUTING,
    REDUCING,
    UPDATING,
    Group,
    Plan,
    is_buffer,
    plan_for,
)
from treetensor_cy._kernels.torch_state cimport Mode, read_mode

import torch

from treetensor_cy._core import containers
from treetensor_cy._core.traced import invoke


cdef Rules RULES = containers.TREE_RULES
cdef object increment_version = torch._C._increment_version


def compute(Call call not None, target, cast_to=None, family=None):
    """Run an elementwise `target` on the small leaves, and note in the call if any is packed.

    Given a `family`, returns the finished tree if every leaf is packed. Leaves whose dtype is
    already `cast_to` are left pending: torch returns them as they are.
    """
    cdef Plan plan = plan_for(call, COMPUTING, UNKNOWN if cast_to is None else dtype_of(cast_to))
    if plan is None:
        return None
    cdef Buffers buffers = new_buffers(Layout.__new__(Layout))
    cdef vector[size_t] computed
    cdef Leaf output
    cdef size_t g, i, packed = 0
    buffers.layout.cells.resize(call.pending.size())
    for g in range(plan.groups.size()):
        if plan.is_worthwhile(&plan.groups[g]):
            buffer = plan.compute(&plan.groups[g], target, &output)
            if buffer is not None:
                plan.place(&plan.groups[g], buffers.layout, computed.size())
                buffers.add(buffer, &output)
                computed.push_back(g)
                packed += plan.groups[g].positions.size()
    if family is not None and packed == call.pending.size():
        return packed_tree(call.structure, family, None, buffers)
    for g in computed:
        for i in plan.groups[g].positions:
            call.finish(i, buffers.stand_in(i))
    call.has_packed_results = packed > 0
    return None


cdef inline bint is_number(value):
    return type(value) is float or type(value) is int or type(value) is bool or value is None


def continue_chain(target, cast_to, family, tuple args not None, dict kwargs not None):
    """`compute`, without a look at any leaf, for numbers and trees wholly packed alike."""
    cdef Pack lead = None, pack
    cdef list packs = []
    cdef size_t g
    for value in args:
        pack = <Pack>pack_of(value) if kind_of(RULES, value) == TREE else None
        if (pack is None and not is_number(value)) or (pack is not None and pack.whole is None):
            return None
        lead = pack if lead is None else lead
        packs.append(pack)
        if pack is not None and not are_packed_alike(lead, pack):
            return None
    cdef Mode mode
    if lead is None or not all([is_number(value) for value in kwargs.values()]):
        return None
    if not read_mode(&mode):
        return None

    cdef Buffers buffers = new_buffers(lead.whole.layout)
    cdef DType unchanged = UNKNOWN if cast_to is None else dtype_of(cast_to)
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
        if not is_buffer(result, lead.whole.memory[g].numel, &output, &mode):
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


def share(Call call not None):
    """Clone the packed leaves, for free: their buffers never change."""
    cdef Mode mode
    cdef size_t i
    cdef list leaves = call.columns[0]
    if call.peeked.empty() or not read_mode(&mode):
        return False
    for i in range(call.pending.size()):
        if type(leaves[i]) is Slot:
            call.finish(i, leaves[i])
    return True


def seal(Call call not None, family):
    """The results, some of them packed, as a tree."""
    return packed_tree(call.structure, family, call.results, None)


@cython.final
cdef class Update:
    """An in-place elementwise operation on the small leaves: computed now, written on commit.

    The positions that it takes over are no longer pending. Their sources have been read by
    then, so if it is complete, no overlap can matter.
    """

    cdef Plan plan
    cdef vector[size_t] groups
    cdef vector[char*] sources
    cdef list buffers
    cdef readonly bint takes_any, is_complete

    def __cinit__(self, Call call not None, target):
        cdef size_t g, i, taken = 0, waiting = 0
        cdef Leaf output
        cdef Group* group
        for i in range(call.pending.size()):
            waiting += call.pending[i]
        self.buffers = []
        self.plan = plan_for(call, UPDATING)
        if self.plan is None or self.plan.first_operands_overlap():
            return
        for g in range(self.plan.groups.size()):
            group = &self.plan.groups[g]
            # With several dtypes, even a small group is cheaper than checking it in advance.
            if self.plan.groups.size() == 1 and not self.plan.is_worthwhile(group):
                continue
            if not self.is_writable(group):
                continue
            buffer = self.plan.compute(group, target, &output)
            if buffer is not None:
                self.buffers.append(buffer)
                self.groups.push_back(g)
                self.sources.push_back(output.data)
                taken += group.positions.size()
                for i in group.positions:
                    call.pending[i] = 0
        self.takes_any, self.is_complete = taken > 0, 0 < taken == waiting

    cdef bint is_writable(self, Group* group) except -1:
        cdef size_t i
        cdef list destinations = self.plan.call.columns[0]
        for i in group.positions:
            if not can_write(destinations[i], &self.plan.leaves[i * self.plan.operands]):
                return False
        return True

    def commit(self):
        cdef size_t g, i
        cdef Leaf* leaf
        cdef char* source
        cdef list written = []
        for g in range(self.groups.size()):
            source = self.sources[g]
            for i in self.plan.groups[self.groups[g]].positions:
                leaf = &self.plan.leaves[i * self.plan.operands]
                memcpy(leaf.data, source, leaf.numel * leaf.itemsize)
                source += leaf.numel * leaf.itemsize
                written.append((<list>self.plan.call.columns[0])[i])
        increment_version(written)


def coalesce(Call call not None):
    """For reductions: the small leaves joined into buffers, one tuple of operands per group."""
    cdef Plan plan = plan_for(call, REDUCING)
    cdef size_t g, i
    cdef list pieces = []
    for g in range(0 if plan is None else plan.groups.size()):
        if plan.groups[g].any_packed or plan.groups[g].positions.size() > 1:
            pieces.append(tuple([plan.buffer(&plan.groups[g], k) for k in range(plan.operands)]))
            for i in plan.groups[g].positions:
                call.finish(i, None)
    return pieces
