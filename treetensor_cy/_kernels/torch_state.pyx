"""When it is safe to touch a tensor's memory behind torch's back.

DLPack describes negated, conjugated and other special tensors as if they were plain, and
asking `is_neg()` costs more than torch's own `stack` spends on an input. A tensor's dispatch
keys tell all of that in one word. Its place is found at import by comparing with what torch
reports; if anything disagrees, every operation takes the general path.
"""

from cpython.pycapsule cimport PyCapsule_GetPointer

from treetensor_cy._kernels.dlpack cimport DL_MAJOR

import contextlib

import torch
from torch.autograd import forward_ad


# A TensorImpl is at least this many words long, and ends with its keys.
cdef size_t MAX_KEYS_WORD = 24

cdef Access access
cdef bint enabled = True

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
    if access.table == NULL or not enabled:
        return False
    for is_active in INTERCEPTORS:
        if is_active():
            return False
    if forward_mode._current_level >= 0:
        return False
    mode.grad = is_grad_enabled()
    mode.inference = is_inference_mode_enabled()
    return True


def available():
    """Whether this torch allows the fast paths."""
    return access.table != NULL


@contextlib.contextmanager
def general_path():
    """Call torch on each leaf, in every thread: the reference that the fast paths must match."""
    global enabled
    before, enabled = enabled, False
    try:
        yield
    finally:
        enabled = before


cdef uint64_t keys_of(tensor) except? 0:
    return torch._C._dispatch_keys(tensor).raw_repr()


cdef bint find_words() except -1:
    with torch.inference_mode():
        frozen = torch.empty(1, dtype=torch.float32, device="cpu")
    plain = torch.empty(1, dtype=torch.float32, device="cpu")
    cdef uint64_t* words = impl_of(<PyObject*>plain)
    if <size_t>words != plain._cdata:
        return False
    access.normal_keys, access.inference_keys = keys_of(plain), keys_of(frozen)
    while words[access.keys_word] != access.normal_keys:
        access.keys_word += 1
        if access.keys_word > MAX_KEYS_WORD:
            return False
    for other in (frozen, torch._neg_view(plain.detach())):
        if impl_of(<PyObject*>other)[access.keys_word] != keys_of(other):
            return False

    unset = [word for word in range(access.keys_word) if words[word] == 0]
    plain.requires_grad_()
    changed = [word for word in unset if words[word] != 0]
    if len(changed) != 1:
        return False
    access.autograd_word = changed[0]
    return True


cdef int connect() except -1:
    access.tensor_type = <PyObject*>torch.Tensor
    access.parameter_type = <PyObject*>torch.nn.Parameter
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        return 0
    cdef DLExchangeTable* table = <DLExchangeTable*>PyCapsule_GetPointer(
        capsule, "dlpack_exchange_api"
    )
    # The import may happen inside any mode; the probes must be plain tensors.
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
            if table.major == DL_MAJOR and table.describe != NULL and find_words():
                access.table = table
    return 0


connect()
