"""On a device, backward runs on another thread, kernels run asynchronously, and not every wait or dtype is allowed."""

import forks
import pytest
import torch

from gradsan._torch import private
from gradsan._watch import tensors

NET = """
    net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).to(DEVICE)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3, fused=FUSED)
    def points():
        return torch.rand(16, 2).to(DEVICE).requires_grad_()
    def slope(x):
        return torch.autograd.grad(net(x).sum(), x, create_graph=True)[0]
    def train(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
# Past iteration 199, so that a window opens between a derivative and the backward that uses it.
DERIVATIVES = {
    "a penalty": """
    for step in range(210):
        train((slope(points()) - 1).square().mean())
    """,
    "a second derivative": """
    for step in range(210):
        x = points()
        train(torch.autograd.grad(slope(x).sum(), x, create_graph=True)[0].square().mean())
    """,
    "a forward pass much larger than its derivative": """
    for step in range(210):
        extra = net(points())
        for _ in range(30):
            extra = extra.sin()
        train(slope(points()).square().mean() + extra.mean())
    """,
    "backward with create_graph": """
    for step in range(210):
        x = points()
        net(x).sum().backward(create_graph=True, inputs=[x])
        loss, x.grad = x.grad.square().mean(), None
        train(loss)
    """,
    "an inner loop": """
    for step in range(210):
        fast = dict(net.named_parameters())
        for inner in range(2):
            error = torch.func.functional_call(net, fast, points().detach()).square().mean()
            grads = torch.autograd.grad(error, list(fast.values()), create_graph=True)
            fast = {name: weight - 0.1 * grad for (name, weight), grad in zip(fast.items(), grads)}
        train(torch.func.functional_call(net, fast, points().detach()).square().mean())
    """,
    "torch.func": """
    for step in range(210):
        train(torch.func.vmap(torch.func.grad(lambda x: net(x).sum()))(points().detach()).square().mean())
    """,
    "a step inside backward": """
    steppers = {p: torch.optim.SGD([p], lr=0.01) for p in net.parameters()}
    for p in net.parameters():
        p.register_post_accumulate_grad_hook(lambda p: (steppers[p].step(), steppers[p].zero_grad())[0])
    for step in range(210):
        net(points().detach()).square().mean().backward()
    """,
}
FAULTS = {
    "a derivative that is taken once": """
    forces = slope(points())
    for step in range(20):
        train((forces - 1).square().mean())
    """,
    "derivatives of one old forward pass": """
    x = points()
    energy, ones = net(x), torch.ones(16, 1).to(DEVICE)
    for step in range(20):
        forces = torch.autograd.grad(energy, x, ones, create_graph=True)[0]
        train((forces - 1).square().mean())
    """,
    "a derivative that is carried on, unwatched": """
    for step in range(120):
        forces = slope(points()) + (forces if step == 100 else 0)
        train(forces.square().mean())
    """,
    "a step between a derivative and its backward": """
    for step in range(20):
        penalty = slope(points()).square().mean()
        train(net(points()).square().mean())
        train(penalty)
    """,
}


def program(loop, device, fused=None):
    return (NET + loop).replace("DEVICE", repr(device)).replace("FUSED", repr(fused))


def stories(done):
    return [
        (one["kind"], one["name"], one["location"]["line"], [(e["role"], e["iteration"]) for e in one["events"]])
        for one in done.findings
    ]


@pytest.mark.parametrize("name", DERIVATIVES)
def test_correct_derivatives_get_no_finding(diagnose, tmp_path, name):
    done = diagnose(program(DERIVATIVES[name] + "print(net[0].weight.tolist())", "cuda"), device="cuda")
    assert (done.status, done.findings) == (0, []), done.err
    assert done.out == forks.forked("train.py", cwd=tmp_path, device="cuda").out


@pytest.mark.parametrize("fused", [None, True], ids=["raising", "fused"])
@pytest.mark.parametrize("name", FAULTS)
def test_faults_in_derivatives_are_told_as_on_the_cpu(diagnose, name, fused):
    on_cpu = diagnose(program(FAULTS[name], "cpu", fused))
    on_device = diagnose(program(FAULTS[name], "cuda", fused), device="cuda")
    assert stories(on_device) == stories(on_cpu) != [], on_device.err


def test_fix_repairs_a_stale_derivative_without_float64(write, tmp_path):
    path = write(
        "    import simcuda; simcuda.refuse_float64()" + program(FAULTS["a derivative that is taken once"], "cuda")
    )
    # Moved into the loop, the line draws new points each time, so the repair is only offered.
    arguments = ("fix", "--write", "--choose", "1", path.name)
    done = forks.forked("-m", "gradsan", *arguments, cwd=tmp_path, device="simulated")
    assert "float64" not in done.err
    assert "range(20):\n    forces = slope(points())\n" in path.read_text(), done.err
    assert forks.forked(path.name, cwd=tmp_path, device="simulated").status == 0


def test_nothing_waits_during_capture_under_ddp(diagnose):
    source = """
        import simcuda, unittest.mock
        from torch.testing._internal.distributed.fake_pg import FakeStore
        def keep_local(state, bucket):
            done = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done
        torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Softplus(), nn.Linear(4, 1)).cuda()
        model = nn.parallel.DistributedDataParallel(model, init_sync=False)
        model.register_comm_hook(None, keep_local)
        logger, model.logger = model.logger, unittest.mock.Mock()  # it wants a CUDA timer
        optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(8, 4).cuda()
        def step():
            optimizer.zero_grad()
            model(x).square().mean().sqrt().backward()
            optimizer.step()
        for _ in range(11):
            step()
        with torch.cuda.graph(None):
            step()
        print(simcuda.captured())
    """
    done = diagnose(source, device="simulated")
    assert (done.status, done.findings) == (0, []), done.err
    assert int(done.out) > 0


def test_nothing_waits_where_the_program_has_forbidden_it(diagnose):
    source = """
        import simcuda
        torch._C._cuda_get_sync_debug_mode = lambda: 2  # as after set_sync_debug_mode("error")
        w = torch.ones(3, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0.1)
        before = simcuda.syncs()
        for step in range(8):
            optimizer.zero_grad()
            w.sqrt().sum().backward()
            optimizer.step()
        print(simcuda.syncs() - before)
    """
    assert diagnose(source, device="simulated").out == "0\n"


@pytest.mark.parametrize(
    "ending", ["print(w.sqrt().sum().item())", "w.sum().backward(); print(w.grad.tolist())", "print(w.tolist())"]
)
def test_a_failed_kernel_is_the_programs_error(diagnose, ending):
    source = f"""
        import simcuda
        w = torch.ones(3, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0.1)
        w.sum().backward(); optimizer.step(); optimizer.zero_grad()
        simcuda.fail_asynchronously("device-side assert triggered")
        {ending}
    """
    done = diagnose(source, device="simulated", GRADSAN_RAISE="")
    assert (done.status, done.findings, done.err.count("Traceback")) == (1, [], 1)
    assert "CUDA error: device-side assert triggered" in done.err
    assert "fault in gradsan" not in done.err
    assert "found no fault" not in done.err


def test_a_failed_kernel_that_the_program_never_waits_for_leaves_its_status(diagnose):
    source = """
        import simcuda
        w = torch.ones(3, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0.1)
        w.sum().backward(); optimizer.step()
        simcuda.fail_asynchronously("device-side assert triggered")
    """
    done = diagnose(source, device="simulated", GRADSAN_RAISE="")
    assert (done.status, done.err.count("Traceback")) == (0, 0)
    assert "the last checks were cut short" in done.err
    assert "device-side assert triggered" in done.err


@pytest.mark.parametrize(
    "message",
    [
        "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        "GET was unable to find an engine to execute this computation",
        "HIP error: invalid device function",
        "miopenStatusUnknownError",
        "CUDA error: an illegal memory access was encountered",
        "CUDA out of memory. Tried to allocate 2.00 GiB",
    ],
)
def test_errors_of_a_devices_libraries_are_not_autograds(diagnose, message):
    source = f"""
        def fail(grad):
            raise RuntimeError({message!r})
        w = torch.ones(3, requires_grad=True)
        w.register_hook(fail)
        w.sum().backward()
    """
    done = diagnose(source)
    assert (done.status, done.findings) == (1, [])


def test_a_batched_number_is_not_read():
    from torch._vmap_internals import _vmap

    def read(number):
        assert private.is_batched(number)
        assert tensors.free_number(number) is None
        assert tensors.result_size(number) is None
        return number

    _vmap(read)(torch.ones(3))
