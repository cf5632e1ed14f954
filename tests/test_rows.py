"""A row stays whole: a call moves or writes all of its fields, or raises and changes nothing."""

import collections
import copy
import gc
import multiprocessing
import signal
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree

import treetensor_cy as ttorch
import treetensor_cy.numpy as tnp
from treetensor_cy._leaves.rows import RowChange

from .helpers import assert_same, floats, labelled, needs_fast_paths, run_python, unchanged
from .test_limits import run_threads


def unsorted():
    return ttorch.Tensor({"x": [3.0, 1, 2], "n": ["three", "one", "two"]})


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="eager")


@pytest.mark.parametrize(
    "mix",
    [
        lambda t: t.unique(),
        lambda t: torch.eye(3).flip(0) @ t,
        lambda t: t.sort(np.int64(0)),
        lambda t: t.sort(torch.tensor(0)),
        lambda t: t.cumsum_(0),
        lambda t: torch.ops.aten.flip.default(t, [0]),
        lambda t: t.map(lambda x: x[:2]),
        lambda t: np.sort(t.numpy()),
        lambda t: t.numpy().sort(),
        lambda t: np.put(t.numpy(), [0], [1.0]),
    ],
)
def test_what_mixes_rows_is_refused(mix, all_paths):
    tree = unsorted()
    with unchanged(tree), pytest.raises(RuntimeError, match="Column at n"):
        mix(tree)


def test_compiled_code_moves_and_refuses_alike():
    for shift in (torch.fft.fftshift, compiled(torch.fft.fftshift)):
        assert shift(unsorted()).tolist() == {"x": [2, 3, 1], "n": ["two", "three", "one"]}
    with pytest.raises(RuntimeError, match="Column at n"):
        compiled(lambda t: t.sort().values)(unsorted())


@pytest.mark.parametrize(
    "layer",
    [
        torch.nn.Linear(4, 2),
        torch.nn.Conv2d(3, 3, 1),
        torch.nn.LayerNorm((4, 4)),
        torch.nn.GroupNorm(1, 3),
        torch.nn.MaxPool2d(2),
        torch.nn.Flatten(),
        torch.nn.Dropout(0.0),
        lambda x: F.pad(x, (1, 1)) @ torch.ones(6, 2),
        lambda x: F.interpolate(x, scale_factor=2).softmax(1).mean((2, 3)),
    ],
)
def test_layers_keep_rows(layer):
    tree = ttorch.Tensor({"x": torch.randn(3, 3, 4, 4), "n": ["a", "b", "c"]})
    torch.compiler.reset()
    is_whole = torch.__version__ >= "2.10"  # before, Dynamo could not trace F.pad of a tree
    for run in (layer, torch.compile(lambda t: layer(t), backend="eager", fullgraph=is_whole)):
        assert_same(run(tree), {"x": layer(tree.x), "n": ["a", "b", "c"]})


def test_a_layer_with_two_inputs_keeps_rows():
    tree, layer = labelled().omit("id"), torch.nn.Bilinear(3, 3, 2)
    assert_same(layer(tree, tree), {"x": layer(tree.x, tree.x), "meta": tree.meta})


def test_a_write_through_a_row_is_refused(all_paths):
    for tree in (unsorted(), unsorted()[:1].clone()):
        with unchanged(tree), pytest.raises(ValueError, match="one row of a batch"):
            tree[0].copy_(unsorted()[2])


def test_a_write_through_an_alias_reaches_the_column(all_paths):
    for alias in (ttorch.Tensor.float, ttorch.Tensor.detach, lambda t: t.map(lambda x: x)):
        tree = unsorted()
        alias(tree)[0] = tree[2]
        assert tree[0].tolist() == {"x": 2, "n": "two"}
    tree = unsorted()
    compiled(lambda t: t.detach().float())(tree)[0] = tree[2]
    assert tree[0].tolist() == {"x": 2, "n": "two"}


@pytest.mark.parametrize("wrap", [lambda f: f, compiled])
def test_a_partial_alias_refuses_new_strings_while_its_source_lives(wrap):
    tree = labelled()
    partial = wrap(lambda t: t.float())(tree)
    with unchanged(tree), pytest.raises(RuntimeError, match="only some of its tensors"):
        partial[0] = labelled(9)[8]
    orphan = labelled().float()
    orphan[0] = labelled(9)[8]
    assert orphan.meta.name[0] == "row8"


