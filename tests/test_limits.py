import copy
import gc
import os
import pickle
import sys
import threading
import weakref

import pytest
import torch

import treetensor_cy as ttorch
import treetensor_cy.numpy as tnp

from .helpers import assert_same, floats, labelled, run_python


def test_errors_keep_their_type_and_name_the_path():
    tree = ttorch.Tensor({"obs": {"ok": torch.ones(3, 3), "imu": {"acc": torch.ones(2)}}})
    with pytest.raises(RuntimeError, match=r"size of tensor.*obs\.imu\.acc"):
        tree + torch.ones(3)
    with pytest.raises(IndexError, match=r"obs\.imu\.acc"):
        tree[[2]]
    with pytest.raises(IndexError, match=r"state\[0\]"):
        ttorch.Tensor({"state": (torch.ones(1),)}).sum(3)
    with pytest.raises(ValueError, match=r"a\.b"):
        tree["a", "b"] = [[1], [2, 3]]
    packed = floats().long()
    with pytest.raises(RuntimeError, match=r"ZeroDivision.*at a"):
        packed // 0


def nested(depth, wrap=lambda inner: {"k": inner}):
    value = torch.ones(1)
    for _ in range(depth):
        value = wrap(value)
    return value


def cyclic_dict():
    data = {"x": torch.ones(1)}
    data["left"] = data["right"] = data
    return data


def cyclic_tree():
    tree = ttorch.Tensor({"x": torch.ones(1)})
    tree.again = tree
    return tree


def deep_tree():
    tree = ttorch.Tensor({"x": 1.0})
    for _ in range(100_000):
        tree, inner = ttorch.Tensor(), tree
        tree.k = inner
    return tree


ENTRY_POINTS = [
    ttorch.Tensor,
    ttorch.tensor,
    ttorch.sin,
    ttorch.sum,
    ttorch.info,
    ttorch.Size,
    ttorch.pytree.tree_flatten,
    tnp.array,
    lambda x: ttorch.stack([x, x]),
    lambda x: ttorch.collate([x]),
    lambda x: ttorch.stack_union([x]),
    lambda x: ttorch.to_device(x, "cpu"),
    lambda x: ttorch.Tensor().update(x),
    lambda x: ttorch.Tensor(dict.fromkeys(x, 1.0)) + x,
]
TREE_ONLY = [repr, copy.copy, copy.deepcopy, pickle.dumps, lambda t: t[0], lambda t: t.mul_(2)]
TREE_ONLY += [
    lambda t: t.omit(),
    lambda t: t.flatten_keys(),
    lambda t: t.summary(),
    lambda t: t.shape,
]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nested(257),
        lambda: nested(100_000),
        lambda: {"k": nested(100_000, lambda inner: [inner])},
        cyclic_dict,
        cyclic_tree,
        deep_tree,
    ],
)
def test_depth_and_cycles_are_refused(make):
    data = make()
    for entry in ENTRY_POINTS + (TREE_ONLY if isinstance(data, ttorch.Tensor) else []):
        with pytest.raises(RecursionError, match="256"):
            entry(data)


def test_the_deepest_allowed_tree_works():
    tree = ttorch.Tensor(nested(256))
    for same in (copy.deepcopy(tree), pickle.loads(pickle.dumps(tree)), tree.omit(), tree * 1):
        assert same.equal(tree) and same.shape == tree.shape
    assert repr(tree).count("\n") == 257 and len(tree.flatten_keys()) == 1


def test_a_callback_may_change_the_tree():
    tree = floats()
    expected = -tree

    def vandal(leaf):
        tree.clear()
        gc.collect()
        return -leaf

    assert_same(tree.map(vandal), expected)


def run_threads(*workers):
    failures = []

    def guarded(worker):
        try:
            worker()
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=guarded, args=(worker,)) for worker in workers]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    sys.setswitchinterval(interval)
    assert failures == []


def test_another_thread_may_change_the_tree():
    tree, done = floats(), []

    def change():
        while not done:
            tree.sub.extra = {"x": torch.ones(4, 3)}
            del tree.sub.extra

    def compute():
        try:
            for _ in range(500):
                try:
                    assert_same(ttorch.stack([tree * 2, tree])[0].a, tree.a * 2)
                except KeyError as error:
                    assert "extra" in str(error)
        finally:
            done.append(True)

    run_threads(change, compute)


