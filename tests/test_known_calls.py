"""Between watched iterations, calls are recognised by a few frames. The counts and lines must come out the same."""

import pytest

SETUP = """
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    def loss_of(rows=2):
        return model(torch.randn(rows, 3)).square().mean()
    def update():
        optimizer.step()
"""
LOOPS = {
    "one call": """
    for step in range(430):
        loss_of().backward(); update(); optimizer.zero_grad()
    """,
    "two calls and two steps": """
    for step in range(430):
        loss_of().backward(); update(); optimizer.zero_grad()
        loss_of().backward(); update(); optimizer.zero_grad()
    """,
    "accumulation": """
    for step in range(430):
        loss_of().backward()
        if step % 3 == 2: update(); optimizer.zero_grad()
    """,
    "a rare second call": """
    for step in range(430):
        if step % 70 == 69: loss_of().backward()
        loss_of().backward(); update(); optimizer.zero_grad()
    """,
    "a loss that is no single number": """
    for step in range(430):
        model(torch.randn(2, 3)).backward(torch.ones(2, 1)); update(); optimizer.zero_grad()
    """,
    "a stack that grows shallower": """
    def train(depth):
        return train(depth - 1) if depth else (loss_of().backward(), update(), optimizer.zero_grad())
    for step in range(430):
        train(5 if step < 150 else 0)
    """,
    "steps without backward": """
    for step in range(4300):
        if step < 60: optimizer.zero_grad(); loss_of().backward()
        update()
    """,
    "a new optimizer at the old one's address": """
    for step in range(430):
        if step % 60 == 59:
            del optimizer
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        loss_of().backward(); update(); optimizer.zero_grad()
    """,
    "a closure": """
    for step in range(430):
        optimizer.step(lambda: (optimizer.zero_grad(), loss_of().backward())[1])
    """,
    "passes inside passes": """
    from torch.utils.checkpoint import checkpoint
    for step in range(430):
        checkpoint(model, torch.randn(3, requires_grad=True), use_reentrant=True).sum().backward()
        update(); optimizer.zero_grad()
    """,
}


@pytest.mark.parametrize("name", LOOPS)
def test_counts_are_those_of_a_watch_on_every_step(diagnose, name):
    sampled, whole = (diagnose(SETUP + LOOPS[name], *options).report["summary"] for options in ([], ["--every-step"]))
    assert sampled["watched_iterations"] < whole["watched_iterations"]
    for count in ("backward_passes", "updates", "iterations"):
        assert sampled[count] == whole[count] > 0


def test_a_late_step_of_the_usual_optimizer_has_its_own_line(diagnose):
    source = """
    for step in range(150):
        loss = loss_of()
        if step == 140: update()  # too soon
        optimizer.zero_grad()
        loss.backward()
        update()
    """
    done = diagnose(SETUP.replace("def update():\n        optimizer.step()", "update = optimizer.step") + source)
    done.only("stepped-weights", at="too soon")


def test_a_late_phase_with_the_same_graph_counts_its_own_iterations(diagnose):
    source = """
    def train(twice):
        loss = loss_of()
        optimizer.zero_grad()
        for _ in range(1 + twice):
            loss.backward()
        update()
    for step in range(120):
        train(False)
    for step in range(9):
        train(step == 4)
    """
    (finding,) = diagnose(SETUP + source).alarms
    assert {event["iteration"] for event in finding["events"] if event["role"] == "freed"} == {5}


@pytest.mark.parametrize(
    ("step", "keeping"),
    [
        ("optimizer.step(closure)", "log.append(loss)"),
        ("closure(); update()", "log.append(loss)"),
        ("closure(); update()", "log[0] = log[0] + loss"),
    ],
)
def test_a_late_leak_is_found_at_the_next_watched_iteration(diagnose, step, keeping):
    source = f"""
    log = [0]
    def closure():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        if step > 100: {keeping}
    for step in range(260):
        {step}
    log.clear()
    """
    diagnose(SETUP + source).only("graph-leak", at=keeping)


def test_a_late_log_of_aliases_is_found_at_the_next_watched_iteration(diagnose):
    source = """
    log = []
    for step in range(260):
        optimizer.zero_grad(); loss_of().backward(); update()
        if step > 100: log.append(model[0].weight.detach())
    """
    diagnose(SETUP + source).only("aliased-snapshot", "log")


def test_what_is_kept_and_replaced_is_no_fault_and_costs_few_iterations(diagnose):
    source = """
    for step in range(1, 1100):
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        update()
        before = model[0].weight.detach()
        if step % 199 == 0: latest = loss
    """
    done = diagnose(SETUP + source)
    assert done.findings == []
    assert done.report["summary"]["watched_iterations"] < 70
