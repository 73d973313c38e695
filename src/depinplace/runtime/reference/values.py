"""Stores a run's tensors on disk, and compares another run's tensors with them."""

from __future__ import annotations

import ctypes
import functools
import math
import os
from dataclasses import dataclass
from typing import Any

import torch

from depinplace.runtime.autograd import internals

# Relative to a tensor's largest element. A real wrong repair was off by 8e-4 in float32.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_GROUP = 64  # elements that a sketch sums into one
_NEVER_SKETCHED = 4096


@dataclass(frozen=True)
class Stored:
    description: str  # dtype and shape of the original
    dtype: Any  # of what is on disk
    count: int
    offset: int
    sketched: bool


def flatten(tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    """A description, and the values as a plain one-dimensional tensor."""
    tensor = internals.local_part(tensor)
    if tensor.is_nested:
        with internals.no_torch_function():
            rows = (
                tensor.values()
                if tensor.layout == torch.jagged
                else torch.cat([*map(torch.ravel, tensor.unbind())])
            )
        return f"nested {tensor.dtype}", flatten(rows)[1]
    with internals.no_torch_function():
        description = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
    with internals.unobserved():
        if tensor.is_meta or internals.is_wrapper(tensor) or _is_freed(tensor):
            return description, torch.empty(0, device="cpu")
        values = tensor.detach()
        values = values.dequantize() if values.is_quantized else values.to_dense()
        values = values.resolve_conj().resolve_neg().as_subclass(torch.Tensor).contiguous().view(-1)
        values = torch.view_as_real(values).view(-1) if values.is_complex() else values
        return description, values.float() if values.is_floating_point() and values.itemsize == 1 else values


def _is_freed(tensor: torch.Tensor) -> bool:
    """FSDP keeps a gathered parameter's shape while it frees the memory."""
    return tensor.layout == torch.strided and tensor.untyped_storage().nbytes() == 0


def scale_of(values: torch.Tensor) -> float:
    """The largest finite magnitude."""
    if not values.numel() or not values.is_floating_point():
        return 0.0
    with internals.unobserved():
        low, high = map(float, values.aminmax())
        if math.isfinite(low) and math.isfinite(high):
            return max(-low, high)
        return float(values.nan_to_num(0.0, 0.0, 0.0).abs().max())


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCE.get(dtype, 0.0)


@functools.cache
def _weights(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    sizes, signs = torch.rand(2, _GROUP, generator=generator, device="cpu", dtype=torch.float32)
    weights: torch.Tensor = ((1 + sizes) * (signs - 0.5).sign() / math.sqrt(_GROUP)).to(device, dtype)
    return weights


def _sketch(values: torch.Tensor) -> torch.Tensor:
    """Random signed sums of neighbours: a relative error survives, in 1/64 of the space."""
    values = values if values.dtype in (torch.float32, torch.float64) else values.double()
    whole = values.numel() // _GROUP * _GROUP
    return torch.cat(
        [values[:whole].view(-1, _GROUP) @ _weights(values.device, values.dtype), values[whole:]]
    )


def _buffer(values: torch.Tensor) -> Any:
    return (ctypes.c_char * (values.numel() * values.itemsize)).from_address(values.data_ptr())


class Writer:
    def __init__(self, path: str) -> None:
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115 - open until the process ends
        self.size = 0

    def add(self, description: str, values: torch.Tensor, whole: bool) -> Stored:
        sketched = not whole and values.numel() > _NEVER_SKETCHED
        with internals.unobserved():
            data = (_sketch(values) if sketched else values).cpu()
        offset = self.size
        remaining = memoryview(_buffer(data) if data.numel() else b"")
        while remaining:
            written = self._file.write(remaining)
            remaining, self.size = remaining[written:], self.size + written
        return Stored(description, data.dtype, data.numel(), offset, sketched)


class Reader:
    def __init__(self, path: str) -> None:
        self._file = open(path if os.path.exists(path) else os.devnull, "rb")  # noqa: SIM115 - as above

    def read(self, stored: Stored) -> torch.Tensor:
        with internals.unobserved():
            values = torch.empty(stored.count, dtype=stored.dtype, device="cpu")
        if stored.count:
            self._file.seek(stored.offset)
            self._file.readinto(_buffer(values))
        return values

    def difference(self, stored: Stored, values: torch.Tensor) -> tuple[float, float]:
        """The largest absolute difference, and the scale of the stored values."""
        expected = self.read(stored)
        with internals.unobserved():
            actual = (_sketch(values) if stored.sketched else values).cpu()
            if actual.shape != expected.shape:
                return math.inf, 1.0
            if torch.equal(actual, expected):
                return 0.0, 1.0
            if not expected.is_floating_point():
                return math.inf, 1.0
            same = (actual == expected) | (actual.isnan() & expected.isnan())
            gap = (actual - expected).abs_().masked_fill_(same, 0).nan_to_num_(math.inf, math.inf)
            return float(gap.max()), scale_of(expected)
