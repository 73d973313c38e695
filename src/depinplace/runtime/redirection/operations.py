"""Sends each call of torch to the CPU, and follows where its results would be."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from depinplace.runtime.autograd import devices, engine, modes
from depinplace.runtime.python.patches import in_new_threads
from depinplace.runtime.python.sites import Sites
from depinplace.runtime.redirection import kernel_choice, legacy_types, mixed_precision
from depinplace.runtime.redirection.placement import HOST, Placement, mark, place_of, storage_of

# Each of these copies a tensor that is elsewhere, and may return one that is already there.
_TRANSFERS = {"to", "type", "type_as", "as_tensor", "asarray"}
_QUESTIONS: dict[str, Callable[[torch.device], Any]] = {
    "device": lambda gpu: gpu,
    "get_device": lambda gpu: gpu.index,
    "is_cuda": lambda gpu: gpu.type == "cuda",
    "is_mps": lambda gpu: gpu.type == "mps",
    "is_cpu": lambda gpu: False,
}

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def redirected(placement: Placement, sites: Sites) -> ExitStack:
    def new_mode() -> _Redirect:
        return _Redirect(placement, sites)

    def run_backward(run: Any, *args: Any, **kwargs: Any) -> Any:
        # A mode is off during the call that it handles, and `backward` calls hooks and checkpointed code.
        with new_mode():
            return run(*args, **kwargs)

    stack = ExitStack()
    stack.enter_context(engine.around_engine(run_backward))
    stack.enter_context(in_new_threads(new_mode))
    stack.enter_context(new_mode())
    return stack


class _Redirect(TorchFunctionMode):
    def __init__(self, placement: Placement, sites: Sites) -> None:
        super().__init__()
        self._placement, self._sites = placement, sites

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), dict(kwargs or {})
        if func is torch.device:
            return self._new_device(*args, **kwargs)
        if name in _QUESTIONS or (name == "type" and len(args) == 1 and not kwargs):
            return self._answer(name, func(*args, **kwargs), args[0], sys._getframe(1))
        if name in ("cuda", "cpu"):
            return self._cuda_or_cpu(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if name == "record_stream":
            return None
        if name == devices.PARSE_TO:  # `Module.to` asks what its arguments mean
            return self._parse_to(func, args, kwargs)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        destination = self._take_device_keyword(func, kwargs)
        if name in _TRANSFERS:
            return self._transfer(name, func, args, kwargs, destination)
        return self._compute(name, func, args, kwargs, destination)

    def _new_device(self, *args: Any, **kwargs: Any) -> torch.device:
        """A bare number would ask for the machine's accelerator, and a copy would lose a disguise."""
        if len(args) == 1 and not kwargs and not isinstance(args[0], str):
            if isinstance(args[0], torch.device):
                return args[0]
            if gpu := self._placement.named_by(args[0]):
                return gpu
        return torch.device(*args, **kwargs)

    def _answer(self, question: str, truth: Any, tensor: torch.Tensor, caller: FrameType) -> Any:
        """The user's own code sees the GPU, and so takes the branches that it takes there."""
        place = place_of(storage_of(tensor))
        if place is HOST:
            return truth
        if not self._is_users(caller):
            return self._placement.disguise(place) if question == "device" else truth
        if question == "type":
            return truth.replace("torch.", f"torch.{place.type}.")
        return _QUESTIONS[question](place)

    def _is_users(self, frame: FrameType) -> bool:
        while frame.f_code.co_name == "__torch_function__" and frame.f_back:
            frame = frame.f_back
        return self._sites.units[frame.f_code.co_filename] is not None

    def _cuda_or_cpu(
        self, name: str, tensor: torch.Tensor, device: Any = None, *options: Any, **keywords: Any
    ) -> torch.Tensor:
        destination = self._placement.named_by(name if device is None else device) or HOST
        result = tensor.to(memory_format=keywords.get("memory_format", torch.preserve_format))
        return _moved(result, tensor, destination)

    def _parse_to(self, parse: Any, args: Arguments, kwargs: Keywords) -> Any:
        args, destination = self._take_destination("to", (None, *args), kwargs)
        destination = self._take_device_keyword(parse, kwargs) or destination
        device, *others = parse(*args[1:], **kwargs)
        return destination or device, *others

    def _take_device_keyword(self, func: Any, kwargs: Keywords) -> torch.device | None:
        given = kwargs.get("device")
        destination = self._placement.named_by(devices.default_for(func) if given is None else given)
        if destination is not None:
            kwargs["device"] = HOST
        return destination

    def _take_destination(
        self, name: str, args: Arguments, kwargs: Keywords
    ) -> tuple[Arguments, torch.device | None]:
        """For a transfer whose second argument is a device, a tensor to be like, or a legacy type."""
        if name == "type" and "dtype" in kwargs:
            args = (*args, kwargs.pop("dtype"))
        if len(args) < 2:
            return args, None
        source, target, *rest = args
        if isinstance(target, torch.Tensor):
            return args, None if target.is_meta else place_of(storage_of(target))
        if name == "type":
            target, device_type = legacy_types.on_host(target)
            return (source, target, *rest), self._placement.named_by(device_type)
        destination = self._placement.named_by(target)
        if destination is None:
            return args, None
        return (source, HOST, *rest), destination

    def _transfer(
        self, name: str, func: Any, args: Arguments, kwargs: Keywords, destination: torch.device | None
    ) -> Any:
        if destination is None:
            args, destination = self._take_destination(name, args, kwargs)
        if destination is None or not args:
            return self._compute(name, func, args, kwargs, destination)
        return _moved(func(*args, **kwargs), args[0], destination)

    def _compute(
        self, name: str, func: Any, args: Arguments, kwargs: Keywords, destination: torch.device | None
    ) -> Any:
        """A new tensor is where the call says, or else on the GPU that one of its operands is on."""
        operands = _storages_in((*args, *kwargs.values()))
        place = destination or _first_gpu(operands)
        if place.type == "cuda":
            args = mixed_precision.cast_as_on_cuda(name, args, kwargs)
        with kernel_choice.for_call(name):
            result = func(*args, **kwargs)
        if place is not HOST:
            for storage in _storages_in((result,)):
                if not any(storage is operand for operand in operands):
                    mark(storage, place)
        return result


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    if name == "__get__":  # of an attribute
        return getattr(func.__self__, "__name__", "")
    return name


def _moved(result: torch.Tensor, source: Any, destination: torch.device) -> torch.Tensor:
    """`result` is what the CPU made of a transfer. It may still share its memory with a tensor or an array."""
    if isinstance(source, torch.Tensor):
        is_there = place_of(storage_of(source)) == destination
        needs_copy = result is source and not is_there
    else:
        needs_copy = destination is not HOST
    if needs_copy:
        with modes.no_torch_function():
            result = result.clone()
        if not isinstance(source, torch.Tensor) and result.requires_grad:
            result = result.detach().requires_grad_()
    mark(storage_of(result), destination)
    return result


def _storages_in(values: Iterable[Any]) -> list[torch.UntypedStorage | None]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(storage_of(value))
        elif isinstance(value, list | tuple) and not (value and isinstance(value[0], int | float)):
            found += _storages_in(value)
    return found


def _first_gpu(storages: Iterable[torch.UntypedStorage | None]) -> torch.device:
    for storage in storages:
        if (place := place_of(storage)) is not HOST:
            return place
    return HOST
