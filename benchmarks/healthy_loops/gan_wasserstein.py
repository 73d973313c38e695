"""A Wasserstein GAN with a gradient penalty, several critic steps and an averaged generator."""

import copy

import torch
from torch import nn

ITERATIONS = 3
generator = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4))
critic = nn.Sequential(nn.Linear(4, 8), nn.Softplus(), nn.Linear(8, 1, bias=False))
averaged = copy.deepcopy(generator)
generator_opt = torch.optim.RMSprop(generator.parameters(), 0.005)
critic_opt = torch.optim.RMSprop(critic.parameters(), 0.005)


def penalty(real, fake):
    share = torch.rand(len(real), 1)
    mixed = (share * real + (1 - share) * fake).requires_grad_()
    (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    excess = slope.norm(dim=1)
    excess = excess - 1
    return excess.pow(2).mean()


for _ in range(ITERATIONS):
    real, noise = torch.randn(6, 4) + 1, torch.randn(6, 3)
    fake = generator(noise)
    for _ in range(2):
        distance = critic(real).mean() - critic(fake.detach()).mean()
        critic_loss = 10 * penalty(real, fake.detach()) - distance
        critic_opt.zero_grad()
        critic_loss.backward()
        critic_opt.step()

    generator_loss = -critic(fake).mean()
    generator_opt.zero_grad()
    generator_loss.backward()
    generator_opt.step()
    with torch.no_grad():
        for slow, fast in zip(averaged.parameters(), generator.parameters(), strict=True):
            slow.lerp_(fast, 0.1)
    print(critic_loss.item(), generator_loss.item())
