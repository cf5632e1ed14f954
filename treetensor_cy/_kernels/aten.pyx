"""torch's C++ operators, called without their Python bindings.

They take the small CPU leaves that no direct loop takes, and leaves on a GPU.
It is the call that the binding would make, so results, graphs and errors are torch's own.
"""

cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from treetensor_cy._kernels cimport loops
from treetensor_cy._kernels.descriptor cimport (
    BOOL,
    FLOAT32,
    FLOAT64,
    FROM_NUMBER,
    MAX_DIMS,
)
from treetensor_cy._kernels.geometry cimport Geometry, start_from, unsqueeze
from treetensor_cy._kernels.leaf cimport (
    TORCH_CODES,
    as_argument,
    describe,
    describe_anywhere,
    is_in_host_memory,
    is_on_device,
    is_plain_type,
    read_number,
)
from treetensor_cy._kernels.making cimport can_make_views, new_tensor, new_view
from treetensor_cy._kernels.symbols cimport Returned, Sizes, address_of
from treetensor_cy._kernels.torch_state cimport has_saved_tensor_hooks, torch_access
from treetensor_cy._walk.flat cimport first_pending, is_named, settle, value_at
from treetensor_cy._walk.lists cimport replace

import operator

import torch

from treetensor_cy._kernels.torch_state import plain_torch
from treetensor_cy._walk import errors


cdef extern from *:
    """
    #include <exception>
    alignas(16) static int64_t scalar_one[4] = {1, 1, 1, 0};
    static void* translate = nullptr;
    static void raise_as_torch() {
        ((void (*)(const std::exception_ptr&))translate)(std::current_exception());
    }
    """
    int64_t scalar_one[4]  # a c10::Scalar: the tag of integers, and the value in a later word
    void* translate
    void raise_as_torch()

# A function with fewer parameters ignores the others.
ctypedef Returned (*Function)(void*, void*, void*) except +raise_as_torch nogil
ctypedef void* (*InPlace)(void*, void*, void*) except +raise_as_torch nogil
# A small std::optional travels as an integer: its value, then a byte that says that it has one.
ctypedef Returned (*Empty)(Sizes, int, int, int, int, int) except +raise_as_torch nogil

translate = address_of(
    "_ZN5torch29translate_exception_to_pythonERKNSt15__exception_ptr13exception_ptrE"
)

cdef Empty empty = <Empty>address_of(
    "_ZN2at4_ops19empty_memory_format4callEN3c108ArrayRefINS2_6SymIntEEESt8optionalINS2_10Scalar"
    "TypeEES6_INS2_6LayoutEES6_INS2_6DeviceEES6_IbES6_INS2_12MemoryFormatEE"
)

cdef object invert = operator.invert
# A larger leaf is worth the binding, which lets other threads run meanwhile.
cdef int64_t MAX_NUMEL = 32768

# The overload, how many arguments it is given, and its mangled parameters.
cdef str READ = "RKNS_6TensorE", WRITTEN = "RNS_6TensorE", LIST = "N3c108ArrayRefINS_6TensorEEE"
cdef str SCALAR = "RKN3c106ScalarE"
cdef tuple SIGNATURES = (
    ("", 1, READ),
    ("", 2, READ + "S4_"),
    ("_Tensor", 2, READ + "S4_"),
    ("", 1, WRITTEN),
    ("_Tensor", 2, WRITTEN + "RKS2_"),
)
cdef dict OWN_SIGNATURES = {
    **dict.fromkeys(["add", "sub"], ("_Tensor", 2, READ + "S4_" + SCALAR)),
    **dict.fromkeys(["add_", "sub_"], ("_Tensor", 2, WRITTEN + "RKS2_" + SCALAR)),
    **dict.fromkeys(["stack", "concat"], ("", 2, LIST + "l")),
    "where": ("_self", 3, READ + "S4_S4_"),
    "index_select": ("", 3, READ + "lS4_"),
    "unsqueeze": ("", 2, READ + "l"),
    # A last parameter of zero is False, or left out.
    "copy_": ("", 2, WRITTEN + "RKS2_b"),
    "clone": ("", 1, READ + "St8optionalIN3c1012MemoryFormatEE"),
}