def test_a_column_that_covers_only_the_first_dimension(all_paths):
    batch = ttorch.Tensor({"x": torch.zeros(2, 3), "n": ["a", "b"]})
    for write in (
        lambda: batch.__setitem__((1, 2), {"x": 1, "n": "new"}),
        lambda: batch[:, 2].__setitem__(1, {"x": 1, "n": "new"}),
        lambda: batch.flatten(0, 1).__setitem__(5, {"x": 1, "n": "new"}),
    ):
        with unchanged(batch), pytest.raises(RuntimeError, match="part of its rows.*at n"):
            write()
    batch[1, 2] = {"x": 1, "n": "b"}
    batch[0, :] = {"x": 2, "n": "new"}
    assert batch.tolist() == {"x": [[2, 2, 2], [0, 0, 1]], "n": ["new", "b"]}
    assert batch.transpose(0, 1).n.tolist() == [["new", "b"]] * 3


def test_a_coarser_column_is_written_along_its_own_dimension():
    grid = ttorch.Tensor({"x": torch.zeros(2, 2), "n": [["a", "b"], ["c", "d"]]})
    grid[:] = {"x": torch.tensor([[0.0, 0], [1, 1]]), "n": ["zero", "one"]}
    assert grid.n.tolist() == [["zero", "zero"], ["one", "one"]]


def test_a_column_with_features_of_its_own():
    tree = ttorch.Tensor({"x": torch.arange(6).view(2, 3), "n": [["a", "b"], ["c", "d"]]})
    assert tree.flip(0).n.tolist() == [["c", "d"], ["a", "b"]] and tree.flip(1).n == tree.n
    with pytest.raises(RuntimeError, match="Column at n"):
        tree.sort(0)


def test_threads_that_write_distinct_rows_after_a_clone():
    for _ in range(20):
        source, rows = labelled(2000), labelled(2004)[2000:].unbind()
        tree = source.clone()
        run_threads(*(lambda i=i, t=tree, r=rows: t.__setitem__(i, r[i]) for i in range(4)))
        assert tree.meta.name[:4] == [f"row{2000 + i}" for i in range(4)]
        assert source.meta.name[0] == "row0"


def write_in_child(tree, reports):
    try:
        tree[0] = tree[1]
    except RuntimeError as error:
        reports.put(str(error))
    tree[2] = 7
    reports.put("done")


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_cannot_write_strings_beside_shared_tensors(method):
    tree, context = unsorted().share_memory_(), multiprocessing.get_context(method)
    reports = context.Queue()
    child = context.Process(target=write_in_child, args=(tree, reports))
    child.start()
    assert "shared memory" in reports.get(timeout=60)
    child.join()
    assert tree.tolist() == {"x": [3, 1, 7], "n": ["three", "one", "two"]}
    tree[0] = tree[1]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no timers")
def test_an_interrupted_write_is_whole_or_untouched(both_paths):
    tree, rows, torn = labelled(1), labelled(2).unbind(), 0
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # a finaliser would swallow the interrupt
    try:
        for attempt in range(1500):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + attempt * 1e-7)
                while True:
                    tree[0] = rows[1]
                    tree[:].copy_(rows[0])
            except KeyboardInterrupt:
                number = tree.id.item()
                torn += tree.x[0, 0].item() != number or tree.meta.name[0] != f"row{number}"
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, before)
    assert torn == 0


@pytest.mark.parametrize("name", ["normal_", "uniform_", "exponential_", "log_normal_"])
def test_random_fills_are_checked_first(name, all_paths):
    tree = floats()
    tree.last = torch.ones(2).long()
    with unchanged(tree), pytest.raises(RuntimeError, match="at last"):
        getattr(tree, name)()


def test_a_ragged_leaf_is_checked_before_its_siblings_are_written(both_paths):
    tree = ttorch.Tensor({"x": [1.0, 2.0], "tokens": ttorch.NestedTensor([[1], [2, 3]])})
    with unchanged(tree), pytest.raises(RuntimeError, match="at tokens"):
        tree *= 0.5


@pytest.mark.parametrize("wrap", [lambda f: f, compiled])
def test_different_namedtuples_do_not_pair_by_position(wrap):
    first, second = (collections.namedtuple("S", fields) for fields in ("h c", "c h"))
    left, right = (
        ttorch.Tensor({"s": cls(torch.ones(1), torch.zeros(1))}) for cls in (first, second)
    )
    with pytest.raises(KeyError, match="s should be"):
        wrap(lambda a, b: a - b)(left, right)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "numpy"])
@pytest.mark.parametrize("tie", [lambda x: x, torch.detach])
def test_tied_leaves_with_different_operands(backend, tie):
    def add(tree, other):
        tree += other

    x = torch.zeros(2)
    trees = [
        ttorch.Tensor(d) for d in ({"a": x, "b": tie(x)}, *({"a": 1.0, "b": b} for b in (1.0, 2.0)))
    ]
    torch.compiler.reset()
    if backend == "numpy":
        trees = [tree.numpy() for tree in trees]
    else:
        add = torch.compile(add, backend=backend, fullgraph=True)
    add(trees[0], trees[1])
    with pytest.raises(RuntimeError, match="a and b are the same tensor"):
        add(trees[0], trees[2])
    assert x.tolist() == [1, 1]


