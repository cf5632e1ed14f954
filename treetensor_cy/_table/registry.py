"""Replacing what a torch function does for one family of objects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, TypeVar

Function = Callable[..., Any]
_F = TypeVar("_F", bound=Function)


class TorchFuncRegistry(MutableMapping[Function, Function]):
    """Maps torch functions to their implementations.

    >>> import torch
    >>> registry = TorchFuncRegistry("demo")
    >>> @registry.implement(torch.mean)
    ... def mean(input):
    ...     return 0
    >>> torch.mean in registry, registry[torch.mean] is mean
    (True, True)
    """

    def __init__(self, name: str = "", override: bool = False) -> None:
        self.name = name
        self.override = override
        # Dispatch reads `custom` directly. Deleting from it uncovers the built-in entry again.
        self.custom: dict[Function, Function] = {}
        self.builtin: dict[Function, Function] = {}
        self.fallback: Callable[[Function], Function] | None = None

    def implement(self, torch_function: Function, override: bool = False) -> Callable[[_F], _F]:
        """A decorator that registers the implementation of `torch_function`.

        Raises `ValueError` if it has one, unless `override` is set here or on the registry.

        >>> _ = ttorch.tree_functions.implement(torch.median)(lambda tree: 0)
        >>> Tensor({"x": [1, 2]}).median()
        0
        >>> del ttorch.tree_functions[torch.median]
        """
        if not callable(torch_function):
            raise TypeError(f"expected a torch function, got {torch_function!r}")
        if torch_function in self and not (override or self.override):
            name = getattr(torch_function, "__name__", torch_function)
            raise ValueError(f"{name} is already registered; pass override=True to replace it")

        def register(implementation: _F) -> _F:
            self[torch_function] = implementation
            return implementation

        return register

    def __getitem__(self, torch_function: Function) -> Function:
        for table in (self.custom, self.builtin):
            if torch_function in table:
                return table[torch_function]
        if self.fallback is None:
            raise KeyError(torch_function)
        return self.fallback(torch_function)

    def __setitem__(self, torch_function: Function, implementation: Function) -> None:
        self.custom[torch_function] = implementation

    def __delitem__(self, torch_function: Function) -> None:
        self.custom.pop(torch_function, None) or self.builtin[torch_function]

    def __contains__(self, torch_function: object) -> bool:
        return torch_function in self.custom or torch_function in self.builtin

    def __iter__(self) -> Iterator[Function]:
        return iter({**self.builtin, **self.custom})

    def __len__(self) -> int:
        return len({**self.builtin, **self.custom})

    def clear(self) -> None:
        """Remove every implementation but the built-in ones."""
        self.custom.clear()

    def __repr__(self) -> str:
        return f"<TorchFuncRegistry {self.name!r} with {len(self)} functions>"
