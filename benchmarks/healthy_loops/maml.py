"""Second-order MAML on sine waves, with the fast weights in local variables."""

import torch
import torch.nn.functional as F
from torch import nn

ITERATIONS = 3
net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(net.parameters(), 0.02)


def predict(x, weights):
    hidden = F.linear(x, weights[0], weights[1]).tanh()
    hidden = hidden * 1.5
    return F.linear(hidden, weights[2], weights[3])


def adapt(weights, x, y):
    gradients = torch.autograd.grad(F.mse_loss(predict(x, weights), y), weights, create_graph=True)
    adapted = []
    for weight, gradient in zip(weights, gradients, strict=True):
        weight = weight - 0.1 * gradient
        adapted.append(weight)
    return adapted


for _ in range(ITERATIONS):
    meta_loss = 0
    for _ in range(2):
        phase, support, query = torch.rand(()) * 3, torch.randn(5, 1), torch.randn(5, 1)
        fast = [parameter.clone() for parameter in net.parameters()]
        for _ in range(2):
            fast = adapt(fast, support, (support + phase).sin())
        meta_loss = meta_loss + F.mse_loss(predict(query, fast), (query + phase).sin())
    meta_loss = meta_loss / 2
    optimizer.zero_grad()
    meta_loss.backward()
    optimizer.step()
    print(meta_loss.item())
