"""The table: every operation that we know, declared once.

A name is torch's. `np/` marks numpy's functions, `ndarray/` those of its methods that differ from
the function, and `F/` the few of `torch.nn.functional` that differ from torch's own. After a colon
stands a variant, which the row's `choose` picks. Any other name is applied to each leaf, and mixes
rows. The rows for `name_` and for `out=` follow from that of `name`, and `is_*` describes.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from .._kernels import arrays, devices, elementwise, gather, rows, totals, views, writes
from .._kernels.aten import Operator
from .._kernels.direct import LOOPS, Loop
from .._kernels.foreach import Foreach
from .._walk.containers import ARRAY, TENSOR
from .._walk.walk import constant_when_compiled
from . import moves, variants
from .indexing import INDEXING
from .moves import Gather, Joins, MoveAlong, MoveDims, Permute, Reshape, Roll, Squeeze, Tile
from .operation import Action, Declaration
from .operators import all_operators
from .rules import (
    DIM_NAMES,
    ELEMENTWISE,
    KEYWORD_ONLY,
    MIXES,
    POOLED,
    RANDOM,
    TRUSTED,
    UNCHANGED,
    Along,
    Batched,
    Loss,
    Matmul,
    Mixes,
    Norm,
    Quantile,
    Rule,
    Site,
    Trailing,
    as_dims,
)

TABLE: dict[str, Declaration] = {}


def declare(
    names: str, rows: Rule = MIXES, action: str = Action.APPLY, own: str = "", **more: Any
) -> None:
    declaration = Declaration(action, rows, own_keywords=frozenset(own.split()), **more)
    TABLE.update(dict.fromkeys(names.split(), declaration))


def each(prefix: str, names: str, suffix: str = "") -> str:
    return " ".join(prefix + name + suffix for name in names.split()) + " "


def with_numpy(names: str) -> str:
    return f"{names} {each('np/', names)}"


# ---- Elementwise


def _foreach_clamp(tensors: list[torch.Tensor], low: Any, high: Any) -> Any:
    clamped = torch._foreach_clamp_min(tensors, low)
    torch._foreach_clamp_max_(clamped, high)
    return clamped


def declare_elementwise(
    names: str, rule: Rule = ELEMENTWISE, packs: bool = True, foreach: bool = False
) -> None:
    def torchs(name: str) -> Foreach | None:
        if not foreach:
            return None
        return Foreach(getattr(torch, f"_foreach_{name}"), name.rstrip("_") in ("mul", "div"))

    for name in names.split():
        loop = Loop(name) if name in LOOPS else None
        kernel = elementwise.Elementwise(torchs(name), loop, Operator(name))
        declare(name, rule, kernel=kernel if packs else None)
        update = elementwise.Update(torchs(name + "_"), loop, Operator(name + "_"), packs)
        declare(name + "_", rule, Action.UPDATE, kernel=update, can_rehearse=True)


declare_elementwise(
    """
    abs add addcdiv addcmul ceil clamp_max clamp_min cos div erf exp expm1 floor lerp log log1p
    mul neg reciprocal sigmoid sin sqrt sub tanh trunc
    """,
    foreach=True,
)
declare_elementwise(
    """
    absolute acos arccos acosh arccosh angle asin arcsin asinh arcsinh atan arctan atan2 arctan2
    atanh arctanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor clamp clip copysign deg2rad digamma divide eq erfc erfinv exp2 fix float_power
    floor_divide fmax fmin frac gcd ge greater greater_equal gt heaviside hypot i0 isclose
    isfinite isinf isnan isneginf isposinf isreal lcm ldexp le less less_equal lgamma log10 log2
    logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit lt masked_fill
    maximum minimum multiply nan_to_num ne negative nextafter not_equal pow rad2deg round rsqrt
    rsub sgn sign signbit sinc square subtract tan true_divide xlogy zeros_like ones_like fill
    relu relu6 elu selu celu silu mish softplus softsign hardtanh hardsigmoid hardswish hardshrink
    tanhshrink leaky_relu log_sigmoid
    """
    + each("special_", "expit logit erf erfc erfinv expm1 log1p ndtr ndtri entr xlogy xlog1py")
)
# Never packed. torch's vector and scalar loops differ on the first line's functions, as inf does
# from 2e38 for sinh(89), and in a buffer a leaf would meet the other loop.
declare_elementwise(
    """
    cosh fmod gelu igamma igammac remainder sinh softshrink
    complex conj_physical frexp mvlgamma polar polygamma positive threshold _threshold
    """
    + each(
        "special_",
        """
        airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 digamma erfcx exp2 gammainc gammaincc
        gammaln i0 i0e i1 i1e log_ndtr modified_bessel_i0 modified_bessel_i1 modified_bessel_k0
        modified_bessel_k1 multigammaln polygamma psi round scaled_modified_bessel_k0
        scaled_modified_bessel_k1 sinc spherical_bessel_j0 zeta hermite_polynomial_h
        hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p
        """,
    )
    + each("special_chebyshev_polynomial_", "t u v w")
    + each("special_shifted_chebyshev_polynomial_", "t u v w"),
    packs=False,
)
# Random: each leaf must draw its own numbers, in order.
declare_elementwise(
    """
    bernoulli binomial cauchy exponential geometric log_normal normal poisson random uniform rrelu
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout feature_dropout
    """,
    RANDOM,
    packs=False,
)
declare(
    "clamp", ELEMENTWISE, kernel=elementwise.Elementwise(Foreach(_foreach_clamp), Loop("clamp"))
)
declare("max:pair min:pair", ELEMENTWISE, own="reduce", kernel=elementwise.Elementwise())
for _name in """
    relu relu6 elu selu celu silu mish hardtanh hardsigmoid hardswish leaky_relu rrelu _threshold
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout
    """.split():
    TABLE[f"{_name}:inplace"] = TABLE[f"{_name}_"]
    TABLE[_name] = dataclasses.replace(TABLE[_name], choose=variants.in_place_if_asked)
declare(
    with_numpy("where"),
    ELEMENTWISE,
    Action.CHOOSE,
    kernel=elementwise.Elementwise(loop=Loop("where"), aten=Operator("where")),
    choose=variants.nonzero_if_alone,
)
declare(each("np/", "clip round around nan_to_num isclose fix sinc angle"), ELEMENTWISE)
declare("np/ufunc", ELEMENTWISE, kernel=arrays.Arithmetic())

# ---- The same rows in another form

declare("clone", UNCHANGED, kernel=elementwise.Clone(Foreach(devices.clone_all, any_dtype=True)))
for _name, _dtype in {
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
}.items():
    declare(_name, UNCHANGED, kernel=elementwise.Cast(_dtype))
declare("to", UNCHANGED, Action.CONVERT, own="floats_only", kernel=elementwise.Cast())
declare("cpu", UNCHANGED, Action.CONVERT, own="floats_only", kernel=elementwise.Cast(to_cpu=True))
declare("detach", UNCHANGED, kernel=views.Detach())
declare("cuda", UNCHANGED, Action.CONVERT, own="floats_only")
declare(
    with_numpy("real imag conj empty_like full_like")
    + """
    alias_copy as_subclass chalf coalesce contiguous data dequantize detach_copy grad ipu
    mtia pin_memory rand_like randint_like randn_like resolve_conj resolve_neg to_dense to_sparse
    to_sparse_coo type type_as xpu
    """
    + each("np/", "astype copy ascontiguousarray conjugate zeros_like ones_like"),
    UNCHANGED,
)
declare("map np/map", TRUSTED, Action.MAP)

# ---- Along a dimension

_SUMS = "sum mean std var prod max min all any count_nonzero"
declare(
    with_numpy(_SUMS) + each("np/", "amax amin ptp median"),
    Along(1, reduces=True),
    choose=variants.whole_or_each,
    own="reduce",
)
for _name in ("sum", "mean"):
    TABLE[_name] = dataclasses.replace(TABLE[_name], kernel=totals.SumAlong(_name == "mean"))
declare("norm", Norm(), choose=variants.whole_or_each, own="reduce")
declare(each("", _SUMS, ":whole"), action=Action.REDUCE, own="reduce", kernel=totals.JoinSmall())
for _name in ("sum", "mean", "norm"):
    declare(f"{_name}:whole", action=Action.REDUCE, own="reduce", kernel=totals.JoinSmall(_name))
declare(each("np/", _SUMS + " amax amin ptp median", ":whole"), action=Action.REDUCE, own="reduce")
declare("dist", POOLED, choose=variants.whole_if_asked, own="reduce")
declare("dist:whole", POOLED, Action.DISTANCE, own="reduce")
declare("masked_select", POOLED, choose=variants.whole_unless_told, own="reduce")
declare("masked_select:whole", POOLED, Action.SELECT, own="reduce")
declare("histc", POOLED)
declare("equal", POOLED, Action.EQUAL, kernel=totals.Compare())
declare("allclose", POOLED, Action.CLOSE, kernel=totals.JoinSmall(pairs=True))
declare("np/array_equal", POOLED, Action.EQUAL)
declare("np/allclose", POOLED, Action.CLOSE)

declare(
    with_numpy("argmax argmin nansum nanmean nanmedian")
    + "amax amin median logsumexp special_logsumexp std_mean var_mean "
    + each("np/", "average nanmax nanmin nanprod nanstd nanvar nanargmax nanargmin"),
    Along(1, reduces=True),
)
declare("np/ufunc.reduce", Along(1, 0, reduces=True))
declare("aminmax", Along(KEYWORD_ONLY, reduces=True))
declare("mode", Along(1, -1, reduces=True))
declare("kthvalue", Along(2, -1, reduces=True))
declare("linalg_vector_norm", Norm())
declare("linalg_norm np/norm", Norm(of_matrices=True))
declare("linalg_matrix_norm", Norm((-2, -1), of_matrices=True))
declare(with_numpy("quantile nanquantile") + "np/percentile", Quantile(2, reduces=True))
declare("cosine_similarity", Along(2, 1, reduces=True, pairs=True))
declare("linalg_vecdot", Along(KEYWORD_ONLY, -1, reduces=True, pairs=True))
declare(with_numpy("cumsum cumprod") + "cummax cummin logcumsumexp", Along(1), can_rehearse=True)
declare("np/ufunc.accumulate", Along(1, 0))
declare(with_numpy("sort argsort") + "glu", Along(1, -1))
declare("topk np/diff np/partition np/argpartition", Along(2, -1))
declare("diff", Along(2, -1, pairs=True))
declare("cross", Along(2, pairs=True))
declare("linalg_cross", Along(KEYWORD_ONLY, -1, pairs=True))
declare("trapezoid trapz", Along(KEYWORD_ONLY, -1, reduces=True, pairs=True))
declare("gradient", Along(KEYWORD_ONLY))
declare(each("fft_", "fft ifft rfft irfft hfft ihfft"), Along(2, -1))
declare(each("fft_", "fft ifft rfft irfft hfft ihfft", "2"), Along(2, (-2, -1)))
declare(each("fft_", "fft ifft rfft irfft hfft ihfft", "n"), Along(2))
declare(
    "softmax log_softmax softmin special_softmax special_log_softmax", Along(1, is_order_free=True)
)
declare("normalize", Along(2, 1, is_order_free=True))
declare("gumbel_softmax", Along(4, -1, is_order_free=True))
declare("renorm", Batched(is_order_free=True), can_rehearse=True)
declare("index_fill index_add index_reduce", Along(1, pairs=True), can_rehearse=True)
declare("scatter_add scatter_reduce", Along(1, pairs=True), can_rehearse=True)
declare("index_copy scatter", Along(1, pairs=True, merges=True), can_rehearse=True)
declare("select_scatter slice_scatter", Along(2, 0, pairs=True, merges=True))
declare("index_put put masked_scatter", Mixes(merges=True), can_rehearse=True)
declare("addbmm addmm addmv addr baddbmm fill_diagonal", can_rehearse=True)

# ---- Layers, and others that work on the last dimensions


def _length_of(at: int, name: str, per_dim: int = 1) -> Any:
    def count(site: Site) -> int:
        sizes = site.argument(at, [name])
        return len(sizes) // per_dim if isinstance(sizes, (list, tuple)) else 1

    return count


def _unless_more_arguments(count: int) -> Any:
    return lambda site: count if len(site.args) + len(site.kwargs) == 1 else site.leaf.ndim


declare("F/embedding one_hot bucketize view_as_real " + with_numpy("isin"), Trailing(0))
declare("linear view_as_complex multinomial view:dtype linalg_vander mv", Trailing(1))
declare("diag_embed", Trailing(_unless_more_arguments(1)))
declare("bilinear pairwise_distance", Trailing(1, paired=2))
declare("gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell", Trailing(1, paired=1))
declare("layer_norm rms_norm", Trailing(_length_of(1, "normalized_shape")))
declare("pad constant_pad_nd", Trailing(_length_of(1, "pad", 2)))
declare(with_numpy("tril triu"), Trailing(2), can_rehearse=True)
declare(
    each("linalg_", "cholesky cholesky_ex cond det eig eigh eigvals eigvalsh inv inv_ex lu")
    + each("linalg_", "matrix_exp matrix_power matrix_rank pinv qr lu_factor slogdet svd svdvals")
    + "cholesky cholesky_inverse det inverse logdet matrix_exp matrix_power pinverse slogdet svd",
    Trailing(2),
)
declare("scaled_dot_product_attention cdist bmm", Trailing(2, paired=4))
declare(with_numpy("matmul") + "mm linalg_matmul", Matmul())
for _count in (1, 2, 3):
    declare(f"conv{_count}d conv_transpose{_count}d", Trailing(_count + 1))
    declare(f"max_unpool{_count}d", Trailing(_count, paired=2))
    declare(each("", "avg adaptive_avg lp", f"_pool{_count}d"), Trailing(_count))
    for _suffix in (f"_pool{_count}d", f"_pool{_count}d_with_indices"):
        declare(each("", "max adaptive_max fractional_max", _suffix), Trailing(_count))
declare("pixel_shuffle pixel_unshuffle F/unfold", Trailing(3))
declare("fold", Trailing(2))
declare(
    """
    interpolate upsample upsample_bilinear upsample_nearest group_norm instance_norm prelu
    local_response_norm channel_shuffle
    """,
    Batched(),
)
declare("grid_sample", Trailing(lambda site: site.leaf.ndim - 1, paired=2))
declare("batch_norm", Batched(is_order_free=True))
declare(
    each("", "l1 mse smooth_l1 huber soft_margin poisson_nll hinge_embedding", "_loss")
    + "gaussian_nll_loss margin_ranking_loss "
    + "F/kl_div F/binary_cross_entropy F/binary_cross_entropy_with_logits",
    Loss(),
)
declare("cross_entropy nll_loss", Loss(classes=True))

# ---- Moves


def _flattened(site: Site) -> Any:
    given = [site.argument(1, ["start_dim"], 0), site.argument(2, ["end_dim"], -1)]
    return as_dims(given, site.leaf.ndim)


def _two_dims(first: int, names: tuple[str, str]) -> Any:
    return lambda site: [site.argument(first + k, [names[k]], k) for k in (0, 1)]


def _flipped(site: Site) -> Any:
    return site.args[1:] if len(site.args) > 2 else site.argument(1, DIM_NAMES)


declare(with_numpy("__getitem__"), INDEXING, Action.INDEX, kernel=gather.Index())
declare("__setitem__", INDEXING, Action.ASSIGN, kernel=writes.RowWrite(TENSOR))
declare("np/__setitem__", INDEXING, Action.ASSIGN, kernel=writes.RowWrite(ARRAY))
declare("select select_copy narrow narrow_copy unflatten unfold unfold_copy", MoveAlong(1))
declare("index_select", MoveAlong(1), kernel=gather.IndexSelect())
declare("repeat_interleave", MoveAlong(2), kernel=gather.RepeatInterleave())
declare("np/repeat np/take np/delete", MoveAlong(2))
declare("take", MoveDims(lambda site: None))
declare("gather", Gather(1, pairs=True))
declare("take_along_dim np/take_along_axis", Gather(2, pairs=True))
declare("flatten", MoveDims(_flattened), kernel=views.View("flatten"))
declare("diagonal diagonal_copy", MoveDims(_two_dims(2, ("dim1", "dim2"))))
declare(with_numpy("rot90"), MoveDims(lambda site: site.argument(2, ["dims", "axes"], (0, 1))))
declare(with_numpy("flip") + "fft_fftshift fft_ifftshift", MoveDims(_flipped, separable=True))
declare(with_numpy("flipud"), MoveAlong(KEYWORD_ONLY, 0))
declare(with_numpy("fliplr"), MoveAlong(KEYWORD_ONLY, 1))
declare(with_numpy("roll"), Roll(2))
declare("unsqueeze", moves.Unsqueeze(1), kernel=views.View("unsqueeze"))
declare("unsqueeze_copy np/expand_dims", moves.Unsqueeze(1))
declare(with_numpy("squeeze") + "squeeze_copy", Squeeze(1))
declare("reshape", Reshape(), kernel=views.View("reshape"))
declare("view", Reshape(), kernel=views.View("reshape"), choose=variants.reinterpret_if_dtype)
declare("view_copy", Reshape(), choose=variants.reinterpret_if_dtype)
declare(
    with_numpy("ravel atleast_1d atleast_2d atleast_3d")
    + "reshape_as view_as np/flatten np/reshape",
    Reshape(),
)
declare(with_numpy("broadcast_to tile") + "expand expand_as expand_copy repeat", Tile())
declare(with_numpy("swapaxes") + "transpose transpose_copy swapdims", Permute(moves.swapped))
declare(
    with_numpy("T") + "H t t_copy permute permute_copy np/transpose",
    Permute(moves.listed_or_reversed),
)
declare(with_numpy("mT") + "mH adjoint", Permute(moves.last_two_swapped))
declare(with_numpy("moveaxis") + "movedim", Permute(moves.moved_dims))

for _name, _at in {"split": 2, "chunk": 2, "unbind": 1}.items():
    declare(_name, MoveAlong(_at, 0), Action.SPLIT, kernel=views.View(_name))
declare(
    """
    split_with_sizes tensor_split unsafe_chunk unsafe_split unsafe_split_with_sizes
    split_copy split_with_sizes_copy np/split np/array_split
    """,
    MoveAlong(2, 0),
    Action.SPLIT,
)
declare("unbind_copy np/unstack", MoveAlong(1, 0), Action.SPLIT)
declare(with_numpy("vsplit"), MoveAlong(KEYWORD_ONLY, 0), Action.SPLIT)
declare(with_numpy("hsplit"), MoveDims(lambda site: min(1, site.leaf.ndim - 1)), Action.SPLIT)
declare(with_numpy("dsplit"), MoveAlong(KEYWORD_ONLY, 2), Action.SPLIT)

declare(
    with_numpy("stack"),
    Joins(lambda _, dim: (True, dim)),
    Action.JOIN,
    kernel=rows.Join(True),
    own="ragged _collating",
)
declare(
    "cat " + with_numpy("concat concatenate"),
    Joins(lambda _, dim: (False, dim)),
    Action.JOIN,
    kernel=rows.Join(False),
    own="ragged",
)
declare(with_numpy("hstack"), Joins(lambda n, _: (n == 0, int(n > 1))), Action.JOIN)
declare(
    with_numpy("vstack") + "row_stack", Joins(lambda n, _: (n < 2, 0) if n else None), Action.JOIN
)
declare(with_numpy("column_stack"), Joins(lambda n, _: (n < 2, 1) if n else None), Action.JOIN)
declare(with_numpy("dstack"), Joins(lambda n, _: (n < 3, 2) if n > 1 else None), Action.JOIN)

# ---- Writes with no twin that returns a result

_ZERO, _COPY = (Foreach(f, any_dtype=True) for f in (torch._foreach_zero_, torch._foreach_copy_))
declare(
    "zero_",
    ELEMENTWISE,
    Action.UPDATE,
    kernel=elementwise.Update(_ZERO, Loop("zero")),
    can_rehearse=True,
)
declare(
    "copy_",
    ELEMENTWISE,
    Action.COPY,
    kernel=elementwise.Update(_COPY, Loop("copy"), Operator("copy_")),
    can_rehearse=True,
)
declare("np/copyto", ELEMENTWISE, Action.COPY)
declare(
    "apply_ map_ map2_ constant_ trunc_normal_ np/ufunc_ ndarray/fill", ELEMENTWISE, Action.UPDATE
)
declare("ndarray/sort", Along(1, -1), Action.UPDATE)
declare("ndarray/partition", Along(2, -1), Action.UPDATE)
declare(
    each("np/", "put place putmask fill_diagonal put_along_axis ufunc.at"), action=Action.UPDATE
)
declare("detach_ share_memory_", UNCHANGED, Action.REDESCRIBE)
declare("requires_grad_", UNCHANGED, Action.REDESCRIBE, can_rehearse=True)
declare(
    "squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_",
    action=Action.REDESCRIBE,
    can_rehearse=True,
)
declare("as_strided_ resize_ resize_as_ set_ ndarray/resize", action=Action.REDESCRIBE)

# ---- Python values, and new tensors

declare(
    with_numpy("shape ndim itemsize item tolist")
    + """
    dim ndimension stride storage_offset element_size data_ptr const_data_ptr requires_grad layout
    grad_fn grad_dtype retains_grad output_nr get_device name names has_names dense_dim sparse_dim
    storage storage_type untyped_storage qscheme q_scale q_zero_point q_per_channel_axis
    register_hook register_post_accumulate_grad_hook result_type
    np/strides np/flags np/base np/flat np/data np/ctypes np/device np/tobytes np/dumps
    """,
    action=Action.DESCRIBE,
)
declare("size", action=Action.DESCRIBE, choose=variants.shape_if_no_dim)
declare(with_numpy("dtype") + "device", action=Action.AGREE)
declare(with_numpy("nbytes") + "numel nelement ndarray/size", action=Action.COUNT)
declare("retain_grad record_stream", action=Action.PERFORM)
declare("backward", action=Action.BACKWARD)
declare(
    with_numpy("arange empty eye full linspace ones zeros")
    + "empty_strided logspace rand randint randn randperm scalar_tensor",
    action=Action.CREATE,
)

# torch hands an operator over under its special name. No kernel knows the reflected order.
for _dunder, _, _name, _is_reflected in all_operators():
    _reflected = Declaration(rows=MIXES if _name == "matmul" else ELEMENTWISE)
    TABLE[_dunder] = _reflected if _is_reflected else TABLE[_name]
TABLE["__rdiv__"] = TABLE["__rtruediv__"]


@constant_when_compiled
def table_name(function: Any) -> str:
    """A function from outside torch keeps its module in its name, so the table ignores it."""
    module, name = getattr(function, "__module__", None) or "torch", function.__name__
    if module.partition(".")[0] != "torch":
        return f"{module}.{name}()"
    return f"F/{name}" if module == "torch.nn.functional" and f"F/{name}" in TABLE else name


def declaration_of(name: str) -> Declaration:
    if name in TABLE:
        return TABLE[name]
    if name.endswith(":out"):
        base = declaration_of(name[:-4])
        if base.action == Action.REDUCE:  # which has its own message
            return base
        return Declaration(Action.FILL_OUT, base.rows, own_keywords=base.own_keywords)
    if name.startswith("ndarray/"):
        return declaration_of("np/" + name[8:])
    if name.startswith("is_"):
        return Declaration(Action.DESCRIBE)
    if name.endswith("_") and not name.endswith("__"):
        base = declaration_of(name[:-1])
        return Declaration(Action.UPDATE, base.rows, can_rehearse=base.can_rehearse)
    return Declaration()
