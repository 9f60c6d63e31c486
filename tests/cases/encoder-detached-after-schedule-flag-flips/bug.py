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


enc, head = mlp(4, 4), mlp()
opt = Adam([*enc.parameters(), *head.parameters()], lr=0.01)
for step in range(700):
    z = enc(X)
    if step >= 300:
        z = torch.from_numpy(z.detach().numpy().clip(-1, 1))
    opt.zero_grad()
    F.mse_loss(head(z), Y).backward()
    opt.step()
trained = [*enc.parameters(), *head.parameters()]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
