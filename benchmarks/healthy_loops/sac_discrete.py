"""Soft actor-critic for discrete actions. The encoder is shared, and only the critic trains it."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

ITERATIONS = 4
encoder = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 6), nn.Tanh())
actor, critic = nn.Linear(6, 3), nn.Linear(6, 3)
target = copy.deepcopy(critic)
critic_opt = torch.optim.Adam([*encoder.parameters(), *critic.parameters()], 0.02)
actor_opt = torch.optim.Adam(actor.parameters(), 0.02)

for step in range(ITERATIONS):
    state, following = torch.randn(6, 5), torch.randn(6, 5)
    action, reward = torch.randint(3, (6, 1)), torch.randn(6, 1)
    with torch.no_grad():
        later = encoder(following)
        later_log = actor(later).log_softmax(1)
        goal = reward + 0.9 * (later_log.exp() * (target(later) - 0.2 * later_log)).sum(1, keepdim=True)

    features = encoder(state)
    values = critic(features)
    critic_loss = F.mse_loss(values.gather(1, action), goal)
    critic_opt.zero_grad()
    critic_loss.backward()
    nn.utils.clip_grad_norm_(critic.parameters(), 1.0)
    critic_opt.step()

    chances = actor(features.detach()).softmax(1)
    chances = chances + 1e-6
    actor_loss = (chances * (0.2 * chances.log() - values.detach())).sum(1).mean()
    actor_opt.zero_grad()
    actor_loss.backward()
    actor_opt.step()

    if step % 2 == 1:
        target.load_state_dict(critic.state_dict())
    print(critic_loss.item(), actor_loss.item())
