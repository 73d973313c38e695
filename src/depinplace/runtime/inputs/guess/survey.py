"""What a built model's layers, attributes and `forward` say about its inputs."""

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import torch
from torch import nn

from depinplace.runtime.inputs.guess.candidate import BATCH, LENGTH, SIDE, WIDTH, Shape, Tensor
from depinplace.runtime.inputs.guess.reading import functions_of, read
from depinplace.runtime.inputs.guess.usage import Usage

_WIDTH = r"(dim|channels|features|planes|d_model|hidden_size)$"
_SCORES = r"loss|criterion|logit|pred|target|label|y_true|entropy"


@dataclass(frozen=True)
class Demand:
    """What one layer wants of its input."""

    size: int
    rank: int | None = None
    channels_first: bool = False
    ids: bool = False

    def tensor(self, rank: int) -> Tensor:
        if self.ids:
            return Tensor(shape_of(rank + 1, 1, channels_first=False)[:-1], "ids", min(self.size, 100))
        return Tensor(shape_of(rank, self.size, channels_first=self.channels_first))


@dataclass(frozen=True)
class Survey:
    """What the search needs to know of a model."""

    parameters: Sequence[Parameter]
    usages: dict[str, Usage]
    demands: Sequence[Demand]
    widths: Sequence[int]
    direct: dict[str, Demand]
    """For each argument that goes straight into a layer, what that layer wants."""
    branches: Sequence[Demand]
    """What each item of the first ModuleList wants, for a `forward` that takes a list."""
    state_size: int | None
    recurrent: nn.RNNBase | nn.RNNCellBase | None
    sizes: Sequence[int]
    """The numbers among the model's own attributes."""
    image: Shape
    """The image size that it says it is for."""
    is_large: bool
    """A whole network, which was likely written for one of the usual image sizes."""
    is_loss: bool
    has_sequences: bool
    pools: bool
    """Whether `forward` averages over axis 1, which is then more likely time than features."""

    @property
    def is_masked(self) -> bool:
        return any("mask" in p.name and p.default is Parameter.empty for p in self.parameters)


def shape_of(rank: int, width: int, *, channels_first: bool) -> Shape:
    if channels_first:
        return (BATCH, width, *{3: (20,), 4: (SIDE, SIDE), 5: (8, SIDE, SIDE)}.get(rank, (4,) * 4))[:rank]
    return (*(BATCH, *{3: (LENGTH,), 4: (8, 8), 5: (4, 8, 8)}.get(rank, (4,) * 4))[: rank - 1], width)


def survey(model: nn.Module) -> Survey:
    parameters = _forward_parameters(model)
    forward = [code for code in functions_of(type(model)) if code.co_name == "forward"][:1]
    # Not `usage_of`: `x` soon names something else, and what that is aliased to says nothing of the input.
    usages = {
        p.name: read(forward[0]).usages.get(p.name, Usage()) if forward else Usage() for p in parameters
    }
    for part in [part for usage in usages.values() for part in usage.unpacked if part]:
        usages.setdefault(part, read(forward[0]).usages.get(part, Usage()))
    direct = {name: demand for name, usage in usages.items() if (demand := _direct_demand(model, usage))}
    demands = list(_demands(model)) or [
        Demand(size, p.dim() if p.dim() > 2 else None, p.dim() > 2)
        for p in [*model.parameters(), *model.buffers()][:3]
        if not nn.parameter.is_lazy(p)
        for size in p.shape
        if size > 1
    ]
    named = [
        size
        for name, size in vars(model).items()
        if type(size) is int and size > 1 and re.search(_WIDTH, name)
    ]
    layers = list(model.modules())
    hidden = [getattr(layer, name, None) for layer in layers for name in ("hidden_size", "hidden_dim")]
    names = " ".join([*(type(layer).__name__ for layer in layers), *(p.name for p in parameters)])
    callees = " ".join(callee for usage in usages.values() for callee, _ in usage.passed)
    numbers = [
        n for value in vars(model).values() for n in (value if type(value) in (tuple, list) else [value])
    ]
    return Survey(
        parameters,
        usages,
        demands,
        list(dict.fromkeys([d.size for d in demands if not d.ids] + named))[:3] or [WIDTH],
        direct,
        branches=next(filter(None, map(_branches, layers)), []),
        state_size=next((size for size in hidden if isinstance(size, int)), None),
        recurrent=next((layer for layer in layers if isinstance(layer, nn.RNNBase | nn.RNNCellBase)), None),
        sizes=list(dict.fromkeys(n for n in numbers if type(n) is int and 1 < n < 20_000))[:6],
        image=_image_size(layers),
        pools=any(read(code).pools for code in forward),
        is_large=len(layers) > 60,
        is_loss=not demands and bool(re.search(_SCORES, names + callees, re.IGNORECASE)),
        has_sequences=bool(
            re.search("Attention|Attn|Transformer|Position|hidden_states|seq|tokens|query|q k v", names)
        ),
    )


