"""Gets past the errors about tensors that were made under `torch.inference_mode()`.

Autograd refuses to save such a tensor before it calls any hook. So a TorchFunctionMode catches the error, and
calls the function again with normal copies. It also sees where each inference tensor is made. A mode sees
every call and costs time, so this is done only in a further run, after PyTorch has refused.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from depinplace.runtime.autograd import modes, saving
from depinplace.runtime.autograd.tensors import (
    NO_STORAGE,
    has_storage_to_itself,
    is_tensor,
    storage_key,
    tensors_in,
)
from depinplace.runtime.python.patches import in_new_threads, wrapped
from depinplace.runtime.python.sites import CallPath
from depinplace.runtime.python.syntax import error_is_expected
from depinplace.runtime.tracing import names
from depinplace.runtime.tracing.saved import describe
from depinplace.runtime.tracing.tracer import Tracer
from depinplace_codemods.facts.faults import Fault, Frame, Kind, Stack

_NOT_SAVED = "Inference tensors cannot be saved for backward"
_Copies = list[tuple[torch.Tensor, torch.Tensor]]  # an inference tensor, and its normal copy


class _Mode(TorchFunctionMode):
    def __init__(self, around: Callable[..., Any]) -> None:
        super().__init__()
        self._around = around

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._around(function, args, kwargs or {})


class InferenceBridges:
    def __init__(
        self, tracer: Tracer, report_write: Callable[..., None], report: Callable[[Fault], None]
    ) -> None:
        self._tracer = tracer
        self._report_write = report_write
        self._report = report
        self._origins: dict[int, CallPath] = {}  # by storage
        self._in_function: list[_Copies] = []  # for each custom Function that is running

    def installed(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(_Mode(self._call))
        stack.enter_context(in_new_threads(lambda: _Mode(self._call)))
        stack.enter_context(wrapped(FunctionCtx, "save_for_backward", self._save_for_backward))
        stack.enter_context(saving.around_functions(self._apply))
        return stack

    def origin_of(self, tensor: torch.Tensor) -> Stack:
        path = self._origins.get(storage_key(tensor))
        return tuple(map(Frame, path.sites)) if path else ()

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_inference_mode_enabled():
            return self._noting_origins(function(*args, **kwargs))
        name = getattr(function, "__name__", "")
        if _writes_gradient_into_inference_tensor(name, args) and not error_is_expected(sys._getframe()):
            self._make_normal(name, args)
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if _NOT_SAVED not in str(error) or error_is_expected(sys._getframe()):
                raise
        copies: _Copies = []
        result = function(*_with_copies(args, copies), **_with_copies(kwargs, copies))
        self._report_saved(copies, name.strip("_"))
        return result

    def _apply(self, apply: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A custom Function is not tried twice, as its forward may have effects."""
        self._in_function.append([])
        try:
            result = apply(*args, **kwargs)
        finally:
            copies = self._in_function.pop()
        if any(tensor.grad_fn is not None for tensor in tensors_in(result)):
            self._report_saved(copies, function.__name__)
        return result

    def _save_for_backward(self, original: Any, context: Any, *tensors: Any) -> None:
        if self._in_function and not torch.is_inference_mode_enabled():
            tensors = _with_copies(tensors, self._in_function[-1])
        original(context, *tensors)

    def _noting_origins(self, result: Any) -> Any:
        for tensor in tensors_in(result):
            key = storage_key(tensor)
            if key != NO_STORAGE and key not in self._origins and tensor.is_inference():
                self._origins[key] = self._tracer.current_path()
                weakref.finalize(tensor.untyped_storage(), self._origins.pop, key, None)
        return result

    def _make_normal(self, operation: str, args: tuple[Any, ...]) -> None:
        """An inference tensor has no history to extend. A normal copy moves into its Python object."""
        target = args[0]
        if not has_storage_to_itself(target):
            return
        made_at = self.origin_of(target)
        try:
            torch.utils.swap_tensors(target, target.clone())
        except RuntimeError:  # someone else holds it, so the write is reported as one that was not bridged
            return
        self._report_write(Kind.INFERENCE_WRITE, target, operation, args, saved=made_at, origin=made_at)

    def _report_saved(self, copies: _Copies, saver: str) -> None:
        """Not every operand has to be saved. Where none was as it came, the operation made views or casts."""
        saved = [tensor for tensor, copy in copies if self._tracer.storages.uncopied_on(storage_key(copy))]
        sites = self._tracer.sites
        for tensor in saved or [tensor for tensor, _ in copies]:
            stack = []
            with modes.no_torch_function():
                for frame in sites.frames():
                    site = sites.site(frame)
                    stack.append(Frame(site, names.holders_at(frame, site, storage_key(tensor))))
            fault = Fault(
                Kind.INFERENCE_SAVED,
                None,
                tuple(stack),
                saver,
                describe(tensor),
                saved_in_library=sites.library_site() is not None,
                origin=self.origin_of(tensor),
            )
            self._report(fault)


def _writes_gradient_into_inference_tensor(name: str, args: tuple[Any, ...]) -> bool:
    writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    if not (writes and args and is_tensor(args[0]) and args[0].is_inference() and torch.is_grad_enabled()):
        return False
    return any(operand.requires_grad for operand in tensors_in(args[1:]))


def _with_copies(value: Any, copies: _Copies) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_with_copies(item, copies) for item in value)
    if type(value) is dict:
        return {name: _with_copies(item, copies) for name, item in value.items()}
    if is_tensor(value) and value.is_inference():
        copies.append((value, value.clone()))
        return copies[-1][1]
    return value
