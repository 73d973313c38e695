"""The models of the speed benchmark. Each function builds one, and returns its training step."""

from collections.abc import Callable

import torch
from torch import nn

Step = Callable[[], None]


def _training(model: nn.Module, loss: Callable[[], torch.Tensor]) -> Step:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    """As in ResNet, with its three writes: two ReLUs and the sum."""

    def __init__(self, layers: list[nn.Module], shortcut: nn.Module) -> None:
        super().__init__()
        self.first, self.rest = layers[0], nn.ModuleList(layers[1:])
        self.shortcut = shortcut
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.first(x)
        for layer in self.rest:
            out = layer(self.relu(out))
        out += self.shortcut(x)
        return self.relu(out)


def transformer(device: str = "cpu") -> Step:
    """4 layers of width 256."""
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)
    tokens = torch.randn(8, 64, 256, device=device)
    return _training(model.to(device), lambda: model(tokens).pow(2).mean())


def residual_blocks(device: str = "cpu") -> Step:
    """16 blocks with 4 channels. Python sets the pace here, as it does on a GPU."""
    model = nn.Sequential()
    for _ in range(16):
        model.append(Residual([_normed(4, 4, 3), _normed(4, 4, 3)], nn.Identity()))
    images = torch.randn(2, 4, 8, 8, device=device)
    return _training(model.to(device), lambda: model(images).pow(2).mean())


def gru_loop(device: str = "cpu") -> Step:
    """200 calls of a cell of width 16."""
    cell = nn.GRUCell(16, 16).to(device)
    inputs = torch.randn(200, 4, 16, device=device)

    def loss() -> torch.Tensor:
        state = torch.zeros(4, 16, device=device)
        for x in inputs:
            state = cell(x, state)
        return state.pow(2).mean()

    return _training(cell, loss)


def _bottleneck(inputs: int, width: int, stride: int) -> Residual:
    layers = [_normed(inputs, width, 1), _normed(width, width, 3, stride), _normed(width, 4 * width, 1)]
    if stride == 1 and inputs == 4 * width:
        return Residual(layers, nn.Identity())
    return Residual(layers, _normed(inputs, 4 * width, 1, stride))


def resnet50(batch: int = 16, size: int = 224) -> Step:
    model = nn.Sequential(_normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    inputs = 64
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        model.append(_bottleneck(inputs, width, stride))
        inputs = 4 * width
        for _ in range(blocks - 1):
            model.append(_bottleneck(inputs, width, 1))
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000)])
    images = torch.randn(batch, 3, size, size)
    return _training(model, lambda: model(images).pow(2).mean())
