"""A stored graph is an error only if no code that was not followed could drop it."""

import pytest
from static.checking import findings, write

PROGRAM = """
class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.state = nn.Linear(4, 4), None
    def forward(self, x):
        self.state = self.layer(x if self.state is None else x + self.state).tanh()
        return self.state
    def reset(self, *_):
        self.state = None
cell = Cell()
net = nn.Sequential(nn.Linear(4, 4), nn.Sequential(cell))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
def reset_all(*_):
    for part in net.modules():
        if isinstance(part, Cell):
            part.reset()
def walk(todo):
    while todo:
        part = todo.pop()
        todo.extend(part.children())
        if isinstance(part, Cell):
            part.reset()
{setup}
for step in range(9):
    loss = net(torch.randn(3, 4)).sum()
    {each}
    opt.zero_grad()
    loss.backward()
    opt.step()
"""


@pytest.mark.parametrize(
    ("setup", "each", "severity"),
    [
        ("", "", "error"),
        ("opt.register_step_post_hook(lambda *_: print('stepped'))", "", "error"),
        ("reset_all()", "", "error"),
        ("", "reset_all()", None),
        ("net.register_forward_pre_hook(reset_all)", "", "advice"),
        ("cell.register_full_backward_hook(cell.reset)", "", "advice"),
        ("opt.register_step_post_hook(lambda *_: reset_all())", "", "advice"),
        ("", "loss.register_hook(reset_all)", "advice"),
        ("", "walk([net])", "advice"),
        ("", "net.get_submodule('1.0').reset()", "advice"),
        ("Cell.train = lambda self, mode=True: self.reset()", "net.train()", "advice"),
        ("import events; events.subscribe(cell.reset)", "", "advice"),
        ("import spikes; spikes.manage(net)", "", "warning"),
    ],
)
def test_how_sure_it_is(tmp_path, setup, each, severity):
    write(tmp_path, PROGRAM.format(setup=setup, each=each))
    found = findings(tmp_path)
    assert [(one.kind, one.severity) for one in found] == ([("carried-state", severity)] if severity else [])
    for finding in found:
        assert ("which was not followed" in finding.notes[-1]) == (severity != "error")


def test_a_baseline_is_not_called_a_cut(tmp_path):
    program = """
        actor, critic = nn.Linear(3, 2), nn.Linear(3, 1)
        opt = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
        for x in torch.randn(9, 3):
            opt.zero_grad()
            (-actor(x).log_softmax(0)[0] * (1 - critic(x).item())).backward()
            opt.step()
    """
    write(tmp_path, program)
    (finding,) = findings(tmp_path)
    assert finding.message == "`critic` gets no gradient: the loss uses it only for a baseline"


def test_a_cache_that_is_handed_back_is_not_carried_state(tmp_path):
    program = """
        net, weight, cache = nn.Linear(3, 3), torch.ones(3, requires_grad=True), None
        def predict(cache):
            if cache is None:
                cache = net(torch.ones(3)).tanh()
            return cache @ weight, cache
        for step in range(9):
            loss, cache = predict(cache)
            loss.backward()
    """
    write(tmp_path, program)
    assert findings(tmp_path)[0].kind == "stale-graph"


def test_an_inner_loop_of_a_critic_is_one_fault_with_the_generators_pass(tmp_path):
    program = """
        maker, critic = nn.Linear(3, 3), nn.Linear(3, 1)
        for_maker, for_critic = torch.optim.Adam(maker.parameters()), torch.optim.Adam(critic.parameters())
        for x in torch.randn(9, 3):
            made = maker(x).tanh()
            for turn in range(5):
                for_critic.zero_grad()
                critic(made).backward()
                for_critic.step()
            for_maker.zero_grad()
            (-critic(made)).backward()
            for_maker.step()
    """
    write(tmp_path, program)
    assert [(finding.kind, finding.fix.kind) for finding in findings(tmp_path)] == [("shared-forward", "detach")]
