"""The simulated device behaves as CUDA does, in the respects that other tests rely on."""

import ast

import forks
import pytest
import torch

PRELUDE = (
    forks.PRELUDE
    + """
import copy, simcuda, threading

def error_of(action):
    try:
        action()
    except Exception as error:
        return type(error).__name__, str(error).splitlines()[0]
"""
)
CUDA_ERROR = "AcceleratorError" if hasattr(torch, "AcceleratorError") else "RuntimeError"


@pytest.fixture
def printed(write, tmp_path):
    """Run a program on the simulated device, without gradsan, and return the value on each line that it prints."""

    def printed(source, *launcher):
        done = forks.forked(*launcher, write(source, prelude=PRELUDE), cwd=tmp_path, device="simulated")
        assert done.status == 0, done.err
        return [ast.literal_eval(line) for line in done.out.splitlines()]

    return printed


def test_backward_runs_on_a_thread_for_each_device(printed):
    source = """
        print(threading.get_ident())
        for device in ("cpu", "cuda:0", "cuda:1"):
            x = torch.ones(3, device=device, requires_grad=True)
            x.register_hook(lambda grad: print(threading.get_ident()))
            x.square().sum().backward()
    """
    main, cpu, first, second = printed(source)
    assert cpu == main
    assert len({main, first, second}) == 3


def test_kernels_of_backward_are_counted_apart(printed):
    source = """
        loss = torch.ones(3, device="cuda", requires_grad=True).square().sum()
        print((simcuda.kernels(), simcuda.backward_kernels()))
        loss.backward()
        print((simcuda.kernels(), simcuda.backward_kernels()))
    """
    (kernels_before, backward_before), (kernels_after, backward_after) = printed(source)
    assert kernels_before > backward_before == 0
    assert kernels_after - kernels_before >= backward_after > 0


WAITS = {
    "x.sum().item()": 1,
    "bool(x.any())": 1,
    "x.tolist()": 1,
    "x.cpu()": 1,
    "torch.ones(3).cuda()": 1,
    "x.nonzero()": 1,
    "torch.equal(x, x)": 1,
    "torch.cuda.synchronize()": 1,
    "x.to('cpu', non_blocking=True)": 0,
    "x.to('cuda:1')": 0,
    "(2 * x).norm().isfinite()": 0,
}


def test_waits_are_counted(printed):
    source = f"""
        x = torch.ones(3, device="cuda")
        for expression in {list(WAITS)}:
            before = simcuda.syncs()
            eval(expression)
            print((expression, simcuda.syncs() - before))
    """
    assert dict(printed(source)) == WAITS


def test_bytes_are_counted(printed):
    source = """
        x = torch.empty(1000, dtype=torch.uint8, device="cuda")
        x.clone()
        print((simcuda.allocated(), simcuda.peak()))
        del x
        simcuda.reset_peak()
        print((simcuda.allocated(), simcuda.peak()))
    """
    assert printed(source) == [(1000, 2000), (0, 0)]


def test_a_wait_during_capture_raises(printed):
    source = """
        x = torch.ones(1, device="cuda")
        with torch.cuda.graph(None):
            y = x + x
            print((torch.cuda.is_current_stream_capturing(), simcuda.captured()))
            print(error_of(y.item))
        print(y.item())
    """
    error = (CUDA_ERROR, "CUDA error: operation not permitted when stream is capturing")
    assert printed(source) == [(True, 1), error, 2.0]


def test_a_wait_raises_in_the_debug_mode(printed):
    source = """
        torch.cuda.set_sync_debug_mode("error")
        print(error_of(torch.ones(1, device="cuda").item))
    """
    assert printed(source) == [("RuntimeError", "called a synchronizing CUDA operation")]


def test_an_asynchronous_failure_surfaces_at_every_later_wait(printed):
    source = """
        x = torch.ones(1, device="cuda", requires_grad=True)
        simcuda.fail_asynchronously("device-side assert triggered")
        x.square().backward()
        x.register_hook(lambda grad: print(grad.item()))
        for wait in (x.item, x.cpu, torch.cuda.synchronize, x.square().backward):
            print(error_of(wait))
    """
    assert printed(source) == 4 * [(CUDA_ERROR, "CUDA error: device-side assert triggered")]


