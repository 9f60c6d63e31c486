"""`nn.DataParallel` runs each forward pass in new threads, and these are watched."""

import forks
import pytest

PROGRAM = """
    import simcuda; simcuda.allow_data_parallel()
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.last = nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 3)
        def forward(self, x):
            hidden = self.norm(self.first(x)).sigmoid()
            FAULT
            return {"out": self.last(hidden)}
    net = Net().cuda()
    model = nn.DataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, 48):
        x = torch.rand(8, 3).cuda()
        loss = F.mse_loss(model(x)["out"], x)
        assert loss.isfinite()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(net.first.weight.tolist())
"""


def test_a_correct_program_computes_the_same_and_gets_no_finding(diagnose, tmp_path):
    done = diagnose(PROGRAM.replace("FAULT", "pass"), device="simulated")
    assert (done.status, done.findings) == (0, []), done.err
    assert "other threads" not in done.err
    assert done.out == forks.forked("train.py", cwd=tmp_path, device="simulated").out


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("hidden += 1", "inplace-overwrite"),
        ("if step == 45: hidden *= 2", "inplace-overwrite"),
        ("hidden = hidden.detach()", "cut-graph"),
        ("hidden = (hidden * 0).sqrt() + hidden", "nan-gradient"),
        ("hidden = (hidden - int(step == 45)).log()", "nan-gradient"),
    ],
)
def test_a_fault_in_a_replica_gets_its_line(diagnose, fault, kind):
    diagnose(PROGRAM.replace("FAULT", fault), device="simulated").only(kind, at=fault)


def test_an_error_in_a_replica_keeps_its_text_and_gets_its_line(diagnose):
    done = diagnose(PROGRAM.replace("FAULT", "torch.ones(2, requires_grad=True).add_(1)"), device="simulated")
    assert "Caught RuntimeError in replica 0" in done.err
    (finding,) = done.alarms
    assert "add_(1)" in finding["location"]["source"]
