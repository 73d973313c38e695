"""Torch's state about devices: the default one, the CPU's autocast, and the first use of CUDA."""

from __future__ import annotations

from typing import Any

import torch

from depinplace.runtime.autograd import private

_default_device = private.fetch("utils._device")
_constructors = private.fetch("utils._device._device_constructors")
_is_autocast_on = torch.is_autocast_enabled  # fetched before the redirection replaces them
_autocast_dtype = getattr(torch, "get_autocast_dtype", None)

PARSE_TO: str = private.fetch("_C._nn._parse_to").__name__
around_cuda_start = private.patcher("cuda._lazy_init")


def default_for(function: Any) -> torch.device | None:
    """Where `set_default_device` or `with torch.device(...)` puts the result of a function."""
    device: torch.device | None = _default_device.CURRENT_DEVICE
    if device is None or function not in _constructors():
        return None
    return device


def cpu_autocast_dtype() -> torch.dtype | None:
    """None while the CPU's autocast is off."""
    if _autocast_dtype is None:  # torch 2.3
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return _autocast_dtype("cpu") if _is_autocast_on("cpu") else None
