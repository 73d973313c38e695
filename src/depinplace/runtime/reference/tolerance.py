"""Whether a difference from the reference is rounding, noise, or a change."""

from __future__ import annotations

import math

import torch

from depinplace.protocol.reference import LARGEST_NOISE, Gap
from depinplace.runtime.reference.differences import Difference

# Relative to a tensor's largest element. A real wrong repair was off by 8e-4 in float32.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_LAYER_NOISE = 128  # epsilons of the largest gradient in the same layer
_MARGIN = 8  # times the noise that one second run showed


def of(dtype: torch.dtype) -> float:
    return _TOLERANCE.get(dtype, 0.0)


def is_rounding(difference: Difference, dtype: torch.dtype) -> bool:
    return difference.gap.largest <= of(dtype)


def is_zero_gradient(difference: Difference, dtype: torch.dtype, layer_scale: float) -> bool:
    """A gradient that is truly zero, as a bias's before BatchNorm, is rounding noise of its layer's size."""
    if not layer_scale:
        return False
    epsilons = _LAYER_NOISE * torch.finfo(dtype).eps
    return difference.absolute <= layer_scale * min(epsilons, of(dtype))


def may_be_noise(difference: Difference, dtype: torch.dtype) -> bool:
    return difference.gap.largest <= max(LARGEST_NOISE, of(dtype))


def matters_as_noise(difference: Difference, dtype: torch.dtype) -> bool:
    """Whether noise of this size may take another run beyond the plain tolerance."""
    return _MARGIN * difference.gap.largest > of(dtype)


def is_noise(difference: Difference, dtype: torch.dtype, noise: Gap | None) -> bool:
    """Noise has no direction, so a factor common to all elements shows even below the noise of each."""
    if noise is None or not difference.count:
        return False
    largest = min(_MARGIN * noise.largest, 2 * LARGEST_NOISE)
    factor = _MARGIN * max(noise.factor, noise.largest / math.sqrt(difference.count))
    return difference.gap.largest <= largest and difference.gap.factor <= max(factor, of(dtype))
