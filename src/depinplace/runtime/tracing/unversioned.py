"""Shows the tracer the writes that pass no aten kernel: `t.data = new`, numpy, and collectives."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

import torch

from depinplace.runtime.autograd import internals
from depinplace.runtime.autograd.tensors import tensors_in
from depinplace.runtime.python.patches import replaced, wrapped
from depinplace.runtime.tracing.tracer import Tracer

# The methods of ProcessGroup that overwrite their first argument.
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce"),
    *("recv", "recv_anysource", "gather", "scatter"),
    *("allgather", "_allgather_base", "all_gather_single", "alltoall", "alltoall_base", "all_to_all_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
)


def watching(tracer: Tracer) -> ExitStack:
    stack = ExitStack()
    descriptor: Any = torch.Tensor.data
    setter = functools.partial(_set_data, tracer, descriptor)
    stack.enter_context(replaced(torch.Tensor, "data", property(descriptor.__get__, setter)))
    stack.enter_context(wrapped(torch.Tensor, "numpy", functools.partial(_numpy, tracer)))
    stack.enter_context(wrapped(torch.UntypedStorage, "resize_", functools.partial(_resize, tracer)))
    if torch.distributed.is_available():
        group = torch.distributed.ProcessGroup
        for name in filter(functools.partial(hasattr, group), _COLLECTIVES):
            stack.enter_context(wrapped(group, name, functools.partial(_collective, tracer, name)))
        # DDP's buffer broadcast. It sends a lone buffer from the buffer's own memory.
        broadcast = functools.partial(_collective, tracer, "DDP's buffer broadcast")
        stack.enter_context(wrapped(torch.distributed, "_broadcast_coalesced", broadcast))
    return stack


def _watch(tracer: Tracer, tensor: torch.Tensor) -> Any:
    with internals.no_torch_function():
        return tracer.watches.find(internals.storage_key(tensor)) if tracer.watches else None


def _set_data(tracer: Tracer, descriptor: Any, tensor: torch.Tensor, data: torch.Tensor) -> None:
    watch = _watch(tracer, tensor)
    earlier = [saved for saved in tracer.copied if saved.replacement and saved.source() is tensor]
    if watch is not None:
        on_storage = [*filter(None, (reference() for reference in watch.uncopied)), *tracer.copied]
        earlier += [saved for saved in on_storage if saved.source() is tensor]
    # A view that was saved, as Linear saves its weight, keeps the old storage and comes to no harm.
    for saved in earlier:
        maker = None if tensor.grad_fn is None else internals.sequence_number(tensor.grad_fn)
        saved.replacement = maker, data.detach()
        tracer.copied.add(saved)
        tracer.log_write(tensor, saved.watch, "data assignment")
    descriptor.__set__(tensor, data)


def _numpy(tracer: Tracer, original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    array = original(tensor, *args, **kwargs)
    watch = _watch(tracer, tensor)
    if watch is not None and tensor.device.type == "cpu":
        watch.shared = True
        tracer.preserve(watch)
    return array


def _resize(tracer: Tracer, original: Any, storage: torch.UntypedStorage, size: int) -> Any:
    """FSDP frees a saved parameter after forward, and gathers the same values again before backward."""
    watch = tracer.watches.find(storage._cdata)
    if watch is not None and size == 0:
        watch.take_uncopied()
    return original(storage, size)


def _collective(tracer: Tracer, name: str, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    for tensor in tensors_in(args[0] if args else None):
        if (watch := _watch(tracer, tensor)) is not None:
            tracer.before_write(tensor, watch, name)
    return original(group, *args, **kwargs)
