import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Adam

torch.manual_seed(0)
X = torch.randn(32, 4)
Y = X.sum(1, keepdim=True).sin()
C = X[:, :3].argmax(1)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(4, 4) for _ in range(2)]
        self.out = nn.Linear(4, 1)
    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return self.out(x)
model = Net()
opt = Adam(model.parameters(), lr=0.01)
for step in range(50):
    opt.zero_grad()
    F.mse_loss(model(X), Y).backward()
    opt.step()
trained = [*model.parameters(), *model.layers[0].parameters()]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
