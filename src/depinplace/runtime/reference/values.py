"""Looks at a tensor of any kind without the tracer or autograd noticing."""

from __future__ import annotations

import math

import torch

from depinplace.runtime.autograd import modes, state
from depinplace.runtime.autograd.tensors import is_wrapper, local_part

CHUNK = 1 << 20  # elements to work on at a time, where the work needs a temporary copy
_SAME_WIDTH_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
