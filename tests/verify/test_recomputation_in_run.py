"""What the ordinary watch sees of a checkpoint's second run."""

import forks
import pytest

LOOP = """
from torch.utils.checkpoint import checkpoint
block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), {layers}nn.Dropout()).to("{device}")
optimizer = torch.optim.SGD(block.parameters(), lr=0.1)
for x in torch.randn(3, 16, 8).to("{device}"):
    y = checkpoint(block, x.requires_grad_(), use_reentrant={reentrant}, preserve_rng_state={preserve})
    optimizer.zero_grad()
    y.square().mean().backward()
    optimizer.step()
"""
REPORT = "print(block[0].weight.tolist(), torch.rand(1))\n"


def loop(reentrant, preserve, device="cpu", layers=""):
    return LOOP.format(reentrant=reentrant, preserve=preserve, device=device, layers=layers)


@pytest.mark.parametrize("reentrant", [False, True])
def test_another_mask_is_reported_and_the_program_is_unchanged(reentrant, diagnose, tmp_path):
    done = diagnose(loop(reentrant, preserve=False) + REPORT)
    finding = done.only("recompute-mismatch", name="block", at="checkpoint(")
    assert "remove `preserve_rng_state=False`" in finding["fix"]["action"]
    assert done.out == forks.forked("train.py", cwd=tmp_path).out


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_same_mask_and_other_running_statistics_are_no_fault(reentrant, diagnose):
    diagnose(loop(reentrant, preserve=True)).assert_clean()


def test_a_hand_made_mask_is_compared_too(diagnose):
    masked = "checkpoint(lambda t: block[0](t) * (torch.rand_like(t) > 0.5),"
    diagnose(loop(False, preserve=False).replace("checkpoint(block,", masked)).only("recompute-mismatch")


def test_a_selective_checkpoint_runs_as_it_would(diagnose):
    contexts = "lambda: torch.utils.checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])"
    diagnose(loop(False, preserve=f"True, context_fn={contexts}")).assert_clean()


def test_added_noise_is_no_fault(diagnose):
    noisy = "checkpoint(lambda t: block[0](t) + torch.randn_like(t),"
    done = diagnose(loop(True, preserve=False).replace("checkpoint(block,", noisy))
    assert "recompute-mismatch" not in [finding["kind"] for finding in done.findings]


def test_a_device_is_not_waited_for_in_each_operation(diagnose):
    waits = []
    for layers in ("", "*(nn.Tanh() for _ in range(30)), "):
        source = loop(False, False, "cuda", layers) + "import simcuda; print(simcuda.syncs())"
        done = diagnose(source, device="simulated")
        done.only("recompute-mismatch")
        waits.append(int(done.out))
    assert waits[1] - waits[0] < 10  # 90 more operations are compared
