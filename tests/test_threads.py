"""Threads that share the parts of one iteration: nothing false is said, and the report says what was not looked for."""

import pytest

SETUP = """
    import threading
    from concurrent.futures import ThreadPoolExecutor
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    pool = ThreadPoolExecutor(2)
    def pooled(function, *args):
        return pool.submit(function, *args).result()
    def fresh(function, *args):
        with ThreadPoolExecutor(1) as own:
            return own.submit(function, *args).result()
    def loss_of():
        return model(torch.randn(4, 3)).square().mean()
    def by_hand():
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad
    loss_of()  # the first numbers of every thread are now on the main thread's tape too
    for step in range(60):
"""
SHARED = {
    "backward": "optimizer.zero_grad(); ELSEWHERE(loss_of().backward); optimizer.step()",
    "scaling and backward": "model.zero_grad(); ELSEWHERE(lambda loss: (loss / 2).backward(), loss_of()); by_hand()",
    "the update": "optimizer.zero_grad(); loss_of().backward(); ELSEWHERE(optimizer.step)",
    "forward and backward": "optimizer.zero_grad(); ELSEWHERE(lambda: loss_of().backward()); optimizer.step()",
    "the loss": "optimizer.zero_grad(); ELSEWHERE(loss_of).backward(); optimizer.step()",
    "a second pass": (
        "optimizer.zero_grad(); loss = loss_of(); loss.backward(retain_graph=True); "
        "ELSEWHERE(loss.backward); optimizer.step()"
    ),
}
FORWARD = {
    "one call": "out = ELSEWHERE(model, torch.randn(4, 3))",
    "a view": "out = ELSEWHERE(model, torch.randn(2, 4, 3))",
    "a chain of calls": "out = ELSEWHERE(model[0], ELSEWHERE(model, ELSEWHERE(model, torch.randn(4, 3))))",
    "after this thread's part": "out = ELSEWHERE(model, model[0](torch.randn(4, 3)) * 2)",
    "with a derivative": (
        "x = torch.randn(4, 3, requires_grad=True); "
        "(out,) = torch.autograd.grad(ELSEWHERE(model, x).sum(), x, create_graph=True)"
    ),
}
NOT_LOOKED_FOR = "were not looked for"


def program(body, way):
    return SETUP + "        " + body.replace("ELSEWHERE", way)


@pytest.mark.parametrize("way", ["pooled", "fresh"])
@pytest.mark.parametrize("part", SHARED)
def test_a_part_on_another_thread_is_no_fault(diagnose, part, way):
    done = diagnose(program(SHARED[part], way))
    assert (done.status, done.findings) == (0, []), done.err
    assert NOT_LOOKED_FOR in " ".join(done.report["notes"])


@pytest.mark.parametrize("way", ["pooled", "fresh"])
@pytest.mark.parametrize("name", FORWARD)
def test_a_forward_pass_in_other_threads_is_not_taken_for_an_old_one(diagnose, name, way):
    body = FORWARD[name] + "; optimizer.zero_grad(); out.square().mean().backward(); optimizer.step()"
    done = diagnose(program(body, way))
    assert (done.status, done.findings) == (0, []), done.err
    assert NOT_LOOKED_FOR not in " ".join(done.report["notes"])


def test_an_old_graph_from_another_thread_is_still_found(diagnose):
    source = SETUP.replace("    for step", "    features = fresh(model, torch.randn(4, 3))\n    for step")
    body = "        optimizer.zero_grad(); model(features).square().mean().backward(); optimizer.step()"
    diagnose(source + body).only("stale-graph", "features")


def test_an_error_across_threads_gets_no_guess(diagnose):
    body = "loss = loss_of() + (loss if step else 0); pooled(lambda: loss.backward()); optimizer.step()"
    finding = diagnose(SETUP + "        " + body).only("unexplained-error")
    assert "on one thread" in finding["notes"][-1]


def test_an_optimizer_that_no_thread_steps_is_still_found(diagnose):
    done = diagnose(SETUP.replace("Executor(2)", "Executor(1)") + "        pooled(loss_of().backward)")
    assert ["never steps" in finding["message"] for finding in done.findings] == [True]


def test_a_model_that_is_built_in_one_thread_and_trained_in_another_is_watched_whole(diagnose):
    source = SETUP.replace("    for step in range(60):\n", "")
    source += """    def train():
        for step in range(10):
            loss_of().backward()
            optimizer.step()
    fresh(train)
    """
    done = diagnose(source)
    done.only("uncleared-grad")
    assert NOT_LOOKED_FOR not in " ".join(done.report["notes"])


def test_data_parallel_is_no_fault(diagnose):
    source = """
        # What torch would do with streams and NCCL, which the simulated device lacks.
        def to(tensor, device):
            return tensor.to(f"cuda:{device}")
        torch._C._broadcast_coalesced = lambda ts, devices, size: [[to(t, d).detach() for t in ts] for d in devices]
        torch._C._scatter = lambda t, devices, sizes, dim, streams: list(map(to, t.chunk(len(devices), dim), devices))
        torch._C._gather = lambda given, dim, device: torch.cat([to(t, device) for t in given], dim)
        torch.cuda.nccl.is_available = lambda tensors: False

        net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)).cuda()
        model, optimizer = nn.DataParallel(net, [0, 1]), torch.optim.Adam(net.parameters(), fused=True)
        for step in range(50):
            optimizer.zero_grad()
            model(torch.randn(4, 3).cuda()).square().mean().backward()
            optimizer.step()
    """
    done = diagnose(source, device="simulated")
    assert (done.status, done.findings) == (0, []), done.err
