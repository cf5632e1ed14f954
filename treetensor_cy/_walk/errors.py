"""Paths in error messages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

MAX_DEPTH = 256
_MAX_LISTED = 12

Path = tuple[Any, ...]


def format_path(path: Iterable[Any], sep: str = ".") -> str:
    """`("obs", "state", 0)` as `obs.state[0]`."""
    parts: list[str] = []
    for key in path:
        parts.append((sep if parts else "") + key if isinstance(key, str) else f"[{key!r}]")
    return "".join(parts) if parts else "the root"


def list_some(items: Sequence[str]) -> str:
    shown = ", ".join(items[:_MAX_LISTED])
    return shown + (f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else "")


def format_paths(paths: Iterable[Path]) -> str:
    return list_some([format_path(path) for path in paths])


def extend_message(error: BaseException, text: str) -> None:
    """Add to what `str(error)` shows, keeping the error's type and traceback."""
    original = error.args
    if len(original) <= 1 and all(isinstance(part, str) for part in original):
        before = str(error)
        error.args = (f"{original[0]} ({text})" if original else text,)
        if str(error) != before:
            return
    # It writes its own message, as numpy's errors do: a note shows in the traceback instead.
    error.args = original
    vars(error).setdefault("__notes__", []).append(text)


def add_path(error: BaseException, path: Path) -> None:
    if path:
        extend_message(error, f"at {format_path(path)}")


def add_written(error: BaseException, paths: list[Path], untouched: set[int]) -> None:
    written = format_paths(path for i, path in enumerate(paths) if i not in untouched)
    extend_message(error, f"already written: {written}" if written else "nothing was written")


class at_path:
    """A context that adds the path of `position` to any error."""

    def __init__(self, structure: Any, position: int) -> None:
        self.structure, self.position = structure, position

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Exception):
            add_path(error, self.structure.path(self.position))


def too_deep() -> RecursionError:
    return RecursionError(f"the tree is nested more than {MAX_DEPTH} deep, or holds a cycle")


def bad_key(key: Any, parent: Path = ()) -> TypeError:
    return TypeError(
        f"keys must be strings, got {key!r} ({type(key).__name__}) in {format_path(parent)}"
    )


class Mismatch(Exception):
    """Two structures differ. Callers turn it into the error that their API promises."""

    def __init__(self, missing: list[Path], extra: list[Path], clashes: list[str]) -> None:
        parts = [f"missing {format_paths(missing)}"] if missing else []
        parts += [f"extra {format_paths(extra)}"] if extra else []
        parts += [list_some(clashes)] if clashes else []
        super().__init__("; ".join(parts))


def differs(mismatch: Mismatch, index: int, in_list: bool) -> KeyError:
    who = f"sample {index}" if in_list else f"operand {index}"
    return KeyError(f"{who} differs in structure from the first: {mismatch}")
