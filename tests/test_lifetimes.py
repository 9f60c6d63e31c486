"""The six kinds that make backward fail: their events, late and hidden forms, and what becomes of the error."""

import pytest

CARRIED = """
    cell = nn.RNNCell(2, 3)
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.01)
    hidden = torch.zeros(1, 3)
    for step in range(1, 5100):
        hidden = cell(torch.randn(1, 2), hidden)
        optimizer.zero_grad()
        hidden.square().sum().backward()
        optimizer.step()
        if step < LAST_GOOD:
            hidden = hidden.detach()
"""


def story(done, finding):
    return [
        (event["role"], done.lines[event["line"] - 1].strip(), event["iteration"])
        for event in finding["events"]
        if event["role"] in ("built", "freed", "overwritten", "needed")
    ]


@pytest.mark.parametrize("last_good", [1, 7, 5000])
def test_built_freed_and_needed_with_their_iterations(diagnose, last_good):
    done = diagnose(CARRIED.replace("LAST_GOOD", str(last_good)))
    finding = done.only("carried-state", "hidden", "detach")
    assert story(done, finding) == [
        ("built", "hidden = cell(torch.randn(1, 2), hidden)", last_good),
        ("freed", "hidden.square().sum().backward()", last_good),
        ("needed", "hidden.square().sum().backward()", last_good + 1),
    ]
    assert ("was not watched closely" in done.err) == (last_good == 5000)


@pytest.mark.parametrize("option", [["--every-step"], ["--steps", "298:302"]])
def test_asking_for_steps_watches_them(diagnose, option):
    done = diagnose(CARRIED.replace("LAST_GOOD", "300"), *option)
    done.only("carried-state", "hidden")
    assert "was not watched closely" not in done.err


LATE = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(3, 3), nn.Linear(3, 1)
            self.cache = {"k": self.body(torch.ones(3)).tanh()}
        def forward(self, x, late):
            hidden = self.body(x).sigmoid()
            INSIDE
            return self.head(hidden).square().mean(), hidden
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.001)
    for step in range(1, 5100):
        late = step >= 5000
        loss, features = net(torch.randn(2 + step % 3, 3), late)
        optimizer.zero_grad()
        BEFORE
        loss.backward()
        optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inside", "before", "kind", "name", "at"),
    [
        ("if late: hidden = hidden * self.cache['k']", "", "stale-graph", 'self.cache["k"]', "self.cache = "),
        ("if late: hidden += 1", "", "inplace-overwrite", "hidden", "hidden += 1"),
        ("", "if late: features.sum().backward()", "shared-forward", None, "hidden = self.body"),
        ("", "if late: net.head.weight.grad = torch.ones(1, 3); optimizer.step()", "stepped-weights", None, "if late"),
    ],
)
def test_first_raised_at_iteration_5000(diagnose, inside, before, kind, name, at):
    diagnose(LATE.replace("INSIDE", inside).replace("BEFORE", before)).only(kind, name, at=at)


def test_set_up_that_outlasts_the_first_window(diagnose):
    source = """
        data = [torch.ones(1) + 1 for _ in range(110_000)]
        del data
        class Holder: pass
        def prepare(holder):
            holder.target = weight.exp()
        weight, holder = torch.ones(3, requires_grad=True), Holder()
        other = torch.ones(3, requires_grad=True)
        prepare(holder)
        optimizer = torch.optim.SGD([other], lr=0.1)
        for step in range(3):
            (other - holder.target).square().sum().backward()
            optimizer.step()
    """
    diagnose(source).only("stale-graph", "holder.target", "detach", at="weight.exp()")


def test_retain_graph_hiding_the_error(diagnose):
    source = """
        encoder = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        goal = encoder(torch.ones(3))
        image = torch.zeros(3, requires_grad=True)
        optimizer = torch.optim.SGD([image], lr=0.1)
        for step in range(10):
            optimizer.zero_grad()
            (encoder(image) - goal).square().sum().backward(retain_graph=True)
            optimizer.step()
    """
    done = diagnose(source)
    assert done.only("stale-graph", "goal", "detach")["severity"] == "warning"
    assert "retain_graph=True hides the error" in done.err


def test_a_graph_that_is_rightly_retained_gets_advice_on_keep(diagnose):
    source = """
        positions = torch.randn(4, 3, requires_grad=True)
        features, net = positions.sin(), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(10):
            (forces,) = torch.autograd.grad(net(features).sum(), positions, create_graph=True)
            optimizer.zero_grad()
            forces.square().sum().backward(retain_graph=True)
            optimizer.step()
    """
    done = diagnose(source)
    done.assert_clean()
    assert "features = gradsan.keep(features)" in done.err


def test_a_whole_stale_loss_is_recomputed_not_detached(diagnose):
    source = """
        x = torch.ones(3, requires_grad=True)
        total = x.exp().sum()
        for step in range(2):
            total.backward()
            with torch.no_grad():
                x -= x.grad
    """
    diagnose(source).only("stale-graph", "total", "recompute")


