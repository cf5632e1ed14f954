"""The leaf descriptor: a tensor's memory, seen from C, and new tensors made from C."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_Clear
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport Py_TYPE, PyObject
from libc.string cimport memcpy

from treetensor_cy._kernels.descriptor cimport (
    BOOL,
    FLOAT64,
    FROM_ARRAY,
    FROM_NUMBER,
    FROM_TENSOR,
    INT64,
)
from treetensor_cy._kernels.dlpack cimport (
    DL_BFLOAT,
    DL_BOOL,
    DL_COMPLEX,
    DL_CPU,
    DL_FLOAT,
    DL_INT,
    DL_UINT,
    DLTensor,
)
from treetensor_cy._kernels.impl cimport Fields, impl_of
from treetensor_cy._kernels.torch_state cimport Access, torch_access

import torch

from treetensor_cy._kernels.torch_state import plain_torch


cnp.import_array()

# A larger allocation may well fail, and `torch.empty` has the better message.
cdef int64_t MAX_DIRECT_BYTES = 1 << 22

cdef Access* access = torch_access()
cdef Fields fields = access.fields
cdef object torch_empty = torch.empty
cdef object CPU = torch.device("cpu")

cdef list TORCH_DTYPES = [None]
cdef int TORCH_CODES[16]
cdef int SIZES[16]
cdef DType BY_CODE_AND_SIZE[8][17]
cdef DType BY_NUMPY_TYPE[32]
cdef DType BY_TORCH_TYPE[256]


cdef int add_dtype(DType dtype, str name, int code) except -1:
    torch_dtype = getattr(torch, name)
    TORCH_DTYPES.append(torch_dtype)
    SIZES[<int>dtype] = torch_dtype.itemsize
    BY_CODE_AND_SIZE[code][SIZES[<int>dtype]] = dtype
    if access.table != NULL:
        probe = torch.empty(1, dtype=torch_dtype, device=CPU)
        code = impl_of(<PyObject*>probe)[fields.dtype] & 255
        if BY_TORCH_TYPE[code] != UNKNOWN:
            access.table = NULL  # that word is not the dtype after all
        BY_TORCH_TYPE[code], TORCH_CODES[<int>dtype] = dtype, code
    return 0


cdef int fill_tables() except -1:
    cdef int number
    codes = {"bool": DL_BOOL, "uint": DL_UINT, "int": DL_INT, "float": DL_FLOAT}
    codes.update(bfloat=DL_BFLOAT, complex=DL_COMPLEX)
    names = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64"
    names += " float16 bfloat16 float32 float64 complex64 complex128"
    for number, name in enumerate(names.split(), 1):
        add_dtype(<DType>number, name, codes[name.rstrip("0123456789")])
    kinds = {"b": DL_BOOL, "u": DL_UINT, "i": DL_INT, "f": DL_FLOAT, "c": DL_COMPLEX}
    for number in [*range(cnp.NPY_LONGDOUBLE), cnp.NPY_CFLOAT, cnp.NPY_CDOUBLE, cnp.NPY_FLOAT16]:
        descr = <object>cnp.PyArray_DescrFromType(number)
        BY_NUMPY_TYPE[number] = BY_CODE_AND_SIZE[<int>kinds[descr.kind]][<int>descr.itemsize]
    return 0


with plain_torch():
    fill_tables()
cdef bint can_allocate = access.table != NULL and access.allocate != NULL


@cython.final
@cython.no_gc
cdef class Slot(StandIn):
    """One leaf of a packed tree: a stretch of a buffer that nothing writes to."""


cdef DType dtype_of(torch_dtype) except? UNKNOWN:
    return <DType><int>TORCH_DTYPES.index(torch_dtype) if torch_dtype in TORCH_DTYPES else UNKNOWN


cdef object torch_dtype_of(DType dtype):
    return TORCH_DTYPES[<int>dtype]


cdef bint is_plain_type(obj) noexcept:
    cdef PyObject* cls = <PyObject*>Py_TYPE(obj)
    return cls == access.tensor_type or cls == access.parameter_type


cdef inline void measure(Leaf* leaf, int ndim, int64_t* shape, int64_t* strides) noexcept:
    cdef int64_t numel = 1
    cdef bint dense = True, dense_rows = False
    cdef int dim
    for dim in range(ndim - 1, 0, -1):
        dense &= strides[dim] == numel
        numel *= shape[dim]
    if ndim > 0:
        dense_rows = dense and strides[0] >= numel
        dense &= strides[0] == numel
        numel *= shape[0]
    leaf.shape, leaf.strides, leaf.ndim = shape, strides, ndim
    leaf.numel, leaf.dense, leaf.dense_rows = numel, dense, dense_rows
    leaf.origin = FROM_TENSOR


cdef bint read_through_table(obj, Leaf* leaf) noexcept:
    cdef DLTensor view
    if access.table.describe(<PyObject*>obj, &view) != 0:
        PyErr_Clear()
        return False
    if view.code > DL_BOOL or view.lanes != 1 or view.bits > 128:
        return False
    leaf.itemsize = view.bits >> 3
    leaf.dtype = BY_CODE_AND_SIZE[view.code][leaf.itemsize]
    leaf.stride_unit = leaf.itemsize
    leaf.data = <char*>view.data + view.byte_offset
    leaf.device = 0 if view.device_type == DL_CPU else 1 + view.device_id
    measure(leaf, view.ndim, view.shape, view.strides)
    return leaf.dtype != UNKNOWN and (view.data != NULL or leaf.numel == 0)


cdef inline bint is_plain_cpu(int64_t* impl) noexcept:
    return impl[fields.keys] == fields.normal_keys or impl[fields.keys] == fields.inference_keys


cdef inline bint read_plain_cpu(obj, int64_t* impl, Leaf* leaf) noexcept:
    """As the table would, in a fifth of the time."""
    if impl[fields.ndim] > fields.max_ndim or impl[fields.storage] == 0:
        return read_through_table(obj, leaf)
    cdef char* start = <char*>(<int64_t*>impl[fields.storage])[fields.data]
    cdef DType dtype = BY_TORCH_TYPE[impl[fields.dtype] & 255]
    measure(leaf, impl[fields.ndim], impl + fields.sizes, impl + fields.strides)
    if start == NULL or dtype == UNKNOWN:
        return False
    leaf.dtype, leaf.itemsize, leaf.device = dtype, SIZES[<int>dtype], 0
    leaf.stride_unit = leaf.itemsize
    leaf.data = start + impl[fields.offset] * SIZES[<int>dtype]
    return True


cdef bint describe(obj, Leaf* leaf, Mode* mode) except -1:
    """Accepts a packed leaf, or a plain CPU tensor that has elements and records no gradient."""
    if not is_plain_type(obj):
        if type(obj) is not Slot:
            return False
        leaf[0] = (<Slot>obj).leaf
        return True
    cdef int64_t* impl = impl_of(<PyObject*>obj)
    if access.table == NULL or not is_plain_cpu(impl):
        return False
    if mode.grad and impl[fields.autograd] != 0 and obj.requires_grad:
        return False
    leaf.frozen = impl[fields.keys] == fields.inference_keys and not mode.inference
    return read_plain_cpu(obj, impl, leaf) and leaf.numel > 0


cdef bint can_write(obj, Leaf* leaf) noexcept:
    """For a described leaf. Its version is then the writer's to bump."""
    if leaf.frozen or leaf.origin != FROM_TENSOR:
        return not leaf.frozen and type(obj) is cnp.ndarray
    cdef int64_t* storage = <int64_t*>impl_of(<PyObject*>obj)[fields.storage]
    return storage[fields.deleter] != fields.lazy_deleter


