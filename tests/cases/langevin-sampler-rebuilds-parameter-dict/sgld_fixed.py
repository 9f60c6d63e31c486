import math

import torch


class Langevin:
    def __init__(self, theta, rate, prior_precision):
        self.theta, self.rate, self.prior_precision = theta, rate, prior_precision

    def move(self):
        for name, value in self.theta.items():
            drift = value.grad + self.prior_precision * value
            moved = value - self.rate * drift + math.sqrt(2 * self.rate) * torch.randn_like(value)
            moved = moved.detach().requires_grad_()
            self.theta[name] = moved
