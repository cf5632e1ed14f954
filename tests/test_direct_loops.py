"""The kernels that never call torch, against torch on each leaf: bits, strides and refusals."""

import itertools
import operator
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import treetensor_cy as ttorch
from treetensor_cy._kernels.segments import join_integer_lists

from .helpers import needs_fast_paths, torch_calls

pytestmark = [needs_fast_paths, pytest.mark.usefixtures("both_bindings")]

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [torch.bool, *INTEGERS, torch.float16, *[torch.float32, torch.float64] * 3]
INF, NAN = float("inf"), float("nan")
REALS = [0.0, -0.0, 1.0, -1.0, 0.1, -2.5, 3e38, -3e38, 1e-42, 1e300, 2.0**24 + 1, INF, -INF, NAN]
NUMBERS = [*REALS, True, False, 0, 1, -1, 3, 127, 200, -129, 70_000, 2**31, 2**53 + 1, -(2**63)]
SHAPES = [
    (),
    (1,),
    (5,),
    (67,),
    (4, 1),
    (1, 3),
    (4, 3),
    (3, 35),
    (2, 3, 4),
    (2, 1, 4),
    (2, 2, 3, 2),
]
ROUNDS = 400


def values(rng, shape, dtype):
    count = int(np.prod(shape))
    if dtype.is_floating_point:
        pool = [*REALS, *(rng.uniform(-9, 9) for _ in range(20))]
        pool = pool if rng.random() < 0.6 else pool[len(REALS) :]
    elif dtype == torch.bool:
        pool = [False, True]
    else:
        info = torch.iinfo(dtype)
        pool = [0, 1, 2, 7, info.max, info.max - 1, info.min, max(info.min, -3)]
    wide = torch.float64 if dtype.is_floating_point else dtype
    return torch.tensor(rng.choices(pool, k=count), dtype=wide).to(dtype).reshape(shape)


def leaf(rng, shape, dtype=None):
    dtype = dtype or rng.choice(DTYPES)
    layout = rng.choice(["dense"] * 4 + ["permuted", "gaps", "offset", "expanded"])
    if not shape or layout == "dense":
        return values(rng, shape, dtype)
    if layout == "permuted":
        order = rng.sample(range(len(shape)), len(shape))
        return values(rng, [shape[d] for d in order], dtype).permute(*np.argsort(order))
    if layout == "gaps":
        dim = rng.randrange(len(shape))
        doubled = values(rng, [n * (1 + (d == dim)) for d, n in enumerate(shape)], dtype)
        return doubled[(slice(None),) * dim + (slice(None, None, 2),)]
    if layout == "offset":
        return values(rng, (shape[0] + 1, *shape[1:]), dtype)[1:]
    return values(rng, (1, *shape[1:]), dtype).expand(shape)


class Operand:
    """How it is given to a tree, and how to torch."""

    def __init__(self, rng, first, dtype=None):
        shape = tuple(first.shape)
        dtype = dtype or rng.choice([first.dtype, first.dtype, None])
        kind = rng.choice(["tree", "tree", "number", "fixed", "features", "leading", "same", "any"])
        cut = rng.randint(0, len(shape))
        if kind == "number":
            self.given = self.plain = rng.choice(NUMBERS)
        elif kind == "leading":
            value = leaf(rng, shape[:cut], dtype)
            self.given = ttorch.leading(value)
            self.plain = value[(..., *[None] * (len(shape) - cut))]
        elif kind in ("fixed", "features"):
            self.given = self.plain = leaf(rng, shape if kind == "fixed" else shape[cut:], dtype)
        elif rng.random() < 0.3:  # with the same strides
            self.plain = torch.empty_like(first, dtype=dtype).copy_(leaf(rng, shape, dtype))
            self.given = ttorch.Tensor({"x": self.plain})
        else:
            shape = rng.choice(SHAPES) if kind == "any" else shape
            self.plain = first if kind == "same" else leaf(rng, shape, dtype)
            self.given = ttorch.Tensor({"x": self.plain})


def bits(tensor):
    tensor = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
    if tensor.is_floating_point():
        tensor[tensor.isnan()] = NAN  # which NaN comes out is up to the processor
    return tensor.view(torch.uint8).tolist()