def test_float64_can_be_refused(printed):
    source = """
        x = torch.ones(3, device="cuda")
        print(error_of(x.double))
        simcuda.refuse_float64()
        print(error_of(lambda: (0.5 * x).cpu().double()))
        print(error_of(x.double))
        print(error_of(lambda: x.sum(dtype=torch.float64)))
        print(error_of(torch.ones(3, dtype=torch.float64).cuda))
    """
    before, on_the_host, *refusals = printed(source)
    assert before is None and on_the_host is None
    assert [kind for kind, _ in refusals] == 3 * ["TypeError"]


def test_devices_do_not_mix(printed):
    source = """
        x = torch.ones(3, device="cuda")
        print(error_of(lambda: x.dot(x.cpu())))
        print(error_of(lambda: x.dot(x.to("cuda:1"))))
        print((x[torch.tensor([0])] * torch.tensor(2)).tolist())
    """
    with_host, with_other_device, allowed = printed(source)
    assert "same device" in with_host[1]
    assert "same device" in with_other_device[1]
    assert allowed == [2.0]


def test_the_device_has_a_random_stream_of_its_own(printed):
    source = """
        for device in ("cuda", "cpu"):
            print((torch.randn(3, device=device).tolist(), F.dropout(torch.ones(20, device=device)).tolist()))
        state = torch.cuda.get_rng_state()
        print(torch.rand(3, device="cuda").tolist())
        torch.cuda.set_rng_state(state)
        print(torch.rand(3, device="cuda").tolist())
    """
    on_device, on_cpu, drawn, drawn_again = printed(source)
    assert on_device == on_cpu
    assert drawn == drawn_again


@pytest.mark.parametrize(
    "layer",
    [
        "nn.LSTM(4, 3, 2)",
        "nn.LSTM(4, 3, bias=False)",
        "nn.GRU(4, 3, 2)",
        "nn.GRU(4, 3, bias=False)",
        "nn.Sequential(nn.Conv1d(2, 2, 3, groups=2), nn.BatchNorm1d(2))",
        "nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)",
    ],
)
def test_layers_compute_what_they_do_on_the_cpu(printed, layer):
    source = f"""
        torch.set_default_dtype(torch.float64)
        layer, x = {layer}, torch.randn(5, 2, 4)
        for device in ("cpu", "cuda"):
            moved = copy.deepcopy(layer).to(device)
            output = moved(x.to(device))
            if isinstance(output, tuple):
                output = output[0]
            grads = torch.autograd.grad(output.sin().sum(), list(moved.parameters()))
            print(torch.cat([tensor.flatten() for tensor in (output, *grads, *moved.buffers())]).tolist())
    """
    on_cpu, on_device = printed(source)
    assert on_device == pytest.approx(on_cpu, abs=1e-10)


def test_losses_give_no_warning_of_a_resized_output(printed):
    source = """
        import warnings
        warnings.simplefilter("error")
        x = torch.ones(3, device="cuda")
        print((F.mse_loss(x, 3 * x).item(), F.smooth_l1_loss(x, 3 * x).item()))
    """
    assert printed(source) == [(4.0, 1.5)]


def test_tensors_can_be_copied_saved_and_loaded(printed):
    source = """
        x = torch.arange(3, device="cuda:1")
        torch.save(x, "x.pt")
        copies = [copy.deepcopy(x), torch.load("x.pt")]
        x.zero_()
        print([(str(tensor.device), tensor.tolist()) for tensor in copies])
    """
    assert printed(source) == [2 * [("cuda:1", [0, 1, 2])]]


def test_the_device_becomes_the_default_without_a_function_mode(printed):
    source = """
        print((torch.tensor([1]).is_cuda, nn.Linear(1, 1).weight.is_cuda, torch._C._len_torch_function_stack()))
    """
    assert printed(source, "-m", "simcuda") == [(True, True, 0)]


def test_a_fresh_process_has_the_device(tmp_path):
    done = forks.fresh("-c", "import torch; print(torch.ones(1).cuda().device)", cwd=tmp_path, device="cuda")
    assert done.out == "cuda:0\n", done.err


@pytest.mark.parametrize(("required", "outcome"), [("0", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_without_a_compiler_tests_skip_unless_the_device_is_required(monkeypatch, tmp_path, required, outcome):
    forks.environment("simulated")  # skips where something other than the compiler is missing
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(forks.REQUIRE_DEVICE, required)
    monkeypatch.setattr(forks, "_obstacle_to_simulation", forks._obstacle_to_simulation.__wrapped__)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match=r"needs g\+\+") as raised:
        forks.fresh("-c", "pass", cwd=tmp_path, device="simulated")
    assert raised.type is outcome
