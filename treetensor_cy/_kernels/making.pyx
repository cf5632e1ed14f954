"""New tensors, arrays and views, made from C."""

cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from treetensor_cy._kernels.descriptor cimport MAX_DIMS
from treetensor_cy._kernels.dlpack cimport DL_CPU, DL_MAJOR, DLManagedTensor, DLTensor
from treetensor_cy._kernels.impl cimport Fields, impl_of
from treetensor_cy._kernels.leaf cimport (
    DLPACK_CODES,
    NUMPY_TYPES,
    SIZES,
    TORCH_CODES,
    as_argument,
    is_plain_type,
    torch_dtype_of,
    view_keys,
)
from treetensor_cy._kernels.spares cimport note_new, take_spare
from treetensor_cy._kernels.symbols cimport Offset, Returned, Sizes, Symbols
from treetensor_cy._kernels.torch_state cimport Access, torch_access

import torch


cdef extern from "Python.h":
    bint Py_IsInitialized() nogil


cnp.import_array()

# A larger allocation may well fail, and `torch.empty` has the better message.
cdef int64_t MAX_DIRECT_BYTES = 1 << 22

cdef Access* access = torch_access()
cdef Fields fields = access.fields
cdef Symbols symbols
cdef object torch_empty = torch.empty, CPU = torch.device("cpu")
if access.table != NULL:
    symbols = access.symbols


cdef object new_tensor(DType dtype, int ndim, int64_t* shape, char** data):
    return new_strided_tensor(dtype, ndim, shape, NULL, data)


cdef object new_strided_tensor(
    DType dtype, int ndim, int64_t* shape, int64_t* strides, char** data
):
    """An ordinary, uninitialised tensor, as `torch.empty` makes. No strides mean row-major."""
    cdef double size = SIZES[<int>dtype]
    cdef int64_t row_major[MAX_DIMS]
    cdef int64_t stride = 1
    cdef int dim
    for dim in range(ndim):
        size *= shape[dim]
    if not 0 < size <= MAX_DIRECT_BYTES or ndim > MAX_DIMS or symbols.empty == NULL:
        sizes = [shape[dim] for dim in range(ndim)]
        tensor = torch_empty(sizes, dtype=torch_dtype_of(dtype), device=CPU)
        if not is_plain_type(tensor):
            raise RuntimeError("torch.empty did not return a plain tensor")
        if strides != NULL:
            tensor.as_strided_(sizes, [strides[dim] for dim in range(ndim)])
        data[0] = <char*><size_t>tensor.data_ptr()
        return tensor

    cdef Returned made
    cdef int64_t* steps
    cdef int code = TORCH_CODES[<int>dtype]
    tensor = take_spare(code, ndim, shape, <int64_t>size) if strides == NULL else None
    if tensor is None:
        for dim in range(ndim - 1, -1, -1):
            row_major[dim] = stride
            stride *= shape[dim]
        steps = &row_major[0] if strides == NULL else strides
        made = symbols.empty(Sizes(shape, ndim), Sizes(steps, ndim), code, 0)
        tensor = symbols.wrap(&made)
        if strides == NULL:
            note_new(tensor)
    data[0] = <char*>(<int64_t*>impl_of(<PyObject*>tensor)[fields.storage])[fields.data]
    return tensor


cdef object new_array(DType dtype, int ndim, int64_t* shape, char** data):
    array = cnp.PyArray_SimpleNew(ndim, <cnp.npy_intp*>shape, NUMPY_TYPES[<int>dtype])
    data[0] = cnp.PyArray_BYTES(array)
    return array


cdef bint can_make_views() noexcept:
    return symbols.as_strided != NULL and symbols.detach != NULL


cdef object new_view(tensor, Geometry* view):
    """For a described tensor."""
    cdef Offset offset = Offset(impl_of(<PyObject*>tensor)[fields.offset] + view.offset, True)
    cdef Sizes shape = Sizes(&view.shape[0], view.ndim)
    cdef Sizes strides = Sizes(&view.strides[0], view.ndim)
    cdef Returned made = symbols.as_strided(
        view_keys(tensor), as_argument(tensor), shape, strides, &offset
    )
    return symbols.wrap(&made)


cdef object detached(tensor):
    cdef Returned made = symbols.detach(view_keys(tensor), as_argument(tensor))
    return symbols.wrap(&made)


cdef void release_array(DLManagedTensor* managed) noexcept nogil:
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>managed.context)
    free(managed)


cdef object tensor_over(array, Leaf* leaf):
    """What `torch.from_numpy` gives; None if the array's memory cannot be shared."""
    cdef int dim
    for dim in range(leaf.ndim):
        if leaf.strides[dim] < 0 or leaf.strides[dim] & (leaf.itemsize - 1):
            return None
    if leaf.frozen:
        return None
    cdef size_t size = sizeof(DLManagedTensor) + 2 * leaf.ndim * sizeof(int64_t)
    cdef DLManagedTensor* managed = <DLManagedTensor*>malloc(size)
    if managed == NULL:
        raise MemoryError()
    cdef DLTensor* view = &managed.tensor
    managed.major, managed.minor, managed.flags = DL_MAJOR, 0, 0
    managed.context, managed.deleter = <PyObject*>array, release_array
    view.data, view.byte_offset = leaf.data, 0
    view.device_type = leaf.device_type if leaf.device else DL_CPU
    view.device_id = max(0, leaf.device - 1)
    view.code, view.bits, view.lanes = DLPACK_CODES[<int>leaf.dtype], 8 * leaf.itemsize, 1
    view.ndim, view.shape = leaf.ndim, <int64_t*>(managed + 1)
    view.strides = view.shape + view.ndim
    for dim in range(leaf.ndim):
        view.shape[dim], view.strides[dim] = leaf.shape[dim], leaf.strides[dim] // leaf.itemsize
    cdef PyObject* wrapped = NULL
    Py_INCREF(array)
    access.table.wrap(managed, &wrapped)
    tensor = <object>wrapped
    Py_DECREF(tensor)
    return tensor


cdef object copy_of(Leaf* leaf):
    cdef char* data
    tensor = new_tensor(leaf.dtype, leaf.ndim, leaf.shape, &data)
    memcpy(data, leaf.data, leaf.numel * leaf.itemsize)
    return tensor