def test_numpy_trees_write_by_numpys_rules():
    tree, expected = tnp.ndarray({"a": np.zeros((2, 2, 2))}), np.zeros((2, 2, 2))
    value = np.arange(4.0).reshape(2, 2)
    tree[0, :, [0, 1]] = {"a": value}
    expected[0, :, [0, 1]] = value
    assert tree.a.tolist() == expected.tolist()


@pytest.mark.parametrize("is_numpy", [False, True])
@pytest.mark.parametrize(
    "index",
    [
        (slice(None), [1, 0], 0),
        (slice(None), 0, [1, 0]),
        (0, slice(None), [1, 0]),
        ([2, 0], slice(None), [1, 0]),
        (slice(None), [1, 0], slice(None), [0, 1]),
        (None, [2, 0], ..., None, 1),
        np.arange(9).reshape(3, 3) % 2 == 0,
        np.arange(27).reshape(3, 3, 3) % 4 == 0,
    ],
    ids=str,
)
@pytest.mark.parametrize("rank", [1, 2])
def test_any_index_keeps_a_column_with_its_rows(is_numpy, index, rank):
    numbers = np.arange(3**rank).reshape([3] * rank)
    x = np.broadcast_to(numbers.reshape([3] * rank + [1] * (4 - rank)), [3] * 4).copy()
    tree = (tnp.ndarray if is_numpy else ttorch.Tensor)({"x": x, "n": numbers.astype(object)})
    result = tree[index]
    names = np.array(result.n.tolist() if isinstance(result.n, ttorch.Column) else result.n)
    assert result.x.shape[: names.ndim] == names.shape
    assert (np.asarray(result.x).T == names.T).all()


class Box:
    def __init__(self, content, label="a"):
        self.content, self.label = content, label


def test_a_class_registered_with_torch_is_a_node(all_paths):
    cls = type("TorchBox", (Box,), {})
    tree = ttorch.Tensor({"box": cls(torch.ones(2))})
    _pytree.register_pytree_node(cls, lambda b: ([b.content], b.label), lambda c, s: cls(*c, s))
    assert (tree * 2).box.content.tolist() == [2, 2] and tree.paths() == [("box", 0)]
    with pytest.raises(KeyError, match="box"):
        tree + ttorch.Tensor({"box": cls(torch.ones(2), "b")})


def test_a_class_registered_with_us_works_under_vmap():
    cls = type("OurBox", (Box,), {})
    ttorch.pytree.register_pytree_node(
        cls, lambda b: ([b.content], b.label), lambda c, s: cls(*c, s)
    )
    tree = ttorch.Tensor({"box": cls(torch.ones(2, 3))})
    assert torch.vmap(lambda row: row.box.content.sum())(tree).tolist() == [3, 3]


def test_a_jagged_leaf_beside_a_column(all_paths):
    items = [torch.full((n + 1, 2), n) for n in range(4)]
    tree = labelled()
    tree.jagged = torch.nested.nested_tensor(items, layout=torch.jagged)
    second = tree.chunk(2)[1]
    assert second.meta.name == ["row2", "row3"]
    assert_same(second.jagged.unbind(), items[2:])


@pytest.mark.skipif(sys.platform != "linux", reason="counts kilobytes")
def test_a_column_costs_its_own_size_only():
    grown = run_python(
        """
        import resource, torch, treetensor_cy as ttorch

        def peak_after(tree):
            rows = tree.batch_size
            tree.view(2, rows // 2, -1), tree.transpose(0, 3), tree[..., 0], tree.flip(0, 3)
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        image = torch.ones(3, 224, 224, dtype=torch.uint8)
        trees = [{"x": image.repeat(n, 1, 1, 1), "n": ["a"] * n} for n in (2, 360)]
        before = peak_after(ttorch.Tensor(trees[0]))
        print(peak_after(ttorch.Tensor(trees[1])) - before)
        """
    )
    assert int(grown) < 90_000  # the flipped images are 54 MB


@pytest.mark.parametrize(
    "work", [ttorch.clone, lambda t: t.flip(0), lambda t: t.sum(1), lambda t: t.max(1)]
)
def test_the_work_for_columns_is_linear(work, both_paths):
    def calls(count):
        tree = ttorch.Tensor(
            {str(i): {"x": torch.ones(2, 2), "n": ["a", "b"]} for i in range(count)}
        )
        events = []
        gc.collect()  # or the finalizers of earlier garbage may be counted
        sys.setprofile(lambda *event: events.append(None))
        try:
            work(tree)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)
    assert calls(400) < 5 * calls(100)


