"""Everything that is patched in torch, where it has no hook for a container like ours.

A patch changes nothing for a call without a tree. A name that torch has dropped is skipped.
"""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from .._leaves.column import Column
from .._leaves.ragged.tensor import NestedTensor
from .._table.operators import all_operators
from .._tree.batches import same_shapes
from .._tree.tensor import Tensor
from .._walk import containers, paths, walk
from .._walk.tags import Rules

Function = Callable[..., Any]
_BATCHES = (Tensor, NestedTensor)


def _classify(cls: type) -> int | containers.Container:
    """The containers that torch's walkers enter. A tree is a leaf."""
    if cls in (dict, list, tuple) or containers.is_namedtuple(cls):
        return containers.classify_plain(cls)
    if issubclass(cls, (dict, list, tuple)) and cls is not torch.Size:
        return containers.MAPPING if issubclass(cls, dict) else containers.SEQUENCE
    return containers.CONSTANT


_RULES = Rules(_classify)


def _holds_batch(leaves: list[Any]) -> bool:
    return any(isinstance(leaf, _BATCHES) for leaf in leaves)


def _to(batch: Any, device: Any) -> Any:
    return type(batch).to(batch, device)  # a key may hide the method


def _move(original: Function, inputs: Any, target_device: Any, *args: Any, **kwargs: Any) -> Any:
    """How DDP and FSDP bring their inputs to the model's device."""
    leaves, structure = walk.flatten(inputs, _RULES)
    if _holds_batch(leaves):
        moved = [_to(x, target_device) if isinstance(x, _BATCHES) else x for x in leaves]
        inputs = structure.build(moved)
    return original(inputs, target_device, *args, **kwargs)


def _scatter_leaf(original: Function, leaf: Any, devices: Sequence[Any], dim: int) -> Sequence[Any]:
    if isinstance(leaf, Tensor):
        leaves, structure = walk.flatten(leaf)
        pieces = [_scatter_leaf(original, inner, devices, dim) for inner in leaves]
        rows = zip(*pieces) if pieces else [() for _ in devices]
        return [structure.build(list(row), Tensor) for row in rows]
    if isinstance(leaf, NestedTensor):
        return [part.to(device) for part, device in zip(leaf.chunk(len(devices), dim), devices)]
    if isinstance(leaf, containers.PerBatch):
        return [leaf.to(device) for device in devices]
    if isinstance(leaf, Column) and 0 <= dim < leaf.ndim:
        numbers = torch.arange(leaf.shape[dim], device="cpu").chunk(len(devices))
        return [leaf[(*[slice(None)] * dim, part)] for part in numbers]
    return original(leaf, devices, dim)


def _scatter(original: Function, inputs: Any, target_gpus: Sequence[Any], dim: int = 0) -> Any:
    """How DataParallel cuts its inputs."""
    leaves, structure = walk.flatten(inputs, _RULES)
    if not _holds_batch(leaves):
        return original(inputs, target_gpus, dim)
    pieces = [_scatter_leaf(original, leaf, target_gpus, dim) for leaf in leaves]
    return [structure.build(list(row)) for row in zip(*pieces)]


def _gather_leaf(original: Function, parts: Sequence[Any], device: Any, dim: int) -> Any:
    if isinstance(parts[0], NestedTensor):
        return torch.cat([part.to(device) for part in parts], dim)
    if not isinstance(parts[0], Tensor):
        return original(parts, device, dim)
    # Scalars, such as each replica's loss, become a vector, as in torch.
    moved = [Tensor.map(Tensor.to(part, device), _at_least_1d) for part in parts]
    return torch.cat(moved, dim)  # type: ignore[arg-type]


def _at_least_1d(leaf: Any) -> Any:
    return leaf if leaf.ndim else leaf.unsqueeze(0)


def _gather(original: Function, outputs: Any, target_device: Any, dim: int = 0) -> Any:
    """How DataParallel joins its outputs."""
    flat = [walk.flatten(output, _RULES) for output in outputs]
    if not flat or not _holds_batch(flat[0][0]):
        return original(outputs, target_device, dim)
    structure = flat[0][1]
    by_path = [dict(zip(other.paths(), leaves)) for leaves, other in flat]
    parts = [[leaves[path] for leaves in by_path] for path in structure.paths()]
    return structure.build([_gather_leaf(original, part, target_device, dim) for part in parts])