cdef void* storage_of(obj) noexcept:
    """Equal for plain tensors that share their memory; NULL for any other object."""
    if access.table == NULL or not is_plain_type(obj):
        return NULL
    return <void*>impl_of(<PyObject*>obj)[fields.storage]


cdef bint describe_data(obj, Leaf* leaf, Mode* mode) except -1:
    """Accepts also an array or a number. A Python float is described as float64."""
    return describe(obj, leaf, mode) or read_array(obj, leaf) or read_number(obj, leaf)


cdef bint locate(obj, Leaf* leaf) except -1:
    """Where the memory is, on any device and with any gradient. Not for reading values."""
    cdef int64_t* impl
    if is_plain_type(obj):
        if access.table == NULL:
            return False
        impl = impl_of(<PyObject*>obj)
        if is_plain_cpu(impl) and read_plain_cpu(obj, impl, leaf):
            return True
        return read_through_table(obj, leaf)
    if type(obj) is Slot:
        leaf[0] = (<Slot>obj).leaf
        return True
    return read_array(obj, leaf) or read_number(obj, leaf)


cdef inline void start_dense(Leaf* leaf, DType dtype, Origin origin) noexcept:
    leaf.dtype, leaf.itemsize, leaf.origin = dtype, SIZES[<int>dtype], origin
    leaf.data = <char*>leaf.scratch
    leaf.shape = NULL
    leaf.strides = NULL
    leaf.numel, leaf.ndim, leaf.device = 1, 0, 0
    leaf.dense, leaf.dense_rows, leaf.frozen = True, False, False


