import torch
from torch import nn
from torch.distributions import Categorical

torch.manual_seed(0)

policy = nn.Linear(4, 3)
optimizer = torch.optim.SGD(policy.parameters(), lr=0.3)

for states in torch.randn(10, 16, 4):
    preferences = policy(states)
    distribution = Categorical(logits=preferences)
    actions = distribution.sample()
    rewards = (actions == states[:, :3].argmax(1)).float()
    loss = -(distribution.log_prob(actions) * rewards).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("RESULT", *(f"{p.detach().square().sum():.6f}" for p in policy.parameters()))
