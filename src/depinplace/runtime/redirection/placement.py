"""Remembers which tensors the program believes to be on a GPU.

`x.cuda()` copies a tensor of the host and returns a tensor of the GPU as it is. Either can decide whether a
write is a fault. So each storage that would be on a GPU is marked with that device, and its views share the mark.
"""

from __future__ import annotations

from typing import Any

import torch

from depinplace.runtime.autograd import modes

HOST = torch.device("cpu")
GPU_TYPES = ("cuda", "mps")
_MARK = "_depinplace_gpu"


class Placement:
    def __init__(self, gpu_type: str) -> None:
        self.gpu_type = gpu_type  # what a bare device number means
        self.current_index = 0
        self._disguises: dict[torch.device, torch.device] = {}

    def named_by(self, value: Any) -> torch.device | None:
        """The host or the GPU that a device argument means. None for any other device, or any other value."""
        if type(value) is int:
            return torch.device(self.gpu_type, max(value, 0))
        if isinstance(value, str) and value.partition(":")[0] in (HOST.type, *GPU_TYPES):
            value = torch.device(value)
        if not isinstance(value, torch.device):
            return None
        if value.type in GPU_TYPES:
            return torch.device(value.type, self.current_index if value.index is None else value.index)
        for gpu, disguise in self._disguises.items():
            if value is disguise:
                return gpu
        return HOST if value.type == HOST.type else None

    def disguise(self, gpu: torch.device) -> torch.device:
        """What libraries are told: the CPU, so that they start no GPU code.

        It is an object of its own, which `named_by` knows again when it comes back as a device argument.
        """
        return self._disguises.setdefault(gpu, torch.device(HOST.type))


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """A sparse tensor has none, and neither has one inside a torch.func transform."""
    try:
        with modes.no_torch_function():
            return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return None


def place_of(storage: torch.UntypedStorage | None) -> torch.device:
    return getattr(storage, _MARK, HOST)


def mark(storage: torch.UntypedStorage | None, place: torch.device) -> None:
    if storage is not None and place is not HOST:
        setattr(storage, _MARK, place)