@cython.final
cdef class Operator:
    """For a name whose result is one tensor: a mangled name does not spell that out."""

    def __init__(self, str name):
        self.name, self.arity, self.in_place = name, -1, name.endswith("_")
        self.takes_alpha = name.rstrip("_") in ("add", "sub")
        self.takes_number = name.rstrip("_") in ("add", "sub", "mul", "div")

    cdef bint exists(self) except -1:
        if self.arity < 0:
            self.find()
        return self.arity > 0

    cdef int find(self) except -1:
        self.arity = 0
        if translate == NULL or not can_make_views():
            return 0
        own = OWN_SIGNATURES.get(self.name)
        for signature in SIGNATURES if own is None else (own,):
            overload, arity, parameters = signature
            name = self.name + overload
            mangled = f"_ZN2at4_ops{len(name)}{name}4callE{parameters}"
            self.function = address_of(mangled)
            if self.function != NULL:
                break
        if self.function != NULL and self.takes_alpha:
            with plain_torch():
                ours, theirs, one = torch.ones(3, device="cpu").split(1)
                if self.call([ours, one]).item() != getattr(theirs, self.name)(one).item():
                    return 0
        self.arity = 0 if self.function == NULL else arity
        return 0

    cdef object call(self, list values):
        """They are tensors and integers."""
        cdef void* arguments[3]
        cdef Py_ssize_t k
        cdef bint may_wait = False
        arguments[1], arguments[2] = NULL, <void*>scalar_one if self.takes_alpha else NULL
        for k in range(len(values)):
            is_integer = type(values[k]) is int
            arguments[k] = <void*><int64_t>values[k] if is_integer else as_argument(values[k])
            may_wait |= is_on_device(values[k])
        if not self.in_place:
            return result_of(<Function>self.function, arguments, may_wait)
        if may_wait:
            with nogil:
                (<InPlace>self.function)(arguments[0], arguments[1], arguments[2])
        else:
            (<InPlace>self.function)(arguments[0], arguments[1], arguments[2])
        return values[0]

    cdef object join(self, list tensors, int64_t dim):
        """For `stack` and `concat`. None unless all are small, and on the CPU."""
        cdef vector[void*] impls
        cdef Leaf leaf
        cdef int64_t numel = 0
        for tensor in tensors:
            if not describe_small(tensor, &leaf) or leaf.device:
                return None
            numel += leaf.numel
            impls.push_back((<void**>as_argument(tensor))[0])
        if numel > MAX_NUMEL or not self.exists():
            return None
        cdef void* arguments[3]
        arguments[0], arguments[1], arguments[2] = impls.data(), <void*>impls.size(), <void*>dim
        return result_of(<Function>self.function, arguments, False)

    cdef bint read_operands(
        self, FlatCall* call, size_t position, list operands, list made
    ) except -1:
        """Makes tensors of the `operands`. `made` has those that the last leaf needed."""
        cdef Mode without_grad = Mode(False, False)
        cdef Leaf leaves[3]
        cdef Leaf earlier
        cdef int k, ndim = 0
        for k in range(self.arity):
            value = <object>value_at(call, k, position)
            replace(operands, k, <void*>value)
            if is_plain_type(value):
                if not describe_small(value, &leaves[k]):
                    return False
                if self.in_place and leaves[k].dtype != leaves[0].dtype:  # the binding may warn
                    return False
                ndim = max(ndim, leaves[k].ndim)
                continue
            # For one leaf, torch too would first make the number a tensor of the leaf's dtype.
            if k != 1 or not self.takes_number or leaves[0].dtype not in (FLOAT32, FLOAT64):
                return False
            if not read_number(value, &leaves[1]) or leaves[1].origin != FROM_NUMBER:
                return False
            if leaves[1].dtype == BOOL or leaves[0].device or call.arguments[1].leaves != NULL:
                return False
            if call.arguments[0].is_leading or call.arguments[1].is_leading:
                return False
            if not describe(made[1], &earlier, &without_grad) or earlier.dtype != leaves[0].dtype:
                if has_saved_tensor_hooks():  # which never see a number
                    return False
                made[1] = scalar_like(&leaves[0], &leaves[1])
            replace(operands, 1, <void*>made[1])
        for k in range(self.arity):
            if not call.arguments[k].is_leading or leaves[k].ndim == ndim:
                continue
            if call.arguments[k].leaves != NULL or operands[k].requires_grad or ndim > MAX_DIMS:
                return False
            if not describe_small(made[k], &earlier) or earlier.ndim != ndim:
                made[k] = padded(operands[k], &leaves[k], ndim)
            replace(operands, k, <void*>made[k])
        return self.arity < 3 or leaves[0].dtype == BOOL  # the binding would warn

    cdef int run_flat(self, FlatCall* call) except -1:
        """It stops at a leaf that it cannot take, so an error is the first pending leaf's."""
        cdef size_t i
        if not self.exists() or call.positional != self.arity:
            return 0
        if <object>call.target is invert:  # its binding has a check of its own
            return 0
        if call.count > self.arity:
            is_activation = call.count == 2 and is_named(call, 1, "inplace")
            if not is_activation or call.arguments[1].leaves != NULL:
                return 0
        cdef list operands = [None] * self.arity, made = [None] * self.arity
        for i in range(call.size):
            if call.pending[i]:
                if not self.read_operands(call, i, operands, made):
                    break
                settle(call, i, self.call(operands))
        return 0

    cdef int run(self, Call call) except -1:
        cdef FlatCall flat
        try:
            return self.run_flat(&flat) if call.flatten(&flat) else 0
        except Exception as error:
            errors.add_path(error, call.structure.path(first_pending(&flat)))
            raise


