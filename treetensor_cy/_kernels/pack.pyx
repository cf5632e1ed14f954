"""A result that stays packed until something reads it.

Its buffers are never written to and never seen by the user, so they cannot go stale. Opening
copies each leaf into a tensor of its own.
"""

cimport cython
from libc.string cimport memcmp, memcpy

from treetensor_cy._walk.node cimport new_packed_node
from treetensor_cy._kernels.descriptor cimport FROM_PACK
from treetensor_cy._kernels.leaf cimport Slot
from treetensor_cy._kernels.making cimport copy_of

import torch


cdef object is_inference_mode_enabled = torch.is_inference_mode_enabled


@cython.final
cdef class Layout:
    cdef bint same_as(self, Layout other) noexcept:
        if self is other or self.cells.size() != other.cells.size():
            return self is other
        return memcmp(self.cells.data(), other.cells.data(), self.cells.size() * sizeof(Cell)) == 0


@cython.final
cdef class Buffers:
    cdef int add(self, tensor, Leaf* memory) except -1:
        self.tensors.append(tensor)
        self.memory.push_back(memory[0])
        return 0

    cdef void describe_cell(self, size_t position, Leaf* leaf) noexcept:
        cdef Cell* cell = &self.layout.cells[position]
        leaf[0] = self.memory[cell.buffer]
        leaf.data += cell.offset * leaf.itemsize
        leaf.ndim, leaf.numel = cell.ndim, cell.numel
        leaf.shape = cell.shape
        leaf.strides = NULL
        leaf.origin, leaf.dense_rows = FROM_PACK, cell.ndim > 0

    cdef object stand_in(self, size_t position):
        cdef Slot slot = Slot.__new__(Slot)
        cdef int number = self.layout.cells[position].buffer
        slot.buffer, slot.buffer_numel = self.tensors[number], self.memory[number].numel
        self.describe_cell(position, &slot.leaf)
        memcpy(slot.shape, slot.leaf.shape, sizeof(slot.shape))
        slot.leaf.shape = slot.shape
        return slot


cdef Buffers new_buffers(Layout layout):
    cdef Buffers buffers = Buffers.__new__(Buffers)
    buffers.layout, buffers.tensors = layout, []
    return buffers


@cython.final
cdef class Pack(Packed):
    cdef list peek(self):
        if self.leaves is None:
            self.leaves = [self.whole.stand_in(i) for i in range(self.structure.num_leaves)]
        return self.leaves

    cdef list tensors(self):
        cdef Leaf leaf
        cdef Py_ssize_t i
        if self.whole is None:
            return [copy_of(&(<Slot>x).leaf) if type(x) is Slot else x for x in self.leaves]
        cdef list tensors = [None] * self.structure.num_leaves
        for i in range(self.structure.num_leaves):
            self.whole.describe_cell(i, &leaf)
            tensors[i] = copy_of(&leaf)
        return tensors

    cdef dict unfold(self):
        if self.inference == is_inference_mode_enabled():
            leaves = self.tensors()
        else:
            with torch.inference_mode(self.inference):
                leaves = self.tensors()
        return self.structure.build_children(0, leaves, self.family)


cdef object packed_tree(Structure structure, family, list leaves, Buffers whole):
    cdef Pack pack = Pack.__new__(Pack)
    pack.structure, pack.family, pack.leaves, pack.whole = structure, family, leaves, whole
    pack.inference = is_inference_mode_enabled()
    if structure.runs_user_code:  # which must not wait until the tree is read
        return structure.build(pack.tensors(), family)
    return new_packed_node(structure.node_type(0, family), pack)
