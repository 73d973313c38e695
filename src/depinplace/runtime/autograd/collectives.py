"""The collectives that overwrite a tensor. They pass no aten kernel, and move no version."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from depinplace.runtime.autograd import private
from depinplace.runtime.python.patches import wrapped

# The methods of ProcessGroup that overwrite their first argument. No version of torch has them all.
_METHODS = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce"),
    *("recv", "recv_anysource", "gather", "scatter"),
    *("allgather", "_allgather_base", "all_gather_single", "alltoall", "alltoall_base", "all_to_all_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
)


def before_collectives(note: Callable[[str, Any], None]) -> ExitStack:
    """Tells the name of each collective, and the tensor or the tensors that it is about to overwrite."""

    def around(name: str, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            note(name, args[0])
        return original(group, *args, **kwargs)

    stack = ExitStack()
    if not torch.distributed.is_available():
        return stack
    group = torch.distributed.ProcessGroup
    for name in _METHODS:
        if hasattr(group, name):
            stack.enter_context(wrapped(group, name, functools.partial(around, name)))
    # DDP sends a lone buffer from the buffer's own memory.
    around_broadcast = private.patcher("distributed._broadcast_coalesced")
    stack.enter_context(around_broadcast(functools.partial(around, "DDP's buffer broadcast")))
    return stack
