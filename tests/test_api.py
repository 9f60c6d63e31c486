"""`gradsan.watch`, `gradsan.install` and `gradsan explain`."""

import re
import sys

import forks
import pytest
import torch

import gradsan
from gradsan._cli.main import main
from gradsan._kinds.registry import KINDS


def backward_twice():
    loss = torch.ones(2, requires_grad=True).exp().sum()
    loss.backward()
    loss.backward()


def patched_things():
    module = torch.nn.Module
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
    return [
        *(torch.autograd._engine_run_backward, torch.overrides.has_torch_function, torch.utils.weakref),
        *(module.eval, module.state_dict, module.load_state_dict, torch.optim.Optimizer.add_param_group),
        *(list(hooks), torch._C._len_torch_function_stack(), sys.getprofile(), list(sys.meta_path)),
    ]


def test_watch_explains_and_leaves_torch_as_it_was():
    before = patched_things()
    with pytest.raises(RuntimeError, match="second time") as raised, gradsan.watch(quiet=True) as watcher:
        backward_twice()
    (finding,) = watcher.findings
    assert (finding.kind, finding.severity, finding.name) == ("shared-forward", "error", "loss")
    assert finding.message in raised.value.__notes__[0]
    assert patched_things() == before


def test_having_watched_nothing_is_said(capsys):
    with gradsan.watch() as watcher:
        torch.ones(2).sum()
    assert watcher.findings == []
    assert "no backward pass was seen" in capsys.readouterr().err


def test_an_inner_watch_reports_to_the_outer_too():
    with gradsan.watch(quiet=True) as outer:
        with gradsan.watch(quiet=True) as inner, pytest.raises(RuntimeError):
            backward_twice()
        torch.ones(2, requires_grad=True).sum().backward()
    assert outer.findings == inner.findings != []
    assert "3 backward passes" in outer.notes[-1]


def test_install_watches_until_the_process_ends(tmp_path, write):
    source = """
        import gradsan
        assert gradsan.install() is gradsan.install()
        import torch
        w = torch.ones(2, requires_grad=True)
        target = w.exp()
        for step in range(2):
            (target * w).sum().backward()
    """
    write(source, prelude="")
    done = forks.fresh("train.py", cwd=tmp_path)
    assert done.status == 1
    assert len(re.findall(r"^error\[", done.err, re.M)) == 1
    assert "`target`" in done.err


def test_a_missing_private_name_is_said(tmp_path, write):
    write("torch.ones(1, requires_grad=True).sum().backward(); print('ran')")
    start = (
        "import torch, sys; del torch._C._get_function_stack_at; from gradsan._cli.main import main; sys.exit(main())"
    )
    done = forks.fresh("-c", start, "run", "train.py", cwd=tmp_path)
    assert (done.status, done.out) == (0, "ran\n")
    assert "cannot see single operations" in done.err
    assert "torch._C._get_function_stack_at" in done.err


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_has_a_page_whose_examples_are_right(kind, capsys, diagnose):
    assert main(["explain", kind]) == 0
    page = capsys.readouterr().out
    assert page.startswith(f"# {kind}\n")
    assert re.findall(r"^## (.*)", page, re.M) == ["Harm", "Example", "Repair", "Blind spots"]
    faulty, repaired = re.findall(r"```python\n(.*?)```", page, re.S)
    if "DistributedDataParallel" in faulty:
        return  # it takes two ranks, so test_ranks.py runs it
    if kind == "wrong-gradient":
        return  # only `verify` finds it, so test_verify_command.py runs it
    assert diagnose(faulty).findings[0]["kind"] == kind
    done = diagnose(repaired)
    assert (done.status, done.findings) == (0, []), done.err


def test_explain_lists_the_kinds_and_refuses_others(capsys):
    assert main(["explain"]) == 0
    assert re.findall(r"^[a-z-]+", capsys.readouterr().out, re.M) == list(KINDS)
    assert main(["explain", "leak"]) == 2
    assert ", ".join(KINDS) in capsys.readouterr().err
