"""A NaN that first comes between watched iterations is explained on the first run, and so are the errors about NaN."""

import forks
import pytest

START = """
    import math, sys
    def make():
        net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).to(DEVICE)
        return net, torch.optim.SGD(net.parameters(), lr=0.01)
    def batch():
        return torch.randn(8, 4).to(DEVICE), torch.randn(8, 3).to(DEVICE)
"""
LOOP = """
    def main():
        net, optimizer = make()
        scaler = torch.amp.GradScaler(DEVICE, enabled=SCALED)
        for step in range(1, STEPS + 1):
            x, y = batch()
            late = step == 50
            FORWARD
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            AFTER
            scaler.step(optimizer)
            scaler.update()
    main()
"""
LOG = "shifted = (net(x).abs() + (-9 if late else 1)).log(); loss = shifted.square().mean()"
ROOT = "distance = ((net(x) - y).square().sum(1) * (not late)).sqrt(); loss = distance.mean()"
ANOMALY = "torch.autograd.set_detect_anomaly(True)"
CLIP = "nn.utils.clip_grad_norm_(net.parameters(), 1, error_if_nonfinite=True)"


def program(*forward, after="pass", steps=52, device="cpu", scaled=False):
    source = (START + LOOP).replace("FORWARD", "\n            ".join(forward)).replace("AFTER", after)
    return source.replace("STEPS", str(steps)).replace("DEVICE", repr(device)).replace("SCALED", str(scaled))


def marked(finding):
    place = finding["location"]
    return place["source"][place["column"] - 1 : place["end_column"] - 1]


def iterations(finding):
    return {event["iteration"] for event in finding["events"]} - {None}


@pytest.mark.parametrize(
    ("forward", "ending", "says"),
    [
        (LOG, ".log()", "`log` makes NaN: its argument is -"),
        ("mask = y * 0 + (not late); loss = (net(x) * mask).sum() / mask.sum()", "mask.sum()", "divides 0 by 0"),
        ("log_variance = net(x) + 200 * late; loss = log_variance.exp().mean()", ".exp()", "overflows float32"),
        ("loss = F.mse_loss(net(x) * (1e25 if late else 1), y)", ", y)", "overflows float32"),
        ("loss = F.cross_entropy(net(x), torch.full((8,), -100 * late))", "late))", "no target counts"),
        ("loss = net(x[: 0 if late else 8]).mean()", ".mean()", "an empty argument"),
        ("loss = F.mse_loss(net(x * (math.nan if late else 1)), y)", "else 1))", "`linear` is given"),
    ],
)
def test_the_graph_names_the_operation(diagnose, forward, ending, says):
    finding = diagnose(program(forward)).only("nan-gradient")
    assert says in finding["message"]
    assert marked(finding).endswith(ending)
    assert iterations(finding) == {50}


def test_where_the_graph_has_kept_too_little_no_operation_is_blamed(diagnose):
    finding = diagnose(program("loss = (net(x) - y * (math.nan if late else 1)).square().mean()")).only("nan-gradient")
    assert "first show at `sub`" in finding["message"]
    assert "`--steps 50:50`" in finding["fix"]["action"]


def test_of_two_suspects_neither_is_called_likely(diagnose):
    finding = diagnose(program(ROOT, "loss = loss + net(x).norm()")).only("nan-gradient")
    assert finding["message"].endswith("became NaN in iteration 50")
    assert sum("has no derivative" in event["label"] for event in finding["events"]) == 2


@pytest.mark.parametrize("stop", ["sys.exit(3)", "assert False", "break"])
def test_a_program_that_stops_before_backward(diagnose, stop):
    finding = diagnose(program(LOG, f"if not loss.isfinite(): {stop}")).only("nan-gradient", "shifted")
    assert "`log` makes NaN" in finding["message"]
    assert iterations(finding) == {50}


def test_a_program_that_stops_at_its_first_loss(diagnose):
    done = diagnose("loss = nn.Linear(4, 4)(torch.ones(4)).sub(9).log().sum()\nassert loss.isfinite()")
    assert "`log` makes NaN" in done.only("nan-gradient")["message"]
    assert "child processes" not in done.err


def test_a_late_batch_that_the_program_skips(diagnose):
    diagnose(program(LOG, "if not loss.isfinite(): continue")).assert_clean()