def assert_identical(actual, expected, context):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), context
    assert bits(actual) == bits(expected), (context, actual, expected)
    for size, ours, theirs in zip(actual.shape, actual.stride(), expected.stride()):
        assert size <= 1 or ours == theirs, (context, actual.stride(), expected.stride())


def outcome(function, *args):
    try:
        return function(*args)
    except (RuntimeError, TypeError, ValueError, IndexError, OverflowError) as error:
        return error


def method(name, *keywords):
    def call(x, *args):
        given = len(args) - len(keywords)
        return getattr(x, name)(*args[:given], **dict(zip(keywords, args[given:])))

    return call


def reflected(function):
    return lambda x, other: function(other, x)


BINARY = "add sub mul truediv and_ or_ xor eq ne lt le gt ge".split()
ELEMENTWISE = {
    **{name: (getattr(operator, name), 1) for name in BINARY},
    **{f"reflected {name}": (reflected(getattr(operator, name)), 1) for name in BINARY[:4]},
    **{name: (method(name), 1) for name in "div clamp_min clamp_max maximum minimum".split()},
    **{name: (method(name), 0) for name in "abs neg bitwise_not square relu".split()},
    **{name: (method(name), 0) for name in "float double long int bool".split()},
    "torch.add": (torch.add, 1),
    "F.relu": (F.relu, 0),
    "clamp": (method("clamp"), 2),
    "clamp(max=)": (method("clamp", "max"), 1),
    "clip(max=, min=)": (method("clip", "max", "min"), 2),
    "zeros_like": (torch.zeros_like, 0),
    "ones_like": (torch.ones_like, 0),
    "where": (lambda x, mask, other: torch.where(mask, x, other), "mask"),
    "masked_fill": (method("masked_fill"), "mask"),
}
IN_PLACE = {
    **{name: (getattr(operator, name), 1) for name in "iadd isub imul itruediv".split()},
    **{name: (method(name), 1) for name in "copy_ fill_ clamp_min_ bitwise_and_ lt_".split()},
    **{name: (method(name), 0) for name in "zero_ neg_ abs_ relu_".split()},
    "clamp_": (method("clamp_"), 2),
    "masked_fill_": (method("masked_fill_"), "mask"),
}


def draw(seed, arity):
    rng = random.Random(seed)
    first = leaf(rng, rng.choice(SHAPES))
    dtypes = [torch.bool, None] if arity == "mask" else [None] * arity
    return first, [Operand(rng, first, dtype) for dtype in dtypes]


@pytest.mark.filterwarnings("ignore:.* is deprecated")
@pytest.mark.parametrize("name", [*ELEMENTWISE, *IN_PLACE])
def test_elementwise_loops_give_torchs_bits(name):
    function, arity = {**ELEMENTWISE, **IN_PLACE}[name]
    compared = 0
    for seed in range(ROUNDS):
        (first, operands), (twin, twins) = (
            draw(f"{name}{seed}", arity),
            draw(f"{name}{seed}", arity),
        )
        with ttorch.general_path():
            general = outcome(function, ttorch.Tensor({"x": twin}), *[o.given for o in twins])
        actual = outcome(function, ttorch.Tensor({"x": first}), *[o.given for o in operands])
        context = seed, twin, [o.plain for o in twins]
        assert isinstance(actual, Exception) == isinstance(general, Exception), (context, actual)
        assert_identical(first, twin, context)
        assert first._version == twin._version, context
        if not isinstance(actual, Exception):
            first, operands = draw(f"{name}{seed}", arity)
            assert_identical(actual.x, function(first, *[o.plain for o in operands]), context)
            compared += 1
    assert compared > ROUNDS // 20


@pytest.mark.parametrize("name", [*ELEMENTWISE, *IN_PLACE])
def test_elementwise_loops_are_taken(name):
    function, arity = {**ELEMENTWISE, **IN_PLACE}[name]
    is_bitwise = name in ("and_", "or_", "xor", "long", "int") or "bitwise" in name
    dtype = torch.bool if name == "lt_" else torch.int16 if is_bitwise else torch.float32
    tree = ttorch.Tensor({"a": torch.ones(4, 3, dtype=dtype), "b": torch.ones(4, dtype=dtype)})
    other = tree.clone() if name in ("maximum", "minimum", "copy_", "lt_") else 2
    operands = [ttorch.leading(torch.arange(4) > 1), 2] if arity == "mask" else [other] * arity
    calls = torch_calls(lambda: function(tree, *operands))
    if name == "reflected truediv":  # torch takes a reciprocal and multiplies
        assert "aten::reciprocal" in calls
    else:
        assert calls == []


