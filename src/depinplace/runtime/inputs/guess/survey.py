"""What a built model's layers, attributes and `forward` say about its inputs."""

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import torch
from torch import nn

from depinplace.runtime.inputs.guess.candidate import BATCH, LENGTH, SIDE, WIDTH, Shape, TensorSpec
from depinplace.runtime.inputs.guess.reading import Reading, functions_of, read
from depinplace.runtime.inputs.guess.usage import Usage

_WIDTH = r"(dim|channels|features|planes|d_model|hidden_size)$"
_SCORES = r"(?i)loss|criterion|logit|pred|target|label|y_true|entropy"
_SEQUENCES = "Attention|Attn|Transformer|Position|hidden_states|seq|tokens|query|q k v"
# By rank, the axes other than the batch and the channels.
_AFTER_CHANNELS = {3: (20,), 4: (SIDE, SIDE), 5: (8, SIDE, SIDE)}
_BEFORE_CHANNELS = {3: (LENGTH,), 4: (8, 8), 5: (4, 8, 8)}
_AT_OTHER_RANKS = (4, 4, 4, 4)


@dataclass(frozen=True)
class Demand:
    """What one layer wants of its input."""

    size: int
    rank: int | None = None
    channels_first: bool = False
    ids: bool = False

    def tensor(self, rank: int) -> TensorSpec:
        if self.ids:
            return TensorSpec(shape_of(rank + 1, 1, channels_first=False)[:-1], "ids", min(self.size, 100))
        return TensorSpec(shape_of(rank, self.size, channels_first=self.channels_first))


@dataclass(frozen=True)
class Survey:
    """What the search needs to know of a model."""

    parameters: Sequence[Parameter]
    names: Sequence[str]
    """Of `parameters`."""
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
        return any("mask" in given.name and given.default is Parameter.empty for given in self.parameters)

    def usage(self, name: str) -> Usage:
        return self.usages.get(name, Usage())


def shape_of(rank: int, width: int, *, channels_first: bool) -> Shape:
    if channels_first:
        return (BATCH, width, *_AFTER_CHANNELS.get(rank, _AT_OTHER_RANKS))[:rank]
    leading = (BATCH, *_BEFORE_CHANNELS.get(rank, _AT_OTHER_RANKS))
    return (*leading[: rank - 1], width)


def survey(model: nn.Module) -> Survey:
    parameters = _forward_parameters(model)
    names = [parameter.name for parameter in parameters]
    forward = _read_forward(model)
    usages = _usages(forward, names)
    direct, callees = {}, []
    for name, usage in usages.items():
        callees += [callee for callee, _ in usage.passed]
        if demand := _direct_demand(model, usage):
            direct[name] = demand
    demands = list(_demands(model)) or list(_demands_of_bare_tensors(model))
    layers = list(model.modules())
    words = " ".join([type(layer).__name__ for layer in layers] + names)
    return Survey(
        parameters,
        names,
        usages,
        demands,
        _widths(model, demands),
        direct,
        branches=next(filter(None, map(_branches, layers)), []),
        state_size=_state_size(layers),
        recurrent=next((layer for layer in layers if isinstance(layer, nn.RNNBase | nn.RNNCellBase)), None),
        sizes=_own_numbers(model),
        image=_image_size(layers),
        pools=forward.pools,
        is_large=len(layers) > 60,
        is_loss=not demands and bool(re.search(_SCORES, words + " ".join(callees))),
        has_sequences=bool(re.search(_SEQUENCES, words)),
    )


def _read_forward(model: nn.Module) -> Reading:
    for code in functions_of(model):
        if code.co_name == "forward":
            return read(code)
    return Reading()


def _usages(forward: Reading, names: list[str]) -> dict[str, Usage]:
    """Not `usage_of`: `x` soon names something else, and what that is aliased to says nothing of the input."""
    usages = {name: forward.usages.get(name, Usage()) for name in names}
    for name in names:
        for part in filter(None, usages[name].unpacked):
            usages.setdefault(part, forward.usages.get(part, Usage()))
    return usages


def _widths(model: nn.Module, demands: Sequence[Demand]) -> list[int]:
    widths = [demand.size for demand in demands if not demand.ids]
    for name, size in vars(model).items():
        if type(size) is int and size > 1 and re.search(_WIDTH, name):
            widths.append(size)
    return list(dict.fromkeys(widths))[:3] or [WIDTH]


