import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Adam

torch.manual_seed(0)
X = torch.randn(32, 4)
Y = X.sum(1, keepdim=True).sin()
C = X[:, :3].argmax(1)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


net = mlp(4, 3)
scale = nn.Parameter(torch.tensor(1.0))
opt = Adam([*net.parameters(), scale], lr=0.03)
for step in range(500):
    opt.zero_grad()
    F.cross_entropy(F.normalize(net(X)) * scale.exp().clamp(max=10), C).backward()
    opt.step()
trained = [*net.parameters(), scale]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
