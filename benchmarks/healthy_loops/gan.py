"""A plain GAN, as one script."""

import torch
import torch.nn.functional as F
from torch import nn

ITERATIONS = 4
generator = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 5), nn.Tanh())
discriminator = nn.Sequential(nn.Linear(5, 8), nn.LeakyReLU(0.2), nn.Linear(8, 1))
opt_g = torch.optim.Adam(generator.parameters(), 0.02, betas=(0.5, 0.999))
opt_d = torch.optim.Adam(discriminator.parameters(), 0.02, betas=(0.5, 0.999))

for iteration in range(ITERATIONS):
    real = torch.randn(6, 5).tanh()
    fake = generator(torch.randn(6, 3))
    d_loss = F.softplus(-discriminator(real)).mean()
    d_loss = d_loss + F.softplus(discriminator(fake.detach())).mean()
    opt_d.zero_grad()
    d_loss.backward()
    opt_d.step()

    g_loss = F.softplus(-discriminator(fake)).mean()
    opt_g.zero_grad()
    g_loss.backward()
    opt_g.step()
    print(iteration, d_loss.item(), g_loss.item())
