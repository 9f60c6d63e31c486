"""A parameter's account holds through compiled code, and `--eager` shows its inside."""

import pytest

CUT = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 1)
        def forward(self, x):
            return self.second(self.first(x){cut})
    net = Net()
    model = torch.compile(net, backend="{backend}", fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(8):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    print(*model.state_dict())
"""


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_cut_inside_compiled_code_is_reported(diagnose, backend):
    done = diagnose(CUT.format(cut=".detach()", backend=backend))
    finding = done.only("cut-graph", "net.first.weight", at="model(torch")
    assert "--eager" in finding["fix"]["action"]
    assert [row["outcome"] for row in done.report["parameters"]].count("not-reached") == 2
    assert done.report["summary"]["backward_passes"] == 8


def test_where_their_use_is_not_known_it_is_advice(diagnose):
    (finding,) = diagnose(CUT.format(cut=".detach()", backend="eager")).findings
    assert (finding["severity"], "may use them" in finding["message"]) == ("advice", True)


def test_a_whole_compiled_model_gets_no_finding(diagnose):
    assert diagnose(CUT.format(cut="", backend="eager")).findings == []


@pytest.mark.parametrize(("options", "variables"), [(["--eager"], {}), ([], {"TORCH_COMPILE_DISABLE": "1"})])
def test_eagerly_the_line_is_found_and_the_state_dict_keeps_its_keys(diagnose, options, variables):
    done = diagnose(CUT.format(cut=".detach()", backend="inductor"), *options, **variables)
    done.only("cut-graph", "net.first.weight", at=".detach()")
    assert done.out.startswith("_orig_mod.first.weight")
    assert "compiled code" not in done.err
