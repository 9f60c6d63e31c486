"""torch.compile, autocast, checkpointing, torch.func, threads and CUDA: each with a faulty and a correct program."""

import collections
import json

import forks
import pytest

# `state` is carried from step to step, with its graph unless CUT detaches it.
PROGRAM = """
    from torch.utils.checkpoint import checkpoint
    from torch.func import functional_call, grad, vmap
    import contextlib, threading

    def train():
        torch.manual_seed(0)
        layer = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(DEVICE)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        state = torch.zeros(2, 4, device=DEVICE)
        scaler = torch.amp.GradScaler(DEVICE, enabled=SCALED)
        forward = FORWARD
        for step in range(12):
            x = torch.randn(2, 4, device=DEVICE, requires_grad=True)
            with torch.autocast(DEVICE, torch.float16, enabled=SCALED):
                state = forward(x + stateCUT)
                loss = state.float().square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        print([p.tolist() for p in layer.parameters()])

    START
"""
THREADS = "for _ in range(2): thread = threading.Thread(target=train); thread.start(); thread.join()"
FEATURES = {
    "compile": {"FORWARD": "torch.compile(layer, backend='aot_eager')"},
    "autocast with a scaler": {"SCALED": "True"},
    "reentrant checkpoint": {"FORWARD": "lambda x: checkpoint(layer, x, use_reentrant=True)"},
    "checkpoint": {"FORWARD": "lambda x: checkpoint(layer, x, use_reentrant=False)"},
    "torch.func": {"FORWARD": "vmap(grad(lambda x: functional_call(layer, dict(layer.named_parameters()), x).sum()))"},
    "threads": {"START": THREADS},
}
DEVICES = ["cpu", "cuda"]


def program(feature, device, cut):
    parts = {"FORWARD": "layer", "SCALED": "False", "START": "train()", "DEVICE": repr(device), "CUT": cut}
    source = PROGRAM
    for word, text in (parts | FEATURES[feature]).items():
        source = source.replace(word, text)
    return source


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("feature", FEATURES)
def test_faulty(diagnose, feature, device):
    done = diagnose(program(feature, device, ""), device=device)
    done.only("carried-state", "state", "detach", at="state = forward")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("feature", FEATURES)
def test_correct(diagnose, tmp_path, feature, device):
    done = diagnose(program(feature, device, ".detach()"), device=device)
    done.assert_clean()
    assert done.out == forks.forked("train.py", cwd=tmp_path, device=device).out != ""


COMPILED = """
    from torch._dynamo.utils import counters
    graphs = []
    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    optimizer = torch.optim.Adam(layer.parameters())
    def step(x):
        optimizer.zero_grad()
        with torch.profiler.record_function("forward"):
            loss = model(x).square().mean()
        loss.backward()
        update()
    model, update = layer, optimizer.step
    WHAT
    for _ in range(STEPS):
        step(torch.randn(2, 3, 8))
    layer.eval()
    with torch.no_grad():
        print(model(torch.ones(2, 3, 8)).tolist())
    print(len(graphs), [code.count("\\n") for code in graphs])
    print(sum(counters["graph_break"].values()))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "what",
    [
        "model = torch.compile(layer, backend=backend, fullgraph=True)",
        "step = torch.compile(step, backend=backend)",
        "update = torch.compile(update, backend=backend)",
    ],
)
@pytest.mark.parametrize(("options", "steps"), [([], 410), (["--every-step"], 6)], ids=["sampled", "every-step"])
def test_compile_sees_the_same_graphs_and_no_new_break(diagnose, tmp_path, what, options, steps):
    done = diagnose(COMPILED.replace("WHAT", what).replace("STEPS", str(steps)), *options)
    done.assert_clean()
    *results, breaks = done.out.splitlines()
    *plain_results, plain_breaks = forks.forked("train.py", cwd=tmp_path).out.splitlines()
    assert results == plain_results
    assert int(breaks) <= int(plain_breaks)
    assert done.report["summary"]["backward_passes"] == steps


COMPILED_AUTOGRAD = """
    import sympy.core.random, torch._dynamo.compiled_autograd
    from torch._dynamo.utils import counters
    sympy.core.random.seed(0)  # it orders its checks at random, and the compiler counts its frames too
    model, kept = nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    def backward(loss):
        loss.backward()
    for _ in range(8):  # graphs that wait for their backward get a hook
        kept.append(model(torch.randn(5, 4)).square().mean())
    HOW
    for step in range(3):
        optimizer.zero_grad()
        backward(model(torch.randn(5, 4)).square().mean().sqrt() + (sum(kept) if step == 0 else 0))
        optimizer.step()
    print(model.weight.tolist(), dict(counters["stats"]), dict(counters["compiled_autograd"]))
    print(sum(counters["graph_break"].values()))
