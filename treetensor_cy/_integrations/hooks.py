"""Tells torch and pickle about the tree classes. Runs once, at import."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from .._facade import tree
from .._facade.classes import Object, Size, Tensor
from .._facade.column import restore_column
from .._facade.nested import restore_nested
from . import loading, patches, pickling, transforms


def _numpy(self: Any, *, force: bool = False) -> Any:
    """A `treetensor_cy.numpy.ndarray` tree over the same memory."""
    from ..numpy._tree import from_tensors

    return from_tensors(self, force=force)


def _announce(cls: Any) -> None:
    transforms.register(cls)
    ForkingPickler.register(cls, pickling.reduce_between_processes)


def install() -> None:
    for cls in (Tensor, Size, Object):
        _announce(cls)
    tree.subclass_hooks.append(_announce)
    tree.add_member(tree.Tree, "__reduce_ex__", pickling.reduce_tree)
    tree.add_member(tree.Tree, "__getitems__", loading.refuse_as_dataset)
    tree.add_member(Tensor, "numpy", _numpy)
    patches.install()
    default_collate_fn_map[tree.Tree] = loading.collate_trees
    torch.serialization.add_safe_globals([pickling.restore_tree, restore_column, restore_nested])
