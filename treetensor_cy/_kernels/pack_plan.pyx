"""Which leaves of a call share a buffer, and the buffers themselves."""

cimport cython
from libc.string cimport memset

from treetensor_cy._walk.tags cimport CONSTANT, NUMBER, TENSOR, TREE, tag_of
from treetensor_cy._kernels.copying cimport is_readable, read_all
from treetensor_cy._kernels.descriptor cimport (
    BFLOAT16,
    COMPLEX64,
    FLOAT16,
    FROM_PACK,
    MAX_DIMS,
    UNKNOWN,
)
from treetensor_cy._kernels.leaf cimport Slot, describe, same_shape
from treetensor_cy._kernels.making cimport new_tensor
from treetensor_cy._kernels.pack cimport Cell

import torch


cdef Py_ssize_t MAX_OPERANDS = 4
# From the sweep in docs/performance.md. A buffer stays in the cache and on one thread.
cdef int64_t MAX_LEAF_NUMEL = 1024
cdef int64_t MAX_REDUCED_NUMEL = 2048
cdef int64_t MAX_BUFFER_NUMEL = 16384
# Copying this many elements in and out costs about as much as one call to torch.
cdef size_t NUMEL_PER_CALL = 2048


@cython.final
cdef class Plan:
    """The pending positions of a call, sorted into groups that can share one buffer."""

    cdef bint accepts_other_arguments(self) except -1:
        cdef Leaf leaf
        cdef int tag
        cdef size_t trees = 0
        for value in self.call.values:
            tag = tag_of(self.call.structure.rules, value)
            if tag == TENSOR:
                if not describe(value, &leaf, &self.mode) or leaf.ndim != 0:
                    return False
                if self.scalar_dtype not in (UNKNOWN, leaf.dtype):
                    return False
                self.scalar_dtype = leaf.dtype
            elif tag == CONSTANT:
                if not (value is None or isinstance(value, (str, torch.dtype))):
                    return False
            elif tag < TREE and tag != NUMBER:
                return False
            else:
                trees += tag >= TREE
        return trees == self.call.places.size() and self.call.places[0].item < 0

    cdef uint64_t describe_position(self, size_t i, int64_t limit) except? 0:
        """The dtypes at a position that can be packed, else 0."""
        cdef Leaf* first = &self.leaves[i * self.operands]
        cdef Leaf* leaf
        cdef uint64_t dtypes = 0
        cdef bint mixed = False, reduced = False
        cdef Py_ssize_t k
        for k in range(self.operands):
            leaf = first + k
            if not describe((<list>self.call.leaves[k])[i], leaf, &self.mode):
                return 0
            if not (is_readable(leaf) if self.any_strides else leaf.dense):
                return 0
            if leaf.numel > limit or leaf.ndim > MAX_DIMS:
                return 0
            # torch's vector and scalar loops overflow at different complex values.
            if leaf.dtype >= COMPLEX64 and not self.any_strides:
                return 0
            if leaf.ndim != first.ndim or not same_shape(leaf.shape, first.shape, leaf.ndim):
                return 0
            mixed |= leaf.dtype != first.dtype
            reduced |= leaf.dtype == FLOAT16 or leaf.dtype == BFLOAT16
            dtypes = dtypes << 8 | <int>leaf.dtype
        # A 0-d leaf promotes like the 0-d argument; in a buffer it would outrank it.
        if first.ndim == 0 and self.scalar_dtype != UNKNOWN:
            if mixed or self.scalar_dtype != first.dtype:
                return 0
        # torch's half-precision kernels read a lone element without rounding it first.
        return 0 if first.numel == 1 and mixed and reduced else dtypes

    cdef int sort_positions(self, int64_t limit, DType unchanged) except -1:
        cdef size_t i, count = self.call.pending.size()
        cdef Py_ssize_t g, k
        cdef uint64_t dtypes
        cdef Leaf* first
        cdef vector[Py_ssize_t] filling
        cdef size_t f
        self.leaves.resize(count * self.operands)
        for i in range(count):
            dtypes = self.describe_position(i, limit) if self.call.pending[i] else 0
            first = &self.leaves[i * self.operands]
            if dtypes == 0 or first.dtype == unchanged:
                continue
            f = 0
            while f < filling.size() and self.groups[filling[f]].dtypes != dtypes:
                f += 1
            if f == filling.size():
                filling.push_back(-1)
            g = filling[f]
            if g < 0 or self.groups[g].numel + first.numel > MAX_BUFFER_NUMEL:
                g = filling[f] = self.groups.size()
                self.groups.resize(g + 1)
                self.groups[g].dtypes = dtypes
            self.groups[g].numel += first.numel
            self.groups[g].positions.push_back(i)
            for k in range(self.operands):
                self.groups[g].any_packed |= first[k].origin == FROM_PACK
        return 0

    cdef bint is_worthwhile(self, Group* group) noexcept:
        # Leaving out a packed leaf would open its whole tree.
        return group.any_packed or (
            group.positions.size() >= MIN_LEAVES + group.numel // NUMEL_PER_CALL
        )

    cdef object existing_buffer(self, Group* group, Py_ssize_t k):
        """The buffer of a packed operand, if it holds exactly this group, in order."""
        cdef list operand = self.call.leaves[k]
        cdef size_t i = group.positions[0]
        if type(operand[i]) is not Slot or (<Slot>operand[i]).buffer_numel != group.numel:
            return None
        buffer = (<Slot>operand[i]).buffer
        cdef char* expected = (<Slot>operand[i]).leaf.data
        cdef Leaf* leaf
        for i in group.positions:
            leaf = &self.leaves[i * self.operands + k]
            if leaf.origin != FROM_PACK or leaf.data != expected:
                return None
            if (<Slot>operand[i]).buffer is not buffer:
                return None
            expected += leaf.numel * leaf.itemsize
        return buffer

    cdef object buffer(self, Group* group, Py_ssize_t k):
        cdef char* target
        cdef Leaf* leaf = &self.leaves[group.positions[0] * self.operands + k]
        cdef size_t i
        buffer = self.existing_buffer(group, k)
        if buffer is None:
            buffer = new_tensor(leaf.dtype, 1, &group.numel, &target)
            for i in group.positions:
                leaf = &self.leaves[i * self.operands + k]
                read_all(target, leaf)
                target += leaf.numel * leaf.itemsize
        return buffer

    cdef object compute(self, Group* group, target, Leaf* output):
        """Run the kernel. None if the group has to go leaf by leaf after all."""
        cdef list values = list(self.call.values)
        cdef Py_ssize_t k
        for k in range(self.operands):
            values[self.call.places[k].argument] = self.buffer(group, k)
        try:
            result = self.call.invoke(target, values)
        except Exception:
            # The general path meets the same error, and knows the leaf's path.
            return None
        return result if is_buffer(result, group.numel, output, &self.mode) else None

    cdef int place(self, Group* group, Layout layout, int buffer) except -1:
        """Record where the group's leaves lie, and take their positions off the call."""
        cdef Leaf* source
        cdef Cell* cell
        cdef size_t i
        cdef int64_t offset = 0
        cdef int dim
        for i in group.positions:
            source, cell = &self.leaves[i * self.operands], &layout.cells[i]
            cell.buffer, cell.offset = buffer, offset
            cell.ndim, cell.numel = source.ndim, source.numel
            for dim in range(source.ndim):
                cell.shape[dim] = source.shape[dim]
            offset += source.numel
            self.call.pending[i] = 0
        return 0


