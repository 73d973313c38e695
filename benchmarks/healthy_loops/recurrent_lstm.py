"""A language model, trained by truncated backpropagation through time."""

import torch
import torch.nn.functional as F
from torch import nn

ITERATIONS = 2
embedding, lstm, decoder = nn.Embedding(7, 4), nn.LSTM(4, 5), nn.Linear(5, 7)
optimizer = torch.optim.Adam([*embedding.parameters(), *lstm.parameters(), *decoder.parameters()], 0.02)

for _ in range(ITERATIONS):
    text = torch.randint(7, (10, 2))
    hidden = (torch.zeros(1, 2, 5), torch.zeros(1, 2, 5))
    for start in range(0, 9, 3):
        output, hidden = lstm(embedding(text[start : start + 3]), hidden)
        chances = decoder(output).softmax(-1)
        chances = chances + 1e-4
        loss = F.nll_loss(chances.log().flatten(0, 1), text[start + 1 : start + 4].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(lstm.parameters(), 0.25)
        optimizer.step()
        hidden = tuple(part.detach() for part in hidden)
        print(loss.item())
