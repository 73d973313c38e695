"""First-order MAML. A copy adapts by hand, and its last gradient goes to the original."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

ITERATIONS = 3
model = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 1))
learner = copy.deepcopy(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)

for _ in range(ITERATIONS):
    slope, support, query = torch.randn(2, 1), torch.randn(5, 2), torch.randn(5, 2)
    learner.load_state_dict(model.state_dict())
    for _ in range(2):
        prediction = learner(support)
        inner_loss = F.mse_loss(prediction, support @ slope)
        learner.zero_grad()
        inner_loss.backward()
        with torch.no_grad():
            for parameter in learner.parameters():
                parameter -= 0.1 * parameter.grad

    loss = F.mse_loss(learner(query), query @ slope)
    learner.zero_grad()
    loss.backward()
    for original, adapted in zip(model.parameters(), learner.parameters(), strict=True):
        original.grad = adapted.grad.clone()
    optimizer.step()
    print(loss.item())
