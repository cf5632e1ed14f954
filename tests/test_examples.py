"""The programs under examples/, the code in the manual and in docstrings."""

import contextlib
import doctest
import inspect
import re
import runpy
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import treetensor_cy as ttorch

from .helpers import ROOT


def run_example(name, *args):
    command = [sys.executable, ROOT / "examples" / name, *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_quickstart():
    assert "└── 'info' --> <Size 0x" in run_example("quickstart.py")


def test_replay_buffer_learns_across_a_restart():
    output = run_example("replay_buffer.py")
    rows, losses = re.findall(r"with (\d+) rows", output), re.findall(r"loss (\S+)", output)
    assert int(rows[0]) == 0 and int(rows[1]) >= 1000 and float(losses[1]) < float(losses[0]) / 5
    assert re.search(r"obs\.image +\(64, 3, 16, 16\) +uint8", output)


def test_offline_dataset_learns():
    losses = re.findall(r"loss (\S+),", run_example("offline_dataset.py"))
    assert float(losses[-1]) < float(losses[0]) / 100


def test_multimodal_learns():
    mistakes = re.findall(r"(\d+) mistakes", run_example("multimodal.py", "--epochs", "3"))
    assert int(mistakes[-1]) < int(mistakes[0]) / 2


def test_sharded_training_gives_the_losses_of_dicts():
    losses = re.findall(r"trees (\S+), dicts (\S+)", run_example("sharded_training.py"))
    trees, dicts = ([float(pair[side]) for pair in losses] for side in (0, 1))
    assert trees == pytest.approx(dicts, abs=2e-5) and trees[-1] < trees[0] / 4


def test_post_training_learns():
    rewards = re.findall(r"reward (\S+)", run_example("post_training.py"))
    assert float(rewards[-1]) > float(rewards[0]) + 0.3


def test_post_training_equals_a_loop_over_the_rows():
    example = types.SimpleNamespace(**runpy.run_path(ROOT / "examples" / "post_training.py"))
    model, rows = example.Model(), [example.new_row(number) for number in range(6)]
    batch = example.roll_out(model, rows)
    expected = 0
    for number, row in enumerate(batch.unbind()):
        source = rows[number // example.GROUP]
        assert (row.chat, row.prompt.tolist()) == (source["chat"], source["prompt"])
        first = number - number % example.GROUP
        assert row.reward == (row.answer == source["wanted"]).float().mean()
        advantage = row.reward - batch.reward[first : first + example.GROUP].mean()
        tokens = torch.cat([row.prompt, row.answer])[None]
        logits = model(tokens, torch.ones_like(tokens).bool())[0, len(row.prompt) - 1 : -1]
        expected += advantage * torch.nn.functional.cross_entropy(
            logits, row.answer, reduction="sum"
        )
    loss = sum(example.loss_of(model, part) for part in batch.chunk(5))
    gradients = [torch.autograd.grad(x, list(model.parameters())) for x in (loss, expected)]
    assert len(set(batch.answer.lengths.tolist())) > 1 and expected != 0
    torch.testing.assert_close((loss, gradients[0]), (expected, gradients[1]), rtol=1e-4, atol=1e-5)


def test_ppo_learns():
    pytest.importorskip("gymnasium")
    first, last = map(int, re.findall(r"\d+", run_example("ppo.py", "--updates", "12")))
    assert last > 3 * first


def run_doctest(text, scope, name):
    test = doctest.DocTestParser().get_doctest(text, scope, name, name, 0)
    # Dynamo deletes its own globals later, and fails if they are gone.
    failed, _ = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, clear_globs=False)
    assert test.examples and not failed


PAGES = [
    page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if ">>>" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_doctest(re.sub(r"^```.*$", "", page.read_text(), flags=re.MULTILINE), {}, page.name)


def is_our_code(name, value):
    is_torchs = getattr(value, "__module__", "") == "torch.utils._pytree"
    is_borrowed = is_torchs or name.startswith(
        ("TreeSpec.", "Structure.", "Size.count", "Size.index")
    )
    return not is_borrowed and (callable(value) or isinstance(value, property))


def public_names():
    """Those that are our own, and not torch's, numpy's or a dict's."""
    modules = (ttorch, ttorch.pytree, ttorch.distributed, ttorch.numpy)
    found = {f"{m.__name__}.{n}": getattr(m, n) for m in modules for n in m.__all__}
    found |= {name: getattr(ttorch, name) for name in ("save_file", "load_file")}
    for cls in list(found.values()):
        for base in cls.__mro__ if isinstance(cls, type) else ():
            own = vars(base) if base.__module__.startswith("treetensor_cy") else ()
            for member in own:
                borrowed = any(hasattr(x, member) for x in (torch.Tensor, np.ndarray, dict))
                value = getattr(cls, member)
                if (
                    not member.startswith("_")
                    and not borrowed
                    and not inspect.ismemberdescriptor(value)
                ):
                    found.setdefault(f"{base.__name__}.{member}", value)
    return {name: x for name, x in found.items() if is_our_code(name, x)}


@pytest.mark.parametrize("name", public_names())
def test_each_public_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"np": np, "torch": torch, "ttorch": ttorch, "tnp": ttorch.numpy}
    scope |= {own: getattr(ttorch, own) for own in ttorch.__all__}
    with contextlib.ExitStack() as stack:
        if ".distributed." in name:
            store = (tmp_path / "store").as_uri()
            torch.distributed.init_process_group("gloo", store, world_size=1, rank=0)
            stack.callback(torch.distributed.destroy_process_group)
        run_doctest(public_names()[name].__doc__ or "", scope, name)
