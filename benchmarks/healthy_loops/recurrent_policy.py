"""A recurrent actor-critic that collects a rollout, and then makes several passes over it."""

import torch
import torch.nn.functional as F
from torch import nn

ITERATIONS = 3
memory, actor = nn.RNNCell(3, 5), nn.Linear(5, 2)
critic = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
actor_opt = torch.optim.Adam([*memory.parameters(), *actor.parameters()], 0.02)
critic_opt = torch.optim.Adam(critic.parameters(), 0.02)


def unroll(observations, actions, hidden):
    log_chances = []
    for observation, action in zip(observations, actions, strict=True):
        hidden = memory(observation, hidden)
        log_chances.append(actor(hidden).log_softmax(0)[action])
    return torch.stack(log_chances), hidden


carried = torch.zeros(5)
for _ in range(ITERATIONS):
    observations, actions, returns = torch.randn(3, 3), torch.randint(2, (3,)), torch.randn(3)
    with torch.no_grad():
        old_log_chances, following = unroll(observations, actions, carried)
    advantage = returns - critic(observations).squeeze(1).detach()
    for _ in range(2):
        log_chances, _ = unroll(observations, actions, carried)
        ratio = (log_chances - old_log_chances).exp()
        actor_loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        actor_opt.zero_grad()
        actor_loss.backward()
        actor_opt.step()

        values = critic(observations).squeeze(1)
        critic_loss = F.mse_loss(values, returns)
        critic_opt.zero_grad()
        critic_loss.backward()
        critic_opt.step()
        print(actor_loss.item(), critic_loss.item())
    carried = following
