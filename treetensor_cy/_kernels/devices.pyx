"""Tensors on a GPU, made from C, so that one launch can serve many leaves of any dtypes."""

from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from treetensor_cy._kernels.aten cimport new_on_device
from treetensor_cy._kernels.descriptor cimport UINT8, DType, Leaf
from treetensor_cy._kernels.leaf cimport describe_anywhere, torch_dtype_of
from treetensor_cy._kernels.making cimport tensor_over
from treetensor_cy._kernels.torch_state cimport Mode, read_mode

import torch


cdef inline bint is_ordinary(tensor, Leaf* leaf, bint is_fast) except -1:
    cdef Mode without_grad = Mode(False, True)
    return is_fast and describe_anywhere(tensor, leaf, &without_grad) and leaf.dense


def allocate(like, list layout not None, tuple rows=()):
    """New tensors on the device of `like`, as in `staging.layout_of`, with these rows in front."""
    cdef Mode mode
    cdef Leaf place
    cdef bint is_fast = is_ordinary(like, &place, read_mode(&mode))
    cdef vector[int64_t] shape = rows
    cdef Py_ssize_t at = 0, dim
    cdef DType dtype
    cdef list tensors = []
    while at < len(layout):
        dtype = <DType><int>layout[at]
        shape.resize(len(rows))
        for dim in range(<Py_ssize_t>layout[at + 1]):
            shape.push_back(layout[at + 2 + dim])
        at += 2 + layout[at + 1]
        tensor = new_on_device(&place, dtype, shape.size(), shape.data()) if is_fast else None
        if tensor is None:
            tensor = like.new_empty(shape, dtype=torch_dtype_of(dtype))
        tensors.append(tensor)
    return tensors


def byte_views(list tensors not None, rows=None):
    """The memory of each contiguous tensor as bytes: flat, or as a matrix with so many rows."""
    cdef Mode mode
    cdef Leaf leaf
    cdef bint is_fast = read_mode(&mode)
    cdef int64_t shape[2]
    cdef int64_t strides[2]
    cdef int64_t count = 1 if rows is None else rows
    cdef int skipped = rows is None
    cdef list views = []
    for tensor in tensors:
        if not is_ordinary(tensor, &leaf, is_fast):
            flat = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
            views.append(flat if rows is None else flat.view(rows, -1))
            continue
        shape[0], shape[1] = count, leaf.numel * leaf.itemsize // count
        strides[0], strides[1] = shape[1], 1
        leaf.ndim, leaf.shape, leaf.strides = 2 - skipped, &shape[skipped], &strides[skipped]
        leaf.dtype, leaf.itemsize = UINT8, 1
        views.append(tensor_over(tensor, &leaf))
    return views


def clone_all(list tensors not None):
    """For contiguous tensors of one dtype and device."""
    cdef Leaf leaf
    cdef list copies = []
    for tensor in tensors:
        copy = None
        if is_ordinary(tensor, &leaf, True):
            copy = new_on_device(&leaf, leaf.dtype, leaf.ndim, leaf.shape)
        copies.append(torch.empty_like(tensor) if copy is None else copy)
    torch._foreach_copy_(copies, tensors)
    return copies
