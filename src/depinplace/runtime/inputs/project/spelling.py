"""Writes a live value as the text of a flag, so that each run can make it again."""

import argparse
import enum
import functools
import inspect
import math
import numbers
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from depinplace.runtime.inputs.signatures import signature_of

_MOST_DEPTH = 6
_MOST_WRITTEN_OUT = 16


class CannotSpell(Exception):
    """A module, a closure or another object that no short text makes again."""


class Speller:
    def __init__(self, scope: Mapping[str, Any], *, random_tensors: bool) -> None:
        """With `random_tensors`, other values of the same kind will do for a tensor."""
        self._scope, self._random_tensors = scope, random_tensors

    def text(self, value: Any, depth: int = 0) -> str:
        if depth > _MOST_DEPTH or isinstance(value, nn.Module):
            raise CannotSpell
        inner = functools.partial(self.text, depth=depth + 1)
        match value:
            case enum.Enum():
                return f"{self._name(type(value))}.{value.name}"
            case None | bool() | str() | torch.dtype():
                return repr(value)
            case numbers.Integral():
                return str(int(value))
            case numbers.Real():
                return _float(float(value))
            case torch.device():
                return repr(str(value))
            case torch.Tensor() if self._random_tensors:
                return _like(value)
            case list():
                return f"[{', '.join(map(inner, value))}]"
            case tuple([only]) if not hasattr(value, "_fields"):
                return f"({inner(only)},)"
            case tuple() if not hasattr(value, "_fields"):
                return f"({', '.join(map(inner, value))})"
            case dict() if type(value).__module__ in ("builtins", "collections"):
                return "{" + ", ".join(f"{inner(key)}: {inner(item)}" for key, item in value.items()) + "}"
            case functools.partial():
                return f"partial({self._arguments((value.func, *value.args), value.keywords, depth)})"
            case SimpleNamespace() | argparse.Namespace():
                return f"SimpleNamespace({self._arguments((), vars(value), depth)})"
        if inspect.isclass(value) or inspect.isroutine(value):
            return self._name(value)
        return f"{self._name(type(value))}({self._arguments((), _fields(value), depth)})"

    def _arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], depth: int) -> str:
        texts = [self.text(value, depth + 1) for value in args]
        for name, value in kwargs.items():
            texts.append(f"{name}={self.text(value, depth + 1)}")
        return ", ".join(texts)

    def _name(self, thing: Any) -> str:
        name = getattr(thing, "__name__", "")
        if self._scope.get(name) is thing:
            return name
        for prefix, module in (("nn", nn), ("torch", torch), ("nn.functional", nn.functional)):
            if vars(module).get(name) is thing:
                return f"{prefix}.{name}"
        home = getattr(thing, "__module__", "")
        if getattr(sys.modules.get(home), name, None) is not thing:
            raise CannotSpell
        return f"import_module({home!r}).{name}"


def _fields(value: Any) -> dict[str, Any]:
    """Of an object that keeps each argument of its constructor under the same name, as a dataclass does."""
    names = getattr(value, "_fields", None) or list(signature_of(type(value)))
    if not names or not all(hasattr(value, name) for name in names):
        raise CannotSpell
    return {name: getattr(value, name) for name in names}


def _float(number: float) -> str:
    if math.isfinite(number):
        return repr(number)
    return f"float('{number}')"


def _like(tensor: torch.Tensor) -> str:
    """The same shape, dtype and range."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_complex() or tensor.is_meta:
        raise CannotSpell
    tensor = tensor.detach()
    shape, dtype = tuple(tensor.shape), tensor.dtype
    cast = f", dtype={dtype}"
    if not tensor.any() or not tensor.isfinite().all():  # an additive mask of zeros hides nothing
        return f"torch.zeros({shape}{cast})"
    if (tensor == 1).all():
        return f"torch.ones({shape}{cast})"
    if dtype in (torch.get_default_dtype(), torch.int64):
        cast = ""
    if tensor.is_floating_point():
        if tensor.min() >= 0 and tensor.max() <= 1:
            return f"torch.rand({shape}{cast})"
        if not cast and len(shape) > 1:
            return f"torch.randn{shape}"
        return f"torch.randn({shape}{cast})"
    if tensor.numel() <= _MOST_WRITTEN_OUT:  # lengths and sizes have to be just so
        return f"torch.tensor({tensor.tolist()}{cast})"
    return f"torch.randint({int(tensor.min())}, {int(tensor.max()) + 1}, {shape}{cast})"
