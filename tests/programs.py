"""A seeded generator of training programs that are correct by construction, or have one fault planted.

Run it for long with `python tests/programs.py FIRST_SEED LAST_SEED`; it prints the seeds that fail.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import forks

LAYERS = [
    "nn.Linear(D, D)",
    "nn.Sequential(nn.Linear(D, D), nn.Tanh())",
    "nn.Sequential(nn.Linear(D, D), nn.LayerNorm(D), nn.GELU())",
    "nn.Sequential(nn.Linear(D, D), nn.LeakyReLU(0.2, inplace=True), nn.Dropout(0.1))",
    "nn.Sequential(nn.Linear(D, D, bias=False), nn.BatchNorm1d(D), nn.SiLU())",
    "nn.utils.parametrizations.weight_norm(nn.Linear(D, D))",
]
JOINS = [
    "h = layer(h)",
    "h = h + layer(h)",
    "h = layer(h).clone(); h += x",
    "h = checkpoint(layer, h, use_reentrant=False)",
    "h = torch.cat(layer(h).chunk(2, 1)[::-1], 1)",
    "g = layer(h); h = g + (g.round() - g).detach()",
    "h = torch.where(h > 0, layer(h), h * 0.5)",
    "h = layer(h) if torch.rand(()) < 0.8 else h",
]
LOSSES = [
    "F.mse_loss(out, y)",
    "(out - y).abs().mean()",
    "F.cross_entropy(out, y.argmax(1))",
    "((out - y).square().sum(1) + 1e-6).sqrt().mean()",
]
OPTIMIZERS = ["SGD(params, lr=0.02, momentum=0.9)", "Adam(params, lr=0.01)", "AdamW(params, lr=0.01, fused=True)"]
LOGS = [
    "S.log.append(loss.item())",
    "S.log.append(loss.detach())",
    "S.last = loss",
    "S.total = S.total + loss.detach()",
]
EXTRAS = [
    "pass",
    "nn.utils.clip_grad_norm_(params, 1.0)",
    "S.norm = sum(p.grad.norm() for p in params if p.grad is not None)",
    "with torch.no_grad(): S.average = 0.9 * S.average + 0.1 * model.head.weight",
]
# For each kind: the slots that it fills differently, and the name that the report must give.
FAULTS = {
    "stale-graph": ({"target": "S.target = model.gate.sigmoid()", "gate": "S.target"}, "target"),
    "carried-state": ({"carry": "self.state = h.tanh().mean(0)"}, "state"),
    "rebound-leaf": ({"after": "S.scale = S.scale.clamp(0.1, 9).tanh()"}, "scale"),
    "shared-forward": ({"before": "out.sum().backward()"}, "out"),
    "stepped-weights": ({"before": "model.head.weight.grad = torch.ones(D, D); optimizer.step()"}, "weight"),
    "inplace-overwrite": ({"squash": "h = h.sigmoid(); h *= 2"}, "h"),
    "graph-leak": ({"after": "S.kept.append(out)"}, "kept"),
    "needless-retain": ({"retain": "retain_graph=True"}, "loss"),
    "non-leaf-grad": ({"after": "S.seen = out.grad"}, "out"),
    "cut-graph": ({"gate": "torch.tensor(model.gate.sigmoid().tolist())"}, "gate"),
    "zero-gradient": ({"gate": "model.gate.round() + 1"}, "gate"),
    "nan-gradient": ({"before": "loss = loss + (out * 0).sqrt().sum()"}, "loss"),
    "aliased-snapshot": ({"best": "S.best = model.state_dict()"}, "best"),
    "uncleared-grad": ({"clear": "pass"}, None),
}
TEMPLATE = """\
import copy, hashlib, types
from torch.utils.checkpoint import checkpoint
D = {width}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([{layers}])
        self.head, self.gate, self.state = nn.Linear(D, D), nn.Parameter(torch.randn(D)), torch.zeros(D)
    def forward(self, x):
        h = x + self.state
{body}
        {carry}
        {squash}
        return self.head(h)
model = Net()
S = types.SimpleNamespace(log=[], kept=[], total=0, average=0, scale=torch.ones(D, requires_grad=True))
params = [*model.parameters(), S.scale]
optimizer = torch.optim.{optimizer}
def train_step(step):
    x, y = torch.randn(2, {batch}, D)
    out = model(x * ({gate}) * S.scale)
    loss = {loss}
    {before}
    (loss / {every}).backward({retain})
    if step % {every} == {every} - 1:
        {extra}
        optimizer.step()
        S.grads = [p.grad.clone() for p in params if p.grad is not None]
        {clear}
    {log}
    {after}
{target}
for step in range({steps}):
    train_step(step)
    if step == 3:
        {best}
    if step % 9 == 8:
        with torch.no_grad():
            model.eval()(torch.randn(3, D)), model.train()
model.load_state_dict(S.best)
print(hashlib.sha256(str([t.tolist() for t in (*S.grads, *params, torch.rand(2))]).encode()).hexdigest())
"""


def generate(seed, fault=None):
    pick = random.Random(seed).choice
    depth = pick([1, 2, 3])
    slots = {
        "width": pick([4, 6]),
        "layers": ", ".join(pick(LAYERS) for _ in range(depth)),
        "body": "\n".join(f"        layer = self.layers[{index}]; {pick(JOINS)}" for index in range(depth)),
        "carry": pick(["pass", "self.state = h.tanh().mean(0).detach()"]),
        "squash": pick(["pass", "h = h.sigmoid() * 2"]),
        "optimizer": pick(OPTIMIZERS),
        "batch": pick(["5", "4 + step % 3"]),
        "gate": "model.gate.sigmoid()",
        "loss": pick(LOSSES),
        "every": pick([1, 1, 2, 3]),
        "extra": pick(EXTRAS),
        "clear": pick(["optimizer.zero_grad()", "optimizer.zero_grad(set_to_none=False)"]),
        "log": pick(LOGS),
        "steps": pick([24, 48, 210]),
        "best": "S.best = copy.deepcopy(model.state_dict())",
        **dict.fromkeys(["before", "after", "target"], "pass"),
        "retain": "",
    }
    return forks.PRELUDE + TEMPLATE.format(**slots | (FAULTS[fault][0] if fault else {}))


def check(seed, fault=None):
    """What is wrong with gradsan's verdict on this program, or None."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(generate(seed, fault))
        options = ["--every-step"] * (seed % 3 == 0)
        watched = forks.forked("-m", "gradsan", "run", *options, "--json", "report.json", "train.py", cwd=folder)
        plain = forks.forked("train.py", cwd=folder)
        findings = json.loads(Path(folder, "report.json").read_text())["findings"]
    if (watched.status, watched.out) != (plain.status, plain.out) or (fault is None and plain.status):
        return f"the runs differ, or fail:\n{watched.err}"
    if fault is None:
        return watched.err if findings else None
    name = FAULTS[fault][1]
    right = findings and findings[0]["kind"] == fault and (name is None or name in str(findings[0]["name"]))
    return None if right else f"expected {fault}:\n{watched.err}"


def fault_for(seed):
    return list(FAULTS)[seed % len(FAULTS)]


if __name__ == "__main__":
    failures = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        for fault in (None, fault_for(seed)):
            if problem := check(seed, fault):
                failures += 1
                print(f"seed {seed}, {fault or 'correct'}: {problem}", flush=True)
    print(failures, "failures")
    sys.exit(bool(failures))
