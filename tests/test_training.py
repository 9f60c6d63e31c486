"""Whether the model trains: each link of a parameter's account, and correct programs that look like a broken one."""

import textwrap

import pytest

SETUP = """
import copy
body, head = nn.Linear(4, 20), nn.Linear(20, 1)
model = nn.Sequential(body, nn.Tanh(), head)
def loss_of(net=model):
    x = torch.randn(8, 4).to(next(net.parameters()))
    return (net(x).float() - x[:, :1].float()).square().mean()
def train(optimizer, loss=loss_of, steps=24, before=lambda step: None, after=lambda step: None):
    for step in range(steps):
        optimizer.zero_grad()
        loss().backward()
        before(step)
        optimizer.step()
        after(step)
SGD, Adam = torch.optim.SGD, torch.optim.Adam
"""
# For each program: the kind, a part of the line that it must point at, and a part of its message or repair.
FAULTY = {
    "head left out of a hand-written update": (
        """
        for step in range(12):
            model.zero_grad()
            loss_of().backward()
            with torch.no_grad():
                for p in body.parameters():
                    p -= 0.1 * p.grad
        """,
        ("untrained-parameter", "nn.Linear(20, 1)", "`head.weight`"),
    ),
    "layers in a plain dict": (
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.stem = nn.Linear(4, 4)
                self.heads = {"value": nn.Linear(4, 1)}
            def forward(self, x): return self.heads["value"](self.stem(x))
        net = Net()
        train(Adam(net.parameters()), lambda: loss_of(net))
        """,
        ("untrained-parameter", "self.heads =", "ModuleDict"),
    ),
    "second optimizer never steps": (
        """
        head_optimizer = Adam(head.parameters())
        train(Adam(body.parameters()), after=lambda step: head_optimizer.zero_grad())
        """,
        ("untrained-parameter", "head_optimizer = ", "`head_optimizer.step()`"),
    ),
    "model inside a function that has returned": (
        """
        def main():
            net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
            train(Adam(net.parameters(), lr=0.0), lambda: loss_of(net), steps=60)
        main()
        """,
        ("lost-update", "optimizer.step()", "the learning rate is 0"),
    ),
    "a plain tensor on a module": (
        """
        head.gain = torch.ones(1, requires_grad=True)
        train(Adam(model.parameters()), lambda: loss_of() * head.gain.sum())
        """,
        ("untrained-parameter", "head.gain =", "`nn.Parameter`"),
    ),
    "a layer made in forward": (
        """
        class Net(nn.Module):
            def forward(self, x): return nn.Linear(20, 1)(body(x))
        train(Adam(body.parameters()), lambda: Net()(torch.randn(8, 4)).square().mean())
        """,
        ("untrained-parameter", "def forward", "`__init__`"),
    ),
    "master weights never copied back": (
        """
        masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
        def hand_over(step):
            for master, p in zip(masters, model.parameters()):
                master.grad = p.grad.clone()
            model.zero_grad()
        train(Adam(masters), before=hand_over)
        """,
        ("untrained-parameter", "Adam(masters)", "copy those back"),
    ),
    "one optimizer given the other's parameters": (
        """
        for_body, for_head = Adam(body.parameters()), Adam(body.parameters())
        train(for_body, after=lambda step: (for_head.zero_grad(), head(torch.ones(20)).backward(), for_head.step()))
        """,
        ("untrained-parameter", "nn.Linear(20, 1)", "`head.weight`"),
    ),
    "step outside the loop over batches": (
        """
        optimizer = Adam(model.parameters())
        for epoch in range(4):
            for batch in range(70):
                optimizer.zero_grad()
                loss_of().backward()
            optimizer.step()
        """,
        ("discarded-grad", "zero_grad", "pass after pass"),
    ),
    "clipped and then cleared": (
        """
        def clip(step):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            model.zero_grad()
        train(Adam(model.parameters()), before=clip)
        """,
        ("discarded-grad", "model.zero_grad", "before the update can use it"),
    ),
    "fused step in bfloat16": (
        "train(Adam(model.bfloat16().parameters(), lr=1e-7, fused=True))",
        ("lost-update", "optimizer.step()", "bfloat16"),
    ),
    "bfloat16 under long accumulation": (
        """
        optimizer = Adam(model.bfloat16().parameters(), lr=1e-7)
        for step in range(200):
            loss_of().backward()
            if step % 16 == 15:
                optimizer.step(), optimizer.zero_grad()
        """,
        ("lost-update", "optimizer.step()", "bfloat16"),
    ),
    "a rate too small for float32": (
        "train(SGD(model.parameters(), lr=1e-14))",
        ("lost-update", "optimizer.step()", "1e-14"),
    ),
    "hand-written clearing between two losses": (
        """
        for step in range(8):
            loss_of().backward()
            for p in model.parameters():
                if p.grad is not None:
                    p.grad.zero_()
            (2 * loss_of()).backward()
            with torch.no_grad():
                for p in model.parameters():
                    p -= 0.01 * p.grad
                    p.grad = None
        """,
        ("discarded-grad", "p.grad.zero_()", "cleared before any update"),
    ),
    "zeros written in each of sixteen micro-batches": (
        """
        optimizer = SGD(model.parameters(), lr=0.01)
        for step in range(64):
            optimizer.zero_grad(set_to_none=False)
            loss_of().backward()
            if step % 16 == 15:
                optimizer.step()
        """,
        ("discarded-grad", "zero_grad", "15 of every 16"),
    ),
    "advantage not detached": (
        """
        actor, critic = nn.Linear(4, 1), nn.Linear(4, 1)
        for_actor, for_critic = SGD(actor.parameters(), lr=0.01), SGD(critic.parameters(), lr=0.01)
        for x in torch.randn(10, 8, 4):
            for_actor.zero_grad(), for_critic.zero_grad()
            (critic(x) - 1).square().mean().backward()
            (actor(x) * (1 - critic(x))).mean().backward()
            for_actor.step(), for_critic.step()
        """,
        ("stray-grad", "actor(x) *", "`critic.weight`"),
    ),
    "fused step after clipping too soon": (
        """
        optimizer, scaler = Adam(model.parameters(), fused=True), torch.amp.GradScaler(body.weight.device.type)
        for step in range(8):
            optimizer.zero_grad()
            scaler.scale(loss_of()).backward()
            nn.utils.clip_grad_value_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        """,
        ("scaled-grad", "clip_grad_value_", "unscale_(optimizer)"),
    ),
    "mask applied in place": (
        """
        def mask(step):
            for p in model.parameters():
                p.grad.data.mul_(p.grad.abs() > 1e9)
        train(Adam(model.parameters()), before=mask)
        """,
        ("zero-gradient", "mul_(", "masked to zero"),
    ),
    "frozen for good after one step": (
        "train(Adam(model.parameters()), after=lambda step: body.requires_grad_(False))",
        ("cut-graph", "requires_grad_(False)", "first iteration only"),
    ),
    "cache detached after its first use": (
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.logits, self.out, self.mix = nn.Parameter(torch.randn(4)), nn.Linear(4, 1), None
            def forward(self, x):
                self.mix = self.logits.softmax(0) if self.mix is None else self.mix.detach()
                return self.out(x * self.mix)
        net = Net()
        train(Adam(net.parameters()), lambda: loss_of(net))
        """,
        ("cut-graph", "self.mix.detach()", "first iteration only"),
    ),
    "cache filled by an evaluation": (
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.logits, self.out, self.mix = nn.Parameter(torch.randn(4)), nn.Linear(4, 1), None
            def forward(self, x):
                if self.mix is None:
                    self.mix = self.logits.softmax(0)
                return self.out(x * self.mix)
        net = Net()
        with torch.no_grad():
            loss_of(net)
        train(Adam(net.parameters()), lambda: loss_of(net))
        """,
        ("cut-graph", "torch.no_grad()", "stored result"),
    ),
    "optimizer made in the loop": (
        "for step in range(12): train(Adam(model.parameters(), lr=0.1 / (step + 1)), steps=1)",
        ("remade-optimizer", "Adam(", "`Adam` keeps a state"),
    ),
    "stops at a late NaN": (
        """
        optimizer = SGD(model.parameters(), lr=0.01)
        for step in range(200):
            variance = loss_of() * 0 + 100.5 - step
            loss = variance.sqrt() + loss_of()
            if loss.isnan():
                break
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        """,
        ("nan-gradient", "sqrt()", "--steps"),
    ),
}
CORRECT = {
    "a loaded backbone beside a trained head": """
        body.load_state_dict(nn.Linear(4, 20).state_dict())
        train(Adam(head.parameters()))
    """,
    "a random target network": """
        target = nn.Linear(4, 1)
        def loss():
            x = torch.randn(8, 4)
            return F.mse_loss(model(x), target(x))
        train(Adam(model.parameters()), loss)
    """,
    "a random teacher under kl_div": """
        student, teacher = nn.Linear(4, 3), nn.Linear(4, 3)
        def loss():
            x = torch.randn(8, 4)
            return F.kl_div(student(x).log_softmax(1), teacher(x).softmax(1), reduction="batchmean")
        train(Adam(student.parameters()), loss)
    """,
    "an input optimised through a random model": """
        x = nn.Parameter(torch.randn(8, 4))
        train(Adam([x]), lambda: model(x).square().mean())
    """,
    "gates whose gradient measures importance": """
        gates, importance = nn.Parameter(torch.ones(20)), torch.zeros(20)
        loss = lambda: head(body(torch.randn(8, 4)) * gates).square().mean()
        train(Adam(model.parameters()), loss, after=lambda step: importance.add_(gates.grad.abs()))
    """,
    "two phases with an optimizer each": """
        train(Adam(head.parameters()), steps=50)
        train(Adam(model.parameters()), steps=10)
    """,
    "two phases whose optimizers are made at the start": """
        first, second = Adam(head.parameters()), Adam(body.parameters())
        train(first, steps=50)
        train(second, steps=10)
    """,
    "accumulation over more than a window": """
        optimizer = SGD(model.parameters(), lr=0.01)
        for step in range(130):
            loss_of().backward()
            if step % 64 == 63:
                optimizer.step(), optimizer.zero_grad()
    """,
    "a long warm-up in bfloat16": """
        optimizer = Adam(model.bfloat16().parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step / 300) ** 4)
        train(optimizer, steps=300, after=lambda step: scheduler.step())
    """,
    "a warm-up that is stepped once an epoch": """
        optimizer = Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: epoch / 3)
        for epoch in range(2):
            train(optimizer, steps=60)
            scheduler.step()
    """,
    "one group frozen by a rate of zero": """
        train(Adam([{"params": body.parameters(), "lr": 0.0}, {"params": head.parameters()}]))
    """,
    "one optimizer frozen by a rate of zero": """
        frozen = Adam(body.parameters(), lr=0.0)
        train(Adam(head.parameters()), after=lambda step: (frozen.step(), frozen.zero_grad()))
    """,
    "a long first phase for one of two optimizers": """
        late = Adam(body.parameters())
        train(Adam(head.parameters()), steps=430, after=lambda step: (step > 420 and late.step(), late.zero_grad()))
    """,
    "the closure of L-BFGS": """
        optimizer, x = torch.optim.LBFGS(model.parameters(), max_iter=14), torch.randn(32, 4)
        def closure():
            optimizer.zero_grad()
            loss = (model(x) - x.prod(1, True)).square().mean()
            loss.backward()
            return loss
        for step in range(6):
            optimizer.step(closure)
    """,
    "a pass for the norm that clipping returns": """
        norms = []
        def loss():
            loss_of().backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1e9))
            model.zero_grad()
            return loss_of()
        train(Adam(model.parameters()), loss)
    """,
    "a centre loss with an optimizer of its own": """
        centres = nn.Parameter(torch.randn(20))
        for_centres = SGD([centres], lr=0.1)
        def pull(step):
            for_centres.zero_grad()
            (body(torch.randn(8, 4)) - centres).square().mean().backward()
            for_centres.step()
        train(Adam(model.parameters()), before=pull)
    """,
    "one tensor frozen by a mask": "train(Adam(model.parameters()), before=lambda step: body.weight.grad.mul_(0))",
    "an embedding of which one row is used": """
        for sparse in (False, True):
            table = nn.Embedding(5000, 4, sparse=sparse)
            train(SGD(table.parameters(), lr=0.1), lambda: table(torch.tensor([1234])).square().sum())
    """,
    "adversarial training": """
        def loss():
            x = torch.randn(8, 4, requires_grad=True)
            model(x).sum().backward()
            model.zero_grad()
            return model(x.detach() + 0.1 * x.grad.sign()).square().mean()
        train(Adam(model.parameters()), loss)
    """,
    "a pass that only serves a hook": """
        seen = []
        head.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0].norm()))
        def loss():
            loss_of().backward()
            model.zero_grad()
            return loss_of()
        train(Adam(model.parameters()), loss)
    """,
    "two losses for a backbone's and a head's optimizer": """
        for_body, for_head = Adam(body.parameters()), Adam(head.parameters())
        for step in range(30):
            model.zero_grad()
            loss_of().backward()
            model(torch.randn(8, 4)).abs().mean().backward()
            for_body.step(), for_head.step()
    """,
    "a penalty on the head's weights": """
        for_body, for_head = Adam(body.parameters()), Adam(head.parameters())
        for step in range(12):
            model.zero_grad()
            loss_of().backward()
            head.weight.abs().sum().backward()
            for_body.step(), for_head.step()
    """,
    "a gradient penalty with a backward of its own": """
        critic = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(), nn.Linear(8, 8), nn.LeakyReLU(), nn.Linear(8, 1))
        def loss():
            x = torch.randn(8, 4, requires_grad=True)
            (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
            (slope.norm(dim=1) - 1).square().mean().backward()
            return loss_of(critic)
        train(Adam(critic.parameters()), loss)
    """,
    "unscaled, clipped hard, and fused": """
        optimizer, scaler = Adam(model.parameters(), fused=True), torch.amp.GradScaler(body.weight.device.type)
        for step in range(16):
            optimizer.zero_grad()
            scaler.scale(loss_of()).backward()
            if step < 8:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1e-4)
            scaler.step(optimizer)
            scaler.update()
    """,
    "unscaled by hand": """
        scaler = torch.amp.GradScaler(body.weight.device.type)
        def unscale(step):
            for p in model.parameters():
                p.grad /= scaler.get_scale()
        train(SGD(model.parameters(), lr=0.01), lambda: scaler.scale(loss_of()), before=unscale)
    """,
    "an optimizer that needs no gradient": """
        class Jitter(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    p.add_(0.01 * torch.randn_like(p))
        optimizer = Jitter(model.parameters(), {})
        for step in range(30):
            loss_of(), optimizer.step()
    """,
    "an inner optimizer for each task": """
        for task in range(12):
            start = copy.deepcopy(model.state_dict())
            train(Adam(model.parameters()), steps=1)
            model.load_state_dict({name: (start[name] + value) / 2 for name, value in model.state_dict().items()})
    """,
    "plain SGD made in the loop": "for step in range(12): train(SGD(model.parameters(), lr=0.01), steps=1)",
    "a learned first state, and chunks of one sequence": """
        first = nn.Parameter(torch.zeros(20))
        state = [first]
        def loss():
            hidden = (body(torch.randn(4)) + state[0]).tanh()
            state[0] = hidden.detach()
            return head(hidden).square().sum()
        train(Adam([first, *model.parameters()]), loss)
    """,
    "a clearing that is made twice": """
        def clear(step):
            model.zero_grad()
            for p in model.parameters():
                if p.grad is not None:
                    p.grad.zero_()
        train(Adam(model.parameters()), after=clear)
    """,
}
ON_DEVICE = "torch.set_default_device('cuda')\n"


def program(source, start=""):
    return start + SETUP + textwrap.dedent(source)


def check_fault(done, kind, at, words):
    finding = done.only(kind, at=at)
    assert words in " ".join([finding["message"], *finding["notes"], *map(str, finding["fix"].values())]), done.err


@pytest.mark.parametrize("name", FAULTY)
def test_a_broken_link_is_found(diagnose, name):
    source, expected = FAULTY[name]
    check_fault(diagnose(program(source)), *expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_raises_no_alarm_not_even_in_passing(diagnose, name):
    done = diagnose(program(CORRECT[name]))
    done.assert_clean()
    assert "warning[" not in done.err


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTY)
def test_a_broken_link_is_found_on_a_device(diagnose, name):
    source, expected = FAULTY[name]
    check_fault(diagnose(program(source, ON_DEVICE), device="simulated"), *expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTY)
def test_a_broken_link_is_found_with_every_step_watched(diagnose, name):
    source, (kind, at, _) = FAULTY[name]
    diagnose(program(source), "--every-step").only(kind, at=at)


LEFT_OUT = "train(Adam(body.parameters()))  # optimizer"


@pytest.mark.parametrize(
    ("options", "is_shown"),
    [
        (["--select", "unused-grad"], True),
        (["--select", "untrained-parameter"], True),
        (["--select", "cut-graph"], False),
        (["--ignore", "unused-grad"], False),
    ],
)
def test_the_former_kind_still_selects_and_ignores(diagnose, options, is_shown):
    assert bool(diagnose(program(LEFT_OUT), *options).alarms) == is_shown


def test_a_comment_with_the_former_kind_still_silences(diagnose):
    assert diagnose(program(LEFT_OUT.replace("# optimizer", "# gradsan: ignore[unused-grad]"))).findings == []
