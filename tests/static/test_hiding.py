"""One finding hides another only if they share a subject."""

from static.checking import findings, write

STALE_AND_RETAINED = """
encoder, head = nn.Linear(2, 2), nn.Linear(2, 1)
opt = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
codes = encoder(torch.randn(4, 2))
for step in range(100):
    opt.zero_grad()
    head(codes).sum().backward(retain_graph=True)
    opt.step()
"""
STALE_AND_UNUSED = """
encoder, head = nn.Linear(2, 2), nn.Linear(2, 1)
opt = torch.optim.SGD(head.parameters(), lr=0.1)
codes = encoder(torch.randn(4, 2))
for step in range(100):
    opt.zero_grad()
    head(codes).sum().backward()
    opt.step()
"""
RETAINED = """
net = nn.Linear(2, 1)
other = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(100):
    other.zero_grad()
    net(torch.randn(4, 2)).sum().backward(retain_graph=True)
    other.step()
"""
TWO_CUTS_AND_ONE_HELPER = """
def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

first, second = nn.Linear(2, 1), nn.Linear(2, 1)
first_opt, second_opt = torch.optim.SGD(first.parameters()), torch.optim.SGD(second.parameters())
for x in torch.randn(100, 2):
    descend(first_opt, torch.tensor(first(x).item(), requires_grad=True))
    descend(second_opt, torch.tensor(second(x).item(), requires_grad=True))
"""


def kinds(folder, text):
    write(folder, text)
    return [finding.kind for finding in findings(folder)]


def test_a_symptom_on_the_same_weights_is_hidden(tmp_path):
    assert kinds(tmp_path, STALE_AND_UNUSED) == ["stale-graph"]


def test_a_fault_of_another_model_is_not_hidden(tmp_path):
    assert kinds(tmp_path, STALE_AND_RETAINED + RETAINED) == ["stale-graph", "needless-retain"]


def test_two_calls_of_one_helper_are_two_subjects(tmp_path):
    assert kinds(tmp_path, TWO_CUTS_AND_ONE_HELPER) == ["cut-graph", "cut-graph"]
