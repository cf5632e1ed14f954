"""Functions of torch's C++ library, looked up in the loaded copy rather than linked.

They do what the Python bindings do, without parsing arguments. A mangled name spells out its
signature, so a function that has changed is simply not found, and its callers use Python's.
"""

import ctypes

import torch


cdef extern from *:
    """
    static thread_local const int64_t* local_keys = nullptr;
    """
    const int64_t* local_keys

cdef object library = ctypes.CDLL(torch._C.__file__)
cdef int64_t UNKNOWN_KEYS[2]
UNKNOWN_KEYS[0] = 1


cdef void* address_of(str name) except? NULL:
    """Of a thread-local variable, the calling thread's."""
    try:
        return <void*><size_t>ctypes.addressof(ctypes.c_char.in_dll(library, name))
    except ValueError:
        return NULL


cdef int find_symbols(Symbols* symbols) except -1:
    cdef Symbols found
    (<void**>&found.wrap)[0] = address_of("_Z16THPVariable_WrapON2at10TensorBaseE")
    (<void**>&found.empty)[0] = address_of(
        "_ZN2at6detail17empty_strided_cpuEN3c108ArrayRefIlEES3_NS1_10ScalarTypeEb"
    )
    (<void**>&found.as_strided)[0] = address_of(
        "_ZN2at4_ops10as_strided10redispatchEN3c1014DispatchKeySetERKNS_6TensorENS2_8ArrayRef"
        "INS2_6SymIntEEES9_St8optionalIS8_E"
    )
    (<void**>&found.detach)[0] = address_of(
        "_ZN2at4_ops6detach10redispatchEN3c1014DispatchKeySetERKNS_6TensorE"
    )
    key, keys = torch._C.DispatchKey, torch._C.DispatchKeySet
    found.view_keys = (keys(key.CPU) | keys(key.ADInplaceOrView)).raw_repr()
    (<void**>&found.bump_version)[0] = address_of(
        "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"
    )
    (<void**>&found.requires_grad)[0] = address_of("_ZNK3c1010TensorImpl13requires_gradEv")
    (<void**>&found.is_leaf)[0] = address_of("_ZNK2at10TensorBase7is_leafEv")
    (<void**>&found.is_view)[0] = address_of("_ZNK2at10TensorBase7is_viewEv")
    (<void**>&found.is_grad_enabled)[0] = address_of("_ZN3c108GradMode10is_enabledEv")
    (<void**>&found.has_function_mode)[0] = address_of("_ZN2at4impl27torch_function_mode_enabledEv")
    if found.wrap != NULL and found.empty != NULL and takes_over(&found):
        symbols[0] = found
    return 0


cdef bint takes_over(Symbols* symbols) except -1:
    """Whether `wrap` leaves no reference behind, since nothing here could release one."""
    cdef int64_t one = 1
    cdef Returned made = symbols.empty(Sizes(&one, 1), Sizes(&one, 1), 0, 0)
    cdef void* impl = made.impl
    tensor = symbols.wrap(&made)
    return made.impl != impl and tensor._cdata == <size_t>impl and tensor._use_count() == 1


cdef bint has_default_dispatch_keys() except -1:
    """Whether this thread includes and excludes none but the usual. Torch stores that as zeros."""
    global local_keys
    if local_keys == NULL:
        found = <int64_t*>address_of("_ZN3c104impl26raw_local_dispatch_key_setE")
        local_keys = &UNKNOWN_KEYS[0] if found == NULL else found
    return local_keys[0] == 0 and local_keys[1] == 0