cdef bint read_array(obj, Leaf* leaf) except -1:
    if type(obj) is not cnp.ndarray or sizeof(cnp.npy_intp) != sizeof(int64_t):
        return False
    cdef cnp.ndarray array = <cnp.ndarray>obj
    cdef int number = cnp.PyArray_TYPE(array)
    if number >= 32 or not cnp.PyArray_ISBEHAVED_RO(array):
        return False
    start_dense(leaf, BY_NUMPY_TYPE[number], FROM_ARRAY)
    leaf.data, leaf.numel = cnp.PyArray_BYTES(array), cnp.PyArray_SIZE(array)
    leaf.shape, leaf.ndim = <int64_t*>cnp.PyArray_DIMS(array), cnp.PyArray_NDIM(array)
    leaf.strides, leaf.stride_unit = <int64_t*>cnp.PyArray_STRIDES(array), 1
    leaf.dense = cnp.PyArray_IS_C_CONTIGUOUS(array)
    leaf.dense_rows = leaf.dense and leaf.ndim > 0
    leaf.frozen = not cnp.PyArray_ISWRITEABLE(array)
    return leaf.dtype != UNKNOWN and leaf.numel > 0


cdef bint read_number(obj, Leaf* leaf) except -1:
    cdef int overflow = 0, number
    cdef double real
    if type(obj) is float:
        start_dense(leaf, FLOAT64, FROM_NUMBER)
        real = obj
        memcpy(leaf.data, &real, sizeof(real))
    elif type(obj) is int:
        start_dense(leaf, INT64, FROM_NUMBER)
        leaf.scratch[0] = PyLong_AsLongLongAndOverflow(obj, &overflow)
    elif type(obj) is bool:
        start_dense(leaf, BOOL, FROM_NUMBER)
        leaf.data[0] = obj is True
    elif isinstance(obj, cnp.generic):
        number = cnp.PyArray_DescrFromScalar(obj).type_num
        if number >= 32 or BY_NUMPY_TYPE[number] == UNKNOWN:
            return False
        start_dense(leaf, BY_NUMPY_TYPE[number], FROM_ARRAY)
        cnp.PyArray_ScalarAsCtype(obj, leaf.data)
    else:
        return False
    return not overflow


cdef object new_tensor(DType dtype, int ndim, int64_t* shape, char** data):
    """An ordinary, uninitialised row-major tensor, as `torch.empty` makes."""
    cdef double size = SIZES[<int>dtype]
    cdef int64_t strides[MAX_DIMS]
    cdef int dim
    for dim in range(ndim):
        size *= shape[dim]
    if not 0 < size <= MAX_DIRECT_BYTES or ndim > MAX_DIMS or not can_allocate:
        sizes = [shape[dim] for dim in range(ndim)]
        tensor = torch_empty(sizes, dtype=TORCH_DTYPES[<int>dtype], device=CPU)
        if not is_plain_type(tensor):
            raise RuntimeError("torch.empty did not return a plain tensor")
        data[0] = <char*><size_t>tensor.data_ptr()
        return tensor

    cdef int64_t stride = 1
    for dim in range(ndim - 1, -1, -1):
        strides[dim] = stride
        stride *= shape[dim]
    cdef void* handle = NULL
    if access.allocate(ndim, shape, strides, TORCH_CODES[<int>dtype], 0, 0, &handle) != 0:
        raise MemoryError()
    try:
        tensor = access.wrap(handle)
    finally:
        access.release(handle)
    data[0] = <char*>(<int64_t*>impl_of(<PyObject*>tensor)[fields.storage])[fields.data]
    return tensor


cdef object copy_of(Leaf* leaf):
    cdef char* data
    tensor = new_tensor(leaf.dtype, leaf.ndim, leaf.shape, &data)
    memcpy(data, leaf.data, leaf.numel * leaf.itemsize)
    return tensor
