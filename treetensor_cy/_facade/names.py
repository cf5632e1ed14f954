"""torch's names, sorted by what they mean for a tree. Other names take the general path."""

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .engine import constant_when_compiled


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each element of the result depends only on the same element of each operand.
ELEMENTWISE = _names(
    """
    abs absolute acos arccos acosh arccosh add addcdiv addcmul angle asin arcsin asinh arcsinh
    atan arctan atan2 arctan2 atanh arctanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min clip copysign cos cosh deg2rad
    digamma div divide eq erf erfc erfinv exp exp2 expm1 fix float_power floor floor_divide fmax
    fmin fmod frac gcd ge greater greater_equal gt heaviside hypot i0 igamma igammac isclose
    isfinite isinf isnan isneginf isposinf isreal lcm ldexp le lerp less less_equal lgamma log
    log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit lt
    masked_fill maximum minimum mul multiply nan_to_num ne neg negative nextafter not_equal pow
    rad2deg reciprocal remainder round rsqrt rsub sgn sigmoid sign signbit sin sinc sinh sqrt
    square sub subtract tan tanh true_divide trunc xlogy zeros_like ones_like
    relu relu6 elu selu celu gelu silu mish softplus softsign hardtanh hardsigmoid hardswish
    hardshrink softshrink tanhshrink leaky_relu log_sigmoid
    special_expit special_logit special_erf special_erfc special_erfinv special_expm1
    special_log1p special_ndtr special_ndtri special_entr special_xlogy special_xlog1py
    """
)
# torch's vector and scalar loops give these different values, such as inf and 2e38 for sinh(89).
# In a packed buffer a leaf would meet the other loop.
NEVER_PACKED = frozenset(
    name + suffix
    for name in _names("cosh fmod gelu igamma igammac remainder sinh softshrink")
    for suffix in ("", "_")
)
# Elementwise too, but each leaf must draw its own numbers, in order.
RANDOM = _names(
    """
    bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_
    """
)
IN_PLACE_ELEMENTWISE = (
    frozenset(name + "_" for name in ELEMENTWISE)
    | RANDOM
    | _names("copy_ fill_ zero_ __iand__ __ior__ __ixor__ __ilshift__ __irshift__")
)
# These take an `inplace` argument.
MAYBE_IN_PLACE = _names(
    """
    relu relu6 elu selu celu silu mish hardtanh hardsigmoid hardswish leaky_relu rrelu _threshold
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout
    """
)
# These change a tensor's description, not its values.
IN_PLACE_RESHAPES = _names(
    """
    as_strided_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_
    """
)
IN_PLACE_FLAGS = _names("detach_ requires_grad_ share_memory_")
# These fail or succeed on a detached alias as they would on the leaf.
TRIED_ON_ALIAS = _names("requires_grad_ squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_")
# Not elementwise, but safe to try on scratch memory before the first real write.
REHEARSED = _names(
    """
    addbmm_ addmm_ addmv_ addr_ baddbmm_ cumprod_ cumsum_ fill_diagonal_ index_add_ index_copy_
    index_fill_ index_put_ index_reduce_ masked_scatter_ mvlgamma_ polygamma_ put_ renorm_
    scatter_ scatter_add_ scatter_reduce_ tril_ triu_
    """
)

# These only move elements, so they can be replayed on row numbers.
SPLITS = _names(
    """
    chunk dsplit hsplit split split_with_sizes tensor_split unbind unsafe_chunk unsafe_split
    unsafe_split_with_sizes vsplit split_copy split_with_sizes_copy unbind_copy
    """
)
MOVES = SPLITS | _names(
    """
    H T adjoint atleast_1d atleast_2d atleast_3d broadcast_to diagonal expand expand_as flatten
    flip fliplr flipud gather index_select mH mT moveaxis movedim narrow narrow_copy permute ravel
    repeat repeat_interleave reshape reshape_as roll rot90 select squeeze swapaxes swapdims t take
    take_along_dim tile transpose unflatten unfold unsqueeze view view_as
    diagonal_copy expand_copy permute_copy select_copy squeeze_copy t_copy transpose_copy
    unfold_copy unsqueeze_copy view_copy
    """
)
JOINS = _names("stack cat concat concatenate hstack vstack dstack row_stack column_stack")

