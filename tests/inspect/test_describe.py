import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsan


def works(tensor):
    try:
        tensor.sum().backward()
    except RuntimeError:
        return False
    return True


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def spent(tensor, **options):
    tensor.sum().backward(**options)
    return tensor


def overwritten(w):
    hidden = w.exp()
    result = hidden.sum()
    hidden.add_(1)
    return result


def stepped(w):
    result = w * w
    with torch.no_grad():
        w -= 1
    return result


def sliced(w):
    buffer = torch.zeros(4)
    buffer[:2] = w[:2]
    return buffer


def kept_then_changed(w):
    kept = gradsan.keep(w + 1)
    with torch.no_grad():
        w -= 1
    return kept


def view_of_many(w):
    base = w + 1
    first, _ = base.chunk(2)
    base.mul_(2)
    return first


HISTORIES = {
    "leaf": (lambda w: w, True),
    "fresh": (lambda w: w.exp(), True),
    "freed": (lambda w: spent(w.exp()), False),
    "retained": (lambda w: spent(w.exp(), retain_graph=True), True),
    "built on a freed part": (lambda w: spent(w.exp()) + w, False),
    "a spent sum": (lambda w: spent((w + w).sum()), True),
    "a spent clone": (lambda w: spent(w.exp().clone()), False),
    "overwritten": (overwritten, False),
    "stepped": (stepped, False),
    "detached": (lambda w: w.exp().detach(), False),
    "integers": (lambda w: w.argmax(), False),
    "no derivative": (lambda w: w // 2, False),
    "custom": (Square.apply, True),
    "custom, freed": (lambda w: spent(Square.apply(w)), False),
    "slice write, freed": (lambda w: spent(sliced(w)), False),
    "checkpoint, freed": (lambda w: spent(checkpoint(torch.exp, w, use_reentrant=False)), False),
    "kept": (lambda w: spent(gradsan.keep(w.exp())), True),
    "kept, then changed": (kept_then_changed, False),
    "linearized": (lambda w: spent(gradsan.linearize(torch.exp, w)), True),
    "view of a written base": (lambda w: (w + 1).relu_()[:2], True),
    "unusable view": (view_of_many, False),
    "sparse": (lambda w: w.to_sparse(), True),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_the_verdict_is_what_backward_does(name):
    build, expected = HISTORIES[name]
    tensor = build(torch.randn(4, requires_grad=True))
    description = gradsan.describe(tensor)
    assert description.can_backward is expected, description
    assert f"backward  {'works' if expected else 'fails'}" in str(description)
    assert works(tensor.to_dense() if tensor.is_sparse else tensor) is expected


def test_what_cannot_be_seen_is_not_promised():
    tensor = sliced(torch.randn(4, requires_grad=True))
    assert gradsan.describe(tensor).can_backward is None
    assert works(tensor)


def test_history_bytes_and_leaves():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    model[2].bias.requires_grad_(False)
    loss = model(torch.randn(5, 4)).sum()
    before = gradsan.describe(loss)
    assert (before.name, before.shape, before.dtype, before.is_leaf) == ("loss", (), "float32", False)
    assert set(before.leaves) == {"model[0].weight", "model[0].bias", "model[2].weight"}
    assert before.operations == 6  # two transposes, two products, tanh and the sum
    assert before.saved_bytes == 4 * (5 * 4 + 5 * 8)  # the input, and tanh's result once; no weights
    loss.backward()
    after = gradsan.describe(loss)
    assert (before.freed, after.freed, after.saved_bytes, after.operations) == (False, True, 0, 6)


def test_a_sum_is_explained():
    w = torch.ones(3, requires_grad=True)
    assert "save no values" in gradsan.describe(spent((w + 1).sum())).reason


def test_a_kept_history_is_counted():
    w = torch.randn(10, requires_grad=True)
    description = gradsan.describe(gradsan.keep(gradsan.keep(w.exp()).sin()))
    assert (description.saved_bytes, description.leaves) == (40, ("w",))


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_fills_grad_is_what_backward_does():
    w, frozen = torch.randn(4, requires_grad=True), torch.randn(4)
    hidden, retained, window = w * 2, w * 3, w[:2]
    retained.retain_grad()
    with torch.no_grad():
        blind = w[:2]
    reshaped = torch.randn(4).view(2, 2).requires_grad_()
    tensors = [w, frozen, hidden, retained, window, blind, reshaped]
    said = [gradsan.describe(tensor).fills_grad for tensor in tensors]
    sum((tensor * 2).sum() for tensor in tensors).backward()
    assert said == [tensor.grad is not None for tensor in tensors] == [True, False, False, True, False, False, True]


def test_it_runs_no_checkpoint_and_no_saved_tensor_hook():
    calls, w = [], torch.randn(4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: calls.append("unpack") or t):
        hidden = w.sin()
    out = checkpoint(lambda x: calls.append("forward") or x.exp(), hidden, use_reentrant=False)
    calls.clear()
    description = gradsan.describe(out)
    assert calls == []
    assert any("not counted" in note for note in description.notes)
    assert works(out)


def test_it_does_not_rebuild_a_stale_view():
    base = torch.randn(4, requires_grad=True) + 1
    view = base[:2]
    base.mul_(2)
    built = torch.autograd._get_sequence_nr()
    assert gradsan.describe(view).leaves
    assert torch.autograd._get_sequence_nr() == built


def test_a_deep_history_is_plain_data_and_holds_nothing():
    w = torch.ones(1, requires_grad=True)
    state = w
    for _ in range(3000):
        state = state.tanh()
    state.grad_fn.metadata["mark"] = mark = nn.Identity()
    watcher = weakref.ref(mark)
    gc.disable()
    try:
        description = gradsan.describe(state)
        del state, mark
        assert watcher() is None
    finally:
        gc.enable()
    assert description.operations == 3000
    assert pickle.loads(pickle.dumps(description)) == copy.deepcopy(description) == description
    assert len(str(description).splitlines()) < 12
    assert len(description._repr_html_()) < 20_000


def test_odd_tensors():
    with torch.inference_mode():
        inferred = torch.ones(2)
        assert gradsan.describe(torch.ones(1, requires_grad=True)).is_leaf
    assert "inference_mode" in gradsan.describe(inferred).reason
    assert gradsan.describe(torch.ones(2, device="meta", requires_grad=True).exp()).operations == 1


def test_bad_input():
    with pytest.raises(TypeError, match="one tensor, not Linear"):
        gradsan.describe(nn.Linear(1, 1))