def _branches(layer: nn.Module) -> list[Demand]:
    items = list(layer) if isinstance(layer, nn.ModuleList) and len(layer) < 7 else []
    return [demand for item in items if (demand := next(_demands(item), None))]


def _image_size(layers: Sequence[nn.Module]) -> Shape:
    for layer in layers[:4]:
        size = getattr(layer, "img_size", None) or getattr(layer, "image_size", None)
        if isinstance(size, int | tuple | list):
            return (size, size) if isinstance(size, int) else tuple(n for n in size if isinstance(n, int))
    return ()


def _forward_parameters(model: nn.Module) -> list[Parameter]:
    if schema := getattr(model.forward, "schema", None):  # a ScriptModule
        return [
            Parameter(
                argument.name,
                Parameter.POSITIONAL_OR_KEYWORD,
                default=None if argument.has_default_value() else Parameter.empty,
                annotation=str(argument.type),
            )
            for argument in schema.arguments[1:]
        ]
    try:
        return list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):
        return [Parameter("args", Parameter.VAR_POSITIONAL)]


def _demands(model: nn.Module) -> Iterator[Demand]:
    for layer in model.modules():
        kind = getattr(layer, "original_name", "") + " ".join(c.__name__ for c in type(layer).__mro__)
        weight = getattr(layer, "weight", None)
        shape = weight.shape if isinstance(weight, torch.Tensor) and not nn.parameter.is_lazy(weight) else ()
        spatial = re.search(r"(?:Conv|ConvTranspose|Norm)([123])d", kind)
        rank = int(spatial[1]) + 2 if spatial else None
        if "Embedding" in kind and isinstance(size := getattr(layer, "num_embeddings", None), int):
            yield Demand(size, ids=True)
        elif "Conv" in kind and len(shape) > 2:
            groups = getattr(layer, "groups", 1)
            yield Demand(shape[0] if "Transpose" in kind else shape[1] * groups, len(shape), True)
        elif "Linear" in kind and len(shape) == 2:
            yield Demand(shape[1])
        elif isinstance(layer, nn.RNNBase | nn.RNNCellBase):
            yield Demand(layer.input_size, 3 if isinstance(layer, nn.RNNBase) else None)
        elif isinstance(layer, nn.MultiheadAttention):
            yield Demand(layer.embed_dim, 3)
        elif isinstance(layer, nn.GroupNorm):
            yield Demand(layer.num_channels, None, True)
        elif spatial and (size := getattr(layer, "num_features", 0)):
            yield Demand(size, None if rank == 3 else rank, rank != 3)
        elif "Norm" in kind and shape:
            yield Demand(shape[-1], 4 if "2d" in kind else None, "2d" in kind)


def _direct_demand(model: nn.Module, usage: Usage) -> Demand | None:
    for source, position in usage.passed[:1]:
        layer: Any = model
        for name in source.split(".")[1:] if source.startswith("self.") else ["?"]:
            layer = getattr(layer, name, None)
        if isinstance(layer, nn.Module) and position == 0:
            return next(_demands(layer), None)
    return None
