"""The rows of the table: which workload runs on which tree."""

from . import buffers, data, procedures, programs, ragged, schemas  # noqa: F401  (they register their cases)
from .case import CASES, case  # noqa: F401
from .data import control, features, mlp, named, robot, tokens
from .workloads import WORK


def add(group, work, title, make, *rows):
    case(group, title, f"{group} {title}")(WORK[work].on(group, title, make, *rows).make)


add("everyday", "wrap", "wrap numpy arrays", robot, 32)
add("everyday", "write step", "write a numpy step", control, 4096)
add("everyday", "write cell", "t[i, j] = row", control, 64, 16)
add("everyday", "write cells", "t[i, indices] = rows", control, 16, 32)
add("everyday", "fill rows", "t[mask] = 0", robot, 64)
add("everyday", "sample", "sample 256 of a million rows", data.shared(robot), 1_000_000)
add("everyday", "mask", "rows by mask", control, 256)
add("everyday", "cat", "cat two batches", robot, 64)
add("everyday", "to", "to the same device", tokens, 16)
add("everyday", "float", "float()", tokens, 16)
add("everyday", "zeros_like", "zeros_like", robot, 32)
add("everyday", "where leading", "where with a leading mask", features, 32)
add("everyday", "times leading", "times a leading mask", features, 32)
add("everyday", "x + y", "x + y on one leaf", lambda *rows: {"obs": control(*rows)["obs"]}, 32)
add("everyday", "x * 0.5", "times a scalar", features, 32)
add("everyday", "normalise", "normalise and clamp", features, 64)
add("everyday", "mean(0)", "mean(0)", features, 64)
add("everyday", "F.relu", "F.relu", features, 64)
add("everyday", "lerp_", "EMA of an MLP", mlp)
for work, title, make, *rows in [
    ("gather", "gather", robot, 512),
    ("index_select", "index_select", control, 512),
    ("repeat_interleave", "repeat_interleave", tokens, 16),
    ("row", "a row", robot, 64),
    ("x[:, 2]", "t[:, 2]", tokens, 16),
    ("flatten", "flatten(0, 1)", control, 8, 4),
    ("unsqueeze", "unsqueeze", robot, 16),
    ("chunk", "chunk", tokens, 32),
    ("detach", "detach", control, 64),
    ("map", "map", features, 32),
]:
    add("everyday", work, title, make, *rows)
    add("everyday", work, f"{title}, with strings", named(make), *rows)

add("wide", "sample", "gather 256 of 30,000 rows", data.step, 30_000)
add("wide", "write row", "write one row", data.step, 1000)
add("wide", "write rows", "write 24 rows", data.step, 1000)
add("wide", "clone", "clone a step", data.step)
add("wide", "row", "a row", data.step, 48)
add("wide", "slice", "a slice", data.step, 48)
add("wide", "unbind", "unbind 48", data.step, 48)
add("wide", "split", "split 48 by 4", data.step, 48)
add("wide", "x * 0.5", "params times a scalar", data.params)
add("wide", "x + y", "params + params", data.params)
add("wide", "tanh", "tanh", data.params)
add("wide", "chain", "five-operation chain", data.params)
add("wide", "lerp_", "lerp_", data.params)

add("large", "sample", "gather 256 of 2,000 frames", data.shared(data.frames), 2000)
add("large", "x + y", "add million-element leaves", data.shared(lambda: data.wide(4, 1_000_000)))
