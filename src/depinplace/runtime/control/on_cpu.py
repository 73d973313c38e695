"""`--device cpu`: runs code with a hard-coded GPU on the CPU."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from depinplace.runtime.python.patches import in_new_threads, replaced, wrapped

_DO_NOTHING = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats", "init")
_COUNT_NOTHING = ("current_device", "memory_allocated", "max_memory_allocated", "memory_reserved")
_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def _is_gpu(value: Any) -> bool:
    if isinstance(value, torch.device):
        return value.type == "cuda"
    return isinstance(value, str) and value.partition(":")[0] == "cuda"


def _moved(value: Any, numbers_too: bool = False) -> Any:
    if isinstance(value, str) and value.startswith("torch.cuda."):
        return value.replace(".cuda", "")
    return "cpu" if _is_gpu(value) or (numbers_too and type(value) is int) else value


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name in ("to", "_parse_to", "type"):
            args = [_moved(arg, numbers_too=True) for arg in args]
        if "device" in kwargs:
            kwargs["device"] = _moved(kwargs["device"], numbers_too=True)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        result = func(*args, **kwargs)
        return torch.device("cpu") if name == "device" and _is_gpu(result) else result


def _load(original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return original(f, "cpu", *args, **kwargs)


def redirecting() -> ExitStack:
    stack = ExitStack()
    enter = stack.enter_context
    for name in _DO_NOTHING:
        enter(replaced(torch.cuda, name, lambda *args, **kwargs: None))
    for name in _COUNT_NOTHING:
        enter(replaced(torch.cuda, name, lambda *args, **kwargs: 0))
    for name in _TYPES:
        enter(replaced(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor")))
    enter(replaced(torch.cuda, "get_device_name", lambda *args, **kwargs: "cpu"))
    enter(replaced(torch.cuda, "device", lambda device: nullcontext()))
    enter(wrapped(torch, "load", _load))
    for name in ("set_default_device", "set_default_tensor_type"):
        enter(
            wrapped(torch, name, lambda original, value: None if _is_gpu(value) else original(_moved(value)))
        )
    enter(in_new_threads(_OnCpu))
    enter(_OnCpu())
    return stack
