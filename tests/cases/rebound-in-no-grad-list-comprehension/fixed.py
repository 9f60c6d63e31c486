import torch
import torch.nn.functional as F

torch.manual_seed(0)
X = torch.randn(32, 4)
Y = X.sum(1, keepdim=True).sin()
C = X[:, :3].argmax(1)
params = [torch.randn(4, 1, requires_grad=True), torch.zeros(1, requires_grad=True)]
for step in range(20):
    grads = torch.autograd.grad(F.mse_loss(X @ params[0] + params[1], Y), params)
    with torch.no_grad():
        params = [(p - 0.1 * g).requires_grad_() for p, g in zip(params, grads)]
trained = [*params]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
