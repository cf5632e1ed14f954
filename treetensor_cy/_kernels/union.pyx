"""The walk of `stack_union`, over samples in which any key may be absent."""

from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from treetensor_cy._kernels cimport loops
from treetensor_cy._kernels.descriptor cimport BOOL, FLOAT16, FROM_NUMBER, Leaf
from treetensor_cy._kernels.leaf cimport default_float, read_number
from treetensor_cy._kernels.making cimport new_tensor
from treetensor_cy._kernels.rows cimport describe_sample, join_leaves
from treetensor_cy._kernels.torch_state cimport Mode, read_mode
from treetensor_cy._walk.node cimport new_node, open_node

import torch

from treetensor_cy._walk import errors, paths


cdef class Union:
    """None stands for an absent value.

    convert(values, path):    the values as tensors, Columns and nodes.
    stack_leaf(values, path): the batch of a leaf that is more than copies.
    """

    cdef object family, fill, convert, stack_leaf
    cdef Mode mode
    cdef bint is_fast

    def __init__(self, family, fill, convert, stack_leaf, bint may_copy):
        self.family, self.fill, self.convert, self.stack_leaf = family, fill, convert, stack_leaf
        self.is_fast = may_copy and read_mode(&self.mode)

    cpdef tuple stack(self, list values, tuple path=()):
        """The batch and the masks for one place in the samples."""
        cdef list parts = self.plain_parts(values)
        if parts is not None:
            batch, masks = self.stack_parts(parts, path)
            for key in batch:
                if not isinstance(key, str):
                    raise errors.bad_key(key, path)
            return new_node(self.family, batch), new_node(self.family, masks)
        batch = self.stack_copies(values) if self.is_fast else None
        if batch is not None:
            return batch, self.presence(values)

        values = self.convert(values, path)
        parts = [paths.parts_of(value) for value in values]
        if all([part is None for part in parts]):
            return self.stack_leaf(values, path), self.presence(values)
        if any([part is None and value is not None for part, value in zip(parts, values)]):
            raise KeyError(f"{errors.format_path(path)} is a subtree in only some samples")
        example = [value for value in values if value is not None][0]
        batch, masks = self.stack_parts([dict(part or ()) for part in parts], path)
        return paths.like(example, batch), paths.like(example, masks)

    cdef list plain_parts(self, list values):
        """Each value's children, if some are dicts or plain trees and the rest absent."""
        cdef list parts = []
        for value in values:
            if type(value) is self.family:
                value = open_node(value)
            elif value is not None and type(value) is not dict:
                return None
            parts.append(value)
        return parts if parts.count(None) < len(parts) else None

    cdef tuple stack_parts(self, list parts, tuple path):
        cdef dict batch = {}, masks = {}
        cdef PyObject* found
        if len(path) >= errors.MAX_DEPTH:
            raise errors.too_deep()
        for part in parts:
            if part is not None:
                masks.update(<dict>part)
        for key in masks:
            values = []
            for part in parts:
                found = <PyObject*>NULL if part is None else PyDict_GetItemWithError(part, key)
                values.append(None if found == NULL else <object>found)
            batch[key], masks[key] = self.stack(values, (*path, key))
        return batch, masks

    cdef object stack_copies(self, list values):
        """None unless the values have one shape and dtype, which holds the fill exactly."""
        cdef vector[Leaf] leaves
        cdef vector[char] blank
        cdef Leaf number
        cdef Leaf* example = NULL
        cdef Py_ssize_t k, absent = 0
        cdef double filler[2]
        floats = default_float()
        leaves.resize(len(values))
        for k in range(len(values)):
            if values[k] is None:
                absent += 1
            elif describe_sample(values[k], &leaves[k], &self.mode, floats):
                example = &leaves[k]
            else:
                return None
        if example == NULL:
            return None
        if absent:
            if not read_number(self.fill, &number) or number.origin != FROM_NUMBER:
                return None
            if not example.dense or not holds(example, &number):
                return None
            blank.resize(example.numel * example.itemsize)
            loops.cast(<char*>filler, example.dtype, number.data, number.dtype, 1)
            loops.repeat(blank.data(), <char*>filler, 1, 1, example.numel, example.itemsize)
        for k in range(len(values) if absent else 0):
            if values[k] is None:
                leaves[k] = example[0]
                leaves[k].data = blank.data()
        return join_leaves(leaves.data(), len(values), 0, True, False)

    cdef object presence(self, list values):
        if not self.is_fast:
            return torch.tensor([value is not None for value in values])
        cdef int64_t count = len(values), k
        cdef char* flags
        mask = new_tensor(BOOL, 1, &count, &flags)
        for k in range(count):
            flags[k] = values[k] is not None
        return mask


cdef inline bint holds(Leaf* leaf, Leaf* number) noexcept:
    if not loops.has_loops(leaf.dtype) or number.dtype >= FLOAT16 > leaf.dtype:
        return False
    return loops.fits(number.data, number.dtype, 1, leaf.dtype)
