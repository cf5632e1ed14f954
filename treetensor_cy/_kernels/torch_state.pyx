"""When it is safe to touch a tensor's memory behind torch's back."""

from cpython.pycapsule cimport PyCapsule_GetPointer

from treetensor_cy._kernels.dlpack cimport DL_MAJOR
from treetensor_cy._kernels.impl cimport find_fields
from treetensor_cy._kernels.symbols cimport find_symbols, has_default_dispatch_keys

import contextlib

import torch
from torch.autograd import forward_ad


cdef object NO_LEVEL = -1
cdef Access access
cdef Py_ssize_t general_blocks = 0  # how many `general_path` blocks are open, in any thread

# Each of these also changes the thread's dispatch keys, as inference mode does.
cdef tuple INTERCEPTORS = (
    torch._C._len_torch_dispatch_stack,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
    torch._C._is_any_autocast_enabled,
)
cdef object has_function_mode = torch._C._is_torch_function_mode_enabled
cdef object is_grad_enabled = torch.is_grad_enabled
cdef object is_inference_mode_enabled = torch.is_inference_mode_enabled
cdef object top_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
cdef dict forward_mode = vars(forward_ad)


cdef Access* torch_access() noexcept:
    return &access


cdef bint is_on_general_path() noexcept:
    return general_blocks > 0


cdef bint read_mode(Mode* mode) except -1:
    """False if something is watching torch's calls, so that each must really be made."""
    cdef Symbols* symbols = &access.symbols
    if access.table == NULL or general_blocks > 0 or forward_mode["_current_level"] is not NO_LEVEL:
        return False
    if symbols.has_function_mode() if symbols.has_function_mode else has_function_mode():
        return False
    mode.grad = symbols.is_grad_enabled() if symbols.is_grad_enabled else is_grad_enabled()
    mode.inference = False
    if has_default_dispatch_keys():
        return True
    for is_active in INTERCEPTORS:
        if is_active():
            return False
    mode.inference = is_inference_mode_enabled()
    return True


cdef bint has_saved_tensor_hooks() except -1:
    """Then a backward must be given the very tensors that the general path would save."""
    return top_saved_tensor_hooks(True) is not None


def fast_paths_available():
    """Whether this torch allows the fast paths.

    >>> fast_paths_available() in (True, False)
    True
    """
    return access.table != NULL


@contextlib.contextmanager
def general_path():
    """Call torch on each leaf, in every thread: the reference that the fast paths must match.

    >>> with general_path():
    ...     (Tensor({"x": 1}) + 1).x
    tensor(2)
    """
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
            find_symbols(&access.symbols)
    return 0


connect()
