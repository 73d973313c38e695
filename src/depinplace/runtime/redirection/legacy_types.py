"""`torch.cuda.FloatTensor` and its kin, which older programs use to make, move and recognise tensors."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from depinplace.runtime.python.patches import replaced, wrapped
from depinplace.runtime.redirection.placement import HOST, place_of, storage_of

_ELEMENTS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_CUDA_PREFIX = "torch.cuda."


class _CudaType(type):
    host_type: Any

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return cls.host_type(*args).cuda(device)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.host_type) and place_of(storage_of(value)) is not HOST


def on_host(tensor_type: Any) -> tuple[Any, str | None]:
    """The CPU's version of what `Tensor.type` takes, and the type of device that it names. A dtype names none."""
    if isinstance(tensor_type, _CudaType):
        return tensor_type.host_type, "cuda"
    if isinstance(tensor_type, str) and tensor_type.startswith(_CUDA_PREFIX):
        return getattr(torch, tensor_type.removeprefix(_CUDA_PREFIX)), "cuda"
    if isinstance(tensor_type, torch.dtype):
        return tensor_type, None
    return tensor_type, HOST.type


def redirected() -> ExitStack:
    stack = ExitStack()
    for element in _ELEMENTS:
        name = f"{element}Tensor"
        host_type = getattr(torch, name)
        members = {"host_type": host_type, "dtype": host_type.dtype, "is_cuda": True}
        stack.enter_context(replaced(torch.cuda, name, _CudaType(name, (), members)))
    stack.enter_context(wrapped(torch, "set_default_tensor_type", _set_default))
    return stack


def _set_default(original: Any, tensor_type: Any) -> None:
    host_type, device_type = on_host(tensor_type)
    original(host_type)
    torch.set_default_device(device_type if device_type == "cuda" else None)
