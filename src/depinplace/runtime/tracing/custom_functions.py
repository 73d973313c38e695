"""Watches what the user's own autograd Functions hold past autograd: `ctx.x = x`, and incoming gradients."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, FunctionCtx

from depinplace.runtime.autograd import internals
from depinplace.runtime.autograd.tensors import is_tensor, tensors_in
from depinplace.runtime.python.patches import replaced, wrapped
from depinplace.runtime.tracing.saved import Saved, is_expanded
from depinplace.runtime.tracing.tracer import Tracer

_KEPT = "_depinplace_kept"
_ATTRIBUTES = "_depinplace_attributes"
_Kept = dict[int, Saved]  # by the id of the tensor


class CustomFunctions:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._stack = ExitStack()
        self._watched: set[type] = set()

    def installed(self) -> ExitStack:
        self._stack.enter_context(internals.around_functions(self._apply))
        self._stack.enter_context(_keeping_attributes())
        return self._stack

    def _apply(self, apply: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = apply(*args, **kwargs)
        code = getattr(inspect.unwrap(function.backward), "__code__", None)
        if code is None or not self._tracer.sites.units[code.co_filename]:
            return result
        outputs = list(tensors_in(result))
        context = next((t.grad_fn for t in outputs if type(t.grad_fn) is function._backward_cls), None)
        if context is not None:
            vars(context)[_KEPT] = self._watch(context, [*tensors_in(args), *outputs])
            if function not in self._watched:
                self._watched.add(function)
                around = functools.wraps(function.backward)(
                    functools.partial(self._backward, function.backward)
                )
                self._stack.enter_context(replaced(function, "backward", staticmethod(around)))
        return result

    def _watch(self, context: Any, tensors: list[torch.Tensor]) -> _Kept:
        """Only activations. A scale or an accumulator may be meant to change, and a leaf has to stay itself."""
        activations = {internals.storage_key(t) for t in tensors if not t.is_leaf} - {internals.NO_STORAGE}
        held = (tensor for value in vars(context).values() for tensor in _items(value) if is_tensor(tensor))
        kept = [tensor for tensor in held if internals.storage_key(tensor) in activations]
        return dict(zip(map(id, kept), self._tracer.watch_all(kept), strict=True))

    def _backward(self, backward: Callable[..., Any], context: Any, *gradients: Any) -> Any:
        attributes = vars(context)
        if _KEPT not in attributes:
            return backward(context, *gradients)
        kept = attributes.pop(_KEPT)  # so that `super().backward` is not watched a second time
        changed = {key: saved for key, saved in kept.items() if saved.differs()}
        stale = {
            name: value for name, value in attributes.items() if any(id(i) in changed for i in _items(value))
        }
        attributes.update({name: self._as_forward_saw(value, changed) for name, value in stale.items()})
        try:
            return self._with_private_gradients(functools.partial(backward, context), gradients)
        finally:
            attributes.update(stale, **{_KEPT: kept})

    def _as_forward_saw(self, value: Any, changed: _Kept) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._as_forward_saw(item, changed) for item in value)
        if (
            id(value) not in changed
            or (old := self._tracer.hit(changed[id(value)], value, raises=False)) is value
        ):
            return value
        return old.detach().requires_grad_(value.requires_grad)

    def _with_private_gradients(self, backward: Callable[..., Any], gradients: tuple[Any, ...]) -> Any:
        """The engine hands one gradient to several branches. The reference is a write to a copy."""
        tracer = self._tracer
        copies = {index: given.clone() for index, given in enumerate(gradients) if _may_be_shared(given)}
        watched = tracer.watch_all(copies.values())
        result = backward(*(copies.get(index, given) for index, given in enumerate(gradients)))
        for (index, copy), saved in zip(copies.items(), watched, strict=True):
            saved.path, saved.is_gradient = tracer.sites.intern(()), True
            if saved.differs():
                tracer.gradients_were_written = True
                if tracer.hit(saved, copy, raises=False) is copy:
                    gradients[index].data.copy_(copy)
        return result


def _items(value: Any) -> Any:
    return value if type(value) in (list, tuple) else [value]


def _may_be_shared(gradient: Any) -> bool:
    if type(gradient) is not torch.Tensor or gradient.layout != torch.strided or gradient.is_nested:
        return False
    if is_expanded(gradient):
        return False  # PyTorch itself refuses a write to an expanded gradient
    return not internals.is_wrapper(gradient) and internals.has_other_owners(gradient)


def _keeping_attributes() -> ExitStack:
    """Under any hook a saved tensor comes back as a new object, and code counts on `weight.main_grad`."""
    descriptor = inspect.getattr_static(BackwardCFunction, "saved_tensors")

    def save(original: Any, context: Any, *tensors: Any) -> None:
        vars(context)[_ATTRIBUTES] = [getattr(tensor, "__dict__", None) for tensor in tensors]
        original(context, *tensors)

    def saved_tensors(context: Any) -> Any:
        tensors = descriptor.__get__(context)
        for tensor, attributes in zip(tensors, vars(context).get(_ATTRIBUTES, ()), strict=False):
            if attributes and type(tensor) is torch.Tensor:
                tensor.__dict__ = attributes
        return tensors

    stack = ExitStack()
    stack.enter_context(wrapped(FunctionCtx, "save_for_backward", save))
    stack.enter_context(replaced(BackwardCFunction, "saved_tensors", property(saved_tensors)))
    return stack
