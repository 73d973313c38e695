"""The private side of torch.nn: a module's tables of members, and the layers that the tracer treats apart."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from depinplace.runtime.autograd import private
from depinplace.runtime.autograd.private import Around

_CELLS = ("gru_cell", "lstm_cell", "rnn_tanh_cell", "rnn_relu_cell", "gru", "lstm", "rnn_tanh", "rnn_relu")
_around_cells = [private.patcher(f"_VF.{name}") for name in _CELLS]

Normalisation = private.fetch("nn.modules.batchnorm._NormBase")
around_batch_norm = private.patcher("nn.modules.batchnorm._BatchNorm.forward")


def around_recurrent_cells(around: Around) -> ExitStack:
    stack = ExitStack()
    for around_cell in _around_cells:
        stack.enter_context(around_cell(around))
    return stack


def buffers_of(module: Any) -> dict[str, Any]:
    return _table(module, "_buffers")


def tensors_of(module: Any) -> dict[str, Any]:
    """A module's own parameters and buffers."""
    return _table(module, "_parameters") | buffers_of(module)


def members_of(module: Any) -> dict[str, Any]:
    """A module's own layers, parameters and buffers."""
    return _table(module, "_modules") | tensors_of(module)


def _table(module: Any, name: str) -> dict[str, Any]:
    """Runs none of the module's code, and takes one whose constructor has not run yet."""
    table = object.__getattribute__(module, "__dict__").get(name)
    return table if isinstance(table, dict) else {}
