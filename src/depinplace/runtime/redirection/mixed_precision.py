"""Keeps a GPU's autocast and GradScaler on, as the CPU's. Left alone, they would switch themselves off."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from depinplace.runtime.autograd import devices, modes
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.redirection.placement import GPU_TYPES

# CUDA's autocast runs these on float32 copies, and the CPU's runs them on the operands themselves. That decides
# which tensor is saved. The names are those of ATen/autocast_mode.h, as Python spells them.
IN_FLOAT32 = frozenset(
    {
        *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p", "reciprocal"),
        *("rsqrt", "sinh", "tan", "pow", "__pow__", "__rpow__", "square", "softplus", "logsumexp"),
        *("layer_norm", "group_norm", "rms_norm", "norm", "linalg_vector_norm", "normalize", "renorm"),
        *("softmax", "log_softmax", "softmin", "sum", "cumsum", "cumprod"),
        *("cosine_similarity", "dist", "pdist", "interpolate"),
    }
)
_HALVES = (torch.float16, torch.bfloat16)


def cast_as_on_cuda(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    if name not in IN_FLOAT32 or devices.cpu_autocast_dtype() is None:
        return args
    if kwargs.get("dtype") is not None or kwargs.get("out") is not None:
        return args
    with modes.no_torch_function():
        return tuple(map(_in_float32, args))


def _in_float32(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in _HALVES:
        return value.float()
    return value


def redirected() -> ExitStack:
    stack = ExitStack()
    enter = stack.enter_context
    enter(wrapped(torch.autocast, "__init__", _new_autocast))
    enter(wrapped(torch, "is_autocast_enabled", _is_enabled))
    enter(wrapped(torch, "get_autocast_gpu_dtype", _dtype))
    # These four are newer than the oldest torch that is supported.
    if hasattr(torch, "get_autocast_dtype"):
        enter(wrapped(torch, "get_autocast_dtype", _dtype))
    if hasattr(torch.amp, "GradScaler"):
        enter(wrapped(torch.amp.GradScaler, "__init__", _new_scaler))
    for name in ("custom_fwd", "custom_bwd"):
        if hasattr(torch.amp, name):
            enter(wrapped(torch.amp, name, _decorator))
    return stack


def _new_autocast(
    original: Any, context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    if device_type in GPU_TYPES:
        device_type, dtype = "cpu", dtype or _dtype(lambda: torch.float16)
    original(context, device_type, dtype, *args, **kwargs)


def _is_enabled(original: Any, *device_type: str) -> bool:
    if device_type and device_type[0] not in GPU_TYPES:
        return bool(original(*device_type))
    return devices.cpu_autocast_dtype() is not None


def _dtype(original: Any, *device_type: str) -> Any:
    if device_type and device_type[0] not in GPU_TYPES:
        return original(*device_type)
    return devices.cpu_autocast_dtype() or original(*device_type)


def _new_scaler(original: Any, scaler: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
    original(scaler, "cpu", *args, **kwargs)


def _decorator(original: Any, *function: Any, **options: Any) -> Any:
    if options.get("device_type") in GPU_TYPES:
        options["device_type"] = "cpu"
    return original(*function, **options)
