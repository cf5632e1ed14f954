"""`tree[index] = value`, all or nothing."""

from __future__ import annotations

from typing import Any

from .._leaves.convert import to_leaf
from .._leaves.kinds import data_kind, kind_of
from .._leaves.protocol import Commit, Replacement
from .._leaves.rows import RowChange
from .._table.rules import Rule
from .._walk import errors, paths, walk
from .._walk.call import Call
from .._walk.containers import NUMBER, TENSOR
from .apply import clean_index
from .procedure import Procedure, for_each_label, set_label
from .ties import untangle


def plan_label_writes(call: Call) -> list[Commit]:
    """The writes of the last operand's labels to the first's, checked but not yet made."""
    commits: list[Commit] = []
    replaced: dict[errors.Path, Any] = {}

    def plan(position: int, change: RowChange) -> None:
        label, value = call.leaves[0][position], call.leaves[-1][position]
        if label is value and not _is_given(call, position):
            return
        write = kind_of(label).plan_write(label, change.site(position).args[1], value, change)
        if isinstance(write, Replacement):
            replaced[call.structure.path(position)] = write.leaf
        elif write is not None:
            commits.append(write)

    for_each_label(call, plan, is_write=True)
    return commits + paths.plan_replacing(call.operands[0], replaced)


def _is_given(call: Call, position: int) -> bool:
    """False where a scalar was spread over a subtree, which leaves its labels alone."""
    path = call.structure.path(position)
    return paths.find(call.operands[-1], path)[1] == len(path)


def check_destination(call: Call) -> None:
    if call.argument_of(0) != 0:
        raise TypeError(f"{call.op.title} cannot write a tree into one tensor")
    if call.was_spread:
        depths = {
            path: paths.find(call.operands[0], path)[1] for path in call.structure.paths(True)
        }
        spread = [path[:depth] for path, depth in depths.items() if depth < len(path)]
        where = f", at {errors.format_path(spread[0])}" if spread else ""
        raise KeyError(f"the value has a subtree where the tree has a leaf{where}")


class Assign(Procedure):
    checks_pending = writes = returns_nothing = True

    def checks_labels(self, rule: Rule) -> bool:
        return True

    def prepare(self, call: Call) -> None:
        check_destination(call)
        (tree, index, value), _ = call.given()
        is_tree = walk.is_tree(value)
        if not is_tree and walk.tag(to_leaf(value)) not in (TENSOR, NUMBER):
            raise TypeError(f"rows take a tree, a dict or a number, got {type(value).__name__}")
        if not walk.has_tree((index,), {}):
            call.set_given((tree, clean_index(index, call.op.library.is_numpy), value), {})
        for position in call.irregular:
            leaf = call.leaves[0][position]
            if data_kind(leaf) is None or walk.tag(leaf) == NUMBER and not call.op.library.is_numpy:
                set_label(call, position, leaf)
        label_commits = plan_label_writes(call) if is_tree and call.labels else []
        call.commits = [*self._plan_data(call), *label_commits]

    def _plan_data(self, call: Call) -> list[Commit]:
        if not call.pending_positions():
            return []
        untangle(call, same_place_is_safe=False)
        change, commits = RowChange(call, data_kind, is_write=True), []
        for position in call.pending_positions():
            (leaf, index, value), _ = call.arguments(position)
            with errors.at_path(call.structure, position):
                commits.append(kind_of(leaf).plan_write(leaf, index, value, change))
            call.set_result(position, leaf)
        return commits  # type: ignore[return-value]
