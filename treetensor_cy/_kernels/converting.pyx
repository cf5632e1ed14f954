"""The commonest cases of the conversion rule, which `_leaves/convert.py` has in full."""

from libc.string cimport memcpy

from treetensor_cy._kernels cimport loops
from treetensor_cy._kernels.descriptor cimport FLOAT64, FROM_NUMBER, DType, Leaf
from treetensor_cy._kernels.leaf cimport (
    default_float,
    describe,
    is_plain_type,
    is_small_block,
    read_array,
    read_number,
)
from treetensor_cy._kernels.making cimport copy_of, new_tensor, tensor_over
from treetensor_cy._kernels.torch_state cimport Mode, read_mode
from treetensor_cy._walk.call cimport Binding, Call, bind_call, recycle
from treetensor_cy._walk.flat cimport settle
from treetensor_cy._walk.lists cimport replace
from treetensor_cy._walk.small cimport ANY_LEAF, SmallCall, bind_small, build_small, release
from treetensor_cy._walk.structure cimport Structure, new_structure
from treetensor_cy._walk.tags cimport ARRAY, COLUMN, TENSOR, TREE, Rules, tag_of

from treetensor_cy._walk import containers, errors


cdef Rules RULES = containers.TREE_RULES


cdef object tensor_of_number(Leaf* number):
    cdef char* data
    cdef DType dtype = number.dtype
    if number.origin == FROM_NUMBER and dtype == FLOAT64:
        dtype = default_float()
    if not loops.can_cast(number.dtype, dtype):
        return None
    tensor = new_tensor(dtype, 0, NULL, &data)
    if dtype == number.dtype:
        memcpy(data, number.data, number.itemsize)
    else:
        loops.cast(data, dtype, number.data, number.dtype, 1)
    return tensor


cdef object tensor_of(value):
    """For an array or a number, in the plain cases; else None."""
    cdef Leaf leaf
    if read_array(value, &leaf):
        return tensor_over(value, &leaf)
    return tensor_of_number(&leaf) if read_number(value, &leaf) else None


cpdef object convert_small(data, family, bint is_dict):
    """For a few arrays in a numpy tree; a dict may also have tensors, numbers and strings.

    None for anything else.
    """
    cdef SmallCall call
    cdef Mode mode
    cdef size_t i
    cdef int data_tag = ANY_LEAF if is_dict else <int>ARRAY
    try:
        if not bind_small(&call, None, (data,), None, data_tag, family, False):
            return None
        if call.has_constants or call.has_columns or not read_mode(&mode):
            return None
        for i in range(call.flat.size):
            value = <object>call.results[i]
            if not is_plain_type(value) and type(value) is not str:
                tensor = tensor_of(value)
                if tensor is None:
                    return None
                settle(&call.flat, i, tensor)
        return build_small(&call, call.results)
    finally:
        release(&call)


cdef object to_tensors(data, family, to_leaf, add_inner_dims):
    """New nodes over tensors. The two functions take all but arrays and numbers."""
    tree = convert_small(data, family, True) if type(data) is dict else None
    if tree is not None:
        return tree
    cdef Structure structure = new_structure()
    cdef list leaves = structure.read(data, RULES, None)
    cdef set cells = structure.cells(leaves) if structure.has_trees else None
    cdef Mode mode
    cdef Py_ssize_t i
    cdef bint has_lists = False
    cdef int is_fast = -1  # not yet asked
    for i in range(len(leaves)):
        value = leaves[i]
        if is_plain_type(value) or type(value) is str or (cells and i in cells):
            continue
        if is_fast < 0:
            is_fast = read_mode(&mode)
        tensor = tensor_of(value) if is_fast else None
        try:
            tensor = to_leaf(value) if tensor is None else tensor
        except Exception as error:
            errors.add_path(error, structure.path(i))
            raise
        has_lists |= tag_of(RULES, value) > TREE and tag_of(RULES, tensor) == COLUMN
        replace(leaves, i, <void*>tensor)
    if has_lists:
        add_inner_dims(new_structure().read(data, RULES, None), leaves)
    return structure.build(leaves, family)


def copy_tree(data, family):
    """New nodes over detached copies, if every leaf is a small plain tensor; else None."""
    cdef Call call = bind_call((data,), None, Binding(TENSOR, False, False), RULES)
    cdef Leaf leaf
    cdef Mode mode
    cdef Py_ssize_t i
    if not read_mode(&mode):
        return None
    mode.grad = False
    for i in range(len(call.results)):
        if not describe(call.results[i], &leaf, &mode) or not is_small_block(&leaf):
            return None
        call.settle(i, copy_of(&leaf))
    tree = call.structure.build(call.results, family)
    recycle(call)
    return tree


def convert_tree(data, family, to_leaf, add_inner_dims):
    return to_tensors(data, family, to_leaf, add_inner_dims)
