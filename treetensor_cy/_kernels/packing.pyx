"""Packed execution: many small leaves, one buffer, one of torch's kernels.

A result stays packed until something reads it. Its buffers are never written to and never
seen by the user, so they cannot go stale; opening copies each leaf into a tensor of its own.
"""

cimport cython
from libc.string cimport memcpy
from libcpp.vector cimport vector

from treetensor_cy._core.call cimport Call
from treetensor_cy._core.node cimport new_packed_node
from treetensor_cy._core.structure cimport Packed
from treetensor_cy._kernels.descriptor cimport UNKNOWN, Leaf
from treetensor_cy._kernels.leaf cimport Slot, can_write, copy_of, dtype_of
from treetensor_cy._kernels.plan cimport COMPUTING, REDUCING, UPDATING, Group, Plan, plan_for
from treetensor_cy._kernels.torch_state cimport Mode, read_mode

import torch


cdef object increment_version = torch._C._increment_version
cdef object is_inference_mode_enabled = torch.is_inference_mode_enabled


@cython.final
cdef class Pack(Packed):
    cdef bint inference  # the mode in which the operation ran
    cdef object family

    cdef list tensors(self):
        return [
            copy_of(&(<Slot>leaf).leaf) if type(leaf) is Slot else leaf for leaf in self.leaves
        ]

    cdef dict unfold(self):
        if self.inference == is_inference_mode_enabled():
            leaves = self.tensors()
        else:
            with torch.inference_mode(self.inference):
                leaves = self.tensors()
        return self.structure.build_children(0, leaves, self.family)


def compute(Call call not None, target, cast_to=None):
    """Run an elementwise `target` on the small leaves. Returns whether any result is packed.

    Leaves whose dtype is already `cast_to` are left pending: torch returns them as they are.
    """
    cdef Plan plan = plan_for(call, COMPUTING, UNKNOWN if cast_to is None else dtype_of(cast_to))
    cdef Leaf output
    cdef size_t g
    cdef bint packed = False
    for g in range(0 if plan is None else plan.groups.size()):
        if plan.is_worthwhile(&plan.groups[g]):
            buffer = plan.compute(&plan.groups[g], target, &output)
            if buffer is not None:
                plan.hand_out(&plan.groups[g], buffer, &output)
                packed = True
    return packed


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
    cdef Pack pack = Pack.__new__(Pack)
    pack.structure, pack.leaves, pack.family = call.structure, call.results, family
    pack.inference = is_inference_mode_enabled()
    if call.structure.runs_user_code:
        return call.structure.build(pack.tensors(), family)
    return new_packed_node(call.structure.node_type(0, family), pack)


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
