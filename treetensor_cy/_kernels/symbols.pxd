from libc.stdint cimport int64_t, uint64_t
from libcpp cimport bool


cdef struct Sizes:  # c10::ArrayRef
    int64_t* data
    size_t length


cdef struct Offset:  # std::optional<c10::SymInt>
    int64_t value
    int64_t is_given


cdef struct Returned:
    # An at::Tensor is one pointer, returned through memory. So is a C struct of this size.
    void* impl
    void* unused[3]


cdef struct Symbols:
    # A tensor argument is the address of the pointer inside its Python object.
    # `wrap` takes a tensor over; the others are NULL unless it is there.
    object (*wrap)(void*)
    Returned (*empty)(Sizes, Sizes, char, char) except +
    Returned (*as_strided)(uint64_t, void*, Sizes, Sizes, Offset*) except +
    Returned (*detach)(uint64_t, void*) except +
    void (*bump_version)(void*) except +
    bool (*requires_grad)(void*) except +  # of a TensorImpl
    bool (*is_leaf)(void*) except +
    bool (*is_view)(void*) except +
    bool (*is_grad_enabled)() noexcept
    bool (*has_function_mode)() noexcept
    # The first argument of `as_strided` and `detach`. It tracks the view, and skips the layer of
    # autograd that has nothing to do for a tensor that records no gradient.
    uint64_t view_keys


cdef int find_symbols(Symbols* symbols) except -1
cdef bint has_default_dispatch_keys() except -1
cdef void* address_of(str name) except? NULL
