"""Shows the tracer the writes that pass no aten kernel: `t.data = new`, numpy, and collectives."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from depinplace.runtime.autograd import collectives, graph, modes
from depinplace.runtime.autograd.tensors import address_of, storage_key, tensors_in
from depinplace.runtime.python.patches import replaced, wrapped
from depinplace.runtime.tracing.saved import Replacement
from depinplace.runtime.tracing.tracer import Tracer


def watching(tracer: Tracer) -> ExitStack:
    stack = ExitStack()
    descriptor: Any = torch.Tensor.data
    data = property(descriptor.__get__, partial(_set_data, tracer, descriptor))
    stack.enter_context(replaced(torch.Tensor, "data", data))
    stack.enter_context(wrapped(torch.Tensor, "numpy", partial(_numpy, tracer)))
    stack.enter_context(wrapped(torch.UntypedStorage, "resize_", partial(_resize, tracer)))
    stack.enter_context(collectives.before_collectives(partial(_collective, tracer)))
    return stack


def _key(tensor: torch.Tensor) -> int:
    with modes.no_torch_function():
        return storage_key(tensor)


def _set_data(tracer: Tracer, descriptor: Any, tensor: torch.Tensor, data: torch.Tensor) -> None:
    candidates = [*tracer.copied]
    if tracer.storages.uncopied:
        candidates += tracer.storages.uncopied_on(_key(tensor))
    for saved in dict.fromkeys(candidates):
        # A view that was saved, as Linear saves its weight, keeps the old storage and comes to no harm.
        if saved.source() is tensor:
            maker = None if tensor.grad_fn is None else graph.sequence_number(tensor.grad_fn)
            saved.replacement = Replacement(data.detach(), maker)
            tracer.copied.add(saved)
            tracer.log_write(tensor, tracer.storages.start_log(saved), "data assignment")
            tracer.suspects.note_overwritten(saved)
    descriptor.__set__(tensor, data)


def _numpy(tracer: Tracer, original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    array = original(tensor, *args, **kwargs)
    if tensor.device.type == "cpu":
        for saved in tracer.preserve(_key(tensor)):
            saved.is_shared = True
    return array


def _resize(tracer: Tracer, original: Any, storage: torch.UntypedStorage, size: int) -> Any:
    """FSDP frees a saved parameter after forward, and gathers the same values again before backward."""
    if size == 0:
        tracer.storages.take_uncopied(address_of(storage))
    return original(storage, size)


def _collective(tracer: Tracer, name: str, targets: Any) -> None:
    for tensor in tensors_in(targets):
        tracer.before_write(tensor, _key(tensor), name)