def test_a_masked_copyto_does_not_write_strings():
    a, b = labelled(3).numpy(), labelled(3)[[2, 1, 0]].numpy()
    for mask in (False, ttorch.leading(np.array([True, False, False]))):
        with pytest.raises(RuntimeError, match="copyto cannot keep the Column at meta.name"):
            np.copyto(a, b, where=mask)
    assert a.id.tolist() == [0, 1, 2] and a.meta.name == ["row0", "row1", "row2"]
    np.copyto(a, 7, where=ttorch.leading(np.array([True, False, False])))
    assert a.id.tolist() == [7, 1, 2]


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: ttorch.Tensor(t, dtype=torch.float64),
        lambda t: ttorch.as_tensor(t, dtype=torch.float64),
        lambda t: tnp.asarray(t.numpy(), dtype=np.float64),
        lambda t: t.numpy().tensor(torch.float64),
    ],
)
def test_a_converted_copy_has_its_own_column(convert):
    tree = labelled()
    with unchanged(tree):
        converted = convert(tree)
        converted[0] = converted[3]
    assert converted.meta.name[0] == "row3"


def test_deepcopy_keeps_a_view_of_a_column_a_view():
    tree = labelled()
    with unchanged(tree):
        buffer, window = copy.deepcopy([tree, tree[1:]])
        window[0] = tree[3]
    assert buffer.id[1] == 3 and buffer.meta.name[1] == "row3"


def test_columns_of_two_ranks_stack_to_the_higher():
    fine = ttorch.stack([labelled(3)] * 2)
    coarse = fine.clone()
    coarse.meta.name = ["e0", "e1"]
    assert ttorch.stack([coarse, fine]).meta.name[:, 1, 2] == ["e1", "row2"]


def test_where_chooses_between_single_rows():
    tree = labelled()
    assert_same(torch.where(torch.tensor(False), tree[0], tree[2]), tree[2])


def test_new_dimensions_before_or_across_the_rows_are_refused():
    arrays = labelled(3).numpy()
    with pytest.raises(RuntimeError, match="linspace cannot keep the Column at meta.name"):
        np.linspace(arrays, arrays * 2, 3)
    with pytest.raises(RuntimeError, match="reshape cannot keep the Column at meta.name"):
        labelled(3).reshape(-1, 3)


@pytest.mark.parametrize("index", [0, [0], slice(1), torch.tensor([True, False])])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.int64(300), torch.uint8),
        (-1, torch.uint8),
        (2, torch.bool),
        (2**63, torch.int64),
        ([200, 1], torch.int8),
        (np.array([1, 2**63], np.uint64), torch.int64),
        (torch.tensor([-1, 0]), torch.uint64),
        (torch.tensor([0, 2**40]), torch.int32),
    ],
)
def test_a_write_never_changes_an_integer(value, dtype, index):
    tree = ttorch.Tensor({"first": torch.zeros(2), "count": torch.zeros(2, 2, dtype=dtype)})
    for buffer in (tree, tree.numpy()):
        with unchanged(tree), pytest.raises(RuntimeError, match="overflow.*at count"):
            buffer[index] = {"first": 1.0, "count": value}
    tree[index] = {"first": 1.0, "count": np.array([1, 0], np.uint64)}
    assert tree.count[0].tolist() == [1, 0]


def test_a_fill_must_fit_its_integer_leaf():
    with pytest.raises(RuntimeError, match="overflow.*at pixel"):
        ttorch.stack_union([{"pixel": np.uint8(3)}, {}], fill=-1)


@pytest.mark.parametrize(
    "take",
    [
        lambda t: t[0],
        lambda t: t.select(0, 0),
        lambda t: t.unbind()[0],
        lambda t: t[0].detach().to("cpu"),
    ],
)
def test_a_row_shows_later_writes_in_its_strings_too(take, both_paths):
    names = ttorch.Column(["a", "b"])
    tree = ttorch.Tensor({"x": [0, 1], "in": {"n": names, "pair": (torch.arange(2), names.copy())}})
    row, renamed, copied = take(tree), take(tree), take(tree).clone()
    renamed["in"].n = "mine"
    tree[0] = {"x": 7, "in": {"n": "z", "pair": (7, "z")}}
    assert (row.x, row["in"].n, row["in"].pair) == (7, "z", (7, "z"))
    assert (copied.x, copied["in"].n, renamed["in"].n) == (0, "a", "mine")
    tree["in"].n[:1] = ["y"]
    assert row["in"].n == "y"


def test_a_swap_of_views_does_what_it_does_to_a_tensor(both_paths):
    tree, plain = labelled(), torch.arange(4)
    tree[0], tree[1] = tree[1], tree[0]
    plain[0], plain[1] = plain[1], plain[0]
    assert tree.id.equal(plain) and tree.meta.name == [f"row{i}" for i in plain.tolist()]