def _prepare_checkpoint(original: Function, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Before a load, torch gives meta tensors memory, and drops every object it does not know."""
    if not isinstance(value, Tensor):
        return original(value, *args, **kwargs)
    leaves, structure = walk.flatten(value)
    for leaf, path in zip(leaves, structure.paths()):
        if isinstance(leaf, torch.Tensor) and leaf.is_meta:
            paths.replace(value, path, original(leaf, *args, **kwargs))
    return value


def _load_object(original: Function, root: Any, path: tuple[Any, ...], value: Any) -> None:
    """torch puts a loaded object in the old one's place. In a tree, that may be a view of more."""
    parent, depth = root, 0
    while depth < len(path) - 1 and isinstance(parent, (dict, list, Tensor)):
        is_there = path[depth] in (range(len(parent)) if isinstance(parent, list) else parent)
        parent, depth = parent[path[depth]] if is_there else None, depth + 1
    if isinstance(parent, Tensor) and depth == len(path) - 1 and path[-1] in parent:
        old, new = Tensor.pick(parent, path[-1]), Tensor({path[-1]: value})
        has_rows = isinstance(parent[path[-1]], (Column, NestedTensor, tuple))
        if has_rows and same_shapes(old, new):
            with torch.no_grad():
                Tensor.copy_(old, new)
            value = old[path[-1]]
    original(root, path, value)


_BINARY_OPERATORS = {function: dunder for dunder, function, _, is_r in all_operators() if not is_r}


def _trace_operator(original: Function, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """With a tensor on the right, Dynamo swaps the operands and goes by `__torch_function__`.

    That turns `tree @ w` into `w @ tree`, and `tree += w` into an addition that writes nothing.
    """
    left = args[0].realize() if len(args) == 2 and builtin.fn in _BINARY_OPERATORS else None
    if isinstance(getattr(left, "value", None), _BATCHES):
        return left.call_method(tx, _BINARY_OPERATORS[builtin.fn], [args[1]], {})  # type: ignore[union-attr]
    return original(builtin, tx, args, kwargs)


# Some modules import these functions by name, so each of their copies is listed.
_PATCHES: dict[str, dict[str, Function]] = {
    "torch.distributed.utils": {"_recursive_to": _move},
    "torch.nn.parallel": {"scatter": _scatter, "gather": _gather},
    "torch.nn.parallel.scatter_gather": {"scatter": _scatter, "gather": _gather},
    "torch.nn.parallel.data_parallel": {"gather": _gather},
    "torch.distributed.checkpoint.planner_helpers": {"_iterate_state_dict": _prepare_checkpoint},
    "torch.distributed.checkpoint.default_planner": {"set_element": _load_object},
    "torch._dynamo.variables.builtin": {
        "BuiltinVariable._handle_insert_op_in_graph": _trace_operator
    },
}


def _wrap(original: Function, patch: Function) -> Function:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return patch(original, *args, **kwargs)

    return patched


def _patch(module: ModuleType) -> None:
    for name, patch in _PATCHES[module.__name__].items():
        cls, _, name = name.rpartition(".")
        owner = getattr(module, cls, None) if cls else module
        if hasattr(owner, name):
            setattr(owner, name, _wrap(getattr(owner, name), patch))


class _PatchOnImport(importlib.abc.MetaPathFinder):
    """For the modules that are too slow to import in advance."""

    def __init__(self, waiting: set[str]) -> None:
        self.waiting = waiting

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.waiting:
            return None
        self.waiting.remove(name)  # so that the search below passes this finder by
        spec: Any = importlib.util.find_spec(name)
        self.waiting.add(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec


def install() -> None:
    for name in _PATCHES.keys() & sys.modules.keys():
        _patch(sys.modules[name])
    sys.meta_path.insert(0, _PatchOnImport(_PATCHES.keys() - sys.modules.keys()))
