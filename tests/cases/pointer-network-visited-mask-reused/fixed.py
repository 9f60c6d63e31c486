import torch
from torch import nn


def mlp(*sizes):
    layers = []
    for fan_in, fan_out in zip(sizes, sizes[1:]):
        layers += [nn.Linear(fan_in, fan_out), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class Tour:
    def __init__(self, cities):
        self.cities = cities
        self.rows = torch.arange(len(cities))
        self.visited = torch.zeros(cities.shape[:2], dtype=torch.bool)
        self.here = torch.zeros(len(cities), 2)
        self.length = torch.zeros(len(cities))

    def go(self, choice):
        there = self.cities[self.rows, choice]
        self.length += (there - self.here).norm(dim=1)
        self.here = there
        self.visited = self.visited.scatter(1, choice[:, None], True)


class Pointer(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.query = nn.Linear(2, 8, bias=False), mlp(2, 8, 8)

    def forward(self, tour):
        keys, log_prob = self.key(tour.cities), 0.0
        for _ in range(keys.shape[1] - 1):
            scores = torch.einsum("bnd,bd->bn", keys, self.query(tour.here))
            policy = torch.distributions.Categorical(logits=scores.masked_fill(tour.visited, -1e9))
            choice = policy.sample()
            log_prob = log_prob + policy.log_prob(choice)
            tour.go(choice)
        return log_prob


def main():
    torch.manual_seed(0)
    pointer = Pointer()
    optimizer = torch.optim.Adam(pointer.parameters(), lr=0.01)
    for step in range(8):
        tour = Tour(torch.rand(12, 5, 2))
        log_prob = pointer(tour)
        descend(optimizer, ((tour.length - tour.length.mean()) * log_prob).mean())
    report(pointer)


if __name__ == "__main__":
    main()
