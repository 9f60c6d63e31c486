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


def flat(tensors):
    return torch.cat([t.reshape(-1) for t in tensors])


def conjugate_gradient(product, b, iterations):
    x, residual, direction = torch.zeros_like(b), b.clone(), b.clone()
    for i in range(iterations):
        curved, size = product(direction, i + 1 < iterations), residual.dot(residual)
        alpha = size / direction.dot(curved)
        x += alpha * direction
        residual -= alpha * curved
        direction = residual + residual.dot(residual) / size * direction
    return x


def natural_step(policy, obs):
    params = list(policy.parameters())
    with torch.no_grad():
        old = policy(obs).log_softmax(1)
        actions = old.exp().multinomial(1)
    advantage = (actions == obs[:, :3].argmax(1, keepdim=True)).float() - 0.4
    surrogate = ((policy(obs).log_softmax(1) - old).gather(1, actions).exp() * advantage).mean()
    ascent = flat(torch.autograd.grad(surrogate, params))
    kl = F.kl_div(policy(obs).log_softmax(1), old, log_target=True, reduction="batchmean")
    slope = flat(torch.autograd.grad(kl, params, create_graph=True))

    def fisher(vector, again):
        return flat(torch.autograd.grad(slope.dot(vector), params, retain_graph=again)) + 0.1 * vector
    move = conjugate_gradient(fisher, ascent, iterations=4)
    nn.utils.vector_to_parameters(flat(params).detach() + 0.3 * move, params)


def main():
    torch.manual_seed(0)
    policy = mlp(4, 8, 3)
    for obs in torch.randn(8, 32, 4):
        natural_step(policy, obs)
    report(policy)


if __name__ == "__main__":
    main()