cdef bint is_buffer(result, int64_t numel, Leaf* output, Mode* mode) except -1:
    return describe(result, output, mode) and output.dense and output.ndim == 1 and (
        output.numel == numel
    )


cdef bint has_small_leaves(Call call, Mode* mode, int64_t limit, Purpose purpose) except -1:
    """A first look, cheaper than a plan that comes to nothing."""
    cdef Leaf leaf
    cdef size_t found[16]
    cdef size_t numel = 0
    cdef int tag
    memset(found, 0, sizeof(found))
    for tensor in <list>call.leaves[0]:
        if not describe(tensor, &leaf, mode) or leaf.numel > limit:
            continue
        if leaf.origin == FROM_PACK:
            return True
        tag = UNKNOWN if purpose == UPDATING else leaf.dtype
        found[tag] += leaf.dense or purpose == REDUCING
        numel += leaf.numel
        if found[tag] >= (2 if purpose == REDUCING else MIN_LEAVES + numel // NUMEL_PER_CALL):
            return True
    return False


cdef Plan plan_for(Call call, Mode* mode, Purpose purpose, DType unchanged=UNKNOWN):
    cdef int64_t limit = MAX_REDUCED_NUMEL if purpose == REDUCING else MAX_LEAF_NUMEL
    if len(call.leaves) > MAX_OPERANDS or not has_small_leaves(call, mode, limit, purpose):
        return None
    cdef Plan plan = Plan.__new__(Plan)
    plan.call, plan.operands, plan.any_strides = call, len(call.leaves), purpose == REDUCING
    plan.mode = mode[0]
    if not plan.accepts_other_arguments():
        return None
    plan.sort_positions(limit, unchanged)
    return plan
