"""Many small tensors as one run of bytes, for transfers and pickles."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from libcpp.algorithm cimport sort, unique
from libcpp.vector cimport vector

from treetensor_cy._kernels.descriptor cimport (
    COMPLEX128,
    FROM_TENSOR,
    MAX_DIMS,
    UNKNOWN,
    DType,
    Leaf,
)
from treetensor_cy._kernels.leaf cimport describe, describe_on_device, itemsize_of, locate
from treetensor_cy._kernels.making cimport new_tensor
from treetensor_cy._kernels.torch_state cimport Mode, read_mode

import torch


cdef extern from "Python.h":
    PyObject** _PyObject_GetDictPtr(object)

cdef object tensor_type = torch.Tensor


cdef bint is_stageable(obj, Leaf* leaf, Mode* mode) except -1:
    if not describe(obj, leaf, mode):
        return False
    return leaf.origin == FROM_TENSOR and leaf.dense and leaf.ndim <= MAX_DIMS


def small_positions(list leaves not None, int64_t max_bytes):
    """Positions of the leaves that `join_bytes` accepts, up to `max_bytes` each."""
    cdef Mode mode
    cdef Leaf leaf
    if not read_mode(&mode):
        return []
    return [
        i for i, obj in enumerate(leaves)
        if is_stageable(obj, &leaf, &mode) and leaf.numel * leaf.itemsize <= max_bytes
    ]


def small_on_device(list leaves not None, int64_t max_bytes):
    """Positions of the contiguous leaves of up to `max_bytes` on the first GPU that has one."""
    cdef Mode mode
    cdef Leaf leaf
    cdef int device = 0
    cdef list positions = []
    for i, obj in enumerate(leaves if read_mode(&mode) else ()):
        if not describe_on_device(obj, &leaf, &mode) or device not in (0, leaf.device):
            continue
        if leaf.dense and leaf.ndim <= MAX_DIMS and leaf.numel * leaf.itemsize <= max_bytes:
            device = leaf.device
            positions.append(i)
    return positions


def layout_of(list tensors not None):
    """Per tensor: its dtype's number, its rank, then its shape. Stored in pickles."""
    cdef list layout = []
    cdef Leaf leaf
    cdef int dim
    for tensor in tensors:
        if not locate(tensor, &leaf):
            raise ValueError("expected a plain tensor")
        layout.append(<int>leaf.dtype)
        layout.append(leaf.ndim)
        for dim in range(leaf.ndim):
            layout.append(leaf.shape[dim])
    return layout


def are_small_and_distinct(list leaves not None, int64_t max_bytes):
    """Whether `join_bytes` loses nothing of these: no tie, class, attribute or gradient."""
    cdef Mode mode
    cdef Leaf leaf
    cdef vector[size_t] starts
    cdef PyObject* attributes
    if not leaves or not read_mode(&mode):
        return False
    mode.grad = True
    for obj in leaves:
        if type(obj) is not tensor_type or not is_stageable(obj, &leaf, &mode):
            return False
        attributes = _PyObject_GetDictPtr(obj)[0]
        if leaf.numel * leaf.itemsize > max_bytes or (attributes != NULL and <object>attributes):
            return False
        starts.push_back(<size_t>leaf.data)
    sort(starts.begin(), starts.end())
    return unique(starts.begin(), starts.end()) == starts.end()


def join_bytes(list tensors not None, out=None):
    """The tensors' bytes end to end: in `out`, a CPU tensor of that size, or as `bytes`."""
    cdef Mode mode
    cdef vector[Leaf] leaves
    cdef Leaf buffer
    cdef int64_t total = 0
    cdef Py_ssize_t i
    cdef char* target
    cdef bint readable = not tensors or read_mode(&mode)
    leaves.resize(len(tensors))
    for i in range(len(tensors)):
        if not readable or not is_stageable(tensors[i], &leaves[i], &mode):
            raise ValueError(f"tensor {i} is not a plain, contiguous CPU tensor")
        total += leaves[i].numel * leaves[i].itemsize
    if out is None:
        out = PyBytes_FromStringAndSize(NULL, total)
        target = PyBytes_AS_STRING(out)
    elif tensors and is_stageable(out, &buffer, &mode) and buffer.numel * buffer.itemsize == total:
        target = buffer.data
    else:
        raise ValueError(f"expected a contiguous CPU buffer of {total} bytes")
    for i in range(len(tensors)):
        memcpy(target, leaves[i].data, leaves[i].numel * leaves[i].itemsize)
        target += leaves[i].numel * leaves[i].itemsize
    return out


def split_bytes(const unsigned char[::1] data not None, list layout not None):
    """The inverse of `join_bytes`: new tensors. The layout is checked against the data."""
    cdef Py_ssize_t at = 0, offset = 0, size, dtype, ndim, dim
    cdef int64_t shape[MAX_DIMS]
    cdef char* target
    cdef list tensors = []
    while at + 2 <= len(layout):
        dtype, ndim = layout[at], layout[at + 1]
        at += 2
        if not UNKNOWN < dtype <= COMPLEX128 or not 0 <= ndim <= min(MAX_DIMS, len(layout) - at):
            raise ValueError("the description of the tensors is damaged")
        size = itemsize_of(<DType>dtype)
        for dim in range(ndim):
            shape[dim] = layout[at + dim]
            if not 0 < shape[dim] <= data.shape[0] // size:
                raise ValueError("the tensors' data is cut short")
            size *= shape[dim]
        if size > data.shape[0] - offset:
            raise ValueError("the tensors' data is cut short")
        tensors.append(new_tensor(<DType>dtype, ndim, shape, &target))
        memcpy(target, &data[offset], size)
        at += ndim
        offset += size
    if at != len(layout) or offset != data.shape[0]:
        raise ValueError("the description of the tensors does not fit their data")
    return tensors
