"""Arguments and inputs that the code itself offers."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from depinplace.runtime.inputs.guess.watcher import OverBudget, Watcher
from depinplace.runtime.inputs.specs import scope

Offer = tuple[tuple[str, ...], str]
"""Input specs, and where they came from."""

# Inputs written for a GPU benchmark can take gigabytes, where small ones show the same faults.
_MAX_ELEMENTS = 30_000_000


def offered_inits(namespace: Mapping[str, Any]) -> Iterator[str]:
    value = _evaluate("get_init_inputs()", scope(namespace))
    if isinstance(value, Mapping):
        yield "**get_init_inputs()"
    elif isinstance(value, list | tuple):
        if len(value) == 2 and isinstance(value[0], list | tuple) and isinstance(value[1], Mapping):
            yield "*get_init_inputs()[0], **get_init_inputs()[1]"
        yield "*get_init_inputs()" if value else ""


def offered_inputs(model: nn.Module, namespace: Mapping[str, Any]) -> Iterator[Offer]:
    names = scope(namespace) | {"model": model}
    yield from _from_expression("model.example_inputs", names)
    # Lightning only reads the shape of this one, so it is often zeros or uninitialised memory.
    array = _evaluate("model.example_input_array", names)
    tensors = array if isinstance(array, tuple) else (array,)
    if all(isinstance(t, torch.Tensor) and t.is_floating_point() and t.dim() > 1 for t in tensors):
        yield tuple("x".join(map(str, t.shape)) for t in tensors), "example_input_array"
    for expression in ("model.example_input_array", "example_inputs", "get_inputs", "model.dummy_inputs"):
        yield from _from_expression(expression, names)
    if size := _evaluate("model.pretrained_cfg['input_size']", names):
        yield ("x".join(map(str, (2, *size))),), "pretrained_cfg"


def _from_expression(expression: str, names: dict[str, Any]) -> Iterator[Offer]:
    value = _evaluate(expression, names)
    if callable(value):
        expression += "()"
        value = _evaluate(expression, names)
    if value is None:
        return
    origin = expression.removeprefix("model.")
    if isinstance(value, Mapping):
        yield (f"**{expression}",), origin
    elif isinstance(value, list | tuple):
        if len(value) == 2 and isinstance(value[0], list | tuple) and isinstance(value[1], Mapping):
            yield (f"*{expression}[0]", f"**{expression}[1]"), origin
        yield (f"*{expression}",), origin
    yield (expression,), origin


def _evaluate(expression: str, names: dict[str, Any]) -> Any:
    """None where the code does not offer it, or where it would not fit in memory."""
    try:
        with Watcher(float("inf"), _MAX_ELEMENTS):
            return eval(expression, names)
    except (Exception, OverBudget):
        return None
