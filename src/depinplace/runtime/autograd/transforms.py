"""The wrappers that torch.func puts around a tensor, one for each transform that is running."""

from __future__ import annotations

from collections.abc import Callable

import torch

from depinplace.runtime.autograd import modes, private

is_transformed: Callable[[torch.Tensor], bool] = private.fetch("_C._functorch.is_functorch_wrapped_tensor")
_unwrap_once = private.fetch("_C._functorch.get_unwrapped")
_dispatch_keys = private.fetch("_C._dispatch_keys")
_BATCHED_BY_AUTOGRAD = private.fetch("_C._parse_dispatch_key")("Batched")
_remove_batch_dimension: Callable[..., torch.Tensor] = private.fetch("_remove_batch_dim")
_below_autograd = private.fetch("_C._AutoDispatchBelowAutograd")


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor inside, which has the storage, and whose version moves at every write."""
    while is_transformed(tensor):
        tensor = _unwrap_once(tensor)
    return tensor


def plain_gradient(gradient: torch.Tensor) -> torch.Tensor:
    """All the values of a gradient that a pass returns. `is_grads_batched=True` has an older wrapper of its own."""
    if _dispatch_keys(gradient).has(_BATCHED_BY_AUTOGRAD):
        return _remove_batch_dimension(gradient, level=1, batch_size=1, out_dim=0)
    return unwrapped(gradient)


def copy_for_saving(tensor: torch.Tensor) -> torch.Tensor:
    """For a pack hook: a copy that the outer transforms can differentiate.

    It has no history in the transform that saves it. Autograd puts that back, and it would make a cycle.
    """
    with modes.without_kernels(), torch.enable_grad(), _below_autograd():
        return tensor.clone()