@pytest.mark.parametrize("name", ["lerp", "lerp_"])
def test_lerp_gives_torchs_bits(name):
    for seed in range(5 * ROUNDS):
        weight = random.Random(seed).choice([0.01, 0.3, 0.5 - 1e-9, 0.5, 0.995, 0.0, 1.0, -2.0, 1])
        (first, [end]), (twin, [twin_end]) = draw(seed, 1), draw(seed, 1)
        actual = outcome(method(name), ttorch.Tensor({"x": first}), end.given, weight)
        with ttorch.general_path():
            general = outcome(method(name), ttorch.Tensor({"x": twin}), twin_end.given, weight)
        assert isinstance(actual, Exception) == isinstance(general, Exception), seed
        if not isinstance(actual, Exception):
            assert_identical(actual.x, general.x, seed)
    tree = ttorch.Tensor({"x": torch.ones(3)})
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert torch_calls(lambda: method(name)(tree, tree * 2, 0.1)) == []


def test_equal_is_torchs():
    answers = []
    for seed in range(5 * ROUNDS):
        rng = random.Random(seed)
        left = leaf(rng, rng.choice([*SHAPES, (3000,)]))
        right = rng.choice([left.clone(), left.contiguous() * 1, leaf(rng, left.shape, left.dtype)])
        if rng.random() < 0.3:
            right = torch.cat([left.flatten()[:-1], right.flatten()[-1:]]).view(left.shape)
        answers.append(ttorch.Tensor({"x": left, "n": "a"}).equal({"x": right, "n": "a"}))
        assert answers[-1] == left.equal(right), seed
    tree = ttorch.Tensor({"x": torch.zeros(3)})
    assert 0.2 < np.mean(answers) < 0.8 and torch_calls(lambda: tree.equal(-tree)) == []


@pytest.mark.parametrize("name", ["sum", "mean"])
def test_sums_along_a_dimension(name):
    for seed, keepdim in itertools.product(range(ROUNDS), (False, True)):
        rng = random.Random(seed)
        shape = rng.choice([*SHAPES[1:], (9, 300), (513, 2)])
        x = torch.randn(shape, dtype=rng.choice([torch.float32, torch.float64]))
        x.view(-1)[0] = rng.choice([1.0, INF, NAN])
        tree, dim, results = ttorch.Tensor({"x": x}), rng.randrange(-x.ndim, x.ndim), []
        reduce = method(name, "dim", "keepdim")
        results.append(reduce(tree, dim, keepdim).x)
        expected = reduce(x.double(), dim, keepdim).to(x.dtype)
        torch.testing.assert_close(results[0], expected, equal_nan=True)
    assert torch_calls(lambda: reduce(tree, 0, False)) == []


def index_part(rng, length):
    numbers = [rng.randrange(-length, length + (rng.random() < 0.05)) for _ in range(3)]
    mask = torch.tensor([rng.random() < 0.6 for _ in range(length)])
    tensor = torch.tensor(numbers, dtype=rng.choice([torch.int64, torch.int32]))
    slices = [slice(None), slice(numbers[0], None), slice(*numbers[:2]), slice(None, None, 2)]
    others = [numbers, tensor, tensor[0], tensor[:2, None], tensor.numpy(), mask, None, ...]
    return rng.choice([numbers[0], numbers[1], *slices, *others])


def any_index(rng, shape):
    if rng.random() < 0.1:
        return values(rng, shape[:2], torch.bool)
    parts = tuple(index_part(rng, length) for length in shape[: rng.randint(1, 3)])
    return parts[0] if len(parts) == 1 and rng.random() < 0.8 else parts


