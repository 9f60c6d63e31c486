import math
import torch
import torch.nn.functional as F

torch.manual_seed(0)
X = torch.randn(32, 4)
Y = X.sum(1, keepdim=True).sin()
C = X[:, :3].argmax(1)
w = torch.zeros(4, 1, requires_grad=True)
for t in range(1, 80):
    F.mse_loss(X @ w, Y).backward()
    with torch.no_grad():
        w.copy_(-F.softshrink(w.grad, 0.01 * t) * 0.1 / math.sqrt(t))
trained = [w]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
