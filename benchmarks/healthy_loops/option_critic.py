"""Option-critic with one optimizer, learning online. The critic learns at every second step."""

import copy

import torch
from torch import nn

ITERATIONS = 5


class OptionCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 6), nn.Tanh())
        self.values = nn.Linear(6, 2)
        self.terminations = nn.Linear(6, 2)
        self.policies = nn.Parameter(torch.randn(2, 6, 3) * 0.3)

    def log_chances(self, state, option):
        return (state @ self.policies[option]).log_softmax(-1)

    def stopping(self, state):
        chance = self.terminations(state).sigmoid()
        chance = chance * 0.98
        return chance


model = OptionCritic()
frozen = copy.deepcopy(model)
optimizer = torch.optim.RMSprop(model.parameters(), 0.01)

observation = torch.randn(4)
state = model.features(observation)
for step in range(ITERATIONS):
    option, action = step % 2, step % 3
    log_chances = model.log_chances(state, option)
    upcoming, reward = torch.randn(4), torch.randn(())
    with torch.no_grad():
        later = frozen.values(frozen.features(upcoming))
        goal = reward + 0.9 * later.max()

    values = model.values(state)
    advantage = (goal - values[option]).detach()
    loss = -log_chances[action] * advantage + 0.01 * (log_chances.exp() * log_chances).sum()
    loss = loss + model.stopping(state)[option] * (values[option] - values.max() + 0.01).detach()
    if step % 2 == 0:
        loss = loss + 0.5 * (values[option] - goal).pow(2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    state = model.features(upcoming)
    if step % 3 == 2:
        frozen.load_state_dict(model.state_dict())
    print(loss.item())