FACTORIES = _names(
    """
    arange empty empty_strided eye full linspace logspace ones rand randint randn randperm
    scalar_tensor zeros
    """
)
# Their results are Python values.
INSPECTIONS = _names(
    """
    shape size ndim dim ndimension stride storage_offset element_size itemsize data_ptr item
    tolist requires_grad is_leaf grad_fn layout is_contiguous is_floating_point is_complex
    is_cuda is_cpu is_meta is_sparse is_pinned is_shared is_inference
    """
)
CASTS = {
    "float": torch.float32,
    "double": torch.float64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "long": torch.int64,
    "int": torch.int32,
    "short": torch.int16,
    "char": torch.int8,
    "byte": torch.uint8,
    "bool": torch.bool,
    "cfloat": torch.complex64,
    "cdouble": torch.complex128,
}


class Foreach(NamedTuple):
    kernel: Any
    takes_tensor_scalar: bool = False
    any_dtype: bool = False  # else only floats, on which no value can make it fail


def _foreach_clone(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    copies = [torch.empty_like(tensor) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies


def _foreach_clamp(tensors: list[torch.Tensor], low: Any, high: Any) -> Any:
    clamped = torch._foreach_clamp_min(tensors, low)
    torch._foreach_clamp_max_(clamped, high)
    return clamped


# The foreach kernels that give what the loop gives.
FOREACH = {
    name + suffix: Foreach(getattr(torch, f"_foreach_{name}{suffix}"), name in ("mul", "div"))
    for name in _names(
        """
        abs add addcdiv addcmul ceil clamp_max clamp_min cos div erf exp expm1 floor lerp log
        log1p mul neg reciprocal sigmoid sin sqrt sub tanh trunc
        """
    )
    for suffix in ("", "_")
} | {
    "zero_": Foreach(torch._foreach_zero_, any_dtype=True),
    "copy_": Foreach(torch._foreach_copy_, any_dtype=True),
    "clone": Foreach(_foreach_clone, any_dtype=True),
    "clamp": Foreach(_foreach_clamp),
}

# Python's name of an operator, and torch's.
_ARITHMETIC = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "matmul": "matmul",
}
_COMPARISONS = {name: name for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_UNARY = {"neg": "neg", "pos": "positive", "abs": "abs", "invert": "bitwise_not"}


def all_operators() -> Iterator[tuple[str, Any, str, bool]]:
    """Each special method: its name, its function, torch's name, and whether it is reflected."""
    for python_name, name in (_ARITHMETIC | _COMPARISONS | _UNARY).items():
        function = getattr(operator, f"__{python_name}__")
        yield f"__{python_name}__", function, name, False
        if python_name in _ARITHMETIC:
            yield f"__r{python_name}__", function, name, True
        if python_name in _ARITHMETIC and name != "matmul":
            yield f"__i{python_name}__", getattr(operator, f"__i{python_name}__"), name + "_", False


@constant_when_compiled
def dim_parameter(name: str) -> tuple[int, Any]:
    """Where an operator takes its dim, and the default; (-1, None) if it takes none."""
    return _dim_in_schema(name)


@functools.cache
def _dim_in_schema(name: str) -> tuple[int, Any]:
    if name == "msort":
        return -1, 0
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    for overload in packet.overloads() if hasattr(packet, "overloads") else ():  # type: ignore[union-attr]
        for index, parameter in enumerate(getattr(packet, overload)._schema.arguments):
            if parameter.name == "dim":
                return index, parameter.default_value
    return -1, None
