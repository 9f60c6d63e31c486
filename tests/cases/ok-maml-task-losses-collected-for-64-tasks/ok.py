import torch
import torch.nn.functional as F
from torch.optim import Adam

torch.manual_seed(0)
X = torch.randn(32, 4)
Y = X.sum(1, keepdim=True).sin()
C = X[:, :3].argmax(1)
w = torch.zeros(4, 1, requires_grad=True)
opt = Adam([w], lr=0.01)
for outer in range(3):
    queries = []
    for task in range(64):
        y = X @ torch.randn(4, 1)
        (g,) = torch.autograd.grad(F.mse_loss(X[:16] @ w, y[:16]), w, create_graph=True)
        queries.append(F.mse_loss(X[16:] @ (w - 0.1 * g), y[16:]))
    opt.zero_grad()
    torch.stack(queries).mean().backward()
    opt.step()
trained = [w]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
