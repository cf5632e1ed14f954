"""Trees as text and as HTML."""

from __future__ import annotations

import html
from collections.abc import Iterator
from typing import Any

from .._leaves.kinds import kind_of
from .._walk import walk
from .._walk.errors import format_path
from .._walk.node import Node

_MAX_HTML_ROWS = 500


def _header(tree: Any) -> str:
    return f"<{type(tree).__name__} {id(tree):#x}>"


def _lines(tree: Any) -> Iterator[str]:
    items = walk.children(tree)
    for number, (key, child) in enumerate(items.items(), 1):
        branch, stem = ("└── ", "    ") if number == len(items) else ("├── ", "│   ")
        label = f"{key!r} --> "
        if isinstance(child, Node):
            yield branch + label + _header(child)
            yield from (stem + line for line in _lines(child))
        else:
            first, *rest = repr(child).rstrip("\n").split("\n")
            yield branch + label + first
            yield from (stem + " " * len(label) + line for line in rest)


def draw(tree: Any) -> str:
    walk.flatten(tree)  # refuses cycles
    return "\n".join([_header(tree), *_lines(tree), ""])


def _facts(leaf: Any) -> tuple[str, str, str, int]:
    """Shape, dtype, device and bytes."""
    shape, dtype, device, nbytes = kind_of(leaf).describe(leaf)
    return "-" if shape is None else str(shape), dtype, device, nbytes


class Table(str):
    """Text that an interactive prompt shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def summary(tree: Any) -> str:
    """A table of each leaf's path, shape, dtype, device and bytes.

    >>> print(Tensor({"x": [1, 2]}).summary())
    path   shape  dtype  device  bytes
    x      (2,)   int64  cpu        16
    total                           16
    """
    leaves, structure = walk.flatten(tree)
    facts = [_facts(leaf) for leaf in leaves]
    rows = [("path", "shape", "dtype", "device", "bytes")]
    for path, (shape, dtype, device, size) in zip(structure.paths(), facts):
        name = format_path(path)
        rows.append((name if name.isprintable() else repr(name), shape, dtype, device, f"{size:,}"))
    rows.append(("total", "", "", "", f"{sum(fact[3] for fact in facts):,}"))
    widths = [max(len(row[column]) for row in rows) for column in range(5)]
    return Table(
        "\n".join(
            "  ".join(
                [*(cell.ljust(n) for cell, n in zip(row[:4], widths)), row[4].rjust(widths[4])]
            )
            for row in rows
        )
    )


def _details(label: str, note: str, body: str, is_open: bool) -> str:
    return (
        f"<details{' open' if is_open else ''}><summary><b>{html.escape(label)}</b> "
        f'<span style="opacity:0.65">{html.escape(note)}</span></summary>'
        f'<div style="margin-left:1.4em">{body}</div></details>'
    )


def _html_node(label: str, node: Any, budget: list[int]) -> str:
    budget[0] -= 1
    if not isinstance(node, Node):
        shape, dtype, device, _ = _facts(node)
        note = " ".join(fact for fact in (shape, dtype, device) if fact != "-")
        return _details(
            label, note, f'<pre style="margin:0">{html.escape(repr(node))}</pre>', False
        )
    items = walk.children(node)
    parts: list[str] = []
    for key, child in items.items():
        if budget[0] <= 0:
            parts.append(f"… {len(items) - len(parts)} more")
            break
        parts.append(_html_node(key, child, budget))
    return _details(label, f"{len(items)} key{'s' * (len(items) != 1)}", "".join(parts), True)


def to_html(tree: Any) -> str:
    walk.flatten(tree)  # refuses cycles
    body = _html_node(type(tree).__name__, tree, [_MAX_HTML_ROWS])
    return f'<div style="font-family:monospace">{body}</div>'
