from collections.abc import Callable, Sequence
from typing import Any

from .._table.operation import Operation
from .structure import Structure
from .tags import Rules

class Call:
    """The arguments of one call, with their trees aligned leaf by leaf.

    A *position* is a leaf's number in the first tree. It is *pending* until it has a result.
    """

    is_traced: bool
    structure: Structure  # of the first tree
    operands: list[Any]  # the trees among the arguments
    leaves: list[list[Any]]  # per operand, its value at each position
    results: list[Any]  # per position; starts as the first operand's leaves
    labels: Sequence[int]  # positions of constants and Columns; never pending
    irregular: Sequence[int]  # pending positions with a value that may need converting
    leading: Sequence[int]  # the arguments that came wrapped in `leading`, by number
    was_spread: bool  # a leaf of the first operand faced a subtree
    results_are_data: bool  # every result so far is a tensor, or an array in a numpy tree
    has_packed_results: bool
    # Set by the executor and its steps.
    op: Operation
    target: Any  # what each pending position gets: a function, or the name of a method
    options: dict[str, Any]  # the keywords that are ours, not torch's
    planned: object | None  # the part of a write that a kernel has taken over
    commits: Sequence[Callable[[], object]]  # the other checked writes
    joined: Sequence[tuple[Any, ...]]  # small leaves that a kernel has joined, per operand
    answer: Any  # the whole result, if a step has found one
    def pending_positions(self) -> list[int]: ...
    def set_result(self, position: int, result: Any) -> None: ...
    def argument_of(self, operand: int) -> int: ...
    def values_at(self, position: int) -> list[Any]: ...
    def arguments(
        self, position: int, leaves: list[Any] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]: ...
    def given(self) -> tuple[tuple[Any, ...], dict[str, Any]]: ...
    def set_given(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None: ...
    def run(self, target: Any, only: list[int] | None = None) -> None: ...
    def open(self) -> None: ...
    def open_pending(self) -> None: ...
    def build(self, family: type) -> Any: ...
    def build_each(self, family: type) -> tuple[Any, ...] | None: ...

def is_tree(obj: Any) -> bool: ...
def has_tree(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool: ...
def bind(
    args: tuple[Any, ...], kwargs: dict[str, Any], data_tag: int, rules: Rules, strict: bool
) -> Call: ...
