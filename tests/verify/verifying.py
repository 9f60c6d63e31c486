"""Run programs under `gradsan verify`."""

import json
from dataclasses import dataclass

import forks

PRELUDE = f"""{forks.PRELUDE}import random
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

def train(layer, *parameters, iterations=3):
    first, last = nn.Linear(4, 8), nn.Linear(8, 1)
    optimizer = torch.optim.SGD([*first.parameters(), *last.parameters(), *parameters], lr=0.02)
    for x in torch.randn(iterations, 16, 4):
        loss = F.mse_loss(last(layer(first(x))), x[:, :1].abs())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

"""


@dataclass
class Verified(forks.Outcome):
    report: dict

    @property
    def alarms(self):
        return [finding for finding in self.report["findings"] if finding["severity"] != "advice"]

    @property
    def checks(self):
        return self.report["summary"]["checks"]

    def says(self, text):
        """Lines are wrapped, so white space does not count."""
        return text in " ".join(self.out.split())


def verify(folder, *arguments, device="cpu", **env):
    launcher = [] if device == "cpu" else ["-m", "simcuda"]
    report = folder / "report.json"
    command = [*launcher, "-m", "gradsan", "verify", "--json", report.name, *arguments]
    done = forks.forked(*command, cwd=folder, device=device, **env)
    return Verified(done.status, done.out, done.err, json.loads(report.read_text()) if report.exists() else {})


def verify_source(folder, source, *options, **how):
    (folder / "train.py").write_text(PRELUDE + source, encoding="utf-8")
    return verify(folder, *options, "train.py", **how)
