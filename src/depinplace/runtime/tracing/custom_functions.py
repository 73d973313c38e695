"""Watches what the user's own autograd Functions hold past autograd: `ctx.x = x`, and incoming gradients."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, FunctionCtx

from depinplace.runtime.autograd import saving
from depinplace.runtime.autograd.tensors import (
    NO_STORAGE,
    has_other_owners,
    is_expanded,
    is_tensor,
    is_wrapper,
    storage_key,
    tensors_in,
)
from depinplace.runtime.python.patches import replaced, wrapped
from depinplace.runtime.tracing.saved import Saved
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
        self._stack.enter_context(saving.around_functions(self._apply))
        self._stack.enter_context(_keeping_attributes())
        return self._stack

    def _apply(self, apply: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = apply(*args, **kwargs)
        code = getattr(inspect.unwrap(function.backward), "__code__", None)
        if code is None or not self._tracer.sites.units[code.co_filename]:
            return result
        outputs = list(tensors_in(result))
        for output in outputs:
            context = output.grad_fn
            if type(context) is saving.context_class(function):
                vars(context)[_KEPT] = self._watch(context, [*tensors_in(args), *outputs])
                self._wrap_backward(function)
                break
        return result

    def _wrap_backward(self, function: Any) -> None:
        if function not in self._watched:
            self._watched.add(function)
            around = functools.partial(self._backward, function.backward)
            functools.update_wrapper(around, function.backward)
            self._stack.enter_context(replaced(function, "backward", staticmethod(around)))

    def _watch(self, context: Any, tensors: list[torch.Tensor]) -> _Kept:
        """Only activations. A scale or an accumulator may be meant to change, and a leaf has to stay itself."""
        activations = {storage_key(tensor) for tensor in tensors if not tensor.is_leaf} - {NO_STORAGE}
        kept = []
        for value in vars(context).values():
            for item in _items(value):
                if is_tensor(item) and storage_key(item) in activations:
                    kept.append(item)
        return dict(zip(map(id, kept), self._tracer.watch_all(kept), strict=True))

    def _backward(self, backward: Callable[..., Any], context: Any, *gradients: Any) -> Any:
        attributes = vars(context)
        if _KEPT not in attributes:
            return backward(context, *gradients)
        kept = attributes.pop(_KEPT)  # so that `super().backward` is not watched a second time
        changed = {key: saved for key, saved in kept.items() if saved.differs()}
        stale = {}
        for name, value in list(attributes.items()):
            if not changed.keys().isdisjoint(map(id, _items(value))):
                stale[name] = value
                attributes[name] = self._as_forward_saw(value, changed)
        try:
            return self._with_private_gradients(functools.partial(backward, context), gradients)
        finally:
            attributes.update(stale)
            attributes[_KEPT] = kept

    def _as_forward_saw(self, value: Any, changed: _Kept) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._as_forward_saw(item, changed) for item in value)
        if id(value) not in changed:
            return value
        old = self._tracer.hit(changed[id(value)], value, raises=False)
        if old is value:
            return value
        return old.detach().requires_grad_(value.requires_grad)

    def _with_private_gradients(self, backward: Callable[..., Any], gradients: tuple[Any, ...]) -> Any:
        """The engine hands one gradient to several branches. The reference is a write to a copy."""
        tracer = self._tracer
        copies = {index: given.clone() for index, given in enumerate(gradients) if _may_be_shared(given)}
        watched = tracer.watch_all(copies.values())
        result = backward(*(copies.get(index, given) for index, given in enumerate(gradients)))
        for (index, copy), saved in zip(copies.items(), watched, strict=True):
            saved.path = tracer.sites.intern(())
            saved.is_gradient = True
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
    return not is_wrapper(gradient) and has_other_owners(gradient)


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