"""
WAYS_TO_COMPILE_BACKWARD = {
    "config": "torch._dynamo.config.compiled_autograd = True; backward = torch.compile(backward, backend='eager')",
    "block": "backward = torch._dynamo.compiled_autograd._enable(torch.compile(backend='eager'))(backward)",
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS_TO_COMPILE_BACKWARD)
def test_compiled_autograd_compiles_the_same_graphs(diagnose, tmp_path, way):
    done = diagnose(COMPILED_AUTOGRAD.replace("HOW", WAYS_TO_COMPILE_BACKWARD[way]))
    assert (done.status, done.findings) == (0, []), done.err
    assert "'captures'" in done.out
    assert done.out == forks.forked("train.py", cwd=tmp_path).out
    assert "gradsan/" not in done.err and "set_eval_frame" not in done.err


def test_a_nan_under_compiled_autograd_gets_no_guessed_cause(diagnose):
    source = f"""
        w = torch.zeros(3, requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0.1)
        def backward(loss):
            loss.backward()
        {WAYS_TO_COMPILE_BACKWARD["config"]}
        backward((w * w).sum().sqrt())
        optimizer.step()
    """
    assert "without compiled autograd" in diagnose(source).only("nan-gradient")["fix"]["action"]


def test_batched_gradients_leave_the_watch_intact(diagnose):
    source = """
        x = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
        torch.autograd.gradcheck(torch.sin, x, check_batched_grad=True)
        torch.autograd.gradgradcheck(torch.sin, x, check_batched_grad=True)
        for step in range(60):
            torch.autograd.grad(x.sqrt(), x, torch.ones(3, dtype=torch.float64), is_grads_batched=True)
        loss = x.exp()
        loss.backward()
        loss.backward()
    """
    diagnose(source).only("shared-forward", "loss")


def test_threads_that_train_at_once(diagnose):
    source = """
        import threading
        def train(name, leak):
            model, log = nn.Linear(3, 1), []
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for step in range(250):
                loss = model(torch.randn(3)).square().sum()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                log.append(loss if leak else loss.item())
        threads = [threading.Thread(target=train, args=(name, name == 2)) for name in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    """
    done = diagnose(source)
    done.only("graph-leak", "log")
    assert done.report["summary"]["backward_passes"] == 750


def test_forward_in_one_thread_and_backward_in_another(diagnose):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(20):
            with ThreadPoolExecutor(2) as pool:
                outputs = list(pool.map(model, torch.randn(2, 4, 3)))
            optimizer.zero_grad()
            torch.cat(outputs).square().mean().backward()
            optimizer.step()
    """
    assert diagnose(source).findings == []


def test_no_synchronisation_between_watched_steps(diagnose):
    source = """
        model, x = nn.Linear(3, 1).cuda(), torch.ones(3, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(190):
            torch.cuda.set_sync_debug_mode("error" if 60 < step < 180 else "default")
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
    """
    diagnose(source, device="cuda").assert_clean()


def test_between_watched_steps_the_device_never_waits_and_only_copies_each_loss(diagnose, tmp_path):
    source = """
        import simcuda
        model, x = nn.Linear(3, 1).cuda(), torch.ones(3, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(180):
            if step == 60:
                syncs, kernels = simcuda.syncs(), simcuda.kernels()
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
        print(simcuda.syncs() - syncs, simcuda.kernels() - kernels)
    """
    done = diagnose(source, device="simulated")
    done.assert_clean()
    waits, kernels = map(int, done.out.split())
    _, plain_kernels = map(int, forks.forked("train.py", cwd=tmp_path, device="simulated").out.split())
    assert (waits, kernels) == (0, plain_kernels + 120)


def test_between_watched_steps_only_the_loss_is_read(diagnose, tmp_path):
    """The profiler sees every operation, and unlike a mode it does not make gradsan hold back."""
    source = """
        import collections, json
        model = nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        def train(steps):
            for step in range(steps):
                optimizer.zero_grad()
                model(torch.ones(3)).square().sum().backward()
                optimizer.step()
        profiler = torch.profiler.profile()
        for steps in (60, 30):
            train(steps)
            profiler.start() if steps == 60 else profiler.stop()
        print(json.dumps(collections.Counter(event.name for event in profiler.events())))
    """
    watched = collections.Counter(json.loads(diagnose(source).out))
    plain = collections.Counter(json.loads(forks.forked("train.py", cwd=tmp_path).out))
    assert watched - plain == {"aten::item": 30, "aten::_local_scalar_dense": 30}
    assert plain - watched == {}