@pytest.mark.parametrize(
    "alias",
    [
        lambda t: t.detach(),
        lambda t: t.float().to("cpu"),
        lambda t: t.numpy(),
        lambda t: t.numpy().tensor(),
        lambda t: t[:1],
        lambda t: t.split(1)[0],
    ],
)
def test_a_constant_cannot_change_in_only_one_of_two_aliases(alias, both_paths):
    tree = ttorch.Tensor({"x": torch.zeros(2), "y": [0, 1], "in": {"mode": "train"}})
    other, row = alias(tree), {"x": 5.0, "y": 5, "in": {"mode": "test"}}
    for target in (other, tree):
        with unchanged(tree), pytest.raises((RuntimeError, ValueError), match=r"in\.mode"):
            target[0] = row
    del other
    unaffected = tree[1]
    edited = tree[0]
    edited["in"].mode = "test"
    tree[0] = edited
    assert tree["in"].mode == ["test", "train"] and unaffected["in"].mode == "train"


@pytest.mark.parametrize("family", [ttorch.Tensor, tnp.ndarray])
@pytest.mark.parametrize(
    "view", [lambda t: t[1], lambda t: t[1:2], lambda t: t[1:2][0]], ids=["row", "slice", "both"]
)
def test_a_view_from_before_a_constant_became_a_column_cannot_go_stale(family, view, both_paths):
    tree = family({"x": np.zeros((4, 1)), "d": "k"})
    old = view(tree)
    tree[2] = {"x": 2.0, "d": "b"}
    old = old[...]  # the pin passes to views of the view
    for target, index in [(tree, 1), (tree, [1, 3]), (tree[1:], 0), (tree, slice(None))]:
        with pytest.raises(RuntimeError, match=r"a view still shows these rows.*at d"):
            target[index] = {"x": 9.0, "d": "a"}
    with pytest.raises(RuntimeError, match="a view still shows these rows"):
        tree.d[1] = "a"
    assert tree.x.ravel().tolist() == [0, 0, 2, 0] and tree.d == ["k", "k", "b", "k"]
    tree[0] = tree[3] = {"x": 7.0, "d": "c"}
    tree[1] = {"x": 1.0, "d": "k"}
    assert (old.x.item(), old.d) == (1, "k")
    del old
    tree[1] = {"x": 9.0, "d": "a"}
    assert tree.x.ravel().tolist() == [7, 9, 2, 7] and tree.d == ["c", "a", "b", "c"]


@pytest.mark.parametrize("view", [lambda t: t[0], lambda t: t[:1], lambda t: t.reshape(2, -1)])
def test_a_constant_cannot_change_beside_a_view_of_a_numpy_tree(view, both_paths):
    tree = tnp.ndarray({"x": np.zeros((2, 3)), "d": "k"})
    shown = view(tree)
    with pytest.raises(RuntimeError, match="another tree shows these rows"):
        tree[0] = {"x": 1.0, "d": "a"}
    assert not shown.x.any()


def test_a_row_that_pins_its_cell_can_itself_be_written_back(both_paths):
    tree = ttorch.Tensor({"x": torch.zeros(2), "d": "k"})
    row = tree[0]
    for name in "ab":
        row.d = name
        tree[0] = row
        assert tree.d == [name, "k"]


@pytest.mark.parametrize("cell", [{"a": np.array([1, 2])}, {1: [np.array([1, 2])]}])
def test_a_dict_of_arrays_stays_the_cell_of_its_row(cell, all_paths):
    row = ttorch.Tensor({"x": [1.0, 2.0], "c": ttorch.Column([cell, None])})[0]
    assert row.clone().c is (row * 2).c is ttorch.Tensor(row).c is cell
    assert [x is cell for x in ttorch.stack([row, row]).c] == [True, True]
    batch = row.new_batch(2)
    batch[1] = row
    assert batch[[1, 0]].c[0] is cell and batch.c[0] is None


def written_to_a_new_batch(rows):
    batch = rows[0].new_batch(len(rows))
    for i, row in enumerate(rows):
        batch[i] = row
    return batch


JOINS_OF_ROWS = {
    "stack": ttorch.stack,
    "ragged": lambda rows: ttorch.stack(rows, ragged=True),
    "collate": ttorch.collate,
    "union": lambda rows: ttorch.stack_union(rows)[0],
    "writes": written_to_a_new_batch,
    "in dicts": lambda rows: ttorch.stack([{"row": row, "n": 1.0} for row in rows]).row,
    "in tuples": lambda rows: ttorch.collate([(row, 1) for row in rows])[0],
    "in optional keys": lambda rows: ttorch.stack_union([{"row": row} for row in rows])[0].row,
    "wrapped": lambda rows: ttorch.stack([ttorch.Tensor({"row": row}) for row in rows]).row,
    "in parts": lambda rows: ttorch.stack([ttorch.Tensor({"p": (row,)}) for row in rows]).p[0],
}
NUMERIC_CELLS = [
    [1.7e9 + 1, 1.7e9 + 2],
    [1, None],
    [True, False],
    [np.float32(1), np.float32(2)],
    [np.ones(2), np.zeros(2)],
    [[1, 2], [3]],
    [(1, 2), (3, 4)],
    [{"a": 1}, {"b": 2.5}],
]


