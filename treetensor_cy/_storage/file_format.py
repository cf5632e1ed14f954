"""A tree as named tensors and a JSON description: what goes into a safetensors file.

The description is `{"version": 1, "tree": node}`, and a node is an object with a `"kind"`:

    mapping     "keys", "children"
    list, tuple "children"
    namedtuple  "name", "keys", "children"
    tensor      "name", "parameter", "requires_grad"
    ragged      "values" (a tensor node), "sizes", "shape", "padding"
    column      "shape", "values"
    constant    "value"
    Constant    "value": `["plain", value]`, `["tensor", node]`, or "list", "tuple" or "dict" and a
                list of such values, for a dict its pairs. Only files that have one are version 2
"""

from __future__ import annotations

import collections
import copyreg
import json
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._leaves.kinds import KINDS, kind_of
from .._tree.tensor import Tensor
from .._walk import errors
from .._walk.containers import is_namedtuple
from .._walk.node import Node
from .._walk.stored_names import stored_as
from .._walk.structure import flatten
from . import skeleton

VERSION = 2
METADATA_KEY = "treetensor_cy"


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


def to_json(node: Any, encode_leaf: Callable[[int, errors.Path], Any], path: errors.Path) -> Any:
    if type(node) is int:
        return encode_leaf(node, path)
    cls, parts, _ = node
    cls = skeleton.CLASSES[cls] if isinstance(cls, str) else cls
    if not (issubclass(cls, Node) or is_namedtuple(cls) or cls in (list, tuple)):
        where = errors.format_path(path)
        raise TypeError(f"cannot store the {cls.__name__} at {where}; use torch.save")
    pairs = parts.items() if isinstance(parts, dict) else enumerate(parts)
    children = [to_json(part, encode_leaf, (*path, key)) for key, part in pairs]
    if issubclass(cls, Node):
        return {"kind": "mapping", "keys": list(parts), "children": children}
    if is_namedtuple(cls):
        names = {"name": cls.__name__, "keys": list(cls._fields)}
        return {"kind": "namedtuple", **names, "children": children}
    return {"kind": cls.__name__, "children": children}


def encode(
    tree: Tensor, check_dtype: Callable[[torch.dtype], None]
) -> tuple[dict[str, torch.Tensor], str]:
    leaves, structure = flatten(tree)
    unique, numbers = skeleton.distinct(leaves)
    encoder = _Encoder(check_dtype)
    encoded: dict[int, Any] = {}

    def encode_leaf(number: int, path: errors.Path) -> Any:
        if number not in encoded:
            leaf, name = unique[number], errors.format_path(path)
            try:
                encoded[number] = kind_of(leaf).encode(leaf, lambda x: encoder.tensor(x, name))
            except Exception as error:
                errors.add_path(error, path)
                raise
        return encoded[number]

    root = to_json(skeleton.describe(structure, numbers), encode_leaf, ())
    version = max([1, *(kind_of(leaf).file_version for leaf in unique)])
    return encoder.tensors, json.dumps({"version": version, "tree": root}, separators=(",", ":"))


def parse(description: str) -> dict[str, Any]:
    """The root node."""
    document = json.loads(description)
    if document["version"] not in range(1, VERSION + 1):
        raise ValueError(
            f"it has format version {document['version']!r:.20}, and this release reads up to "
            f"{VERSION}; upgrade treetensor_cy"
        )
    if document["tree"]["kind"] != "mapping":
        raise ValueError("its root is not a mapping")
    return document["tree"]


class _LoadedType(type):
    """Of a class that was made from a file. No module has it, so it pickles as its description."""


@stored_as("treetensor_cy._stored")
def loaded_namedtuple(name: str, fields: tuple[str, ...]) -> type:
    """Named in pickles: keep its parameters."""
    if (name, fields) not in _LOADED:
        base = collections.namedtuple(name, fields, rename=True)  # type: ignore[misc]
        _LOADED[name, fields] = loaded = _LoadedType(name, (base,), {"__slots__": ()})
        return loaded
    return _LOADED[name, fields]


_LOADED: weakref.WeakValueDictionary[Any, type] = weakref.WeakValueDictionary()
copyreg.pickle(_LoadedType, lambda cls: (loaded_namedtuple, (cls.__name__, cls._fields)))  # type: ignore[attr-defined, arg-type, return-value]


class Stored:
    """A leaf that has not been read yet."""

    def __init__(self, node: dict[str, Any]) -> None:
        self.node = node


def outline(root: dict[str, Any]) -> Tensor:
    """The tree, with a `Stored` in place of each leaf."""
    leaves: list[Stored] = []
    return skeleton.build(_from_json(root, leaves, 0), leaves)


def _from_json(node: dict[str, Any], leaves: list[Stored], depth: int) -> Any:
    kind = node["kind"]
    if "children" not in node:
        leaves.append(Stored(node))
        return len(leaves) - 1
    if depth >= errors.MAX_DEPTH:
        raise errors.too_deep()
    children = [_from_json(child, leaves, depth + 1) for child in node["children"]]
    if kind in ("list", "tuple"):
        return kind, children, None
    keys = node["keys"]
    are_names = all(type(key) is str for key in keys) and len(set(keys)) == len(keys)
    if not are_names or len(keys) != len(children):
        raise ValueError("the keys do not fit the children")
    if kind == "namedtuple":
        return loaded_namedtuple(node["name"], tuple(keys)), children, None
    if kind != "mapping":
        raise ValueError(f"unknown node {kind!r:.20}")
    return "Tensor", dict(zip(keys, children)), None


class Decoder:
    """`read` gives the file's tensor of a name. Each is read once, so ties survive."""

    def __init__(self, read: Callable[[str], torch.Tensor]) -> None:
        self.read = read
        self.loaded: dict[str, torch.Tensor] = {}

    def tensor(self, node: dict[str, Any]) -> torch.Tensor:
        if node["name"] not in self.loaded:
            tensor = self.read(node["name"])
            tensor = torch.nn.Parameter(tensor, False) if node["parameter"] else tensor
            self.loaded[node["name"]] = tensor.requires_grad_(node["requires_grad"])
        return self.loaded[node["name"]]

    def leaf(self, node: dict[str, Any]) -> Any:
        for kind in KINDS:
            if kind.name == node["kind"]:
                return kind.decode(node, self.tensor)
        raise ValueError(f"unknown leaf {node['kind']!r:.20}")
