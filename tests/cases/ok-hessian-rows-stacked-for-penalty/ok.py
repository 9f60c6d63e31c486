import torch
from torch import nn
from torch.optim import Adam

torch.manual_seed(0)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


net = mlp(48, 1)
opt = Adam(net.parameters(), lr=0.01)
for step in range(3):
    x = torch.randn(48, requires_grad=True)
    (g,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    rows = []
    for i in range(48):
        rows.append(torch.autograd.grad(g[i], x, create_graph=True)[0])
    opt.zero_grad()
    (torch.stack(rows).trace() - 1).pow(2).backward()
    opt.step()
trained = [*net.parameters()]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
