"""Which pending leaves one of torch's foreach kernels can take together."""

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
from treetensor_cy._kernels.device_rows cimport starts_on_device
from treetensor_cy._kernels.leaf cimport (
    bump_version,
    describe_anywhere,
    is_in_host_memory,
    is_on_device,
    same_shape,
)


# Fewer leaves do not repay the set-up. On the CPU a foreach kernel only saves call overhead.
cdef size_t MIN_LEAVES = 4, MIN_DEVICE_LEAVES = 2
cdef size_t MIN_CPU_LEAVES = 24  # unless they are written in place, which leaves nothing to wrap


cdef inline bint describe_dense(obj, Leaf* leaf, Mode* mode) except -1:
    if not describe_anywhere(obj, leaf, mode):
        return False
    return leaf.origin == FROM_TENSOR and leaf.dense and not leaf.frozen


cdef bint is_worthwhile(Call call, bint in_place) except -1:
    cdef size_t i, waiting = 0
    for i in range(call.pending.size()):
        waiting += call.pending[i]
    if waiting >= (MIN_LEAVES if in_place else MIN_CPU_LEAVES):
        return True
    return waiting >= MIN_DEVICE_LEAVES and starts_on_device(call)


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
            if not describe_dense(value, &other, mode) or other.ndim != 0:
                return []
            scalar_dtype = other.dtype
        elif k == TREE or type(value) is float or type(value) is int:
            continue
        elif k < TREE or isinstance(value, (list, tuple)):
            return []

    for i in range(call.pending.size()):
        if not call.pending[i] or not describe_dense((<list>call.leaves[0])[i], &first, mode):
            continue
        if not (any_dtype or FLOAT16 <= first.dtype <= FLOAT64):
            continue
        if not any_dtype and first.itemsize == 2 and is_in_host_memory(&first):
            continue  # on the CPU, `_foreach_mul_` rounds its scalar to half precision first
        if UINT16 <= first.dtype <= UINT64:  # CUDA's foreach kernels lack these
            continue
        if scalar_dtype not in (UNKNOWN, first.dtype):
            continue
        for k in range(1, len(call.leaves)):
            if not describe_dense((<list>call.leaves[k])[i], &other, mode):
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
        try:
            outputs = call.run_at(self.function, positions)
        except (TypeError, RuntimeError):
            # No such overload, or an error that the general path will raise with its path.
            return False
        if in_place:
            outputs = [(<list>call.leaves[0])[<Py_ssize_t>i] for i in positions]
            # Some of CUDA's kernels, such as zero_ and lerp_, bump no version.
            for output in outputs if is_on_device(outputs[0]) else ():
                bump_version(output)
        for k in range(len(positions)):
            call.settle(positions[k], outputs[k])
        return True
