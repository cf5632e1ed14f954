"""A model's weights as a tree, and back."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from .._leaves.convert import to_leaf
from .._ops.ties import check_ties
from .._tree.base import Tree
from .._tree.tensor import Tensor
from .._walk import errors, walk

_M = TypeVar("_M", bound=torch.nn.Module)


def from_module(module: torch.nn.Module, buffers: bool = False) -> Tensor:
    """The module's own Parameters, nested like its submodules.

    A tied Parameter appears once, as in `named_parameters()`. With `buffers`, the keys are those
    of `state_dict()`, which names it each time.

    >>> from_module(torch.nn.Sequential(torch.nn.Linear(2, 2))).paths()
    [('0', 'weight'), ('0', 'bias')]
    """
    named = module.state_dict(keep_vars=True) if buffers else module.named_parameters()
    return Tree.unflatten_keys(walk.new_tree(Tensor, dict(named)))


def _by_name(node: Any, prefix: str, own: dict[str, Any]) -> dict[str, Any]:
    """Joins keys down to the module's own names; a module's extra state may be a mapping."""
    named = {}
    for key, child in node.items():
        if walk.is_tree(child) and prefix + key not in own:
            named.update(_by_name(child, f"{prefix}{key}.", own))
        else:
            named[prefix + key] = Tree.to_dict(child) if isinstance(child, Tree) else child
    return named


def _check_names(given: dict[str, Any], own: dict[str, Any], required: dict[str, Any]) -> None:
    covered = {id(own[name]) for name in given if isinstance(own.get(name), torch.Tensor)}
    missing = [(n,) for n, value in required.items() if n not in given and id(value) not in covered]
    extra = [(name,) for name in given if name not in own]
    if missing or extra:
        raise KeyError(f"the tree does not fit the module: {errors.Mismatch(missing, extra, [])}")


def _check_fit(target: torch.Tensor, source: Any) -> None:
    if getattr(source, "shape", None) != target.shape:
        found = list(source.shape) if isinstance(source, torch.Tensor) else type(source).__name__
        raise RuntimeError(f"the module has shape {list(target.shape)}, the tree has {found}")


@torch.no_grad()
def to_module(tree: Any, module: _M) -> _M:
    """Copy either kind of tree that `from_module` gives into the module, and return the module.

    Names, shapes and ties are checked before anything is written.

    >>> layer = torch.nn.Linear(1, 1)
    >>> to_module(from_module(layer) * 0, layer).bias.item() == 0
    True
    """
    if not walk.is_tree(tree):
        raise TypeError(f"to_module takes a tree, then a module; got {type(tree).__name__} first")
    state = module.state_dict(keep_vars=True)
    parameters = dict(module.named_parameters(remove_duplicate=False))
    own = {**dict(module.named_buffers(remove_duplicate=False)), **parameters, **state}
    given = _by_name(tree, "", own)
    is_state = not given.keys() <= parameters.keys()
    _check_names(given, own, state if is_state else parameters)

    targets = {name: own[name] for name in given if isinstance(own[name], torch.Tensor)}
    sources = {name: to_leaf(given[name]) for name in targets}
    walk.bind((targets, sources), {}).run(_check_fit)
    call = walk.bind((targets, sources), {})
    check_ties(call, call.pending_positions())
    Tensor.copy_(Tensor(targets), sources)
    if is_state:
        # `state_dict()` may hand out copies, or extra state, which only this puts back.
        state.update({**given, **targets})
        module.load_state_dict(state, strict=False)
    return module
