"""Fragments whose indentation was lost in pasting."""

import json
from pathlib import Path

import pytest

from gradsan._static import checker, flattened, indentation

CASES = Path(__file__).parents[1] / "cases"
STALE = """anchor = encoder(reference)
for batch in loader:
optimizer.zero_grad()
loss = (encoder(batch) - anchor).pow(2).sum()
loss.backward()
optimizer.step()
"""
MODEL = """class Net(nn.Module):
def __init__(self):
super().__init__()
self.cell = nn.GRUCell(2, 2)
self.state = torch.zeros(1, 2)
def forward(self, x):
self.state = self.cell(x,
self.state)
return self.state
net = Net()
for x in loader:
net(x).sum().backward()
"""
# With backward after the loop this is right, and with backward inside it is not.
UNROLLED = """for x in sequence:
hidden = cell(x, hidden)
loss = hidden.sum()
loss.backward()
"""


@pytest.mark.parametrize(("text", "kind", "line"), [(STALE, "stale-graph", 1), (MODEL, "carried-state", 7)])
def test_a_fault_that_all_readings_have_is_reported_with_the_assumption(text, kind, line):
    imports = "import torch; from torch import nn\n"
    (finding,) = flattened.check("<stdin>", imports + text).findings()
    assert (finding.kind, finding.location.line) == (kind, line + 1)
    assert "indentation was lost" in finding.notes[-1]


def test_where_the_readings_disagree_it_says_that_the_indentation_is_lost():
    outcome = flattened.check("<stdin>", UNROLLED)
    assert (outcome.findings(), "indentation seems to be lost" in outcome.problems[0]) == ([], True)


@pytest.mark.parametrize("text", ["x = 1\n", "for x in y:\n    z = x\n", "if x: y = {1:\n2}\nz = 3\n", "for x in y:\n"])
def test_other_text_is_not_taken_for_flattened(text):
    assert not indentation.is_flat(text)


@pytest.mark.slow
def test_flattening_a_founding_case_adds_no_finding():
    def found(outcome):
        return {(finding.kind, finding.location.line) for finding in outcome.findings()}

    founding = [path.parent for path in CASES.glob("*/case.json") if json.loads(path.read_text()).get("founding")]
    programs = [program for case in founding for program in case.glob("*.py")]
    programs = sorted(programs, key=lambda program: (program.stat().st_size, program))[:12]
    assert programs
    for program in programs:
        text = program.read_text()
        flat = "\n".join(line.lstrip() for line in text.split("\n"))
        if indentation.is_flat(flat):
            assert found(flattened.check("<stdin>", flat)) <= found(checker.check_text("<stdin>", text.encode())), (
                program
            )
