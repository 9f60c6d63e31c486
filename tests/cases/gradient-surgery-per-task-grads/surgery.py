import torch


class PCGrad:
    def __init__(self, params, lr):
        self.params = list(params)
        self.inner = torch.optim.SGD(self.params, lr=lr)

    def flat_gradient(self, loss):
        grads = torch.autograd.grad(loss, self.params, materialize_grads=True)
        return torch.cat([g.flatten() for g in grads])

    def step(self, losses):
        grads = [self.flat_gradient(loss) for loss in losses]
        merged = torch.zeros_like(grads[0])
        for own in grads:
            for other in grads:
                own = own - own.dot(other).clamp(max=0) / other.dot(other) * other
            merged += own
        for p, piece in zip(self.params, merged.split([p.numel() for p in self.params])):
            p.grad = piece.view_as(p)
        self.inner.step()
