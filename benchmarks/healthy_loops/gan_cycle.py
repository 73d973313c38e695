"""Two generators under one optimizer, and a discriminator for each domain."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

ITERATIONS = 3


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, outputs))


def main():
    to_b, to_a, judge_a, judge_b = networks
    opt_g = torch.optim.Adam(itertools.chain(to_b.parameters(), to_a.parameters()), 0.02)
    opt_a = torch.optim.Adam(judge_a.parameters(), 0.02)
    opt_b = torch.optim.Adam(judge_b.parameters(), 0.02)
    for _ in range(ITERATIONS):
        a, b = torch.randn(5, 4), torch.randn(5, 4) + 1
        fake_b = to_b(a)
        fake_a = to_a(b)

        loss_a = (judge_a(a) - 1).pow(2).mean() + judge_a(fake_a.detach()).pow(2).mean()
        opt_a.zero_grad()
        loss_a.backward()
        opt_a.step()

        loss_b = (judge_b(b) - 1).pow(2).mean() + judge_b(fake_b.detach()).pow(2).mean()
        opt_b.zero_grad()
        loss_b.backward()
        opt_b.step()

        fooling = (judge_a(fake_a) - 1).pow(2).mean() + (judge_b(fake_b) - 1).pow(2).mean()
        cycle = F.l1_loss(to_a(fake_b), a) + F.l1_loss(to_b(fake_a), b)
        loss_g = fooling + 10 * cycle
        opt_g.zero_grad()
        loss_g.backward()
        opt_g.step()
        print(loss_a.item(), loss_b.item(), loss_g.item())


networks = nn.ModuleList([mlp(4), mlp(4), mlp(1), mlp(1)])
if __name__ == "__main__":
    main()
