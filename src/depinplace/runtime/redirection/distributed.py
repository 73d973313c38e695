"""Lets ranks that ask for NCCL and one GPU each meet through Gloo."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from typing import Any

import torch

from depinplace.runtime.python.patches import wrapped

_DEVICE_PARAMETERS = ("device_id", "device_ids", "output_device")


def redirected() -> ExitStack:
    stack = ExitStack()
    if not torch.distributed.is_available():
        return stack
    for name in ("init_process_group", "new_group", "barrier"):
        stack.enter_context(wrapped(torch.distributed, name, _without_gpus))
    stack.enter_context(wrapped(torch.nn.parallel.DistributedDataParallel, "__init__", _without_gpus))
    return stack


def _without_gpus(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    for name in _DEVICE_PARAMETERS:
        if name in call.arguments:
            call.arguments[name] = None
    if "nccl" in str(call.arguments.get("backend")).lower():
        call.arguments["backend"] = "gloo"
    return original(*call.args, **call.kwargs)
