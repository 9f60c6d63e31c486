"""The help for an overwritten value or stepped weights, followed to the letter, works."""

import re
import textwrap

import pytest
import torch
from torch import nn

from gradsan._findings import Finding, Fix, Place
from gradsan._report import terminal

MODEL = "torch.manual_seed(0)\nfirst, second = nn.Linear(3, 3), nn.Linear(3, 3)\nx = torch.randn(2, 3)\n"
GAN = """\
torch.manual_seed(0)
G, D = nn.Linear(2, 2), nn.Linear(2, 1)
opt_g, opt_d = torch.optim.SGD(G.parameters(), 0.1), torch.optim.SGD(D.parameters(), 0.1)
for z in torch.randn(3, 8, 2):
    score = D(G(z)).tanh()
    d_loss = score.mean()
    g_loss = -score.mean()
    opt_d.zero_grad()
    d_loss.backward(retain_graph=True)
    opt_d.step()
    opt_g.zero_grad()
    g_loss.backward()
    opt_g.step()
"""


def run(source):
    """The program's variables at its end."""
    variables = {"torch": torch, "nn": nn}
    with torch.random.fork_rng(devices=[]):
        exec(source, variables)
    return variables


def code_in(fix):
    return re.findall(r"`([^`]+)`", fix["action"])


def line(done, text):
    return next(number for number, source in enumerate(done.lines, 1) if text in source)


@pytest.mark.parametrize(
    ("start", "store", "result", "keeps_store"),
    [
        ("h = first(x).tanh()", "h[i] = second(h[i])", "h", False),
        ("h = first(x).tanh()", "h[i] += h[1 - i].square()", "h", False),
        ("h = first(x).tanh()", "h[i, 0] = 0", "h", True),
        ("h = [first(row).tanh() for row in x]", "h[i] += second(h[1 - i])", "h[1]", False),
    ],
)
def test_the_code_in_the_help_computes_the_same_values(diagnose, start, store, result, keeps_store):
    def program(statements, end):
        return f"{MODEL}{start}\nfor i in range(2):\n    {statements}\nresult = {result}\n{end}"

    backward = "result.sum().backward()"
    finding = diagnose(program(store, backward)).only("inplace-overwrite", "h", "out-of-place")
    statements = code_in(finding["fix"]) + ([store] if keeps_store else [])
    repaired = run(program("; ".join(statements), backward))
    assert torch.equal(repaired["result"], run(program(store, ""))["result"])
    assert repaired["first"].weight.grad.any()


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("h = (first(x).tanh(), x)\nh[0][:1] = 0\nh[0].sum().backward()", "a `.clone()` of `h[0]`, and go on"),
        (
            "hs = [first(x).tanh()]\nfor h in hs: h += 1\nhs[0].sum().backward()",
            "append `.clone()` to the result of `tanh`",
        ),
        (
            "def damp(h): h *= 2\nh = first(x).tanh()\ndamp(h)\nh.sum().backward()",
            "write `h = h * 2`, then return `h`",
        ),
        (
            "def f():\n    y = first(x)\n    x[0] = 0\n    return y + x\nf().sum().backward()",
            "use a `.clone()` of it in",
        ),
        (
            "a, b = first(x).tanh(), second(x).exp()\na += 1\nb += 1\n(a + b).sum().backward()",
            "write `a = a + 1`",
        ),
    ],
    ids=["item of a tuple", "alias", "argument", "global", "second write"],
)
def test_a_name_is_given_a_new_tensor_only_where_that_is_enough(diagnose, source, advice):
    assert advice in diagnose(MODEL + source).only("inplace-overwrite")["fix"]["action"]


