"""Whether a difference from the reference is rounding, noise, or a change."""

from __future__ import annotations

import math

import torch

from depinplace.protocol.reference import LARGEST_NOISE, Gap
from depinplace.runtime.reference import values
from depinplace.runtime.reference.values import Difference

_LAYER_NOISE = 128  # epsilons of the largest gradient in the same layer
_MARGIN = 8  # times the noise that one second run showed


def is_rounding(difference: Difference, dtype: torch.dtype) -> bool:
    return difference.gap.largest <= values.tolerance(dtype)


def is_zero_gradient(difference: Difference, dtype: torch.dtype, layer_scale: float) -> bool:
    """A gradient that is truly zero, as a bias's before BatchNorm, is rounding noise of its layer's size."""
    if not layer_scale:
        return False
    epsilons = _LAYER_NOISE * torch.finfo(dtype).eps
    return difference.absolute <= layer_scale * min(epsilons, values.tolerance(dtype))


def matters_as_noise(difference: Difference, dtype: torch.dtype) -> bool:
    """Whether noise of this size may take another run beyond the plain tolerance."""
    return _MARGIN * difference.gap.largest > values.tolerance(dtype)


def is_noise(difference: Difference, dtype: torch.dtype, noise: Gap | None) -> bool:
    """Noise has no direction, so a factor common to all elements shows even below the noise of each."""
    if noise is None or not difference.count:
        return False
    largest = min(_MARGIN * noise.largest, 2 * LARGEST_NOISE)
    factor = _MARGIN * max(noise.factor, noise.largest / math.sqrt(difference.count))
    return difference.gap.largest <= largest and difference.gap.factor <= max(factor, values.tolerance(dtype))
