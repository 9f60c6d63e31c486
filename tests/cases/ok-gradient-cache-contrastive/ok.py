import torch
import torch.nn.functional as F
from torch import nn


def mlp(*sizes):
    layers = []
    for fan_in, fan_out in zip(sizes, sizes[1:]):
        layers += [nn.Linear(fan_in, fan_out), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class GradCache:
    def __init__(self, encoder, chunk):
        self.encoder, self.chunk = encoder, chunk

    def embed(self, x):
        with torch.no_grad():
            return torch.cat([self.encoder(part) for part in x.split(self.chunk)]).requires_grad_()

    def replay(self, x, cached):
        for part, grad in zip(x.split(self.chunk), cached.split(self.chunk)):
            surrogate = (self.encoder(part) * grad).sum()
            surrogate.backward()

    def __call__(self, queries, passages):
        q, p = self.embed(queries), self.embed(passages)
        loss = F.cross_entropy(q @ p.T, torch.arange(len(q)))
        loss.backward()
        self.replay(queries, q.grad)
        self.replay(passages, p.grad)
        return loss.detach()


def main():
    torch.manual_seed(0)
    encoder = mlp(6, 16, 5)
    cache, history = GradCache(encoder, chunk=4), []
    optimizer = torch.optim.Adam(encoder.parameters(), lr=0.01)
    for x in torch.randn(10, 16, 6):
        history.append(cache(x, x + 0.1 * torch.randn_like(x)))
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    report(encoder, torch.stack(history))


if __name__ == "__main__":
    main()
