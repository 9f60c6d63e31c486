"""Faults that raise nothing: their measured harm, their late forms, and what must not be taken for them."""

import pytest

LOOP = """
    import gc
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    kept, total, buffer = [], 0, torch.zeros(16, 1)
    for step in range(1, STEPS + 1):
        x = torch.randn(16, 4)
        out = model(x)
        loss = (out - 1).square().mean()
        BEFORE
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        AFTER
"""


def loop(before="", after="", steps=20):
    return LOOP.replace("STEPS", str(steps)).replace("BEFORE", before).replace("AFTER", after)


class TestLeaks:
    @pytest.mark.parametrize(
        ("line", "name"),
        [
            ("kept.append(loss)", "kept"),
            ("total += loss", "total"),
            ("buffer.mul_(0.9).add_(out)", "buffer"),
            ("kept.append(model(x).exp())", "kept"),
        ],
    )
    @pytest.mark.parametrize("start", [1, 300])
    def test_holders(self, diagnose, line, name, start):
        finding = diagnose(loop(after=f"if step >= {start}: {line}", steps=start + 220)).only(
            "graph-leak", name, at=line
        )
        assert finding["measures"]["nodes_per_iteration"] >= 6

    def test_bytes_of_history_that_no_backward_visits(self, diagnose):
        done = diagnose(loop(after="kept.append((model[2].bias * torch.ones(1000)).exp())"))
        measures = done.only("graph-leak", "kept")["measures"]
        assert measures == {"nodes_per_iteration": 2, "bytes_per_iteration": 8000}

    def test_a_loop_without_backward_after_the_first_window(self, diagnose):
        after = "\n    def score():\n        model.eval()\n        error = 0\n"
        after += "        for x in torch.randn(12, 4): error = error + model(x).abs()\n    score()"
        diagnose(loop(steps=100) + after).only("graph-leak", "error")

    @pytest.mark.parametrize(
        ("line", "name"), [("total = (total * step + loss) / 2", "total"), ("kept.append(loss)", "kept")]
    )
    def test_under_retain_graph(self, diagnose, line, name):
        source = loop(after=line).replace("backward()", "backward(retain_graph=True)")
        finding = diagnose(source).only("graph-leak", name, at=line)
        assert finding["measures"]["bytes_per_iteration"] >= 4 * (16 * 4 + 16 * 8 + 16)
        assert "retain_graph=True in line" in finding["notes"][0]

    def test_retained_losses_that_a_later_backward_sums(self, diagnose):
        after = (
            "model[0].bias.grad.norm()\n        if step % 10 == 0: sum(kept).backward(); optimizer.step(); kept.clear()"
        )
        source = loop("kept.append(loss)", after).replace("loss.backward()", "loss.backward(retain_graph=True)")
        diagnose(source.replace("        optimizer.step()\n", "")).assert_clean()

    def test_in_evaluation_it_points_at_the_loop_and_not_at_the_model(self, diagnose):
        done = diagnose("""
            class Net(nn.GRUCell):
                def forward(self, x):
                    self.h = super().forward(x, self.h)
                    return self.h
            net = Net(3, 3)
            net.h = torch.zeros(3)
            optimizer = torch.optim.SGD(net.parameters(), 0.1)
            for epoch in range(3):
                net(torch.randn(3)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                net.h = net.h.detach()
            for x in torch.randn(20, 3):
                print(net(x).sum().item())
        """)
        line = done.only("graph-leak", "self.h", at="print(net(x)")["location"]["line"]
        assert f"run the loop in line {line - 1} under" in done.findings[0]["fix"]["action"]

    def test_a_loop_that_trains_after_a_warm_up_is_not_put_under_no_grad(self, diagnose):
        done = diagnose("""
            model, memory = nn.Linear(4, 1), []
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            def learn():
                optimizer.zero_grad()
                model(torch.randn(4)).square().backward()
                optimizer.step()
            for step in range(30):
                action = model(torch.randn(4))
                memory.append(action)
                if step > 20: learn()
        """)
        finding = done.only("graph-leak", "memory")
        assert f"run line {finding['location']['line'] - 1} under" in finding["fix"]["action"]

    def test_a_cycle_through_a_hook(self, diagnose):
        line = "(lambda h: h.register_hook(lambda grad: h.sum() and None))(model(x).tanh()); gc.disable()"
        done = diagnose(loop(after=line))
        assert "held by a hook" in " ".join(done.only("graph-leak")["notes"])

    def test_graphs_that_wait_for_a_later_backward(self, diagnose):
        after = (
            "kept.append(side.sin().sum() * x.sum())\n        if step % 60 == 0: "
            "sum(kept).backward(); kept.clear(); side.grad"
        )
        diagnose("    side = torch.ones(2, requires_grad=True)" + loop(after=after, steps=130)).assert_clean()


