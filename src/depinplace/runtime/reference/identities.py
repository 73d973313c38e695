"""Names for parameters and buffers that are the same in every run of a program, and the user's own for them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from depinplace.runtime.autograd import state
from depinplace.runtime.autograd.tensors import BEFORE_WRITE
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.reference import keys, values
from depinplace.runtime.reference.keys import Variable


class Identities:
    """A tensor is named after its module, and modules are numbered as they are made."""

    def __init__(self) -> None:
        # Held strongly, for the state at the end, and so that garbage collection decides nothing.
        self.modules: list[torch.nn.Module] = []
        self.model: torch.nn.Module | None = None
        self._names: dict[int, tuple[torch.Tensor, str]] = {}
        self._bare: Counter[str] = Counter()

    def numbering(self) -> ExitStack:
        def register(original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            self.modules.append(module)

        stack = ExitStack()
        for name in ("__init__", "__setstate__"):
            stack.enter_context(wrapped(torch.nn.Module, name, register))
        return stack

    def only(self, model: torch.nn.Module) -> None:
        """Use the names of a model's state dict."""
        self.model = model
        self._names.clear()

    def state(self) -> Iterator[tuple[str, torch.Tensor]]:
        if self.model is not None:
            yield from self.model.named_parameters()
            yield from self.model.named_buffers()
            return
        seen = set()
        for number, module in enumerate(self.modules):
            for name, tensor in state.own_tensors(module).items():
                if id(tensor) not in seen and not torch.nn.parameter.is_lazy(tensor):
                    seen.add(id(tensor))
                    yield f"{type(module).__name__}#{number}.{name}", tensor

    def assign(self, tensor: torch.Tensor, name: str) -> None:
        self._names[id(tensor)] = tensor, name

    def names(self, tensors: Sequence[torch.Tensor]) -> list[str]:
        if any(isinstance(tensor, torch.nn.Parameter) for tensor in self._unnamed(tensors)):
            self._name_state()
        # The order in which a graph shows its leaves can change with a repair. Their values do not.
        for tensor in sorted(self._unnamed(tensors), key=_first_magnitude):
            shape = "nested" if tensor.is_nested else "x".join(map(str, tensor.shape))
            self._bare[shape] += 1
            self.assign(tensor, f"{keys.BARE_LEAF}{shape} #{self._bare[shape]}")
        return [self._names[id(tensor)][1] for tensor in tensors]

    def _unnamed(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor for tensor in tensors if id(tensor) not in self._names]

    def _name_state(self) -> None:
        for name, tensor in self.state():
            self._names.setdefault(id(tensor), (tensor, name))

    def outermost_modules(self) -> dict[str, torch.nn.Module]:
        """Those that are no part of another, by the name of their class."""
        if self.model is not None:
            return {type(self.model).__name__: self.model}
        parts: set[int] = set()
        for module in self.modules:
            parts.update(map(id, state.children(module).values()))
        found: dict[str, torch.nn.Module] = {}
        counts: Counter[str] = Counter()
        for module in self.modules:
            if id(module) not in parts:
                name = type(module).__name__
                counts[name] += 1
                found[name if counts[name] == 1 else f"{name} ({counts[name]})"] = module
        return found

    def spellings(self, reached: Sequence[tuple[Variable, Any]]) -> dict[str, str]:
        """Each name as the user would write it. A parameter goes by the largest module that it is part of."""
        if self.model is not None:
            return {}
        trees = []
        for variable, value in reached:
            if isinstance(value, torch.nn.Module):
                trees.append((variable.scope, dict(_tensors_below(value, str(variable), set()))))
        # A module that no variable holds has no scope, and only the name of its class.
        trees.sort(key=lambda tree: (not tree[0], -len(tree[1])))
        paths: dict[int, str] = {}
        for _, tree in trees:
            for path, tensor in tree.items():
                paths.setdefault(id(tensor), path)
        for variable, value in reached:
            paths.setdefault(id(value), str(variable))
        tensors = dict(self.state()) | {name: tensor for tensor, name in self._names.values()}
        return {name: paths[id(tensor)] for name, tensor in tensors.items() if id(tensor) in paths}


def _tensors_below(module: torch.nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    seen.add(id(module))
    for name, tensor in state.own_tensors(module).items():
        yield f"{path}.{name}", tensor
    for name, child in state.children(module).items():
        if id(child) not in seen:
            yield from _tensors_below(child, f"{path}.{name}", seen)


def as_repaired(tensor: torch.Tensor) -> torch.Tensor:
    """The tracer lets a write to a leaf through, where a repair writes to a copy."""
    before: torch.Tensor = vars(tensor).get(BEFORE_WRITE, tensor)
    return before


def _first_magnitude(tensor: torch.Tensor) -> float:
    return values.magnitude(as_repaired(tensor))
