"""Describes the code that writes: its stack, the names it sees, and the layer it belongs to."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from depinplace.runtime.autograd import internals
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.sites import CallPath, Sites, outward
from depinplace.runtime.tracing.facts import names
from depinplace.runtime.tracing.saved import Writer
from depinplace_codemods.facts.faults import Frame, Layer, Write
from depinplace_codemods.facts.places import Site

_BUILT_AT = "_depinplace_built_at"  # kept on the instance, so that it survives deepcopy


class Writers:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._known: dict[tuple[CallPath, int | None, int | None], Writer] = {}
        self._builders: dict[CallPath, int] = {}
        self.entry_inputs: set[int] = set()  # storage keys
        self.backward_path: CallPath | None = None
        self.optimizer: int | None = None  # the one that is stepping
        self.on_update: Callable[[Writer, torch.Tensor], None] = lambda writer, leaf: None

    def noting_constructors(self) -> AbstractContextManager[None]:
        def set_attribute(original: Any, module: torch.nn.Module, name: str, value: Any) -> None:
            original(module, name, value)
            if name == "inplace" and value is True:
                path = self._sites.current()
                vars(module)[_BUILT_AT] = self._builders.setdefault(path, len(self._builders))

        return wrapped(torch.nn.Module, "__setattr__", set_attribute)

    def current(
        self, path: CallPath, target: torch.Tensor, operation: str, args: Any = (), saved_leaf: Any = None
    ) -> Writer | None:
        if not path.sites and isinstance(threading.current_thread(), threading._DummyThread):
            # A C++ thread: a GPU's backward, or a collective that was logged where it was started.
            if self.backward_path is None or internals.current_node() is None:
                return None
            path = self.backward_path
        layer = self._inplace_layer()
        key = path, None if layer is None else vars(layer).get(_BUILT_AT), self.optimizer
        writer = self._known.get(key)
        if writer is None:
            writer = self._known[key] = Writer(
                self._describe(path, target, operation, layer), path, self.optimizer
            )
        if not writer.facts.promotes_dtype and _promotes(target, args):
            writer.facts = replace(writer.facts, promotes_dtype=True)
        leaf = _trained_leaf(target, saved_leaf)
        if leaf is not None:
            if not writer.facts.is_update:
                writer.facts = replace(writer.facts, is_update=True)
            self.on_update(writer, leaf)
        return writer

    def _inplace_layer(self) -> torch.nn.Module | None:
        for frame in outward(sys._getframe()):
            if frame.f_code.co_name == "forward":
                module = frame.f_locals.get("self")
                if isinstance(module, torch.nn.Module) and vars(module).get("inplace") is True:
                    return module
            if self._sites.units[frame.f_code.co_filename]:
                break
        return None

    def _describe(self, path: CallPath, target: torch.Tensor, operation: str, layer: Any) -> Write:
        key = internals.storage_key(target)
        holders = [names.holders(frame, key) for frame in self._sites.frames()]
        padded = [*[None] * (len(path.sites) - len(holders)), *holders]
        return Write(
            stack=tuple(map(Frame, path.sites, padded)),
            operation=operation,
            on_entry_input=key in self.entry_inputs,
            layer=None if layer is None else self._layer(layer),
            library=self._sites.library_site(),
        )

    def _layer(self, module: torch.nn.Module) -> Layer:
        stacks = [_outside_own_constructor(path.sites, module) for path in self._builders]
        index = vars(module).get(_BUILT_AT)
        built = stacks[index] if index is not None and index < len(stacks) else ()
        parameters = list(inspect.signature(type(module).__init__).parameters)[1:]
        position = parameters.index("inplace") if "inplace" in parameters else None
        others = tuple(stack for stack in stacks if stack != built and stack[:1] == built[:1])
        return Layer(type(module).__name__, built, position, others)


def _outside_own_constructor(sites: tuple[Site, ...], module: torch.nn.Module) -> tuple[Site, ...]:
    codes = (getattr(vars(cls).get("__init__"), "__code__", None) for cls in type(module).__mro__)
    own = {f"__init__:{code.co_firstlineno}" for code in codes if code}
    while sites and sites[0].function in own:
        sites = sites[1:]
    return sites


def _promotes(target: torch.Tensor, args: Any) -> bool:
    operands = (arg for arg in args[1:] if isinstance(arg, torch.Tensor) and arg.dtype != target.dtype)
    return any(torch.result_type(target, operand) != target.dtype for operand in operands)


def is_trained(leaf: torch.Tensor) -> bool:
    """A parameter, or a tensor that is stepped by hand."""
    return isinstance(leaf, torch.nn.Parameter) or (
        leaf.is_leaf and leaf.requires_grad and leaf.grad is not None
    )


def _trained_leaf(target: torch.Tensor, saved_leaf: torch.Tensor | None) -> torch.Tensor | None:
    """`p.data` does not lead back to `p`, so the leaf that was saved on the same storage is asked too."""
    return next((t for t in (target, target._base, saved_leaf) if t is not None and is_trained(t)), None)
