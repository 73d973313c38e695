"""Keeps the tensors of the reference in a file, and reads them back one at a time.

A tensor that is too large to keep is kept as a sketch: sums of 64 neighbours, with fixed random weights.
Nothing here asks a device for float64, which MPS does not have.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
from dataclasses import dataclass
from typing import Any

import torch

from depinplace.runtime.autograd import modes
from depinplace.runtime.autograd.tensors import local_part
from depinplace.runtime.reference.differences import Difference, between
from depinplace.runtime.reference.values import CHUNK

_GROUP = 64  # elements that a sketch sums into one
_NEVER_SKETCHED = 4096


@dataclass(frozen=True)
class Stored:
    description: str  # dtype and shape of the original
    dtype: Any  # of what is on disk
    count: int
    offset: int
    sketched: bool


@functools.cache
def _weights(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    sizes, signs = torch.rand(2, _GROUP, generator=generator, device="cpu", dtype=torch.float32)
    weights: torch.Tensor = (1 + sizes) * (signs - 0.5).sign() / math.sqrt(_GROUP)
    return weights.to(device, dtype)


def _sketch(values: torch.Tensor) -> torch.Tensor:
    """A relative error survives in the sketch, in 1/64 of the space."""
    if not values.is_floating_point():
        values = values.cpu().double()
    dtype = torch.promote_types(values.dtype, torch.float32)
    weights = _weights(values.device, dtype)
    grouped = values.numel() // _GROUP * _GROUP
    sums = []
    for chunk in values[:grouped].split(CHUNK):
        # A matrix product would follow the user's TF32 setting, and round the error away.
        sums.append((chunk.view(-1, _GROUP) * weights).sum(1))
    return torch.cat([*sums, values[grouped:].to(dtype)])


def _unsketch(sketch: torch.Tensor, count: int) -> torch.Tensor:
    """The smallest tensor of `count` elements that has this sketch."""
    weights = _weights(sketch.device, sketch.dtype)
    groups = count // _GROUP
    values = sketch.new_empty(count)
    grouped = values[: groups * _GROUP].view(groups, _GROUP)
    torch.mul(sketch[:groups, None], weights / weights.square().sum(), out=grouped)
    values[groups * _GROUP :] = sketch[groups:]
    return values


def _buffer(values: torch.Tensor) -> Any:
    return (ctypes.c_char * (values.numel() * values.itemsize)).from_address(values.data_ptr())


class ValueWriter:
    def __init__(self, path: str) -> None:
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115 - open until the process ends
        self.size = 0

    def add(self, description: str, values: torch.Tensor, whole: bool) -> Stored:
        offset = self.size
        with modes.unobserved():
            sketched = not whole and values.numel() > _NEVER_SKETCHED
            if sketched:
                values = _sketch(values)
            values = values.cpu()
            remaining = memoryview(_buffer(values) if values.numel() else b"")
            while remaining:
                written = self._file.write(remaining)
                remaining = remaining[written:]
                self.size += written
            return Stored(description, values.dtype, values.numel(), offset, sketched)


class ValueReader:
    def __init__(self, path: str) -> None:
        if not os.path.exists(path):
            path = os.devnull
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115 - as above

    def read(self, stored: Stored) -> torch.Tensor:
        with modes.unobserved():
            values = torch.empty(stored.count, dtype=stored.dtype, device="cpu")
            remaining = memoryview(_buffer(values) if stored.count else b"")
        self._file.seek(stored.offset)
        while remaining and (count := self._file.readinto(remaining)):
            remaining = remaining[count:]
        return values

    def overwrite(self, tensor: torch.Tensor, stored: Stored) -> None:
        """Gives a dense tensor the stored values, or else values with the stored sketch. No version moves."""
        local = local_part(tensor)
        with modes.unobserved():
            if local.layout != torch.strided or not local.is_floating_point() or not stored.count:
                return
            values = self.read(stored)
            if stored.sketched:
                values = _unsketch(values, local.numel())
            local.data.copy_(values.view(local.shape))

    def difference(self, stored: Stored, values: torch.Tensor) -> Difference | None:
        """None if they are the same to the last bit."""
        expected = self.read(stored)
        with modes.unobserved():
            if stored.sketched:
                values = _sketch(values)
            return between(expected, values.cpu())
