"""The closing statement, and the table of parameters."""

import json

import pytest

from gradsan._findings import ParameterRow, Report
from gradsan._integrations import merging
from gradsan._report import json_format, parameters, terminal
from gradsan._report.html import page

EVERY_OUTCOME = """
    names = "trained unused cut zero unheld still frozen idle".split()
    net = nn.ModuleDict({name: nn.Linear(2, 1, bias=False) for name in names})
    net.frozen.requires_grad_(False)
    held = [net[name].weight for name in ("trained", "unused", "cut", "zero")]
    optimizer = torch.optim.SGD([{"params": held}, {"params": [net.still.weight], "lr": 0.0}], lr=0.5)
    for step in range(3):
        x = torch.ones(2)
        out = net.trained(x) + net.cut(x).detach() + 0 * net.zero(x) + net.unheld(x) + net.still(x) + net.frozen(x)
        optimizer.zero_grad()
        before = net.trained.weight.detach().clone()
        out.sum().backward()
        optimizer.step()
        if step == 1:
            size = max(before.norm(), net.trained.weight.norm())
            print(float(((net.trained.weight - before).norm() / size).detach()))
"""
PLAIN = """
    def main():
        net = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            net(torch.ones(2)).sum().backward()
            optimizer.step()
    main()
"""


def test_each_parameter_is_named_with_the_link_at_which_it_stopped(diagnose):
    done = diagnose(EVERY_OUTCOME, "--parameters")
    assert done.report["notes"][:-1] == [
        "1 of 6 parameters got a gradient and moved; 1 more is frozen; 1 more is in no optimizer and got no gradient",
        '`net["unused"].weight` had no use in any watched forward pass',
        '`net["cut"].weight` took part in the forward pass, but got no gradient',
        '`net["zero"].weight` got only gradients of zero',
        '`net["unheld"].weight` got a gradient that no update applied',
        '`net["still"].weight` had a gradient applied, but moved hardly or not at all',
    ]
    assert done.report["parameters"][0] == {
        "name": 'net["trained"].weight',
        "outcome": "trained",
        "values": 2,
        "dtype": "float32",
        "used": True,
        "gradient": pytest.approx(2**0.5),
        "update": pytest.approx(float(done.out), rel=1e-5),
        "optimizer": "optimizer",
    }
    assert list(parameters.HEADINGS) in [line.split() for line in done.err.splitlines()]


def test_a_model_that_has_died_is_still_in_the_statement(diagnose):
    done = diagnose(PLAIN)
    assert done.err.splitlines() == [
        "gradsan: all 2 parameters got a gradient and moved",
        "gradsan: saw 3 backward passes; found no fault",
    ]


@pytest.mark.parametrize("ending", ["raise KeyError", "raise SystemExit(1)"])
def test_a_program_that_ends_with_an_exception_is_not_called_clean(diagnose, ending):
    done = diagnose(f"{PLAIN}    {ending}\n")
    assert "stopped by" in done.report["notes"][-1]
    assert "found no fault" not in done.err


def test_a_short_run_that_trains_nothing_is_not_called_clean(diagnose):
    done = diagnose(PLAIN.replace("lr=0.1", "lr=0.0"))
    assert done.report["notes"][0] == "0 of 2 parameters got a gradient and moved"
    assert "found no fault" not in done.err


def test_compiled_code_is_mentioned_only_where_there_was_some(diagnose):
    compiled = PLAIN.replace("net(torch.ones(2))", "torch.compile(net, backend='eager')(torch.ones(2))")
    notes = diagnose(compiled).report["notes"]
    assert notes[0] == "all 2 parameters got a gradient and moved"
    assert "compiled code" in notes[1]


def transformer_rows():
    parts = ["attention.query", "attention.key", "attention.value", "attention.out", "up", "down", "norm", "gate"]
    names = [f"model.blocks[{block}].{part}.{kind}" for block in range(64) for part in parts for kind in ("w", "b")]
    return [ParameterRow(name, "zero-gradient" if name == names[500] else "trained", 10) for name in names]


@pytest.mark.parametrize("rows", [transformer_rows(), [ParameterRow(f"p{n}", "trained", 10) for n in range(1024)]])
def test_a_thousand_tensors_fit_a_screen_and_none_is_lost(rows):
    assert len(terminal.parameter_lines(Report(parameters=tuple(rows)))) <= 40
    lines = parameters.folded(rows, 36)
    assert sum(int(cells[1].replace(",", "")) for cells in lines) == len(rows) == 1024


def test_folding_keeps_the_odd_one_out_by_its_name():
    lines = parameters.folded(transformer_rows(), 36)
    assert [cells[0] for cells in lines if cells[-1] == "zero gradient"] == ["model.blocks[31].attention.value.w"]
    assert "model.blocks[*].attention.query" in [cells[0] for cells in lines]


def test_the_table_survives_json_and_merging_and_stays_text():
    report = Report(parameters=(ParameterRow("net['<b>\x1b']", "trained", 3, "float32", True, 0.5, 0.0, "opt"),))
    stored = json_format.parse(json_format.render(report), "report")
    assert stored.parameters == merging.merge([stored, stored]).parameters == report.parameters
    assert "&lt;b&gt;" in page.render(stored)
    assert "\x1b" not in str(terminal.parameter_lines(stored)[2][0][0])


def test_a_report_from_before_the_table_opens():
    old = json.dumps({"schema": 1, "findings": [], "notes": [], "summary": {}})
    assert json_format.parse(old, "report").parameters == ()
