"""Tells torch and pickle about the tree classes. Runs once, at import."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from .._leaves.column import restore_column
from .._leaves.constant import Constant
from .._leaves.ragged.tensor import restore_nested
from .._storage import file_format, pickling
from .._storage.buffer import buffer
from .._tree import base
from .._tree.tensor import Tensor
from .._tree.values import Object, Size
from .._walk.stored_names import also_at
from . import loading, patches, transforms

# Where pickled TreeSpecs and exported programs look for the three classes.
_STORED_MODULE = "treetensor_cy._facade.classes"


def _announce(cls: Any, module: str | None = None) -> None:
    transforms.register(cls, f"{module or cls.__module__}.{cls.__qualname__}")
    ForkingPickler.register(cls, pickling.reduce_between_processes)


def install() -> None:
    for cls in (Tensor, Size, Object):
        _announce(cls, _STORED_MODULE)
        also_at(_STORED_MODULE, cls)
    base.subclass_hooks.append(_announce)
    ForkingPickler.register(buffer.Buffer, buffer.reduce_between_processes)
    patches.install()
    default_collate_fn_map[base.Tree] = loading.collate_trees
    torch.serialization.add_safe_globals(
        [
            pickling.restore_tree,
            restore_column,
            restore_nested,
            Constant,
            buffer.restore_buffer,
            file_format.loaded_namedtuple,
        ]
    )
