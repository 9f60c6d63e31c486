import torch
from torch import nn
from torch.optim import Adam

torch.manual_seed(0)
X = torch.randn(32, 4)
Y = X.sum(1, keepdim=True).sin()
C = X[:, :3].argmax(1)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


actor, critic = mlp(4, 3), mlp()
a_opt, c_opt = Adam(actor.parameters(), lr=0.01), Adam(critic.parameters(), lr=0.01)
for episode in range(2):
    terms = []
    for t in range(300):
        s = X[t % 32]
        dist = torch.distributions.Categorical(logits=actor(s))
        a = dist.sample()
        td = (a == C[t % 32]).float() - critic(s)
        c_opt.zero_grad()
        td.pow(2).backward()
        c_opt.step()
        terms.append(-dist.log_prob(a) * td.item())
    a_opt.zero_grad()
    torch.stack(terms).sum().backward()
    a_opt.step()
trained = [*actor.parameters(), *critic.parameters()]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
