"""MAML that also learns its inner rates, with a shared embedding and a step for each task."""

import torch
import torch.nn.functional as F
from torch import nn

ITERATIONS = 3


class MetaLearner(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 5), nn.Tanh())
        self.head = nn.Parameter(torch.randn(3, 5) * 0.3)
        self.log_rates = nn.Parameter(torch.full((3, 5), -1.0))
        self.weight_opt = torch.optim.Adam([*self.embed.parameters(), self.head], 0.02)
        self.rate_opt = torch.optim.SGD([self.log_rates], 0.5)

    def train_on(self, tasks):
        for support, support_labels, query, query_labels in tasks:
            rates = self.log_rates.exp()
            head = self.head.clone()
            features = self.embed(support)
            for _ in range(2):
                inner_loss = F.cross_entropy(features @ head.t(), support_labels)
                (gradient,) = torch.autograd.grad(inner_loss, head, create_graph=True)
                head = head - rates * gradient
            loss = F.cross_entropy(self.embed(query) @ head.t(), query_labels)
            self.weight_opt.zero_grad()
            self.rate_opt.zero_grad()
            loss.backward()
            self.weight_opt.step()
            self.rate_opt.step()
            with torch.no_grad():
                self.log_rates.clamp_(-3, 0)
            print(loss.item())


def task():
    return torch.randn(6, 4), torch.randint(3, (6,)), torch.randn(6, 4), torch.randint(3, (6,))


learner = MetaLearner()
for _ in range(ITERATIONS):
    learner.train_on([task(), task()])
