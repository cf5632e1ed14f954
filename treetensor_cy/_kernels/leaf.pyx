"""The leaf descriptor: a tensor's memory, seen from C."""

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_GetItemWithError
from cpython.exc cimport PyErr_Clear
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport Py_TYPE, PyObject
from libc.string cimport memcpy

from treetensor_cy._kernels.copying cimport copy_bytes
from treetensor_cy._kernels.descriptor cimport (
    BOOL,
    FLOAT32,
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
from treetensor_cy._kernels.symbols cimport Symbols
from treetensor_cy._kernels.torch_state cimport Access, torch_access

import functools
import operator

import numpy as np
import torch

from treetensor_cy._kernels.torch_state import plain_torch


cnp.import_array()

cdef int64_t MAX_COPY_BYTES = 1 << 19

cdef Access* access = torch_access()
cdef Fields fields = access.fields
cdef Symbols symbols
cdef int host_device = 0
cdef object get_default_dtype = torch.get_default_dtype
cdef object CPU = torch.device("cpu")

cdef list TORCH_DTYPES = [None]
cdef dict BY_TORCH_DTYPE = {}, BY_SCALAR_TYPE = {}
cdef DType BY_CODE_AND_SIZE[8][17]
cdef DType BY_NUMPY_TYPE[32]
cdef DType BY_TORCH_TYPE[256]


cdef int add_dtype(DType dtype, str name, int code) except -1:
    torch_dtype = getattr(torch, name)
    TORCH_DTYPES.append(torch_dtype)
    BY_TORCH_DTYPE[torch_dtype] = <int>dtype
    DLPACK_CODES[<int>dtype], SIZES[<int>dtype] = code, torch_dtype.itemsize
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
        BY_SCALAR_TYPE[descr.type] = <int>BY_NUMPY_TYPE[number]
        NUMPY_TYPES[<int>BY_NUMPY_TYPE[number]] = np.dtype(descr.name).num
    return 0


cdef struct Device:
    int code    # torch's
    int number  # and as in a Leaf
    int kind


cdef struct DeviceKeys:
    int64_t normal
    int64_t inference
    uint64_t view  # see `Symbols.view_keys`


cdef DeviceKeys keys_on(str backend) except *:
    """The dispatch keys of plain tensors there, for which no such device is needed."""
    def raw(*names):
        keys = [torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names]
        return functools.reduce(operator.or_, keys).raw_repr()

    always, view = (backend, "Autocast" + backend), "ADInplaceOrView"
    return DeviceKeys(raw(*always, view, "Autograd" + backend), raw(*always), raw(backend, view))


cdef Device last_device = Device(-1, 0, 0)
cdef DeviceKeys device_keys = keys_on("CUDA")
with plain_torch():
    fill_tables()
if access.table != NULL:
    symbols = access.symbols


@cython.final
@cython.no_gc
cdef class Slot(StandIn):
    """One leaf of a packed tree: a stretch of a buffer that nothing writes to."""


def treat_cpu_as_device(bint is_on):
    """For tests: the kernels then take CPU tensors the way that they take a GPU's."""
    global host_device, device_keys
    host_device, device_keys = is_on, keys_on("CPU" if is_on else "CUDA")
    fields.normal_keys = -1 if is_on else access.fields.normal_keys
    fields.inference_keys = -1 if is_on else access.fields.inference_keys


cdef DType dtype_of(torch_dtype) except? UNKNOWN:
    return <DType><int>BY_TORCH_DTYPE.get(torch_dtype, 0)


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
    leaf.device = host_device if view.device_type == DL_CPU else 1 + view.device_id
    leaf.device_type = view.device_type
    measure(leaf, view.ndim, view.shape, view.strides)
    return leaf.dtype != UNKNOWN and (view.data != NULL or leaf.numel == 0)


cdef inline bint is_plain_cpu(int64_t* impl) noexcept:
    return impl[fields.keys] == fields.normal_keys or impl[fields.keys] == fields.inference_keys


cdef inline bint read_plain(obj, int64_t* impl, Leaf* leaf) noexcept:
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


cdef bint read_on_device(obj, int64_t* impl, Leaf* leaf) noexcept:
    """The table is asked only what a device that differs from the last one is called."""
    global last_device
    cdef int64_t* storage = <int64_t*>impl[fields.storage]
    if storage == NULL or fields.device == 0:
        return read_through_table(obj, leaf)
    cdef int code = storage[fields.device] & 0xFFFF
    if code == last_device.code and read_plain(obj, impl, leaf):
        leaf.device, leaf.device_type = last_device.number, last_device.kind
        return True
    if not read_through_table(obj, leaf):
        return False
    last_device = Device(code, leaf.device, leaf.device_type)
    return True


cdef bint describe(obj, Leaf* leaf, Mode* mode) except -1:
    """Accepts a packed leaf, or a plain CPU tensor that has elements and records no gradient."""
    if not is_plain_type(obj):
        if type(obj) is not Slot:
            return False
        leaf[0] = (<Slot>obj).leaf
        return True
    cdef int64_t* impl = impl_of(<PyObject*>obj)
    if access.table == NULL or not is_plain_cpu(impl) or records_gradient(obj, impl, mode):
        return False
    leaf.frozen = impl[fields.keys] == fields.inference_keys and not mode.inference
    return read_plain(obj, impl, leaf) and leaf.numel > 0


cdef bint find_twins(PyObject*** operands, size_t count, size_t position, char** data) except -1:
    """Whether all differ from the first, a described leaf, only in where their data is."""
    cdef PyObject* tensor = operands[0][position]
    if <PyObject*>tensor.ob_type != access.tensor_type:
        return False
    cdef Fields at = fields  # a copy, which stays in registers
    cdef int64_t* first = impl_of(tensor)
    cdef int64_t* impl
    cdef int64_t ndim = first[at.ndim], code = first[at.dtype] & 255, differs = ndim > at.max_ndim
    cdef int64_t itemsize = SIZES[<int>BY_TORCH_TYPE[code]], dim
    cdef size_t k
    for k in range(count):
        tensor = operands[k][position]
        if differs or <PyObject*>tensor.ob_type != access.tensor_type:
            return False
        impl = impl_of(tensor)
        if impl[at.keys] != first[at.keys] or impl[at.ndim] != ndim or impl[at.storage] == 0:
            return False
        data[k] = <char*>(<int64_t*>impl[at.storage])[at.data]
        differs = (impl[at.dtype] & 255 ^ code) | (data[k] == NULL)
        if impl[at.autograd] != 0:  # also set in a view
            differs |= symbols.requires_grad == NULL or symbols.requires_grad(impl)
        for dim in range(ndim):
            differs |= impl[at.sizes + dim] ^ first[at.sizes + dim]
            differs |= impl[at.strides + dim] ^ first[at.strides + dim]
        data[k] += impl[at.offset] * itemsize
    return not differs


cdef bint may_be_refused_by_autograd(tensor) except -1:
    """As the target of a write with a gradient: a view, or a leaf of the graph."""
    if symbols.is_view == NULL or symbols.is_leaf == NULL or symbols.requires_grad == NULL:
        return tensor._base is not None or (tensor.is_leaf and tensor.requires_grad)
    if symbols.is_view(as_argument(tensor)):
        return True
    cdef bint is_leaf = symbols.is_leaf(as_argument(tensor))
    return is_leaf and symbols.requires_grad(impl_of(<PyObject*>tensor))


cdef inline bint records_gradient(obj, int64_t* impl, Mode* mode) except -1:
    if not mode.grad or impl[fields.autograd] == 0:
        return False
    return obj.requires_grad if symbols.requires_grad == NULL else symbols.requires_grad(impl)


cdef bint is_on_device(obj) noexcept:
    """Whether it is a plain tensor on a GPU."""
    if not is_plain_type(obj) or access.table == NULL:
        return False
    cdef int64_t keys = impl_of(<PyObject*>obj)[fields.keys]
    return keys == device_keys.normal or keys == device_keys.inference


cdef bint describe_on_device(obj, Leaf* leaf, Mode* mode) except -1:
    """As `describe`, for a tensor on a GPU. Only torch may touch its data."""
    if not is_on_device(obj):
        return False
    cdef int64_t* impl = impl_of(<PyObject*>obj)
    if records_gradient(obj, impl, mode):
        return False
    leaf.frozen = impl[fields.keys] == device_keys.inference and not mode.inference
    return read_on_device(obj, impl, leaf) and leaf.numel > 0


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


cdef bint is_new_and_alike(result, tensor) noexcept:
    """Whether two plain tensors have one shape, and different storages."""
    if access.table == NULL or not is_plain_type(result) or not is_plain_type(tensor):
        return False
    cdef int64_t* new = impl_of(<PyObject*>result)
    cdef int64_t* old = impl_of(<PyObject*>tensor)
    if not (is_plain_cpu(new) and is_plain_cpu(old)):
        if not (is_on_device(result) and is_on_device(tensor)):
            return False
    if new[fields.storage] == old[fields.storage]:
        return False
    if new[fields.ndim] != old[fields.ndim] or new[fields.ndim] > fields.max_ndim:
        return False
    return same_shape(new + fields.sizes, old + fields.sizes, new[fields.ndim])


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
        if is_plain_cpu(impl) and read_plain(obj, impl, leaf):
            return True
        if is_on_device(obj):
            return read_on_device(obj, impl, leaf)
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
    cdef int overflow = 0
    cdef PyObject* found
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
    else:
        found = PyDict_GetItemWithError(BY_SCALAR_TYPE, type(obj))
        if found == NULL:
            return False
        start_dense(leaf, <DType><int><object>found, FROM_ARRAY)
        # The value follows the object's header, as `PyArrayScalar_VAL` has it.
        copy_bytes(leaf.data, <char*><PyObject*>obj + sizeof(PyObject), leaf.itemsize)
    return not overflow


cdef uint64_t view_keys(tensor) noexcept:
    return symbols.view_keys if is_plain_cpu(impl_of(<PyObject*>tensor)) else device_keys.view


cdef int bump_version(tensor) except -1:
    """After a write to a tensor that `can_write` accepted."""
    if symbols.bump_version == NULL:
        torch._C._increment_version([tensor])
    else:
        symbols.bump_version(as_argument(tensor))
    return 0


cdef DType default_float() except? UNKNOWN:
    dtype = get_default_dtype()
    return FLOAT32 if dtype is TORCH_DTYPES[<int>FLOAT32] else dtype_of(dtype)


cdef bint is_better_threaded(double size) except -1:
    """Whether torch's threads would copy so many bytes sooner. Few threads need more to pay."""
    if size <= MAX_COPY_BYTES:
        return False
    cdef int threads = torch.get_num_threads()
    return threads > 1 and size * threads > 8 * MAX_COPY_BYTES
