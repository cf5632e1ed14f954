"""Which pending leaves one of torch's foreach kernels can take together."""

from libcpp.vector cimport vector

from treetensor_cy._walk.tags cimport TENSOR, TREE, tag_of
from treetensor_cy._kernels.descriptor cimport (
    FLOAT16,
    FLOAT64,
    FROM_TENSOR,
    UINT16,
    UINT64,
    UNKNOWN,
    DType,
    Leaf,
)
from treetensor_cy._kernels.hazards cimport find_shared
from treetensor_cy._kernels.leaf cimport describe, locate, same_shape

import torch


# Fewer leaves do not repay the set-up. On the CPU a foreach kernel only saves call overhead.
cdef size_t MIN_LEAVES = 4
cdef size_t MIN_CPU_LEAVES = 24  # unless they are written in place, which leaves nothing to wrap


cdef bint describe_anywhere(obj, Leaf* leaf, Mode* mode) except -1:
    if describe(obj, leaf, mode):
        return leaf.origin == FROM_TENSOR and leaf.dense and not leaf.frozen
    if not locate(obj, leaf) or leaf.origin != FROM_TENSOR or leaf.device == 0 or not leaf.dense:
        return False
    return not (mode.grad and obj.requires_grad) and (mode.inference or not obj.is_inference())


cdef bint is_worthwhile(Call call, bint in_place) except -1:
    cdef Leaf leaf
    cdef size_t i, waiting = 0
    cdef bint on_device = False
    for i in range(call.pending.size()):
        if call.pending[i] and waiting < MIN_CPU_LEAVES:
            waiting += 1
            if waiting <= 2:
                on_device |= locate((<list>call.leaves[0])[i], &leaf) and leaf.device != 0
    return waiting >= (MIN_LEAVES if on_device or in_place else MIN_CPU_LEAVES)


cdef list find_groups(Call call, Mode* mode, bint takes_tensor_scalar, bint any_dtype):
    """Lists of positions whose operands agree in shape, dtype and device.

    A foreach kernel treats such a group exactly as the loop would, and if it fails, it fails
    on the first leaf. None records gradients: one shared node would tie the leaves' graphs.
    """
    cdef Leaf first, other
    cdef size_t i
    cdef Py_ssize_t k
    cdef DType scalar_dtype = UNKNOWN
    cdef dict groups = {}
    if call.places[0].argument != 0:
        return []
    for value in call.values:
        k = tag_of(call.structure.rules, value)
        if k == TENSOR and takes_tensor_scalar:
            if not describe_anywhere(value, &other, mode) or other.ndim != 0:
                return []
            scalar_dtype = other.dtype
        elif k == TREE or type(value) is float or type(value) is int:
            continue
        elif k < TREE or isinstance(value, (list, tuple)):
            return []

    for i in range(call.pending.size()):
        if not call.pending[i] or not describe_anywhere((<list>call.leaves[0])[i], &first, mode):
            continue
        if not (any_dtype or FLOAT16 <= first.dtype <= FLOAT64):
            continue
        if not any_dtype and first.device == 0 and first.itemsize == 2:
            continue  # on the CPU, `_foreach_mul_` rounds its scalar to half precision first
        if UINT16 <= first.dtype <= UINT64:  # CUDA's foreach kernels lack these
            continue
        if scalar_dtype not in (UNKNOWN, first.dtype):
            continue
        for k in range(1, len(call.leaves)):
            if not describe_anywhere((<list>call.leaves[k])[i], &other, mode):
                break
            if other.dtype != first.dtype or other.device != first.device:
                break
            if other.ndim != first.ndim or not same_shape(other.shape, first.shape, first.ndim):
                break
        else:
            (<list>groups.setdefault(first.device << 8 | <int>first.dtype, [])).append(i)
    return list(groups.values())


cdef class Foreach:
    """One of torch's foreach kernels that gives what the loop gives."""

    def __init__(self, function, bint takes_tensor_scalar=False, bint any_dtype=False):
        self.function, self.takes_tensor_scalar = function, takes_tensor_scalar
        self.any_dtype = any_dtype

    cdef int run(self, Call call, Mode* mode, bint in_place) except -1:
        """A write must already have been checked."""
        if is_worthwhile(call, in_place):
            for positions in find_groups(call, mode, self.takes_tensor_scalar, self.any_dtype):
                if not self.run_group(call, positions, mode, in_place):
                    break
        return 0

    cdef bint update_all(self, Call call, Mode* mode) except -1:
        """In place, if the leaves form one group, which needs no checks. Else do nothing."""
        cdef list groups = find_groups(call, mode, self.takes_tensor_scalar, self.any_dtype)
        if len(groups) != 1 or <size_t>len(groups[0]) != call.pending.size():
            return False
        return self.run_group(call, groups[0], mode, True)

    cdef bint run_group(self, Call call, list positions, Mode* mode, bint in_place) except -1:
        cdef Py_ssize_t k
        cdef Leaf leaf
        try:
            outputs = call.run_at(self.function, positions)
        except (TypeError, RuntimeError):
            # No such overload, or an error that the general path will raise with its path.
            return False
        if in_place:
            outputs = [(<list>call.leaves[0])[<Py_ssize_t>i] for i in positions]
            # Some of CUDA's kernels, such as zero_ and lerp_, bump no version.
            if not describe(outputs[0], &leaf, mode):
                torch._C._increment_version(outputs)
        for k in range(len(positions)):
            call.settle(positions[k], outputs[k])
        return True


cdef bint copy_all(Call call, Mode* mode) except -1:
    """Copy the second operand into the first if no part of that can fail; else do nothing."""
    cdef vector[char] shared
    groups = find_groups(call, mode, False, True)
    if <size_t>sum(map(len, groups)) != call.pending.size() or find_shared(call, False, shared):
        return False
    for positions in groups:
        call.run_at(torch._foreach_copy_, positions)
    return True
