"""The data that findings carry, and the page as text. No browser is needed."""

import dataclasses
import gc
import json
import re
import weakref

import forks
import pytest
import torch

import gradsan
from gradsan import _folding
from gradsan._findings import Report
from gradsan._report import json_format
from gradsan._report.html import page

CARRIED = """
    cell, state = nn.Linear(4, 4), torch.zeros(2, 4)
    optimizer = torch.optim.SGD(cell.parameters(), 0.1)
    for step in range(60):
        state = torch.tanh(cell(state.detach() if step < {start} else state))
        loss = state.square().sum()
        loss.backward()
        optimizer.step()
"""


def cells(picture):
    return {(picture["columns"][cell["column"]]["title"], cell["name"]): cell for cell in picture["cells"]}


def crossings(picture):
    keys, listed = list(cells(picture)), picture["cells"]
    return [(keys[a], keys[b]) for a, b in picture["edges"] if listed[a]["column"] != listed[b]["column"]]


@pytest.mark.parametrize("start", [1, 45], ids=["watched", "unwatched"])
def test_a_carried_graph(drawn, start):
    picture = drawn(CARRIED.format(start=start))[0]["picture"]
    old, new = (f"iteration {start}", "state"), (f"iteration {start + 1}", "state")
    states = {key: cell["state"] for key, cell in cells(picture).items()}
    assert states == {old: "freed", new: "live", (new[0], "loss"): "live"}  # as before the failing pass
    assert crossings(picture) == [(old, new)]
    kinds = {kind["name"]: kind["shapes"] for kind in cells(picture)[old]["operations"]}
    assert kinds == {"T": ["[4, 4]"], "Addmm": ["[2, 4]"], "Tanh": ["[2, 4]"]}
    assert set(cells(picture)[old]["leaves"]) == {"cell.weight", "cell.bias"}


def test_a_graph_from_before_the_loop_with_its_bytes(drawn):
    finding, _ = drawn("""
        def features(x):
            return x.exp()

        x, w = torch.ones(100, requires_grad=True), nn.Parameter(torch.ones(100))
        table = features(x)
        optimizer = torch.optim.SGD([w, x], 0.1)
        for step in range(3):
            loss = (table + w).sum()
            loss.backward(retain_graph=True)
            optimizer.step()
    """)
    table = cells(finding["picture"])["before the loop", "table"]
    assert (table["state"], table["saved_bytes"], table["built"]) == ("retained", 400, True)
    assert crossings(finding["picture"]) == [(("before the loop", "table"), ("iteration 2", "loss"))]


def test_many_iterations_fold_into_few_columns_in_order(drawn):
    finding, _ = drawn("""
        w, total = nn.Parameter(torch.ones(2)), torch.zeros(2)
        for step in range(600):
            total = (total + w).tanh() if step == 598 else total + w
            total.sum().backward()
    """)
    picture = finding["picture"]
    assert len(picture["columns"]) <= 5
    assert sum(cell["count"] for cell in picture["cells"]) == 602
    assert all(picture["cells"][a]["column"] <= picture["cells"][b]["column"] for a, b in picture["edges"])


def test_many_lines_fold_around_the_fault(drawn):
    lines = "".join(f"    x = x.sin() + {number}\n" for number in range(300))
    head = "w, memory = nn.Parameter(torch.ones(2)), 0\nfor step in range(2):\n    x = w\n"
    finding, html = drawn(f"{head}{lines}    memory = x * memory\n{lines}    (x + memory).sum().backward()\n")
    picture = finding["picture"]
    assert len(picture["rows"]) <= 14 and sum(row["lines"] for row in picture["rows"]) == 602
    assert "memory = x * memory" in [row["place"]["source"] for row in picture["rows"] if row["place"]]
    assert len(json.dumps(picture)) < 20_000 and len(html) < 60_000


def test_the_way_of_a_gradient(drawn):
    finding, _ = drawn("""
        w = nn.Parameter(torch.ones(3))
        optimizer = torch.optim.SGD([w], 0.1)
        for step in range(10):
            rounded = (w * 2).round()
            loss = (rounded * 5).sum()
            loss.backward()
            optimizer.step()
    """)
    steps = [(step["operation"], step["name"], step["size"], step["turn"]) for step in finding["picture"]["steps"]]
    assert steps == [
        ("Sum", "loss", 1, False),
        ("Mul", None, 1, False),
        ("Round", "rounded", 5, True),
        ("Mul", None, 0, False),
        ("leaf", "w", 0, False),
    ]


