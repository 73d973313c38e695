"""What the runtime asks of a tensor, and how it finds tensors without running any of the user's code."""

from __future__ import annotations

import gc
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch

from depinplace.runtime.autograd import graph, private
from depinplace.runtime.autograd.transforms import is_transformed, unwrapped

CONTAINERS = (list, tuple, dict, deque)
BEFORE_WRITE = "_depinplace_before_write"  # an attribute: the values that a leaf has in a repaired program
NO_STORAGE = 0  # stands for the storage of all sparse and other opaque tensors
_MOST_ITEMS = 256

version_of: Callable[[torch.Tensor], int] = private.getter("Tensor._version")
base_of: Callable[[torch.Tensor], torch.Tensor | None] = private.getter("Tensor._base")
address_of: Callable[[Any], int] = private.getter("UntypedStorage._cdata")
set_data = private.fetch("Tensor.data").__set__  # fetched before the tracer replaces the property

_gradient_hooks = private.getter("Tensor._backward_hooks")
_tensor_owners = private.optional("Tensor._use_count")
_storage_owners = private.optional("_C._storage_Use_Count")
_dispatch_keys = private.fetch("_C._dispatch_keys")
_PYTHON_KEY = private.fetch("_C.DispatchKey.Python")


def is_tensor(value: Any) -> bool:
    """Unlike isinstance, this does not ask lazy proxies for their class."""
    return issubclass(type(value), torch.Tensor)


def tensors_in(value: Any, depth: int = 2) -> Iterator[torch.Tensor]:
    """The tensor itself, or those near the ends of a container."""
    if is_tensor(value):
        yield value
    elif depth:
        for item in items_in(value):
            yield from tensors_in(item, depth - 1)


def items_in(value: Any) -> tuple[Any, ...]:
    """The items near the ends of a container. Anything else has none."""
    if not issubclass(type(value), CONTAINERS):
        return ()
    items = dict.values(value) if isinstance(value, dict) else value
    beyond_head = max(len(items) - _MOST_ITEMS, 0)
    tail = islice(reversed(items), min(beyond_head, _MOST_ITEMS))
    return *islice(items, _MOST_ITEMS), *tail


def storage_key(tensor: torch.Tensor) -> int:
    try:
        return address_of(tensor.untyped_storage())
    except (RuntimeError, NotImplementedError):
        return storage_key(unwrapped(tensor)) if is_transformed(tensor) else NO_STORAGE


def root_of(tensor: torch.Tensor) -> torch.Tensor:
    """The base of a view, or else the tensor itself."""
    base = base_of(tensor)
    return tensor if base is None else base


def is_expanded(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    return any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def is_part_of_expanded(view: torch.Tensor) -> bool:
    """Whether a view was taken through an `expand`, as `rows[0]` is, whose own elements may share nothing."""
    if base_of(view) is None:
        return False
    end = root_of(view).grad_fn
    parent, node = None, view.grad_fn
    while node is not None and node is not end:
        if graph.repeats_elements(node, parent):
            return True
        parent, node = node, graph.first_child(node)
    return False


def is_newest(tensor: torch.Tensor) -> bool:
    """Whether the tensor is the result of the operation that is running."""
    if base_of(tensor) is not None:  # asking a view for its node can rebuild its history
        return False
    node = tensor.grad_fn
    return node is not None and graph.sequence_number(node) == graph.next_sequence_number() - 1


def has_other_owners(gradient: torch.Tensor) -> bool:
    """For the argument of a Python backward. The engine and Python account for three references."""
    if _tensor_owners is None or _storage_owners is None:
        return True  # it may have, and repeating the pass shows whether that matters
    return bool(_tensor_owners(gradient) + _storage_owners(storage_key(gradient)) > 3)


def has_storage_to_itself(tensor: torch.Tensor) -> bool:
    """The storage's own Python object accounts for one reference."""
    key = storage_key(tensor)
    if _storage_owners is None:  # torch 2.3
        return not any(is_tensor(o) and o is not tensor and storage_key(o) == key for o in gc.get_objects())
    return bool(_storage_owners(key) <= 2)


def has_hooks(tensor: torch.Tensor) -> bool:
    """Whether a backward pass calls Python when it reaches the tensor."""
    return bool(_gradient_hooks(tensor) or getattr(tensor, "_post_accumulate_grad_hooks", None))


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are out of plain reach: inside a torch.func transform, or a wrapper subclass."""
    return is_transformed(tensor) or _dispatch_keys(tensor).has(_PYTHON_KEY)


def grad_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """`.grad` without the warning for a leaf that is playing its own copy."""
    if tensor.grad_fn is None:
        return tensor.grad
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return tensor.grad