def test_a_write_in_a_reentrant_checkpoint(diagnose):
    source = """
        from torch.utils.checkpoint import checkpoint
        def block(x):
            x = x * 2
            x -= 1
            y = first(x).sigmoid()
            y += 1
            return y
        checkpoint(block, x.requires_grad_(), use_reentrant=True).sum().backward()
    """
    finding = diagnose(MODEL + textwrap.dedent(source)).only("inplace-overwrite", "y", at="y += 1")
    assert "checkpoint" in finding["notes"][0]


@pytest.mark.parametrize(
    ("source", "repair"),
    [
        ("total = torch.zeros((), requires_grad=True)\ntotal += first(x).sum()", "remove"),
        ("x.requires_grad_()\nx += first.bias", "out-of-place"),
        ("x.requires_grad_()\n(g,) = torch.autograd.grad(first(x).sum(), x)\nx += g.sign()", "update-in-place"),
        ("first.weight.copy_(0.9 * first.weight + 0.1 * second.weight)", "update-in-place"),
    ],
)
def test_the_repair_of_a_write_to_a_leaf_fits_its_purpose(diagnose, source, repair):
    diagnose(MODEL + source).only("inplace-overwrite", fix=repair)


def test_both_repairs_of_a_gan_leave_the_critic_its_own_gradient(diagnose):
    done = diagnose(GAN)
    finding = done.only("stepped-weights", "D.weight", "recompute")
    score, g_loss, step = (line(done, text) for text in ("score =", "g_loss =", "opt_d.step"))
    assert finding["fix"]["action"].endswith(f"run lines {score} and {g_loss} again after line {step}")
    again = f"{done.lines[step - 1]}\n{done.lines[score - 1]}\n{done.lines[g_loss - 1]}"
    (inputs,) = code_in(finding["alternatives"][0])
    moved = GAN.replace("    opt_d.step()\n", "").replace(
        "g_loss.backward()", f"g_loss.backward({inputs}); opt_d.step()"
    )

    def critic_after_one_round(source):
        return run(source + "    break")["D"].weight

    alone = critic_after_one_round(GAN.replace("g_loss.backward()", "pass"))
    assert torch.equal(critic_after_one_round(GAN.replace(done.lines[step - 1], again)), alone)
    assert torch.equal(critic_after_one_round(moved), alone)
    assert not torch.equal(critic_after_one_round(moved.replace(inputs, "")), alone)


def test_the_first_loss_s_gradient_in_the_other_model_is_mentioned_only_if_it_stays(diagnose):
    finding = diagnose(GAN.replace("    opt_g.zero_grad()\n", "")).only("stepped-weights")
    assert "also call `opt_g.zero_grad()`" in finding["fix"]["action"]


def test_the_loss_is_named_after_its_own_part_of_a_tuple(diagnose):
    source = GAN.replace("d_loss = score.mean()\n    g_loss = -", "d_loss, g_loss = score.mean(), -")
    assert "the backward of `g_loss`" in diagnose(source).only("stepped-weights")["message"]


def test_a_step_before_the_only_backward_is_moved(diagnose):
    source = "optimizer = torch.optim.SGD(second.parameters(), 0.1)\nfor row in x:\n"
    source += "    loss = second(first(row)).sum()\n    optimizer.step()\n    loss.backward()"
    finding = diagnose(MODEL + source).only("stepped-weights", fix="reorder")
    assert "inputs" not in finding["fix"]["action"]


@pytest.mark.parametrize("action", ["to do so, detach `PATH`", "to do so, write `PATH.detach_()`"])
def test_long_paths_are_printed_whole_once(action):
    path = "model." + "variational_strategy." * 4 + "weight"
    file = "/usr/lib/python3/site-packages/" + "package/" * 8 + "module.py"
    fix = Fix("detach", f"line 3 of {file} needs `{path}`", action.replace("PATH", path))
    finding = Finding("stale-graph", "error", f"`{path}` is old", path, Place(file, 3), fix=fix)
    text = terminal.render_finding(finding)
    assert (text.count(path), text.count(file)) == (1, 1)
    assert "`model...variational_strategy.weight` is old" in text