def any_move(rng, shape):
    dim, other, size = rng.randint(-4, 3), rng.randint(-4, 3), rng.randint(0, 4)
    index, rows = any_index(rng, shape), torch.randint(-1, shape[0], (size,))
    sizes = rng.choice([(-1,), (shape[0], -1), (1, -1, shape[-1]), (2, -1), shape[::-1], (-1, -1)])
    return rng.choice(
        [
            *[lambda x: x[index]] * 6,
            lambda x: x.unsqueeze(dim),
            lambda x: x.flatten(dim, other),
            lambda x: torch.flatten(x, start_dim=dim),
            lambda x: x.reshape(sizes),
            lambda x: x.view(*sizes),
            lambda x: x.unbind(dim),
            lambda x: x.split(size, dim),
            lambda x: x.chunk(size, dim=dim),
            lambda x: x.detach(),
            lambda x: x.index_select(0, rows),
            lambda x: x.repeat_interleave(size, dim=0),
            lambda x: x.repeat_interleave(rows + 1, 0),
        ]
    )


def test_views_and_gathers_are_torchs():
    for seed in range(20 * ROUNDS):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        x = leaf(rng, rng.choice(SHAPES[1:]))
        move = any_move(rng, tuple(x.shape))
        actual, expected = outcome(move, ttorch.Tensor({"x": x})), outcome(move, x)
        assert isinstance(actual, Exception) == isinstance(expected, Exception), (seed, actual)
        if isinstance(expected, Exception):
            continue
        pairs = (
            zip(actual, expected, strict=True) if type(expected) is tuple else [(actual, expected)]
        )
        for ours, theirs in pairs:
            assert_identical(ours.x, theirs, seed)
            assert torch._C._is_alias_of(ours.x, x) == torch._C._is_alias_of(theirs, x), seed
            if theirs.numel() and torch._C._is_alias_of(theirs, x):
                assert ours.x.data_ptr() == theirs.data_ptr() and ours.x._base is theirs._base, seed


def test_columns_follow_views_and_gathers_as_on_the_general_path():
    for seed in range(10 * ROUNDS):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        shape = rng.choice(SHAPES[1:])
        rows = shape[: rng.randint(1, 2)]
        names = np.arange(np.prod(rows)).astype(str).astype(object).reshape(rows)
        tree = ttorch.Tensor({"x": leaf(rng, shape), "n": ttorch.Column(names)})
        if rng.random() < 0.5:
            tree.y = leaf(rng, (*rows, 2))
        move = any_move(rng, shape)
        with ttorch.general_path():
            expected = outcome(move, tree)
        actual = outcome(move, tree)
        assert isinstance(actual, Exception) == isinstance(expected, Exception), (seed, actual)
        if isinstance(expected, Exception):
            continue
        pairs = (
            zip(actual, expected, strict=True) if type(expected) is tuple else [(actual, expected)]
        )
        for ours, theirs in pairs:
            assert type(ours.n) is type(theirs.n) and ours.n == theirs.n, seed
            assert getattr(ours.n, "_covers_more", 0) == getattr(theirs.n, "_covers_more", 0), seed


def draw_write(seed):
    rng = random.Random(seed)
    x = leaf(rng, rng.choice(SHAPES[1:]))
    index = any_index(rng, tuple(x.shape))
    chosen = outcome(operator.getitem, x, index)
    shape = () if isinstance(chosen, Exception) else tuple(chosen.shape)
    value = leaf(rng, shape[rng.choice([0, 0, 1, 2]) :], rng.choice([x.dtype, x.dtype, None]))
    is_own = rng.random() < 0.1
    value = x[0] if is_own else rng.choice([value, value, value.numpy(), rng.choice(NUMBERS)])
    return x, index, value if rng.random() < 0.2 else {"x": value}


@pytest.mark.filterwarnings("ignore:Use of .* on expanded tensors is deprecated")
def test_row_writes_are_the_general_paths():
    for seed in range(20 * ROUNDS):
        (x, index, value), (twin, _, twin_value) = draw_write(seed), draw_write(seed)
        with ttorch.general_path():
            expected = outcome(operator.setitem, ttorch.Tensor({"x": twin}), index, twin_value)
        actual = outcome(operator.setitem, ttorch.Tensor({"x": x}), index, value)
        assert (actual is None) == (expected is None), (seed, actual, expected)
        assert_identical(x, twin, seed)
        assert (x._version > 0) == (twin._version > 0), seed


def test_masked_fill_gives_row_major_leaves():
    tree = ttorch.Tensor({"x": torch.ones(2, 3).T})
    assert tree.masked_fill(tree > 0, 0).x.is_contiguous()


