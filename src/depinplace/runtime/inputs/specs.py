"""Evaluates the text of `--init` and `--input`."""

import ast
import re
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from depinplace.runtime.inputs.constructor_calls import arguments_of
from depinplace.runtime.inputs.recipe import SpecError
from depinplace.runtime.inputs.stand_ins import GuessedConfig, PassThrough

_SHAPE = re.compile(r"\d+(x\d+)+")
_NAMED = re.compile(r"([^\W\d]\w*)\s*=(?!=)\s*(.*)", re.DOTALL)
_INIT_FORM = 'Give Python call arguments, as in --init "dim=8, heads=2".'
_INPUT_FORM = (
    'Give a shape or a Python expression, as in --input 2x3x32x32 or --input "mask=torch.ones(2, 5)".'
)


def scope(namespace: Mapping[str, Any]) -> dict[str, Any]:
    supplied = {
        "GuessedConfig": GuessedConfig,
        "PassThrough": PassThrough,
        "SimpleNamespace": SimpleNamespace,
        "arguments_of": arguments_of,
        "import_module": import_module,
        "partial": partial,
    }
    return {**supplied, **namespace, "torch": torch, "nn": nn}


def build(entry: Any, namespace: Mapping[str, Any], init: str) -> nn.Module:
    """Calls a class or a factory with the arguments in `init`. An instance is returned as it is."""
    if isinstance(entry, nn.Module):
        return entry
    args, kwargs = init_arguments(init, namespace)
    model = entry(*args, **kwargs)
    if not isinstance(model, nn.Module):
        name = getattr(entry, "__name__", "The entry")
        raise SpecError(
            f"{name} gives a {type(model).__name__}, not an nn.Module. Name another with --entry."
        )
    return model


def init_arguments(init: str, namespace: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    try:
        call = ast.parse(f"_collect_({init}\n)", mode="eval")
        if not (isinstance(call.body, ast.Call) and isinstance(call.body.func, ast.Name)):
            raise SyntaxError("unmatched ')'")
        names = scope(namespace) | {"_collect_": lambda *args, **kwargs: (args, kwargs)}
        args, kwargs = eval(compile(call, "<--init>", "eval"), names)
    except Exception as error:
        raise SpecError(f"Cannot evaluate --init {init!r}: {_describe(error)}. {_INIT_FORM}") from error
    return args, kwargs


def make_inputs(
    specs: Sequence[str], namespace: Mapping[str, Any], model: nn.Module
) -> tuple[list[Any], dict[str, Any]]:
    """The positional and named arguments of one call, drawn from torch's global generator."""
    names = scope(namespace) | {"model": model}
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for spec in specs:
        text = spec.strip()
        named: dict[str, Any] = {}
        try:
            if text.startswith("**"):
                named = dict(_value(text[2:], names, model))
            elif text.startswith("*"):
                args.extend(_value(text[1:], names, model))
            elif match := _NAMED.fullmatch(text):
                named = {match[1]: _value(match[2], names, model)}
            else:
                args.append(_value(text, names, model))
        except Exception as error:
            raise SpecError(f"Cannot evaluate --input {spec!r}: {_describe(error)}. {_INPUT_FORM}") from error
        if repeated := sorted(named.keys() & kwargs.keys()):
            raise SpecError(f"--input gives {repeated[0]!r} twice. Give each forward argument once.")
        kwargs |= named
    return args, kwargs


def float_dtype(model: nn.Module) -> torch.dtype:
    for parameter in model.parameters():
        if parameter.is_floating_point():
            return parameter.dtype
    return torch.get_default_dtype()


def _value(text: str, names: dict[str, Any], model: nn.Module) -> Any:
    if _SHAPE.fullmatch(text):
        return torch.randn([int(size) for size in text.split("x")], dtype=float_dtype(model))
    return _own_copy(eval(compile(text.strip(), "<--input>", "eval"), names))


def _own_copy(value: Any) -> Any:
    """An expression may name a stored tensor, which a model that writes to its input would spoil."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if type(value) in (list, tuple):
        return type(value)(map(_own_copy, value))
    if type(value) is GuessedConfig:
        return GuessedConfig(**_own_copy(dict(dict.items(value))))
    if type(value) is dict:
        return {key: _own_copy(item) for key, item in value.items()}
    return value


def _describe(error: Exception) -> str:
    detail = str(error)
    if isinstance(error, SyntaxError):
        detail = error.msg
    return f"{type(error).__name__}: {detail.rstrip('.')}"
