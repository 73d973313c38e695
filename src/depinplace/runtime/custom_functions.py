"""Watches what the user's own autograd Functions hold past autograd: `ctx.x = x`, and incoming gradients."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType
from typing import Any

import torch

from depinplace.runtime import internals, names
from depinplace.runtime.patches import replaced
from depinplace.runtime.saved import Saved, same_values
from depinplace.runtime.sites import syntax_of
from depinplace.runtime.tracer import Tracer

_KEPT = "_depinplace_kept"


class CustomFunctions:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._stack = ExitStack()
        self._watched: set[type] = set()

    def installed(self) -> ExitStack:
        self._stack.enter_context(internals.around_functions(self._apply))
        return self._stack

    def _apply(self, apply: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = apply(*args, **kwargs)
        code = getattr(inspect.unwrap(function.backward), "__code__", None)
        if code is None or not self._tracer.sites.units[code.co_filename]:
            return result
        outputs = list(names.tensors_in(result))
        context = next((t.grad_fn for t in outputs if type(t.grad_fn) is function._backward_cls), None)
        if context is None:
            return result
        # Other attributes, such as a loss scale or an accumulator, may be meant to change before backward.
        differentiable = {
            internals.storage_key(t) for t in (*names.tensors_in(args), *outputs) if t.requires_grad
        }
        kept = {
            name: self._tracer.watch_all([value])[0]
            for name, value in vars(context).items()
            if names.is_tensor(value) and internals.storage_key(value) in differentiable
        }
        self._tracer.may_write_gradients |= _writes_argument(code)
        if kept or _writes_argument(code):
            vars(context)[_KEPT] = kept
            if function not in self._watched:
                self._watched.add(function)
                around = functools.partial(self._backward, function.backward, _writes_argument(code))
                functools.update_wrapper(around, function.backward)
                self._stack.enter_context(replaced(function, "backward", staticmethod(around)))
        return result

    def _backward(self, backward: Callable[..., Any], writes: bool, context: Any, *gradients: Any) -> Any:
        tracer, attributes = self._tracer, vars(context)
        if _KEPT not in attributes:
            return backward(context, *gradients)
        kept = attributes.pop(_KEPT)  # also so that a subclass's `super().backward` is not watched twice
        changed = {
            name: attributes[name] for name, saved in kept.items() if name in attributes and _differs(saved)
        }
        for name, today in changed.items():
            attributes[name] = tracer.hit(kept[name], today, raises=False)
        # The engine hands one gradient to several branches. The reference is a write to a private copy.
        copies = {index: g.clone() for index, g in enumerate(gradients) if writes and _is_writable(g)}
        watched = tracer.watch_all(copies.values())
        try:
            result = backward(context, *(copies.get(index, given) for index, given in enumerate(gradients)))
        finally:
            attributes.update(changed, **{_KEPT: kept})
        for (index, copy), saved in zip(copies.items(), watched, strict=True):
            saved.path, saved.is_gradient = tracer.sites.intern(()), True
            if _differs(saved) and tracer.hit(saved, copy, raises=False) is copy:
                gradients[index].data.copy_(copy)
        return result


def _differs(saved: Saved) -> bool:
    return saved.copy is not None and not same_values(saved.tensor, saved.copy)


def _is_writable(gradient: Any) -> bool:
    """PyTorch itself refuses a write to an expanded gradient."""
    if type(gradient) is not torch.Tensor or gradient.layout != torch.strided or gradient.is_nested:
        return False
    return all(step or size == 1 for size, step in zip(gradient.shape, gradient.stride(), strict=True))


@functools.cache
def _writes_argument(code: CodeType) -> bool:
    """By its source. Copying every gradient, and keeping every graph to measure, would cost too much."""
    lines = {line for _, _, line in code.co_lines()}
    for node in ast.walk(syntax_of(code.co_filename)):
        match node:
            case ast.AugAssign(target=target) | ast.Subscript(ctx=ast.Store(), value=target):
                pass
            case ast.Call(func=ast.Attribute(value=target, attr=name)) if name.endswith("_"):
                pass
            case _:
                continue
        while isinstance(target, ast.Subscript | ast.Attribute):
            target = target.value
        if node.lineno in lines and getattr(target, "id", None) in code.co_varnames[1 : code.co_argcount]:
            return True
    return False
