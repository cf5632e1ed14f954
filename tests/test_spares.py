"""A dead tree's tensors become later results, and nobody can tell."""

import gc
import random
import threading
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import treetensor_cy as ttorch
from treetensor_cy._kernels.spares import drop_spares, spare_bytes

from .helpers import needs_fast_paths

pytestmark = needs_fast_paths


@pytest.fixture
def ones():
    """Its results are in demand, and there is no spare yet."""
    tree = ttorch.Tensor({"x": torch.ones(4, 3)})
    for _ in range(3):
        tree * 1
    drop_spares()
    return tree


def test_a_dead_trees_tensor_is_the_next_result(ones):
    assert (ones * 2).x.eq(2).all()  # the leaf outlives its tree
    assert spare_bytes() == 0
    result = ones * 2
    address = result.x.data_ptr()
    del result
    assert spare_bytes() > 0
    assert not any(
        type(x) is torch.Tensor and x.shape == (4, 3) and x.is_cpu and x.data_ptr() == address
        for x in gc.get_objects()
    )
    result = ones * 3
    assert result.x.data_ptr() == address and spare_bytes() == 0
    assert result.x.eq(3).all() and result.x._version == 0 and gc.is_tracked(result.x)
    assert result.x.resize_(100).shape == (100,)


def saved_for_backward(leaf):
    weight = torch.ones(4, 3, requires_grad=True)
    product = (weight * leaf).sum()
    return lambda: torch.autograd.grad(product, weight)[0]


def held_as(share, read=lambda shared: shared):
    def hold(leaf):
        shared = share(leaf)
        return lambda: read(shared)

    return hold


HOLDERS = {
    "itself": held_as(lambda x: x),
    "view": held_as(lambda x: x[1:]),
    "detach": held_as(torch.Tensor.detach),
    "data": held_as(lambda x: x.data),
    "numpy": held_as(torch.Tensor.numpy, torch.from_numpy),
    "capsule": held_as(torch.to_dlpack, torch.from_dlpack),
    "storage": held_as(torch.Tensor.untyped_storage, lambda s: torch.empty(0).set_(s)),
    "set_": held_as(lambda x: torch.empty(0).set_(x)),
    "lazy clone": held_as(torch._lazy_clone),
    "parameter": held_as(torch.nn.Parameter),
    "backward": saved_for_backward,
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_memory_that_is_still_held_keeps_its_values(ones, hold):
    result = ones * 2
    read = hold(result.x)
    del result
    assert spare_bytes() == 0
    later = [ones * 7 for _ in range(3)]
    assert read().eq(2).all() and later[0].x.eq(7).all()


CHANGES = {
    "written": lambda x: x.add_(1),
    "reshaped": lambda x: x.t_(),
    "grown": lambda x: x.resize_(1000),
    "storage freed": lambda x: x.untyped_storage().resize_(0),
    "made unresizable": torch.Tensor.numpy,
    "shared": torch.Tensor.share_memory_,
    "requires grad": torch.Tensor.requires_grad_,
    "has a gradient": lambda x: setattr(x, "grad", torch.ones(4, 3)),
    "other data": lambda x: setattr(x, "data", torch.ones(4, 3)),
    "attribute": lambda x: setattr(x, "note", "mine"),
    "class": lambda x: setattr(x, "__class__", torch.nn.Parameter),
    "swapped": lambda x: torch.utils.swap_tensors(x, torch.ones(4, 3)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_tensor_is_freed(ones, change):
    result = ones * 2
    change(result.x)
    del result
    assert spare_bytes() == 0


def test_weak_references_die(ones):
    first, second = ones * 2, ones * 2
    to_tensor, to_storage = weakref.ref(first.x), StorageWeakRef(second.x.untyped_storage())
    del first, second
    assert to_tensor() is None and to_storage.expired()


def test_a_tree_that_its_cycle_brings_back_keeps_its_leaves(ones):
    rescued = []

    class Rescuer:
        def __del__(self):
            rescued.append(self.tree)

    tree, rescuer = ones * 2, Rescuer()
    rescuer.tree, rescuer.cycle = tree, rescuer
    del tree, rescuer
    gc.collect()
    later = ones * 7
    assert rescued[0].x.eq(2).all() and later.x.eq(7).all()


def test_a_tree_that_dies_while_an_exception_travels_leaves_it_alone(ones):
    with pytest.raises(ZeroDivisionError):
        print(ones * 2, 1 / 0)
    assert spare_bytes() > 0


def test_a_subclass_keeps_its_own_finalizer(ones):
    seen = []

    class Watched(ttorch.Tensor):
        def __del__(self):
            seen.append(self.x.sum().item())

    Watched({"x": torch.ones(2)}) * 2
    assert sorted(seen) == [2, 4]


def test_inference_tensors_and_others_do_not_mix(ones):
    ones * 2
    with torch.inference_mode():
        for _ in range(3):
            result = ones * 2
            assert result.x.is_inference()
    del result
    assert not any((ones * 2).x.is_inference() for _ in range(3))


def test_at_most_a_megabyte_is_kept():
    for length in (1, 4000, 16_000, 20_000):
        tree = ttorch.Tensor({"x": torch.ones(length)})
        results = [tree * 2 for _ in range(3000 if length == 1 else 100)]
        del results
        assert spare_bytes() <= 1 << 20
        assert spare_bytes() > 0 or length == 20_000


def test_threads_that_drop_and_keep_at_random_see_their_own_values():
    wrong = []

    def work(seed):
        choices, kept = random.Random(seed), []
        for step in range(4000):
            dtype = choices.choice([torch.int32, torch.float32])
            shape = choices.choice([(2, 3), (3, 2), (6,), (), (choices.randrange(1, 400),)])
            result = ttorch.Tensor({"a": {"x": torch.ones(shape, dtype=dtype)}}) * step
            if (result.a.x.shape, result.a.x.dtype) != (shape, dtype):
                wrong.append(result)
            if choices.random() < 0.2:
                kept.append((step, choices.choice([result.a.x, result.a.x[None], result.a])))
        wrong.extend(held for step, held in kept if not (held == step).all())

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
