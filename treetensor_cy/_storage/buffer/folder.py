"""The stored form of a Buffer, version 1: a folder, which docs/storage.md describes."""

from __future__ import annotations

import contextlib
import errno
import io
import json
import mmap
import os
import tempfile
import weakref
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ..._kernels.file_lock import FileLock
from ..._kernels.records import Codec
from ..._kernels.ring import STATE_BYTES, Ring
from ..._walk import walk
from ..._walk.containers import VALUE_RULES
from .. import file_format, skeleton
from .layout import Layout

FORMAT, VERSION = "treetensor_cy.Buffer", 1
LAYOUT, ROWS, STATE, LOCK = "layout.json", "rows.npy", "state.npy", "lock"
_MAX_LAYOUT_BYTES = 1 << 26
_RESERVED_AT_ONCE = 1 << 23
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError)


def _header(dtype: np.dtype, count: int) -> bytes:
    stream = io.BytesIO()
    facts = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": (count,)}
    npy.write_array_header_2_0(stream, facts)
    return stream.getvalue()


def _arrays(layout: Layout, capacity: int) -> dict[str, tuple[np.dtype, int]]:
    words = (STATE_BYTES + layout.dtype.itemsize + 7) // 8
    return {ROWS: (layout.dtype, capacity), STATE: (np.dtype(np.int64), words)}


def _write(path: Path, content: bytes, size: int = 0) -> None:
    with path.open("xb") as file:
        file.write(content)
        file.truncate(max(size, len(content)))
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def create(path: Path, layout: Layout, capacity: int) -> None:
    """It appears whole or not at all. The rows take no room on the disk until they arrive."""
    exists = FileExistsError(errno.EEXIST, "it exists; use Buffer.open to go on with it", str(path))
    if os.path.lexists(path):
        raise exists
    os.stat(path.parent)  # the usual error, with its name
    nodes = skeleton.describe(layout.structure, range(len(layout.fields)))
    tree = file_format.to_json(nodes, lambda number, _: layout.fields[number].description, ())
    options = {"capacity": capacity, "fill": layout.fill, "ignore_extra": layout.ignore_extra}
    text = json.dumps({"format": FORMAT, "version": VERSION, **options, "tree": tree}).encode()
    if len(text) > _MAX_LAYOUT_BYTES:
        raise ValueError("the keys and Constants of the example exceed 64 MB")
    with tempfile.TemporaryDirectory(prefix=".creating-", dir=path.parent) as scratch:
        folder = Path(scratch, "buffer")
        folder.mkdir()
        _write(folder / LAYOUT, text)
        _write(folder / LOCK, b"")
        for name, (dtype, count) in _arrays(layout, capacity).items():
            header, size = _header(dtype, count), dtype.itemsize * count
            state = (
                np.int64(zlib.crc32(text)).tobytes().ljust(size, b"\0") if name == STATE else b""
            )
            _write(folder / name, header + state, len(header) + size)
        _sync_folder(folder)
        try:
            folder.rename(path)
        except OSError as error:
            raise exists if os.path.lexists(path) else error from None
    _sync_folder(path.parent)


def _parse(text: bytes) -> tuple[Layout, int]:
    document = json.loads(text)
    if document["format"] != FORMAT:
        raise ValueError("it is not a Buffer")
    if document["version"] != VERSION:
        raise ValueError(
            f"it has format version {document['version']!r:.20}, and this release reads up to "
            f"{VERSION}; upgrade treetensor_cy"
        )
    leaves, structure = walk.flatten(file_format.outline(document["tree"]), VALUE_RULES)
    options = document["fill"], document["ignore_extra"]
    return Layout(structure, [leaf.node for leaf in leaves], *options), document["capacity"]


def _check_header(file: Any, dtype: np.dtype, count: int) -> int:
    """Where the data begins. Releases of numpy pad a header differently, so spaces do not count."""
    expected, name = _header(dtype, count), Path(file.name).name
    start = file.read(12)
    length = min(int.from_bytes(start[8:], "little"), 2 * len(expected))
    if start[:8] != expected[:8] or file.read(length).rstrip() != expected[12:].rstrip():
        raise ValueError(f"the header of {name} does not fit {LAYOUT}")
    if os.fstat(file.fileno()).st_size != 12 + length + dtype.itemsize * count or length % 4:
        raise ValueError(f"{name} was truncated or extended")
    return 12 + length


class Folder:
    """An open one. All is checked before anything is mapped."""

    def __init__(self, path: Path, may_write: bool) -> None:
        self.path, self.may_write = path, may_write
        os.stat(path)  # the usual error, with its name
        with contextlib.ExitStack() as files:
            try:
                self._open(files)
            except _DAMAGE as error:
                raise ValueError(f"cannot open {str(path)!r} as a Buffer: {error}") from error
            self.close = weakref.finalize(self, files.pop_all().close)
            self.close.atexit = False

    def _open(self, files: contextlib.ExitStack) -> None:
        for name in (LAYOUT, ROWS, STATE, LOCK):
            if not (self.path / name).is_file():
                raise ValueError(f"it is not a folder with a file {name}")
        if (self.path / LAYOUT).stat().st_size > _MAX_LAYOUT_BYTES:
            raise ValueError(f"{LAYOUT} is too large")
        text = (self.path / LAYOUT).read_bytes()
        self.layout, self.capacity = _parse(text)
        self.files, self.starts = {}, {}
        for name, array in _arrays(self.layout, self.capacity).items():
            file = (self.path / name).open("r+b" if self.may_write else "rb", buffering=0)
            self.files[name] = files.enter_context(file)
            self.starts[name] = _check_header(file, *array)
        if self.files[STATE].read(8) != np.int64(zlib.crc32(text)).tobytes():
            raise ValueError(f"{LAYOUT} does not have the checksum that {STATE} gives")

    def map(self, codec: Codec) -> Ring:
        access = mmap.ACCESS_WRITE if self.may_write else mmap.ACCESS_READ
        descriptors = [file.fileno() for file in self.files.values()]
        if self.may_write:
            os.posix_fallocate(descriptors[1], 0, os.fstat(descriptors[1]).st_size)
        rows, state = (
            np.frombuffer(mmap.mmap(descriptor, 0, access=access), np.uint8, offset=start)
            for descriptor, start in zip(descriptors, self.starts.values())
        )
        lock = FileLock(str(self.path / LOCK), self.may_write, descriptors)
        ring = Ring(codec, rows.reshape(self.capacity, -1), state, lock, self.reserve)
        ring.check(repairs=self.may_write)
        return ring

    def reserve(self, count: int) -> int:
        """Takes room on the disk. A write through the mapping to a full one would be fatal."""
        size, descriptor = self.layout.dtype.itemsize, self.files[ROWS].fileno()
        ahead = min(self.capacity, count + max(_RESERVED_AT_ONCE // size, count // 16))
        try:
            os.posix_fallocate(descriptor, 0, self.starts[ROWS] + ahead * size)
            return ahead
        except OSError:
            pass
        try:
            os.posix_fallocate(descriptor, 0, self.starts[ROWS] + count * size)
        except OSError as error:
            message = f"{error.strerror}; nothing was written"
            raise OSError(error.errno, message, str(self.path)) from None
        return count

    def flush(self) -> None:
        for file in self.files.values():  # the rows, and then the state that counts them
            os.fsync(file.fileno())
