"""A GAN that learns a bounded perturbation. Each side takes two steps on a batch."""

import torch
import torch.nn.functional as F
from torch import nn

ITERATIONS = 3
perturber = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
detector = nn.Sequential(nn.Linear(4, 8), nn.ELU(), nn.Linear(8, 1))
perturber_opt = torch.optim.SGD(perturber.parameters(), 0.1, momentum=0.5)
detector_opt = torch.optim.SGD(detector.parameters(), 0.1, momentum=0.5)


def train_batch(clean):
    with torch.no_grad():
        sample = clean + perturber(clean).tanh()
    for _ in range(2):
        clean_score = detector(clean)
        detector_loss = F.softplus(-clean_score).mean() + F.softplus(detector(sample)).mean()
        detector_opt.zero_grad()
        detector_loss.backward()
        detector_opt.step()

    for _ in range(2):
        shift = perturber(clean).tanh()
        shifted = clean + shift
        perturber_loss = F.softplus(-detector(shifted)).mean() - 0.1 * shift.abs().mean()
        perturber_opt.zero_grad()
        perturber_loss.backward()
        perturber_opt.step()
    return detector_loss.item(), perturber_loss.item()


for _ in range(ITERATIONS):
    print(*train_batch(torch.randn(6, 4)))
