"""Multi-agent DDPG with lists of networks, in which an actor answers the others' current policies."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

ITERATIONS = 3
AGENTS = 3
actors = nn.ModuleList(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)) for _ in range(AGENTS))
critics = nn.ModuleList(nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 1)) for _ in range(AGENTS))
target_actors, target_critics = copy.deepcopy(actors), copy.deepcopy(critics)
actor_opts = [torch.optim.SGD(actor.parameters(), 0.1) for actor in actors]
critic_opts = [torch.optim.SGD(critic.parameters(), 0.1) for critic in critics]

for _ in range(ITERATIONS):
    state, following = torch.randn(5, 3), torch.randn(5, 3)
    played, rewards = torch.randn(5, AGENTS), torch.randn(AGENTS, 5, 1)
    next_moves = torch.cat([actor(following) for actor in target_actors], 1)
    for i in range(AGENTS):
        goal = rewards[i] + 0.9 * target_critics[i](torch.cat([following, next_moves], 1))
        critic_loss = F.mse_loss(critics[i](torch.cat([state, played], 1)), goal.detach())
        critic_opts[i].zero_grad()
        critic_loss.backward()
        critic_opts[i].step()

        moves = torch.cat([actor(state) for actor in actors], 1)
        actor_loss = -critics[i](torch.cat([state, moves], 1)).mean()
        actor_opts[i].zero_grad()
        actor_loss.backward()
        actor_opts[i].step()
        print(i, critic_loss.item(), actor_loss.item())

    with torch.no_grad():
        for targets, sources in ((target_actors, actors), (target_critics, critics)):
            for slow, fast in zip(targets.parameters(), sources.parameters(), strict=True):
                slow.mul_(0.9).add_(fast, alpha=0.1)
