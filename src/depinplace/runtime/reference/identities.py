"""Names for parameters and buffers that are the same in every run of a program."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from depinplace.runtime.autograd.tensors import BEFORE_WRITE
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.reference import values


class Identities:
    """A tensor is named after its module, and modules are numbered as they are made."""

    def __init__(self) -> None:
        # Held strongly, for the state at the end, and so that garbage collection decides nothing.
        self._modules: list[torch.nn.Module] = []
        self._names: dict[int, tuple[torch.Tensor, str]] = {}
        self._bare: Counter[str] = Counter()
        self._model: torch.nn.Module | None = None

    def numbering(self) -> ExitStack:
        def register(original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            self._modules.append(module)

        stack = ExitStack()
        for name in ("__init__", "__setstate__"):
            stack.enter_context(wrapped(torch.nn.Module, name, register))
        return stack

    def only(self, model: torch.nn.Module) -> None:
        """Use the names of a model's state dict."""
        self._model = model
        self._names.clear()

    def state(self) -> Iterator[tuple[str, torch.Tensor]]:
        if self._model is not None:
            yield from itertools.chain(self._model.named_parameters(), self._model.named_buffers())
            return
        seen = set()
        for number, module in enumerate(self._modules):
            tables = (vars(module).get(table) for table in ("_parameters", "_buffers"))
            for name, tensor in itertools.chain(*(table.items() for table in tables if table is not None)):
                if tensor is not None and id(tensor) not in seen and not torch.nn.parameter.is_lazy(tensor):
                    seen.add(id(tensor))
                    yield f"{type(module).__name__}#{number}.{name}", tensor

    def assign(self, tensor: torch.Tensor, name: str) -> None:
        self._names[id(tensor)] = tensor, name

    def names(self, tensors: Iterable[torch.Tensor]) -> list[str]:
        tensors = list(tensors)
        if any(id(t) not in self._names and isinstance(t, torch.nn.Parameter) for t in tensors):
            for name, tensor in self.state():
                self._names.setdefault(id(tensor), (tensor, name))
        # The order in which a graph shows its leaves can change with a repair. Their values do not.
        for tensor in sorted((t for t in tensors if id(t) not in self._names), key=_magnitude):
            shape = "x".join(map(str, tensor.shape)) if not tensor.is_nested else "nested"
            self._bare[shape] += 1
            self.assign(tensor, f"leaf {shape} #{self._bare[shape]}")
        return [self._names[id(tensor)][1] for tensor in tensors]


def _magnitude(tensor: torch.Tensor) -> float:
    return values.scale_of(values.flatten(vars(tensor).get(BEFORE_WRITE, tensor))[1])
