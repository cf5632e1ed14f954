"""What type checkers see, and that the stubs say what the runtime does."""

import ast
import json
import re
import subprocess
import sys

import pytest
import torch

import treetensor_cy as ttorch

from .helpers import ON_PINNED_TORCH, ROOT, floats
from .operator_samples import attempt

PROGRAM, MISTAKES = "tests/typed/program.py", "tests/typed/mistakes.py"
MARKED = {
    (MISTAKES, number)
    for number, line in enumerate((ROOT / MISTAKES).read_text().splitlines(), 1)
    if "# wrong" in line
}
pytestmark = pytest.mark.skipif(not ON_PINNED_TORCH, reason="the stubs are made from that torch")


def run(*args):
    return subprocess.run([sys.executable, *args], cwd=ROOT, capture_output=True, text=True)


def test_mypy():
    report = run("-m", "mypy", "--strict", "--follow-imports=silent", PROGRAM, MISTAKES).stdout
    found = {(path, int(line)) for path, line in re.findall(r"^(\S+):(\d+): error", report, re.M)}
    assert found == MARKED, report


def test_pyright():
    report = run("-m", "pyright", "--outputjson", "--pythonpath", sys.executable, PROGRAM, MISTAKES)
    problems = json.loads(report.stdout)["generalDiagnostics"]
    found = {
        (x["file"].removeprefix(f"{ROOT}/"), x["range"]["start"]["line"] + 1) for x in problems
    }
    assert found == MARKED, [(x["range"]["start"]["line"] + 1, x["message"]) for x in problems]


def test_each_asserted_type_holds_when_the_program_runs():
    checking = """if True:
        import runpy, typing, typing_extensions

        def assert_type(value, expected):
            origin = typing.get_origin(expected)
            assert isinstance(value, origin if origin in (tuple, list) else expected), expected
            return value

        typing_extensions.assert_type = assert_type
        runpy.run_path("tests/typed/program.py", run_name="__main__")
    """
    done = run("-c", checking)
    assert done.returncode == 0, done.stderr


def test_the_stubs_are_up_to_date():
    # In a process of its own: importing parts of torch adds names to it.
    done = run("-m", "treetensor_cy._stubs", "--check")
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("ignore")
def test_each_member_without_arguments_gives_its_declared_type():
    kinds = {"Self": ttorch.Tensor, "_TorchTensor": torch.Tensor, "_Object": ttorch.Object}
    kinds |= {"_Size": ttorch.Size, "_int": int, "None": type(None), "tuple[Self, ...]": tuple}
    stub = ast.parse((ROOT / "treetensor_cy/_stubs/generated/members.pyi").read_text())
    checked = set()
    for node in stub.body[-1].body:
        if not isinstance(node, ast.FunctionDef) or node.name in checked:
            continue
        is_bare = len(node.args.args) == 1 + len(node.args.defaults) and all(node.args.kw_defaults)
        assert hasattr(ttorch.Tensor, node.name)
        if is_bare and ast.unparse(node.returns) in kinds:
            member, error = attempt(lambda node=node: getattr(floats(3, 3), node.name))
            result, error = attempt(member) if callable(member) else (member, error)
            assert error or isinstance(result, kinds[ast.unparse(node.returns)]), node.name
            checked |= set() if error else {node.name}
    assert len(checked) > 200