def test_a_nan_is_stored_as_json_and_drawn(drawn):
    finding, html = drawn("""
        w = nn.Parameter(torch.zeros(3))
        optimizer = torch.optim.SGD([w], 0.1)
        (w * w).sum().sqrt().backward()
        optimizer.step()
    """)
    assert finding["picture"]["steps"][-1]["size"] == "nan"
    assert "◂ hands on inf" in html


def test_a_faint_gradient_is_drawn(drawn):
    finding, html = drawn("""
        net = nn.Sequential(*[layer for _ in range(16) for layer in (nn.Linear(4, 4), nn.Sigmoid())])
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        for step in range(20):
            optimizer.zero_grad()
            net(torch.randn(8, 4)).sum().backward()
            optimizer.step()
    """)
    steps = finding["picture"]["steps"]
    assert (steps[0]["size"], steps[-1]["size"]) == (1, finding["measures"]["gradient_size"])
    assert len(steps) <= 16 and "The gradient on its way" in html


def test_a_leak(drawn):
    finding, html = drawn("""
        w, outputs = nn.Parameter(torch.ones(1000)), []
        for step in range(30):
            w.sum().backward()
            outputs.append(w.exp())
    """)
    samples = finding["picture"]["samples"]
    assert [nbytes - samples[0][2] for _, _, nbytes in samples] == [4000 * turn for turn, _, _ in samples]
    assert len(samples) > 2 and "memory held" in html


def test_a_picture_keeps_no_graph():
    w, state = torch.ones(2, requires_grad=True), torch.ones(2)
    with gradsan.watch(quiet=True) as watcher:
        try:
            for _ in range(2):
                state = (state * w).tanh()
                state.grad_fn.metadata["mark"] = torch.nn.Identity()
                mark = weakref.ref(state.grad_fn.metadata["mark"])
                state.sum().backward()
        except RuntimeError:
            del state
    gc.collect()
    assert watcher.findings[0].picture["type"] == "graph"
    assert mark() is None


def test_a_stored_report_gives_the_same_page_without_torch(drawn, tmp_path):
    _, html = drawn(CARRIED.format(start=1))
    program = (
        "import sys; from gradsan._report import json_format; from gradsan._report.html import page\n"
        "report = json_format.parse(open('report.json').read(), 'report.json')\n"
        "sys.stdout.buffer.write(page.render(report).encode()); assert 'torch' not in sys.modules"
    )
    done = forks.fresh("-c", program, cwd=tmp_path)
    assert (done.status, done.out) == (0, html), done.err


def test_unknown_or_damaged_pictures_give_way_to_events_and_many_findings_fit(drawn, tmp_path):
    drawn(CARRIED.format(start=1))
    finding = json_format.parse((tmp_path / "report.json").read_text(), "report.json").findings[0]
    plain = page.render(Report((dataclasses.replace(finding, picture=None),)))
    assert "link crossing" in plain and "The graph of" not in plain
    for damage in ({"version": 99}, {"type": "other"}, {"edges": [[0, 99]]}, {"rows": None}, {"cells": [{}]}):
        damaged = dataclasses.replace(finding, picture={**finding.picture, **damage})
        assert page.render(Report((damaged,))) == plain
    crowded = page.render(Report((finding,) * 200))
    assert len(crowded.encode()) < 1_000_000
    assert crowded.count("<section") == 200 > crowded.count("<figure") > 20


def test_check_draws_events(write, tmp_path):
    path = write(CARRIED.replace("state.detach() if step < {start} else ", ""))
    done = forks.forked("-m", "gradsan", "check", "--html", "report.html", path.name, cwd=tmp_path)
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert done.status == 1 and "link crossing" in html
    assert re.findall('class="heading"[^>]*>([^<]+)', html)[:2] == ["iteration 1", "iteration 2"]


def test_no_findings_keeps_the_notes():
    html = page.render(Report(notes=("no backward pass was seen",)))
    assert "no findings" in html and "no backward pass was seen" in html


@pytest.mark.parametrize("count", [1, 7, 8, 1000])
def test_folding_loses_nothing(count):
    runs = _folding.runs(count, [count // 2, 0], 7)
    assert [index for run in runs for index in run] == list(range(count))
    assert len(runs) <= 7 and range(count // 2, count // 2 + 1) in runs
