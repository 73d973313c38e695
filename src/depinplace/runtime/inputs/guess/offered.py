"""Arguments and inputs that the code itself offers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from depinplace.runtime.inputs.guess.budget import Budget, OverBudget
from depinplace.runtime.inputs.guess.watcher import AttemptWatcher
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
        if _is_args_and_kwargs(value):
            yield "*get_init_inputs()[0], **get_init_inputs()[1]"
        if value:
            yield "*get_init_inputs()"
        else:
            yield ""


def _is_args_and_kwargs(value: Sequence[Any]) -> bool:
    return len(value) == 2 and isinstance(value[0], list | tuple) and isinstance(value[1], Mapping)


def offered_inputs(model: nn.Module, namespace: Mapping[str, Any]) -> Iterator[Offer]:
    names = scope(namespace) | {"model": model}
    yield from _from_expression("model.example_inputs", names)
    # Lightning only reads the shape of this one, so it is often zeros or uninitialised memory.
    examples = _evaluate("model.example_input_array", names)
    if not isinstance(examples, tuple):
        examples = (examples,)
    if all(map(_is_given_by_shape, examples)):
        yield tuple("x".join(map(str, tensor.shape)) for tensor in examples), "example_input_array"
    for expression in ("model.example_input_array", "example_inputs", "get_inputs", "model.dummy_inputs"):
        yield from _from_expression(expression, names)
    if size := _evaluate("model.pretrained_cfg['input_size']", names):
        yield ("x".join(map(str, (2, *size))),), "pretrained_cfg"


def _is_given_by_shape(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() > 1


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
        if _is_args_and_kwargs(value):
            yield (f"*{expression}[0]", f"**{expression}[1]"), origin
        yield (f"*{expression}",), origin
    yield (expression,), origin


def _evaluate(expression: str, names: dict[str, Any]) -> Any:
    """None where the code does not offer it, or where it would not fit in memory."""
    try:
        with AttemptWatcher(Budget(math.inf), _MAX_ELEMENTS):
            return eval(expression, names)
    except (Exception, OverBudget):
        return None
