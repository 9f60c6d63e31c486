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


net = mlp(2, 4)
code = torch.randn(32, 2, requires_grad=True)
opt = Adam([code, *net.parameters()], lr=0.01)
for step in range(1, 700):
    opt.zero_grad()
    F.mse_loss(net(code), X).backward()
    opt.step()
    if step % 300 == 0:
        with torch.no_grad():
            code.clamp_(-1, 1)
trained = [code, *net.parameters()]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