def test_threads_opening_one_packed_tree_see_the_same_leaves():
    with torch.inference_mode():  # opening then runs Python code, which lets threads switch
        trees = [floats() * 2 for _ in range(300)]
    seen = [[], [], []]
    run_threads(*(lambda mine=mine: mine.extend(t.sub.c for t in trees) for mine in seen))
    assert all(a is b is c for a, b, c in zip(*seen)) and len(seen[0]) == 300


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_packed_tree_survives_fork():
    source = floats()
    packed = source * 2
    child = os.fork()
    if child == 0:
        os._exit(0 if packed.add_(1).a.tolist() == (source.a * 2 + 1).tolist() else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert_same(packed.a, source.a * 2)


def test_dropping_a_tree_frees_its_leaves_without_the_collector():
    gc.disable()
    try:
        tree = floats().double()
        old = weakref.ref(tree.sub.c)
        results = [tree.float(), tree.clone(), tree + tree, ttorch.stack([tree]), tree.sum()]
        results += [tree.pick("a").clone(), list(tree.flatten_keys()), ttorch.stack_union([tree])]
        results += [repr(tree), pickle.dumps(tree), tree.max(0), tree.shape == tree.shape]
        tree[0] = 1
        del tree
        assert old() is None
    finally:
        gc.enable()


def test_a_small_leaf_owns_only_its_own_memory():
    tree = floats()
    for result in (tree * 2, tree.clone(), tree[[0]], ttorch.stack([tree])):
        assert result.a.untyped_storage().nbytes() == result.a.nbytes


def test_cycles_are_collected():
    class Holder:
        pass

    for finish in (lambda tree: tree, lambda tree: tree * 2):
        holder = Holder()
        holder.tree = finish(ttorch.Tensor({**floats(), "holder": holder}))
        alive = weakref.ref(holder)
        del holder
        gc.collect()
        assert alive() is None


def test_reference_counts_on_success_and_on_error():
    tree, key, constant = labelled(), "".join(["fresh", "key"]), object()
    tree.update({key: floats(), "constant": constant})
    watched = [key, constant, tree.x, tree[key], tree[key].a, ttorch.Tensor, tree.meta.name]
    work = [
        lambda: (tree * 2 + tree).leaves(),
        lambda: ttorch.stack([tree, tree]).split(1),
        lambda: tree.__setitem__([0], tree[[1]]),
        lambda: tree.mul_(1).sum(),
        lambda: pickle.loads(pickle.dumps(tree)),
        lambda: ttorch.pytree.tree_map(lambda a, b: a, tree, tree),
    ]
    failing = [
        lambda: tree + tree.omit("x"),
        lambda: tree + torch.ones(7),
        lambda: tree[[9]],
        lambda: tree.__setitem__(0, 0.5),
        lambda: ttorch.Tensor({key: {1: constant}}),
    ]

    def counts():
        for call in work:
            call()
        for call in failing:
            with pytest.raises((KeyError, RuntimeError, IndexError, TypeError)):
                call()
        gc.collect()
        return [sys.getrefcount(item) for item in watched]

    assert counts() == counts() == counts()


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer holds on to freed memory")
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_a_million_operations():
    grown = run_python(
        """
        import torch, treetensor_cy as ttorch
        tree = ttorch.Tensor({k: {"x": torch.ones(4, 2)} for k in "abcde"})
        row, index = tree[0].clone(), torch.tensor([1, 0])

        def resident_pages_after(rounds):
            for _ in range(rounds):
                (tree * 2 + tree).a, tree[index], tree.clone(), ttorch.stack([row, row])
                tree[1] = row
                tree.mul_(1), ttorch.Tensor(row), tree.leaves(), ttorch.pytree.tree_flatten(row)
            return int(open("/proc/self/statm").read().split()[1])

        before = resident_pages_after(2000)
        print(resident_pages_after(100_000) - before)
        """
    )
    assert int(grown) < 256


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer holds on to freed memory")
@pytest.mark.skipif(sys.platform != "linux", reason="counts kilobytes")
def test_whole_tree_reductions_need_little_memory():
    grown = run_python(
        """
        import resource, torch, treetensor_cy as ttorch

        def trees(rows):
            for dtype in (torch.float32, torch.uint8, torch.bfloat16):
                shape = (rows, 4000 // dtype.itemsize)
                yield ttorch.Tensor({"a": torch.ones(shape, dtype=dtype), "b": [1.0, 2.0]})

        def peak_after(trees):
            for tree in trees:
                for name in "sum prod mean std var max norm all any count_nonzero".split():
                    getattr(tree, name)(reduce=True)
                tree.dist(tree, reduce=True), tree.allclose(tree), tree.equal(tree)
                if tree.a.dtype == torch.float32:
                    tree.detach().requires_grad_().std()
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        large = list(trees(30_000))
        before = peak_after(trees(200))
        print(peak_after(large) - before)
        """
    )
    assert int(grown) < 20_000
