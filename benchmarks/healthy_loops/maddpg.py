"""Multi-agent DDPG. Each critic sees all actions, and the agents learn in turn."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

ITERATIONS = 3
AGENTS = 2


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 2), nn.Tanh())
        self.critic = nn.Sequential(nn.Linear(AGENTS * 5, 6), nn.ReLU(), nn.Linear(6, 1))
        self.target_actor, self.target_critic = copy.deepcopy(self.actor), copy.deepcopy(self.critic)
        self.actor_opt = torch.optim.Adam(self.actor.parameters(), 0.02)
        self.critic_opt = torch.optim.Adam(self.critic.parameters(), 0.02)

    def update_targets(self):
        for target, source in ((self.target_actor, self.actor), (self.target_critic, self.critic)):
            weights = target.state_dict()
            for name, tensor in source.state_dict().items():
                weights[name] = 0.9 * weights[name] + 0.1 * tensor
            target.load_state_dict(weights)


def learn(agents, states, actions, rewards, following):
    with torch.no_grad():
        next_actions = [agent.target_actor(following[i]) for i, agent in enumerate(agents)]
    for index, agent in enumerate(agents):
        next_value = agent.target_critic(torch.cat([*following, *next_actions], 1))
        goal = rewards[index] + 0.9 * next_value
        critic_loss = F.mse_loss(agent.critic(torch.cat([*states, *actions], 1)), goal)
        agent.critic_opt.zero_grad()
        critic_loss.backward()
        agent.critic_opt.step()

        chosen = list(actions)
        chosen[index] = agent.actor(states[index])
        actor_loss = -agent.critic(torch.cat([*states, *chosen], 1)).mean()
        agent.actor_opt.zero_grad()
        actor_loss.backward()
        agent.actor_opt.step()

        agent.update_targets()
        print(index, critic_loss.item(), actor_loss.item())


def batch(size):
    return [torch.randn(5, size) for _ in range(AGENTS)]


team = nn.ModuleList(Agent() for _ in range(AGENTS))
for _ in range(ITERATIONS):
    learn(team, batch(3), batch(2), batch(1), batch(3))
