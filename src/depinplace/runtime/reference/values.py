"""Stores a run's tensors on disk, and measures how far another run's tensors are from them.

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

from depinplace.protocol.reference import Gap
from depinplace.runtime.autograd import modes, state
from depinplace.runtime.autograd.tensors import is_wrapper, local_part

# Relative to a tensor's largest element. A real wrong repair was off by 8e-4 in float32.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_GROUP = 64  # elements that a sketch sums into one
_NEVER_SKETCHED = 4096
_CHUNK = 1 << 20  # elements to work on at a time, where the work needs a temporary copy
_SAME_WIDTH_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Stored:
    description: str  # dtype and shape of the original
    dtype: Any  # of what is on disk
    count: int
    offset: int
    sketched: bool


@dataclass(frozen=True)
class Difference:
    absolute: float  # the largest, in any element
    scale: float  # the largest magnitude in the reference
    gap: Gap
    count: int = 0
    numbers: tuple[float, float] | None = None  # of a scalar: the reference's, and this run's


def flatten(tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    """A description, and the values as a plain one-dimensional tensor."""
    tensor = local_part(tensor)
    with modes.unobserved():
        if tensor.is_nested:
            return f"nested {tensor.dtype}", flatten(_nested_values(tensor))[1]
        description = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        if tensor.is_meta or is_wrapper(tensor) or _is_freed(tensor):
            return description, torch.empty(0, device="cpu")
        values = tensor.detach()
        values = values.dequantize() if values.is_quantized else values.to_dense()
        values = values.resolve_conj().resolve_neg().as_subclass(torch.Tensor).contiguous().view(-1)
        if values.is_complex():
            values = torch.view_as_real(values).view(-1)
        if values.is_floating_point() and values.itemsize == 1:
            values = values.float()
        return description, values


def _nested_values(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout == torch.jagged:
        return tensor.values()
    return torch.cat([row.ravel() for row in tensor.unbind()])


def _is_freed(tensor: torch.Tensor) -> bool:
    """FSDP keeps a gathered parameter's shape while it frees the memory."""
    return tensor.layout == torch.strided and tensor.untyped_storage().nbytes() == 0


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is dense, of torch's own class, and has values."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    with modes.unobserved():
        is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or is_wrapper(tensor)
        return tensor.layout == torch.strided and not is_special


def scale_of(values: torch.Tensor) -> float:
    """The largest finite magnitude."""
    with modes.unobserved():
        if not values.numel() or not values.is_floating_point():
            return 0.0
        low, high = map(float, values.aminmax())
        if math.isfinite(low) and math.isfinite(high):
            return max(-low, high)
        return float(values.nan_to_num(0.0, 0.0, 0.0).abs().max())


def magnitude(tensor: torch.Tensor | None) -> float:
    if tensor is None:
        return 0.0
    return scale_of(flatten(tensor)[1])


def checksum(tensor: torch.Tensor) -> tuple[int, int]:
    """Sums of the bits, which are exact, whatever the order in which a device adds them."""
    flat = flatten(tensor)[1]
    with modes.unobserved():
        if not flat.numel():
            return 0, 0
        bits = flat.as_strided(flat.shape, (1,)).view(_SAME_WIDTH_INTEGER[flat.itemsize])
        return int(bits.sum()), int(bits[::2].sum())


def write_count(tensor: torch.Tensor) -> int:
    """How often the tensor has been written. An inference tensor keeps no count."""
    with modes.unobserved():
        return 0 if tensor.is_inference() else state.write_count(tensor)


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCE.get(dtype, 0.0)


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
    for chunk in values[:grouped].split(_CHUNK):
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
            return _difference(expected, values.cpu())


def _difference(expected: torch.Tensor, actual: torch.Tensor) -> Difference | None:
    if actual.shape != expected.shape:
        return Difference(math.inf, 1.0, Gap(math.inf))
    if torch.equal(actual, expected):
        return None
    numbers = None
    if expected.numel() == 1:
        numbers = float(expected), float(actual)
    if not expected.is_floating_point():
        return Difference(math.inf, 1.0, Gap(math.inf), numbers=numbers)
    scale = scale_of(expected)
    unit = scale or 1.0
    largest = along = length = 0.0
    dtype = torch.promote_types(expected.dtype, torch.float32)
    for old, new in zip(expected.split(_CHUNK), actual.split(_CHUNK), strict=True):
        same = (new == old) | (new.isnan() & old.isnan())
        error = (new.to(dtype) - old).masked_fill_(same, 0)
        largest = max(largest, float(error.abs().nan_to_num_(math.inf, math.inf).max()))
        direction = (old.to(dtype) / unit).nan_to_num_(0.0, 0.0, 0.0)
        along += float((error * direction).sum()) / unit
        length += float(direction.square().sum())
    if not largest:
        return None
    if not scale or math.isinf(largest):
        return Difference(largest, scale, Gap(math.inf), numbers=numbers)
    return Difference(largest, scale, Gap(largest / scale, abs(along) / length), expected.numel(), numbers)
