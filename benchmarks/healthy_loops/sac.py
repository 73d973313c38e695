"""Soft actor-critic with twin critics and a learned temperature."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

ITERATIONS = 4


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 8), nn.ReLU())
        self.mean, self.log_std = nn.Linear(8, 2), nn.Linear(8, 2)

    def forward(self, state):
        hidden = self.body(state)
        log_std = self.log_std(hidden).tanh()
        log_std = log_std - 1
        normal = torch.distributions.Normal(self.mean(hidden), log_std.exp())
        drawn = normal.rsample()
        action = drawn.tanh()
        log_prob = normal.log_prob(drawn) - torch.log(1 - action.pow(2) + 1e-6)
        action = action * 2
        return action, log_prob.sum(1, keepdim=True)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, state, action):
        return self.net(torch.cat([state, action], 1))


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy, self.q1, self.q2 = Policy(), Critic(), Critic()
        self.q1_target, self.q2_target = copy.deepcopy(self.q1), copy.deepcopy(self.q2)
        self.log_alpha = nn.Parameter(torch.tensor(-1.0))
        self.policy_opt = torch.optim.Adam(self.policy.parameters(), 0.02)
        self.q1_opt = torch.optim.Adam(self.q1.parameters(), 0.02)
        self.q2_opt = torch.optim.Adam(self.q2.parameters(), 0.02)
        self.alpha_opt = torch.optim.Adam([self.log_alpha], 0.02)

    def update(self, state, action, reward, following):
        alpha = self.log_alpha.exp().detach()
        with torch.no_grad():
            next_action, next_log_prob = self.policy(following)
            best = torch.min(self.q1_target(following, next_action), self.q2_target(following, next_action))
            goal = reward + 0.9 * (best - alpha * next_log_prob)

        q1_loss = F.mse_loss(self.q1(state, action), goal)
        self.q1_opt.zero_grad()
        q1_loss.backward()
        self.q1_opt.step()

        q2_loss = F.mse_loss(self.q2(state, action), goal)
        self.q2_opt.zero_grad()
        q2_loss.backward()
        self.q2_opt.step()

        proposed, log_prob = self.policy(state)
        policy_loss = (
            alpha * log_prob - torch.min(self.q1(state, proposed), self.q2(state, proposed))
        ).mean()
        self.policy_opt.zero_grad()
        policy_loss.backward()
        self.policy_opt.step()

        alpha_loss = -(self.log_alpha * (log_prob.detach() - 2)).mean()
        self.alpha_opt.zero_grad()
        alpha_loss.backward()
        self.alpha_opt.step()

        blend(self.q1_target, self.q1)
        blend(self.q2_target, self.q2)
        return q1_loss.item(), policy_loss.item()


def blend(target, source):
    with torch.no_grad():
        for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
            slow.copy_(0.9 * slow + 0.1 * fast)


agent = Agent()
for _ in range(ITERATIONS):
    print(*agent.update(torch.randn(6, 3), torch.randn(6, 2), torch.randn(6, 1), torch.randn(6, 3)))