def test_a_metric_that_is_not_finite_is_not_taken_for_the_loss(diagnose):
    source = program("global metric", "loss = (net(x) - y).square().mean()").replace(
        "    main()", "        metric = net(x)[:0].mean()\n    main()"
    )
    diagnose(source).assert_clean()


class TestErrors:
    @pytest.mark.parametrize("check", [ANOMALY, CLIP], ids=["anomaly", "clip"])
    @pytest.mark.parametrize(
        ("forward", "says"),
        [
            (["late = step == 2", ROOT], "`sqrt` makes the gradient infinite"),
            (["late = step == 2", LOG], "because `log` makes NaN"),
            ([ROOT], "probably because `sqrt`"),
            ([LOG], "because `log` makes NaN"),
        ],
    )
    def test_the_cause_is_named(self, diagnose, check, forward, says):
        if check == ANOMALY:  # from the last moment on, since it is slow
            source = program(*forward[:-1], f"if late: {ANOMALY}", forward[-1])
        else:
            source = program(*forward, after=CLIP)
        done = diagnose(source.replace("def main", "import warnings; warnings.simplefilter('ignore')\n    def main"))
        finding = done.only("nan-gradient")
        assert (done.status, finding["severity"]) == (1, "error")
        assert says in finding["message"]

    def test_a_norm_that_overflows(self, diagnose):
        done = diagnose(program("loss = net(x).sum() * 1e25", after=CLIP))
        assert "the norm of the gradients overflows" in done.only("nan-gradient", at="clip_grad_norm_")["message"]

    def test_a_scalers_overflow_is_not_blamed_on_an_operation(self, diagnose):
        forward = "with torch.autocast('cuda'): loss = 1e4 * F.mse_loss(net(x), y)"
        source = program(forward, after=f"scaler.unscale_(optimizer); {CLIP}", device="cuda", scaled=True)
        assert "GradScaler" in diagnose(source, device="cuda").only("nan-gradient", at="clip_grad_norm_")["message"]


class TestOnADevice:
    def test_the_iteration_is_exact_and_its_steps_show_the_operation(self, diagnose):
        source = program(LOG, device="cuda")
        finding = diagnose(source, device="cuda").only("nan-gradient")
        assert "became NaN in iteration 50" in finding["message"]
        assert "`--steps 49:50`" in finding["fix"]["action"]
        assert "`log`" in diagnose(source, "--steps", "49:50", device="cuda").only("nan-gradient")["message"]

    def test_losses_are_kept_under_a_default_device_too(self, diagnose):
        source = "    torch.set_default_device('cuda')" + program(LOG, device="cuda")
        assert "became NaN in iteration 50" in diagnose(source, device="cuda").only("nan-gradient")["message"]

    def test_a_lasting_nan_that_a_scaler_keeps_skipping(self, diagnose):
        source = program("late = step >= 50", LOG, steps=200, device="cuda", scaled=True)
        finding = diagnose(source, device="cuda").only("nan-gradient", at=".log()")
        assert any("became NaN in iteration 50" in note for note in finding["notes"])

    def test_one_loss_that_a_scaler_skips_is_told_in_the_closing_line(self, diagnose):
        done = diagnose(program(LOG, device="cuda", scaled=True), device="cuda")
        done.assert_clean()
        assert "the loss was not finite in iteration 50" in done.err
        assert "found no fault" not in done.err

    def test_overflow_that_a_scaler_handles_is_no_fault(self, diagnose):
        forward = "with torch.autocast('cuda'): loss = F.mse_loss(net(x), y) * (1e3 if late else 1)"
        done = diagnose(program(forward, device="cuda", scaled=True), device="cuda")
        done.assert_clean()
        assert "found no fault" in done.err

    def test_unwatched_iterations_never_wait(self, diagnose, tmp_path):
        count = "if step in (45, 198): import simcuda; print(simcuda.syncs())"
        source = program(count, "loss = F.mse_loss(net(x), y)", steps=198, device="cuda")
        first, last = map(int, diagnose(source, device="simulated").out.split())
        plain_first, plain_last = map(int, forks.forked("train.py", cwd=tmp_path, device="simulated").out.split())
        assert last - first == plain_last - plain_first