@pytest.mark.parametrize("join", JOINS_OF_ROWS)
@pytest.mark.parametrize("cells", NUMERIC_CELLS)
def test_joining_rows_gives_their_column_back(cells, join, both_paths):
    tree = ttorch.Tensor({"x": [1.0, 2.0], "info": {"c": ttorch.Column(cells)}})
    joined = JOINS_OF_ROWS[join](tree.unbind())[[1, 0]]
    assert type(joined.info.c) is ttorch.Column and joined.x.tolist() == [2, 1]
    assert joined.info.c[0] is cells[1] and joined.info.c[1] is cells[0]


LIST_CELLS = [
    [["a", "b"], ["c", "d"]],
    [("a", "b"), ("c", "d")],
    [["a", "b"], None],
    [["a"], ["c"]],
]


@pytest.mark.parametrize("cells", [*LIST_CELLS, [None, {"a": 1}], ["k", {"a": np.ones(2)}]])
def test_a_cell_is_not_mistaken_for_rows_or_a_node(cells, both_paths):
    tree = ttorch.Tensor({"x": torch.zeros(2, 2), "c": ttorch.Column(cells)})
    rows = tree.unbind()
    joined = [join(rows) for join in JOINS_OF_ROWS.values()]
    for batch in (*joined, ttorch.cat([row[None] for row in rows])):
        assert batch.c.shape == (2,) and batch.c[0] is cells[0] and batch.c[1] is cells[1]


@pytest.mark.parametrize("index", [[0, 1], slice(None), torch.tensor([True, True])])
@pytest.mark.parametrize("cell", [[1, 2], ("a", "b"), np.array([1, 2]), ["a"]])
def test_a_row_that_is_written_to_many_gives_each_its_whole_cell(cell, index, both_paths):
    tree = ttorch.Tensor({"x": [0, 0], "c": ["p", "q"]})
    tree[index] = ttorch.Tensor({"x": [7], "c": ttorch.Column([cell])})[0]
    assert tree.x.tolist() == [7, 7] and tree.c[0] is tree.c[1] is cell


@pytest.mark.parametrize("cell", [1.7e9 + 1, [1, 2], ("a", "b"), {"a": 1}])
def test_a_row_keeps_its_cell_through_numpy(cell):
    row = ttorch.Tensor({"x": [1.0], "c": ttorch.Column([cell])})[0].numpy().tensor(torch.float64)
    assert row.c is cell and row.x.dtype == torch.float64


def test_a_duration_is_not_saved_without_its_unit(tmp_path):
    tree = ttorch.Tensor({"c": ttorch.Column([np.timedelta64(5, "Y")])})
    with pytest.raises(TypeError, match="timedelta64"):
        ttorch.save_file(tree, tmp_path / "tree")


def test_cells_of_different_lengths_are_ragged_only_if_named(both_paths):
    rows = ttorch.Tensor({"x": [1, 2], "c": ttorch.Column([np.ones(2), np.ones(3)])}).unbind()
    assert [len(cell) for cell in ttorch.stack(rows).c] == [2, 3]
    assert type(ttorch.stack(rows, ragged=True).c) is ttorch.Column
    assert ttorch.stack(rows, ragged="c").c.lengths.tolist() == [2, 3]


def test_saving_a_row_with_an_array_cell_names_the_cause(tmp_path):
    row = ttorch.Tensor({"x": [1], "c": ttorch.Column([np.ones(2)])})[0]
    with pytest.raises(TypeError, match=r"ndarray; use torch.save \(at c\)"):
        ttorch.save_file(row, tmp_path / "row")


def test_a_row_that_lacks_a_numeric_cell_is_marked_absent(both_paths):
    row = ttorch.Tensor({"x": [1.0], "c": ttorch.Column([1.7e9 + 1])})[0]
    batch, present = ttorch.stack_union([{"x": 2.0}, row])
    assert batch.c == [None, 1.7e9 + 1] and present.c.tolist() == [False, True]


def test_a_tree_of_plain_numbers_stacks_as_data(both_paths):
    numbers = ttorch.Tensor({"loss": 1.5}).item()
    assert_same(ttorch.stack([numbers, numbers]), {"loss": torch.tensor([1.5, 1.5])})


@pytest.mark.parametrize("cell", [3, (1, "a"), [{"role": "user"}]])
def test_numpy_of_a_row_leaves_its_cells_alone(cell):
    tree = ttorch.Tensor({"x": [1.0], "c": ttorch.Column([cell])})
    assert tree[0].numpy().c is cell


