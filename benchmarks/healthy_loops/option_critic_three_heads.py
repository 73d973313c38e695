"""Option-critic on batches, with an optimizer for each head. The values alone train the trunk."""

import torch
import torch.nn.functional as F
from torch import nn

ITERATIONS = 3


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 6), nn.Tanh())
        self.value_head, self.policy_head, self.stop_head = nn.Linear(6, 2), nn.Linear(6, 3), nn.Linear(6, 2)
        self.value_opt = torch.optim.Adam([*self.trunk.parameters(), *self.value_head.parameters()], 0.02)
        self.policy_opt = torch.optim.Adam(self.policy_head.parameters(), 0.02)
        self.stop_opt = torch.optim.Adam(self.stop_head.parameters(), 0.02)

    def learn(self, observation, option, action, reward, upcoming):
        features = self.trunk(observation)
        next_features = self.trunk(upcoming)
        next_values = self.value_head(next_features)
        stop = self.stop_head(next_features.detach()).sigmoid().gather(1, option)
        staying, best = next_values.gather(1, option), next_values.max(1, keepdim=True).values
        goal = reward + 0.9 * ((1 - stop) * staying + stop * best)

        value = self.value_head(features).gather(1, option)
        value_loss = F.mse_loss(value, goal.detach())
        self.value_opt.zero_grad()
        value_loss.backward()
        self.value_opt.step()

        log_chance = self.policy_head(features.detach()).log_softmax(1).gather(1, action)
        policy_loss = -(log_chance * (goal - value).detach()).mean()
        self.policy_opt.zero_grad()
        policy_loss.backward()
        self.policy_opt.step()

        stop_loss = (stop * (staying - best + 0.01).detach()).mean()
        self.stop_opt.zero_grad()
        stop_loss.backward()
        self.stop_opt.step()
        return value_loss.item(), policy_loss.item(), stop_loss.item()


learner = Learner()
for _ in range(ITERATIONS):
    option, action = torch.randint(2, (6, 1)), torch.randint(3, (6, 1))
    print(*learner.learn(torch.randn(6, 4), option, action, torch.randn(6, 1), torch.randn(6, 4)))