def test_cause_in_an_installed_library(diagnose, write):
    library = """
        class Memory(nn.Module):
            def __init__(self):
                super().__init__()
                self.cell, self.state = nn.GRUCell(2, 2), None
            def forward(self, x):
                self.state = self.cell(x, self.state)
                return self.state
    """
    write(library, "site-packages/memories.py")
    source = """
        import sys; sys.path.append("site-packages")
        from memories import Memory
        model = nn.ModuleDict({"memory": Memory()})
        for step in range(3):
            model["memory"](torch.ones(2)).sum().backward()
    """
    done = diagnose(source)
    finding = done.only("carried-state", "self.state", at="self.state = self.cell")
    assert finding["location"]["file"].endswith("memories.py")
    assert '`model["memory"].state`' in done.err


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["deep", "wide"])
def test_huge_graphs_are_walked_without_recursion(diagnose, shape):
    source = f"""
        import sys
        w = torch.ones((), requires_grad=True)
        value = w.sin()
        if {shape == "deep"}:
            for _ in range(100_000):
                value = value.sin()
        else:
            value = torch.stack([value.sin() for _ in range(100_000)]).sum()
        sys.setrecursionlimit(120)
        try:
            value.backward()
            (value * 2).backward()
        finally:
            sys.setrecursionlimit(1000)
    """
    diagnose(source).only("shared-forward", "value")


OPTIMIZER = "optimizer = torch.optim.SGD([w], lr=0.1)\n"


class TestErrors:
    TWICE = "w = torch.ones(2, requires_grad=True); loss = w.exp().sum(); loss.backward()\n"

    def test_the_exception_keeps_its_type_and_text_and_gains_a_note(self, diagnose):
        catch = "try: loss.backward()\nexcept Exception as error: print(type(error), error.args, *error.__notes__)"
        done = diagnose(self.TWICE + catch)
        head, note = done.out.split("gradsan:")
        assert head.startswith("<class 'RuntimeError'> ('Trying to backward through the graph a second time")
        assert head.rstrip().endswith("after calling backward.',)")
        assert note.startswith(" the report explains this error (shared-forward at train.py:")
        assert [finding["severity"] for finding in done.findings] == ["advice"]

    def test_a_catch_all_around_the_training_does_not_excuse_it(self, diagnose):
        loop = "try:\n    for step in range(3): (w * loss).sum().backward()\nexcept Exception: print('gave up')"
        assert diagnose(self.TWICE + loop).alarms

    def test_wrapped_in_another_exception(self, diagnose):
        source = self.TWICE + "try: loss.backward()\nexcept RuntimeError as error: raise SystemExit(4) from error"
        done = diagnose(source)
        assert (done.status, done.only("shared-forward")["severity"]) == (4, "error")

    def test_repeats_are_one_finding_with_a_count(self, diagnose):
        source = self.TWICE + "for step in range(20):\n    try: loss.backward()\n    except RuntimeError: pass"
        (finding,) = diagnose(
            source.replace("    try:", "    optimizer.step()\n    try:").replace("for step", OPTIMIZER + "for step")
        ).findings
        assert (finding["count"], finding["severity"]) == (20, "advice")

    def test_an_error_without_a_known_cause_is_reported_as_such(self, diagnose):
        source = """
            class Broken(torch.autograd.Function):
                forward = staticmethod(lambda ctx, x: x * 2)
                backward = staticmethod(lambda ctx, grad: grad @ torch.ones(7))
            Broken.apply(torch.ones(2, requires_grad=True)).sum().backward()
        """
        finding = diagnose(source).only("unexplained-error")
        assert "inconsistent tensor size" in finding["notes"][0]
        assert finding["fix"] is None

    def test_writing_to_a_leaf(self, diagnose):
        diagnose(self.TWICE + "w -= 0.1 * w.grad").only("inplace-overwrite", "w", "update-in-place")

    def test_columns_count_characters(self, diagnose):
        source = (
            "w = torch.ones(2, requires_grad=True)\né = '状態'; 損失 = w.exp().sum()\n損失.backward(); 損失.backward()"
        )
        place = diagnose(source).only("shared-forward", "損失")["location"]
        assert place["source"][place["column"] - 1 : place["end_column"] - 1] == "w.exp().sum()"


@pytest.mark.parametrize("length", ["3", "2 + step % 3"], ids=["steady", "varying"])
def test_passes_that_are_only_jotted_down_keep_their_call_and_number(diagnose, length):
    source = f"""
        w = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0.001)
        def learn(loss):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        state = torch.zeros(2)
        for step in range(1, 1000):
            for _ in range(3):
                learn(w.sin().sum())
            for _ in range({length}):
                state = (state + w).tanh()
            learn(state.sum())
            state = state.detach() if step != 333 else state
    """
    done = diagnose(source)
    finding = done.only("carried-state", "state")
    assert [event["iteration"] for event in finding["events"] if event["role"] == "needed"] == [334]
    assert (done.report["summary"]["backward_passes"], done.report["summary"]["updates"]) == (1336, 1335)


def test_a_late_one_off_is_not_told_to_move_into_the_loop_that_it_is_in(diagnose):
    source = """
        net, centre = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.zeros(3)
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        for step in range(150):
            if step == 120:
                centre = net(torch.randn(30, 3)).mean(0)
            optimizer.zero_grad()
            (net(torch.randn(4, 3)) - centre).square().mean().backward()
            optimizer.step()
    """
    done = diagnose(source)
    done.only("stale-graph", "centre", "detach")
    assert "into the loop" not in done.err