class TestNan:
    def test_names_the_first_operation_where_anomaly_mode_names_a_later_one(self, diagnose):
        before = "scale = (x[:, :1] - 9).log()\n        loss = loss + (out * scale).exp().mean()"
        finding = diagnose(loop(before)).only("nan-gradient", "scale", at="log()")
        assert "which is negative" in finding["message"]

    def test_between_watched_steps_it_says_how_to_watch_them(self, diagnose):
        source = loop("loss = loss + (out.square() * (step != 100)).sum().sqrt()", steps=120)
        finding = diagnose(source).only("nan-gradient")
        assert "in iteration 100, probably because `sqrt`" in finding["message"]
        assert "`--steps 100:101`" in finding["fix"]["action"]
        assert "`sqrt`" in diagnose(source, "--steps", "100:101").only("nan-gradient", at="sqrt")["message"]

    def test_in_the_data(self, diagnose):
        before = (
            "import numpy\n        loss = F.mse_loss(model(torch.from_numpy(numpy.full((2, "
            "4), numpy.nan, 'f'))), x[:2, :1])"
        )
        assert "from the data" in diagnose(loop(before)).only("nan-gradient", at="from_numpy")["fix"]["why"]

    def test_a_batch_that_the_program_skips(self, diagnose):
        before = "loss = loss / (step % 7 > 0)\n        if not loss.isfinite(): continue"
        diagnose(loop(before)).assert_clean()


class TestCuts:
    @pytest.mark.parametrize(
        ("cut", "blamed"),
        [
            ("hidden.detach()", "`.detach()`"),
            ("hidden.data", "`.data`"),
            ("torch.tensor(hidden.tolist())", "`.tolist()`"),
            ("torch.from_numpy(hidden.detach().numpy())", "NumPy"),
            ("torch.autograd.Variable(hidden, requires_grad=True)", "a new `Variable`"),
            ("nn.Parameter(hidden)", "a new `Parameter`"),
            ("F.one_hot(hidden.argmax(1), 8).float()", "`argmax`"),
        ],
    )
    def test_each_cutter_is_named(self, diagnose, cut, blamed):
        before = f"hidden = model[0](x)\n        passed = {cut}\n        loss = model[2](passed).square().mean()"
        finding = diagnose(loop(before).replace("out = model(x)", "out = x")).only("cut-graph", "model[0].weight")
        assert blamed in finding["message"]
        assert finding["measures"] == {"untrained_values": 40}

    def test_a_term_added_as_a_number(self, diagnose):
        before = "penalty = out.abs().mean()\n        loss = loss + 0.1 * penalty.item()"
        diagnose(loop(before)).only("cut-graph", "penalty", at="item()")

    def test_a_warm_up_that_ends(self, diagnose):
        before = (
            "hidden = model[0](x)\n        loss = model[2](hidden.detach() if step < 25 else hidden).square().mean()"
        )
        assert diagnose(loop(before, steps=30).replace("out = model(x)", "out = x")).findings == []

    def test_a_model_that_is_all_frozen(self, diagnose):
        source = "loss = nn.Linear(2, 1).requires_grad_(False)(torch.ones(2)).sum()\nloss.backward()"
        assert "requires a gradient" in diagnose(source).only("cut-graph", "loss")["message"]


def test_a_vanishing_gradient_gets_advice_that_names_where_it_shrinks(diagnose):
    before = "faint = model[0](x) * 1e-12\n        loss = (model[2](faint) - 1).square().mean()"
    (finding,) = diagnose(loop(before).replace("model[2](faint)", "model[2](faint + 1)")).findings
    assert (finding["kind"], finding["severity"], finding["name"]) == ("zero-gradient", "advice", "model[0].weight")
    assert "1e-12" in finding["location"]["source"]


def test_retained_bytes_are_measured(diagnose):
    done = diagnose(loop().replace("backward()", "backward(retain_graph=True)"))
    finding = done.only("needless-retain", "loss")
    assert finding["measures"] == {"bytes": 4 * (16 * 4 + 16 * 8 + 16)}  # the input, tanh's result, the error
    assert "into the next forward pass" in finding["notes"][0]


def test_needed_retaining_gets_advice_on_what_to_release(diagnose):
    before = "extra = out.exp().mean()\n        extra.backward(retain_graph=True); model[0].bias.grad.norm()"
    done = diagnose(loop(before))
    done.assert_clean()
    assert [finding["fix"]["action"] for finding in done.findings] == [
        "to lower the peak, `del extra` after the last backward"
    ]


def test_a_state_dict_taken_between_watched_steps(diagnose):
    source = loop(after="if step == 100: best = model.state_dict()", steps=150) + "    model.load_state_dict(best)"
    diagnose(source).only("aliased-snapshot", "best", "copy")


def test_filling_a_state_dict_is_no_snapshot(diagnose):
    source = loop() + "    state = model.state_dict(); state['0.bias'] = torch.zeros(8); model.load_state_dict(state)"
    diagnose(source).assert_clean()


def test_a_lasting_fault_is_found_at_the_next_watched_step(diagnose):
    source = loop(steps=420).replace("optimizer.zero_grad()", "if step < 210: optimizer.zero_grad()")
    finding = diagnose(source).only("uncleared-grad")
    assert 210 < finding["events"][-1]["iteration"] <= 410


@pytest.mark.parametrize("options", [[], ["--every-step"]], ids=["sampled", "every-step"])
@pytest.mark.parametrize(
    "clearing",
    [
        "optimizer.zero_grad()",
        "optimizer.zero_grad(False)",
        "optimizer.zero_grad(set_to_none=False)",
        "[p.grad.data.zero_() for p in model.parameters()]",
    ],
)
def test_a_gradient_cleared_before_the_update(diagnose, clearing, options):
    source = loop().replace("optimizer.zero_grad()", "").replace("loss.backward()", f"loss.backward(); {clearing}")
    assert "is cleared before the update" in diagnose(source, *options).only("discarded-grad", fix="reorder")["message"]