@pytest.mark.parametrize("labels", ["k", ["p", "q"]])
def test_the_strings_of_steps_are_not_packed_into_their_rows_cell(labels, both_paths):
    tree = ttorch.Tensor({"x": torch.zeros(2, 3), "d": labels})
    with pytest.raises(ValueError, match="labels the whole row"):
        tree[0] = ttorch.stack([{"x": 1.0, "d": name} for name in "abc"])
    assert not tree.x.any() and tree.d == labels
    tree[0] = {"x": torch.ones(3), "d": ["a", "b", "c"]}
    assert tree[0].d == ["a", "b", "c"]


def test_copy_writes_the_column_and_reaches_its_rows(both_paths):
    tree, source = labelled(), labelled()[[3, 2, 1, 0]]
    row, part = tree[0], tree[2:]
    tree.copy_(source)
    assert_same(tree, source)
    assert row.meta.name == "row3" and part.meta.name == ["row1", "row0"]
    part.copy_(labelled()[2:])
    assert tree.meta.name == ["row3", "row2", "row2", "row3"] and tree.id.tolist() == [3, 2, 2, 3]
    assert source.meta.name == ["row3", "row2", "row1", "row0"]


def test_a_row_is_read_before_it_is_written(both_paths):
    tree = ttorch.Tensor({"a": torch.zeros(2, 2), "in": {"b": torch.ones(2, 2)}})
    tree[0] = {"in": {"b": tree.a[0]}, "a": tree["in"].b[0]}
    assert tree.a[0].tolist() == [1, 1] and tree["in"].b[0].tolist() == [0, 0]
    for row in [{"a": 5.0, "in": {"c": 5.0}}, {"a": 5.0, "in": {"b": 5.0, "c": 5.0}}]:
        with unchanged(tree), pytest.raises(KeyError, match=r"in\.c"):
            tree[1] = row


@pytest.mark.parametrize(
    "work", [lambda t: t[1], lambda t: t[[2, 0]], lambda t: t.sum(1), lambda t: torch.cat([t, t])]
)
@pytest.mark.parametrize("last", [3, 4])
def test_many_columns_follow_as_on_the_general_path(work, last):
    parts = [labelled(3).pick("x", "meta") for _ in range(12)] + [labelled(last).pick("x", "meta")]
    tree = ttorch.Tensor({str(number): part for number, part in enumerate(parts)})

    def outcome():
        try:
            return work(tree)
        except RuntimeError as error:
            return str(error)

    with ttorch.general_path():
        expected = outcome()
    assert_same(outcome(), expected)


@needs_fast_paths
@pytest.mark.parametrize("work", [lambda t: t.max(1).values, lambda t: t.softmax(dim=-1)])
def test_a_column_follows_a_call_along_the_features_without_python(work):
    tree = labelled().pick("x", "meta")
    with mock.patch.object(RowChange, "__init__", side_effect=AssertionError):
        result = work(tree)
    result[0] = result[1].clone()
    assert result.meta.name[:2] == ["row1", "row1"] and tree.meta.name[0] == "row0"


def test_a_mask_that_is_itself_written_is_read_first(both_paths):
    tree = ttorch.Tensor({"done": [True, False, True], "x": [1.0, 2.0, 3.0]})
    tree[tree.done] = {"done": False, "x": 0.0}
    assert tree.x.tolist() == [0, 2, 0] and not tree.done.any()


def test_a_list_of_arrays_from_a_column_moves_with_its_row(both_paths):
    cells = [[np.ones(2)], [np.zeros(2)]]
    rows = ttorch.Tensor({"x": [1, 2], "c": ttorch.Column(cells)}).unbind()
    for batch in (ttorch.stack(rows), written_to_a_new_batch(rows)):
        assert batch[[1, 0]][0].c[0] is cells[1][0]


def updated_by(row):
    tree = ttorch.Tensor({"info": {}})
    tree.update(row)
    return tree


def assigned_in_a_dict(row):
    tree = ttorch.Tensor({})
    tree.inner = {"row": row}
    return tree.inner.row


def written_in_a_dict(row):
    batch = ttorch.Tensor({"row": row}).new_batch(2)
    batch[:] = {"row": row}
    return batch[1].row


class Labelled(ttorch.Schema):
    c: ttorch.Column


class Untyped(ttorch.Schema):
    c: object
    name: ttorch.Column = "n"


COPIES_OF_A_ROW = {
    "Tensor": ttorch.Tensor,
    "with a dtype": lambda row: ttorch.Tensor(row, dtype=torch.float16),
    "tensor": ttorch.tensor,
    "as_tensor": ttorch.as_tensor,
    "update": updated_by,
    "assignment": assigned_in_a_dict,
    "write": written_in_a_dict,
    "keys": lambda row: row.flatten_keys().unflatten_keys(),
    "arithmetic": lambda row: ttorch.add({"row": row}, ttorch.Tensor({"row": row})).row,
    "Column field": lambda row: ttorch.Tensor({"info": Labelled.from_dict(row.info)}),
    "other field": lambda row: ttorch.stack([{"info": Untyped.from_dict(row.info)}])[0],
}