cdef bint describe_small(tensor, Leaf* leaf) except -1:
    cdef Mode without_grad = Mode(False, False)
    if not is_plain_type(tensor) or not describe_anywhere(tensor, leaf, &without_grad):
        return False
    return leaf.numel <= MAX_NUMEL or leaf.device != 0


cdef object result_of(Function function, void** arguments, bint may_wait):
    """A launch may wait for the GPU, which may in turn wait for another thread."""
    cdef Returned made
    if may_wait:
        with nogil:
            made = function(arguments[0], arguments[1], arguments[2])
    else:
        made = function(arguments[0], arguments[1], arguments[2])
    return torch_access().symbols.wrap(&made)


cdef object new_on_device(Leaf* beside, DType dtype, int ndim, int64_t* shape):
    """As `torch.empty` makes it, or None if this torch lacks the function."""
    if empty == NULL or translate == NULL or not can_make_views():
        return None
    # torch's Device is a type, with 0 for the CPU and 1 for CUDA, and an index.
    cdef int device = 0xFF00 if is_in_host_memory(beside) else 1 | (beside.device - 1) << 8
    cdef int code = TORCH_CODES[<int>dtype]
    cdef Sizes sizes = Sizes(shape, ndim)
    cdef Returned made
    with nogil:
        made = empty(sizes, code | 1 << 8, 0, device | 1 << 16, 0, 0)
    return torch_access().symbols.wrap(&made)


cdef object scalar_like(Leaf* leaf, Leaf* number):
    cdef char* data
    tensor = new_tensor(leaf.dtype, 0, NULL, &data)
    loops.cast(data, leaf.dtype, number.data, number.dtype, 1)
    return tensor


cdef object padded(tensor, Leaf* leaf, int ndim):
    cdef Geometry view
    start_from(&view, leaf)
    while view.ndim < ndim:
        unsqueeze(&view, view.ndim)
    return new_view(tensor, &view)