def _own_numbers(model: nn.Module) -> list[int]:
    values: list[Any] = []
    for value in vars(model).values():
        if type(value) in (tuple, list):
            values += value
        else:
            values.append(value)
    return list(dict.fromkeys(value for value in values if type(value) is int and 1 < value < 20_000))[:6]


def _state_size(layers: Sequence[nn.Module]) -> int | None:
    for layer in layers:
        for name in ("hidden_size", "hidden_dim"):
            if isinstance(size := getattr(layer, name, None), int):
                return size
    return None


def _branches(layer: nn.Module) -> list[Demand]:
    if not isinstance(layer, nn.ModuleList) or len(layer) > 6:
        return []
    return [demand for item in layer if item is not None and (demand := next(_demands(item), None))]


def _image_size(layers: Sequence[nn.Module]) -> Shape:
    for layer in layers[:4]:
        size = getattr(layer, "img_size", None) or getattr(layer, "image_size", None)
        if isinstance(size, int):
            return size, size
        if isinstance(size, tuple | list):
            return tuple(side for side in size if isinstance(side, int))
    return ()


def _forward_parameters(model: nn.Module) -> list[Parameter]:
    if schema := getattr(model.forward, "schema", None):  # a ScriptModule
        return list(map(_scripted_parameter, schema.arguments[1:]))
    try:
        return list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):
        return [Parameter("args", Parameter.VAR_POSITIONAL)]


def _scripted_parameter(argument: Any) -> Parameter:
    parameter = Parameter(argument.name, Parameter.POSITIONAL_OR_KEYWORD, annotation=str(argument.type))
    if argument.has_default_value():
        return parameter.replace(default=None)
    return parameter


def _demands(model: nn.Module) -> Iterator[Demand]:
    return filter(None, map(_demand, model.modules()))


def _demand(layer: nn.Module) -> Demand | None:
    # By name, so that scripted layers and a project's own `Conv2dSame` count too.
    kind = getattr(layer, "original_name", "") + " ".join(base.__name__ for base in type(layer).__mro__)
    weight = getattr(layer, "weight", None)
    shape: Shape = ()
    if isinstance(weight, torch.Tensor) and not nn.parameter.is_lazy(weight):
        shape = weight.shape
    if "Embedding" in kind and isinstance(size := getattr(layer, "num_embeddings", None), int):
        return Demand(size, ids=True)
    if "Conv" in kind and "Transpose" in kind and len(shape) > 2:
        return Demand(shape[0], len(shape), True)
    if "Conv" in kind and len(shape) > 2:
        return Demand(shape[1] * getattr(layer, "groups", 1), len(shape), True)
    if "Linear" in kind and len(shape) == 2:
        return Demand(shape[1])
    if isinstance(layer, nn.RNNBase):
        return Demand(layer.input_size, 3)
    if isinstance(layer, nn.RNNCellBase):
        return Demand(layer.input_size)
    if isinstance(layer, nn.MultiheadAttention):
        return Demand(layer.embed_dim, 3)
    if isinstance(layer, nn.GroupNorm):
        return Demand(layer.num_channels, None, True)
    return _demand_of_norm(layer, kind, shape)


def _demand_of_norm(layer: nn.Module, kind: str, weight: Shape) -> Demand | None:
    spatial = re.search(r"Norm([123])d", kind)
    if spatial and (size := getattr(layer, "num_features", 0)):
        if spatial[1] == "1":  # it also takes a plain matrix
            return Demand(size)
        return Demand(size, int(spatial[1]) + 2, True)
    if "Norm" in kind and weight:
        if "2d" in kind:
            return Demand(weight[-1], 4, True)
        return Demand(weight[-1])
    return None


def _demands_of_bare_tensors(model: nn.Module) -> Iterator[Demand]:
    for tensor in [*model.parameters(), *model.buffers()][:3]:
        if nn.parameter.is_lazy(tensor):
            continue
        for size in tensor.shape:
            if size > 1 and tensor.dim() > 2:
                yield Demand(size, tensor.dim(), True)
            elif size > 1:
                yield Demand(size)


def _direct_demand(model: nn.Module, usage: Usage) -> Demand | None:
    if not usage.passed:
        return None
    callee, position = usage.passed[0]
    if position != 0 or not callee.startswith("self."):
        return None
    layer: Any = model
    for name in callee.split(".")[1:]:
        layer = getattr(layer, name, None)
    if isinstance(layer, nn.Module):
        return next(_demands(layer), None)
    return None
