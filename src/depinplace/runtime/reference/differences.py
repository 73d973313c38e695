"""Measures how far a tensor is from the reference's."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from depinplace.protocol.reference import Gap
from depinplace.runtime.reference.values import CHUNK, scale_of


@dataclass(frozen=True)
class Difference:
    absolute: float  # the largest, in any element
    scale: float  # the largest magnitude in the reference
    gap: Gap
    count: int = 0
    numbers: tuple[float, float] | None = None  # of a scalar: the reference's, and this run's


def between(expected: torch.Tensor, actual: torch.Tensor) -> Difference | None:
    """Both are flat. None if they are the same to the last bit, where NaN equals NaN."""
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
    largest, factor = _error(expected, actual, unit=scale or 1.0)
    if not largest:
        return None
    if not scale or math.isinf(largest):
        return Difference(largest, scale, Gap(math.inf), numbers=numbers)
    return Difference(largest, scale, Gap(largest / scale, factor), expected.numel(), numbers)


def _error(expected: torch.Tensor, actual: torch.Tensor, unit: float) -> tuple[float, float]:
    """The largest in any element, and the size of the `f` with which `expected * (1 + f)` fits best.

    The sums are taken in multiples of `unit`, so that the squares of a tiny gradient do not underflow.
    """
    largest = along = length = 0.0
    dtype = torch.promote_types(expected.dtype, torch.float32)
    for old, new in zip(expected.split(CHUNK), actual.split(CHUNK), strict=True):
        same = (new == old) | (new.isnan() & old.isnan())
        error = (new.to(dtype) - old).masked_fill_(same, 0)
        largest = max(largest, float(error.abs().nan_to_num_(math.inf, math.inf).max()))
        direction = (old.to(dtype) / unit).nan_to_num_(0.0, 0.0, 0.0)
        along += float((error * direction).sum()) / unit
        length += float(direction.square().sum())
    if not length:
        return largest, math.inf
    return largest, abs(along) / length
