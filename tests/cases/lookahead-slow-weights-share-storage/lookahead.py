import torch


class Lookahead:
    def __init__(self, inner, period, pull):
        self.inner, self.period, self.pull, self.steps = inner, period, pull, 0
        self.fast = [p for group in inner.param_groups for p in group["params"]]
        self.slow = [p.data for p in self.fast]

    def zero_grad(self):
        self.inner.zero_grad()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        if self.steps % self.period == 0:
            for slow, fast in zip(self.slow, self.fast):
                slow.add_(fast - slow, alpha=self.pull)
                fast.copy_(slow)