@pytest.mark.parametrize("way", COPIES_OF_A_ROW)
@pytest.mark.parametrize("cells", [*NUMERIC_CELLS, *LIST_CELLS])
def test_a_rows_cell_is_never_converted(cells, way, all_paths):
    row = ttorch.Tensor({"x": [1.0, 2.0], "info": {"c": ttorch.Column(cells)}})[0]
    assert COPIES_OF_A_ROW[way](row).info.c is cells[0]


def test_a_rows_cell_is_converted_from_a_plain_dict_or_for_a_declared_tensor():
    class Numeric(ttorch.Schema):
        c: torch.Tensor

    row = ttorch.Tensor({"c": ttorch.Column([[1, 2]])})[0]
    for tree in (ttorch.Tensor(row.to_dict()), Numeric.from_dict(row)):
        assert_same(tree.c, torch.tensor([1, 2]))
    assert_same(ttorch.collate([row], schema=Numeric).c, torch.tensor([[1, 2]]))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: {"a": (x, 1)}])
def test_cells_with_arrays_compare_by_value(wrap):
    def batch(last):
        cells = [wrap(np.array([1, 2])), wrap(np.array([3, last]))]
        return ttorch.Tensor({"x": [1, 2], "c": ttorch.Column(cells)})

    assert ttorch.equal(batch(4), batch(4)) and ttorch.equal(batch(4)[1], batch(4)[1])
    assert not ttorch.equal(batch(4), batch(5)) and not ttorch.equal(batch(4)[1], batch(5)[1])


def test_a_saved_rows_list_stays_its_cell(tmp_path):
    row = Labelled(c=[["a", "b"], ["c"]])[0]
    ttorch.save_file(row, tmp_path / "row")
    loaded = ttorch.load_file(tmp_path / "row", schema=Labelled).c
    assert type(loaded) is list and loaded == ["a", "b"]


@pytest.mark.parametrize("cls", [ttorch.Tensor, Labelled.from_dict])
@pytest.mark.parametrize("cell", [1.7e9 + 1, 3, [1, 2], ["a", "b"], {"a": 1.5}])
def test_a_cell_that_is_replaced_by_its_like_stays_one(cell, cls):
    batch = ttorch.Tensor({"x": [1.0], "info": cls({"c": ttorch.Column([cell])})})
    (row,) = torch.utils.data.DataLoader(ttorch.Dataset(batch), batch_size=None)
    assert type(row.info.c) is type(cell) and row.info.c == cell
    row.info.c = row["info", "c"] = cell
    assert row.info.c is cell


def test_from_numpy_converts_the_arrays_that_tree_map_left():
    tree = ttorch.Tensor({"x": [1, 2], "in": {"y": 0.5}})
    assert_same(ttorch.from_numpy(ttorch.pytree.tree_map(torch.Tensor.numpy, tree)), tree)


@pytest.mark.parametrize("cells", [[1.7e9 + 1, 1.5], [["a", "b"], ["z"]], [[1, 2], [3]]])
def test_a_plain_sample_beside_a_rows_cell_is_a_cell_too(cells, both_paths):
    row = ttorch.Tensor({"x": torch.zeros(2, 2), "c": ttorch.Column(cells)})[1]
    batch = ttorch.stack([{"x": [0.0, 0.0], "c": cells[0]}, row])
    assert batch.c[0] is cells[0] and batch.c[1] is cells[1]


@pytest.mark.parametrize("cell", [np.float64, lambda x: np.full(2, x), float])
def test_cat_of_rows_with_numeric_cells(cell, both_paths):
    cells = [cell(1.5), cell(2.5)]
    rows = ttorch.Tensor({"x": [1, 2], "c": ttorch.Column(cells)}).unbind()
    batch = ttorch.cat([row[None] for row in rows])
    assert batch[0].c is cells[0] and batch[1].c is cells[1]
    assert [x is cells[0] for x in ttorch.cat([rows[0][None]] * 3).c] == [True] * 3


@pytest.mark.parametrize("sizes", [(2, 2), (1, 2), (1, 0)])
@pytest.mark.parametrize("first", [torch.float32, torch.float16])
def test_a_fill_that_overflows_a_half_writes_nothing(first, sizes, both_paths):
    tree = ttorch.Tensor(
        {"a": torch.zeros(sizes[0], dtype=first), "b": torch.zeros(sizes[1]).half()}
    )
    with unchanged(tree), pytest.raises(RuntimeError, match="overflow"):
        tree.fill_(-1e9)
