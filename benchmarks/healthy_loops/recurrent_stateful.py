"""A forecaster that keeps its state on the module, and sums its loss over a window."""

import torch
from torch import nn

ITERATIONS = 4


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.readout = nn.GRUCell(2, 5), nn.Linear(5, 2)
        self.state = torch.zeros(3, 5)

    def forward(self, reading):
        state = self.cell(reading, self.state).tanh()
        state = state * 0.9
        self.state = state
        return self.readout(state)


forecaster = Forecaster()
optimizer = torch.optim.SGD(forecaster.parameters(), 0.1, momentum=0.5)
for _ in range(ITERATIONS):
    window = torch.randn(4, 3, 2)
    loss = 0
    for t in range(3):
        loss = loss + (forecaster(window[t]) - window[t + 1]).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    forecaster.state = forecaster.state.detach()
    print(loss.item())
