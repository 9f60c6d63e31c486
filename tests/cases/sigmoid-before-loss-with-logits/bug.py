import torch
from torch import nn

torch.manual_seed(0)

x = torch.randn(10, 16, 5)
y = (x.sum(-1) > 0).float()
net = nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, 1))
criterion = nn.BCEWithLogitsLoss()
optimizer = torch.optim.SGD(net.parameters(), lr=0.3)

for features, label in zip(x, y):
    optimizer.zero_grad()
    prediction = torch.sigmoid(net(features))
    loss = criterion(prediction.squeeze(1), label)
    loss.backward()
    optimizer.step()

print("RESULT", *(f"{p.detach().square().sum():.6f}" for p in net.parameters()))
