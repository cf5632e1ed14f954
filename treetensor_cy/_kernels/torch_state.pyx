"""When it is safe to touch a tensor's memory behind torch's back."""

from cpython.pycapsule cimport PyCapsule_GetPointer

from treetensor_cy._kernels.dlpack cimport DL_MAJOR
from treetensor_cy._kernels.impl cimport find_fields

import contextlib
import ctypes

import torch
from torch.autograd import forward_ad


cdef Access access
cdef Py_ssize_t general_blocks = 0  # how many `general_path` blocks are open, in any thread

cdef tuple INTERCEPTORS = (
    torch._C._len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
    torch._C._is_any_autocast_enabled,
)
cdef object is_grad_enabled = torch.is_grad_enabled
cdef object is_inference_mode_enabled = torch.is_inference_mode_enabled
cdef object forward_mode = forward_ad


cdef Access* torch_access() noexcept:
    return &access


cdef bint read_mode(Mode* mode) except -1:
    """False if something is watching torch's calls, so that each must really be made."""
    if access.table == NULL or general_blocks > 0:
        return False
    for is_active in INTERCEPTORS:
        if is_active():
            return False
    if forward_mode._current_level >= 0:
        return False
    mode.grad = is_grad_enabled()
    mode.inference = is_inference_mode_enabled()
    return True


def fast_paths_available():
    """Whether this torch allows the fast paths."""
    return access.table != NULL


@contextlib.contextmanager
def general_path():
    """Call torch on each leaf, in every thread: the reference that the fast paths must match."""
    global general_blocks
    general_blocks += 1
    try:
        yield
    finally:
        general_blocks -= 1


@contextlib.contextmanager
def plain_torch():
    """For probes made at import, which may happen inside any mode."""
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
            yield


cdef int find_allocator() except -1:
    library = ctypes.CDLL(torch._C.__file__)
    names = (
        "aoti_torch_empty_strided",
        "aoti_torch_delete_tensor_object",
        "_Z16THPVariable_WrapRKN2at10TensorBaseE",  # THPVariable_Wrap(const at::TensorBase&)
    )
    cdef void** targets[3]
    targets[:] = [<void**>&access.allocate, <void**>&access.release, <void**>&access.wrap]
    if all([hasattr(library, name) for name in names]):
        for number, name in enumerate(names):
            address = ctypes.cast(library[name], ctypes.c_void_p).value
            targets[<int>number][0] = <void*><size_t>address
    return 0


cdef int connect() except -1:
    access.tensor_type = <PyObject*>torch.Tensor
    access.parameter_type = <PyObject*>torch.nn.Parameter
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        return 0
    cdef DLExchangeTable* table = <DLExchangeTable*>PyCapsule_GetPointer(
        capsule, "dlpack_exchange_api"
    )
    with plain_torch():
        if table.major == DL_MAJOR and table.describe != NULL and find_fields(&access.fields):
            access.table = table
            find_allocator()
    return 0


connect()
