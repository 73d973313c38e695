"""The private side of torch.nn: a module's tables of members, and the layers that the tracer treats apart."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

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


buffers_of: Callable[[torch.nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")


def attributes_in(namespace: dict[str, Any]) -> dict[str, Any]:
    """From a module's `__dict__`: what the user has set on it, with its layers, parameters and buffers.

    It runs none of the module's code, and takes one whose constructor has not run yet.
    """
    found = {name: value for name, value in namespace.items() if name not in _bookkeeping()}
    for table in ("_modules", "_parameters", "_buffers"):
        if isinstance(namespace.get(table), dict):
            found.update(namespace[table])
    return found


@functools.cache
def _bookkeeping() -> frozenset[str]:
    """The attributes that every module has."""
    bare = object.__new__(torch.nn.Module)
    inspect.unwrap(torch.nn.Module.__init__)(bare)
    return frozenset(vars(bare))
