"""A tree as named tensors and a JSON description: what goes into a safetensors file.

The description is `{"version": 1, "tree": node}`, and a node is an object with a `"kind"`:

    mapping     "keys", "children"
    list, tuple "children"
    namedtuple  "name", "keys", "children"
    tensor      "name", "parameter", "requires_grad"
    ragged      "values" (a tensor node), "sizes", "shape", "padding"
    column      "shape", "values"
    constant    "value"
"""

from __future__ import annotations

import collections
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._core import errors
from .._core.containers import is_namedtuple
from .._core.node import Node
from .._facade import native
from .._facade.classes import Tensor
from .._facade.column import Column, restore_column
from .._facade.nested import NestedTensor, restore_nested
from .._facade.tree import new_tree
from .pickling import distinct

VERSION = 1
METADATA_KEY = "treetensor_cy"


def _plain_value(value: Any) -> Any:
    value = value.item() if isinstance(value, (np.number, np.bool_, np.str_)) else value
    if type(value) is list:
        return [_plain_value(item) for item in value]
    if value is None or type(value) in (str, bool, int, float):
        return value
    raise TypeError(f"cannot store an object of type {type(value).__name__}; use torch.save")


class _Encoder:
    def __init__(self, check_dtype: Callable[[torch.dtype], None]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.storages: set[int] = set()
        self.check_dtype = check_dtype

    def tensor(self, leaf: torch.Tensor, name: str) -> dict[str, Any]:
        is_plain = type(leaf) in (torch.Tensor, torch.nn.Parameter) and not leaf.is_nested
        if not is_plain or leaf.layout != torch.strided or leaf.is_meta:
            raise TypeError("cannot store a sparse, meta or subclass tensor; use torch.save")
        self.check_dtype(leaf.dtype)
        name = name.encode(errors="backslashreplace").decode()
        while name in self.tensors or name == "__metadata__":
            name += "'"
        data = leaf.detach().cpu().resolve_conj().resolve_neg().contiguous()
        # safetensors refuses tensors that share a storage.
        if data.untyped_storage().data_ptr() in self.storages:
            data = data.clone()
        self.storages.add(data.untyped_storage().data_ptr())
        self.tensors[name] = data
        flags = {"parameter": type(leaf) is not torch.Tensor, "requires_grad": leaf.requires_grad}
        return {"kind": "tensor", "name": name, **flags}

    def leaf(self, leaf: Any, name: str) -> dict[str, Any]:
        if isinstance(leaf, torch.Tensor):
            return self.tensor(leaf, name)
        if isinstance(leaf, NestedTensor):
            _, (values, sizes, shape, padding) = leaf.__reduce__()
            node = {"kind": "ragged", "values": self.tensor(values, name), "sizes": sizes}
            return {**node, "shape": shape, "padding": _plain_value(padding)}
        if isinstance(leaf, Column):
            values = _plain_value(leaf.to_array().ravel().tolist())
            return {"kind": "column", "shape": list(leaf.shape), "values": values}
        return {"kind": "constant", "value": _plain_value(leaf)}


def _encode_node(cls: type, children: Any, context: Any) -> dict[str, Any] | str:
    """A node, or the name of a class that cannot be stored."""
    parts = list(children.values()) if isinstance(children, dict) else children
    if issubclass(cls, Node):
        return {"kind": "mapping", "keys": list(children), "children": parts}
    if is_namedtuple(cls):
        names = {"name": cls.__name__, "keys": list(cls._fields)}  # type: ignore[attr-defined]
        return {"kind": "namedtuple", **names, "children": parts}
    return {"kind": cls.__name__, "children": parts} if cls in (list, tuple) else cls.__name__


def _refuse_foreign_nodes(node: Any, path: errors.Path) -> None:
    if isinstance(node, str):
        raise TypeError(f"cannot store the {node} at {errors.format_path(path)}; use torch.save")
    children = node.get("children", ())
    for key, child in zip(
        node["keys"] if node["kind"] == "mapping" else range(len(children)), children
    ):
        _refuse_foreign_nodes(child, (*path, key))


def encode(
    tree: Tensor, check_dtype: Callable[[torch.dtype], None]
) -> tuple[dict[str, torch.Tensor], str]:
    leaves, structure = native.flatten(tree)
    encoder = _Encoder(check_dtype)
    encoded: list[dict[str, Any]] = []
    numbers = distinct(leaves)[1]
    for leaf, number, path in zip(leaves, numbers, structure.paths()):
        if number == len(encoded):
            try:
                encoded.append(encoder.leaf(leaf, errors.format_path(path)))
            except Exception as error:
                errors.add_path(error, path)
                raise
    root = structure.fold(lambda position: encoded[numbers[position]], _encode_node)
    _refuse_foreign_nodes(root, ())
    return encoder.tensors, json.dumps({"version": VERSION, "tree": root}, separators=(",", ":"))


def parse(description: str) -> dict[str, Any]:
    """The root node."""
    document = json.loads(description)
    if document["version"] != VERSION:
        raise ValueError(
            f"it has format version {document['version']!r:.20}, and this release reads up to "
            f"{VERSION}; upgrade treetensor_cy"
        )
    if document["tree"]["kind"] != "mapping":
        raise ValueError("its root is not a mapping")
    return document["tree"]


class Stored:
    """A leaf that has not been read yet."""

    def __init__(self, node: dict[str, Any]) -> None:
        self.node = node


def outline(node: dict[str, Any], depth: int = 0) -> Any:
    """The tree, with a `Stored` in place of each leaf."""
    kind = node["kind"]
    if "children" not in node:
        return Stored(node)
    if depth >= errors.MAX_DEPTH:
        raise errors.too_deep()
    children = [outline(child, depth + 1) for child in node["children"]]
    if kind in ("list", "tuple"):
        return children if kind == "list" else tuple(children)
    keys = node["keys"]
    if not all(type(key) is str for key in keys) or not len(set(keys)) == len(keys) == len(
        children
    ):
        raise ValueError("the keys do not fit the children")
    if kind == "namedtuple":
        return collections.namedtuple(node["name"], keys, rename=True)(*children)
    if kind != "mapping":
        raise ValueError(f"unknown node {kind!r:.20}")
    return new_tree(native, Tensor, dict(zip(keys, children)))


def decode_leaf(
    node: dict[str, Any], read: Callable[[str], torch.Tensor], loaded: dict[str, Any]
) -> Any:
    kind = node["kind"]
    if kind == "constant":
        return node["value"]
    if kind == "column":
        if (
            not node["shape"]
            or min(node["shape"]) < 0
            or math.prod(node["shape"]) != len(node["values"])
        ):
            raise ValueError("a column's shape does not fit its values")
        return restore_column(node["values"], node["shape"])
    if kind == "ragged":
        values = decode_leaf({**node["values"], "kind": "tensor"}, read, loaded)
        if node["shape"][0] > len(node["sizes"]) + values.numel():
            raise ValueError("a ragged leaf's sizes do not fit its values")
        return restore_nested(values, node["sizes"], node["shape"], node["padding"])
    if kind != "tensor":
        raise ValueError(f"unknown leaf {kind!r:.20}")
    if node["name"] not in loaded:
        tensor = read(node["name"])
        tensor = torch.nn.Parameter(tensor, False) if node["parameter"] else tensor
        loaded[node["name"]] = tensor.requires_grad_(node["requires_grad"])
    return loaded[node["name"]]
