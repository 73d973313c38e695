"""Soft actor-critic with a value network. All losses are computed before any step."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

ITERATIONS = 4


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


policy, quality, value = mlp(3, 4), mlp(5, 1), mlp(3, 1)
slow_value = copy.deepcopy(value)
policy_opt = torch.optim.Adam(policy.parameters(), 0.02)
quality_opt = torch.optim.Adam(quality.parameters(), 0.02)
value_opt = torch.optim.Adam(value.parameters(), 0.02)


def learn(state, action, reward, following):
    mean, log_std = policy(state).chunk(2, 1)
    log_std = log_std.clamp(-2, 0.2)
    noise = torch.randn_like(mean)
    proposed = (mean + log_std.exp() * noise).tanh()
    log_prob = (-0.5 * noise.pow(2) - log_std).sum(1, keepdim=True)
    soft_value = quality(torch.cat([state, proposed], 1)) - 0.2 * log_prob
    goal = reward + 0.9 * slow_value(following)

    policy_loss = -soft_value.mean()
    quality_loss = F.mse_loss(quality(torch.cat([state, action], 1)), goal.detach())
    value_loss = F.mse_loss(value(state), soft_value.detach())

    policy_opt.zero_grad()
    policy_loss.backward()
    policy_opt.step()

    quality_opt.zero_grad()
    quality_loss.backward()
    quality_opt.step()

    value_opt.zero_grad()
    value_loss.backward()
    value_opt.step()

    for slow, fast in zip(slow_value.parameters(), value.parameters(), strict=True):
        slow.data.lerp_(fast.data, 0.1)
    return policy_loss.item(), quality_loss.item(), value_loss.item()


for _ in range(ITERATIONS):
    print(*learn(torch.randn(6, 3), torch.randn(6, 2), torch.randn(6, 1), torch.randn(6, 3)))
