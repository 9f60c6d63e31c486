import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Adam

torch.manual_seed(0)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


energy = mlp(2, 1)
opt = Adam(energy.parameters(), lr=0.01)
for epoch in range(3):
    z, path = torch.tensor([1.0, 0.0], requires_grad=True), []
    for t in range(100):
        (g,) = torch.autograd.grad(energy(z).sum(), z, create_graph=True)
        z = z + 0.05 * torch.stack([g[1], -g[0]])
        path.append(z)
    opt.zero_grad()
    F.mse_loss(torch.stack(path)[:, 0], (0.05 * torch.arange(100)).cos()).backward()
    opt.step()
trained = [*energy.parameters()]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