def test_the_direct_loop_joins_token_lists_that_fit():
    joined, lengths = join_integer_lists([[2**63 - 1, -(2**63)], [], [2**30]])
    assert joined.tolist() == [2**63 - 1, -(2**63), 2**30] and lengths == [2, 0, 1]
    assert join_integer_lists([[1, 2**63]]) is None


def test_a_reflected_method_of_a_tensor_has_its_operands_the_other_way_round():
    tree, plain = ttorch.Tensor({"x": [1.0, 2.0]}), torch.tensor([10.0, 10.0])
    for name in ("__rsub__", "__rtruediv__", "__rdiv__", "__rpow__", "__rfloordiv__"):
        assert_identical(getattr(plain, name)(tree).x, getattr(plain, name)(tree.x), name)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_number_is_written_to_half_rows_as_torch_rounds_it(dtype):
    mask = torch.tensor([True, False, True])
    for number in [0, -0.0, True, 0.1, 1 + 2**-11 + 2**-30, 1e-7, 2049, 65504, INF, NAN]:
        tree, expected = ttorch.Tensor({"x": torch.ones(3, 2, dtype=dtype)}), torch.ones(3, 2)
        expected = expected.to(dtype)
        calls = torch_calls(lambda: tree.__setitem__(mask, number))  # noqa: B023
        expected[mask] = number
        assert_identical(tree.x, expected, number)
        assert ("aten::index_put_" in calls) == (number in (INF, NAN))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ragged_items_with_a_number_each(name, dtype):
    rng = random.Random(name)
    for features in [(), (3,)] * 20:
        lengths = [rng.choice([0, 1, 5, 16, 17, 40]) for _ in range(rng.randint(1, 6))] + [2]
        items = [values(rng, (length, *features), dtype) for length in lengths]
        numbers = values(rng, (len(items), *[1] * items[0].ndim), dtype)
        result = getattr(ttorch.NestedTensor(items), name)(numbers)
        expected = torch.cat([getattr(item, name)(x) for item, x in zip(items, numbers)])
        assert_identical(result.concat, expected, lengths)


@pytest.mark.parametrize("name", ["add", "truediv", "lt", "iadd", "imul", "copy_"])
def test_neighbours_of_other_dtypes_and_ranks_do_not_change_a_leafs_result(name):
    function = {**ELEMENTWISE, **IN_PLACE}[name][0]

    def run(seed):
        rng, sides = random.Random(seed), [{}, {}]
        dtypes = rng.sample([*DTYPES, torch.bfloat16], 2)
        for key in "abcd":
            for side, shape in zip(sides, [(3,), rng.choice([(), (3,)])]):
                side[key] = values(rng, shape, rng.choice(dtypes))
        left, right = map(ttorch.Tensor, sides)
        return outcome(function, left, right), left

    for seed in range(200):
        with ttorch.general_path():
            expected, expected_left = run(seed)
        actual, left = run(seed)
        assert type(actual) is type(expected), seed
        trees = [(left, expected_left), (actual, expected)][: 2 - isinstance(actual, Exception)]
        for (ours, theirs), key in itertools.product(trees, "abcd"):
            assert_identical(ours[key], theirs[key], seed)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_a_half_leaf_leaves_the_others_their_loops(half):
    tree = ttorch.Tensor({"x": torch.ones(3), "n": torch.arange(3), "h": torch.ones(3, dtype=half)})
    other = tree.clone()
    assert torch_calls(lambda: tree.add_(other)) == ["aten::add_"]
    assert torch_calls(tree.sum) == ["aten::to"]
    for name in ("sum", "mean"):
        joined = torch.cat([x.float() for x in tree.leaves()])
        assert_identical(getattr(tree, name)(), getattr(joined, name)(), name)


def test_overlap_among_many_leaves_is_seen_after_a_call_without_any():
    """That call leaves the order of its leaves behind."""
    rows = torch.arange(80.0).view(40, 2)
    tree = ttorch.Tensor({str(i): row for i, row in enumerate(rows)})
    other = ttorch.zeros_like(tree)
    assert not torch_calls(lambda: tree.add_(other))
    other["30"] = rows[4]
    other["4"] += 100
    tree.add_(other)
    assert rows[4].tolist() == [108, 109] and rows[30].tolist() == [68, 70]
