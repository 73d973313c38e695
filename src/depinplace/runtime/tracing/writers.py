"""Describes the code that writes: its stack, the names it sees, and the layer it belongs to."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from depinplace.runtime.autograd.tensors import base_of, storage_key
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.sites import CallPath, Sites, is_native_thread, outward
from depinplace.runtime.tracing import names
from depinplace.runtime.tracing.naming import running_layer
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
        if not path.sites and is_native_thread():  # a collective, which was logged where it was started
            return None
        layer = self._inplace_layer()
        built_at = None if layer is None else vars(layer).get(_BUILT_AT)
        key = path, built_at, self.optimizer
        writer = self._known.get(key)
        if writer is None:
            writer = Writer(self._describe(path, target, operation, layer), path, self.optimizer)
            if layer is not None:
                writer.layer = running_layer()
            self._known[key] = writer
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
        key = storage_key(target)
        frames = self._sites.frames()
        holders: list[frozenset[str] | None] = [None] * (len(path.sites) - len(frames))  # TorchScript's
        for frame in frames:
            holders.append(names.holders(frame, key))
        return Write(
            stack=tuple(map(Frame, path.sites, holders)),
            is_contiguous=target.layout is not torch.strided or target.is_contiguous(),
            operation=operation,
            on_entry_input=key in self.entry_inputs,
            layer=None if layer is None else self._layer(layer),
            library=self._sites.library_site(),
        )

    def _layer(self, module: torch.nn.Module) -> Layer:
        stacks = [_outside_own_constructor(path.sites, module) for path in self._builders]
        index = vars(module).get(_BUILT_AT, len(stacks))
        built = stacks[index] if index < len(stacks) else ()  # it may have been unpickled from another run
        others = tuple(stack for stack in stacks if stack != built and stack[:1] == built[:1])
        return Layer(type(module).__name__, built, _flag_position(module), others)


def _flag_position(module: torch.nn.Module) -> int | None:
    parameters = list(inspect.signature(type(module).__init__).parameters)[1:]
    if "inplace" not in parameters:
        return None
    return parameters.index("inplace")


def _outside_own_constructor(sites: tuple[Site, ...], module: torch.nn.Module) -> tuple[Site, ...]:
    own = set()
    for cls in type(module).__mro__:
        if code := getattr(vars(cls).get("__init__"), "__code__", None):
            own.add(f"__init__:{code.co_firstlineno}")
    while sites and sites[0].function in own:
        sites = sites[1:]
    return sites


def _promotes(target: torch.Tensor, args: Any) -> bool:
    for operand in args[1:]:
        is_other = isinstance(operand, torch.Tensor) and operand.dtype != target.dtype
        if is_other and torch.result_type(target, operand) != target.dtype:
            return True
    return False


def is_trained(leaf: torch.Tensor) -> bool:
    """A parameter, or a tensor that is stepped by hand."""
    if isinstance(leaf, torch.nn.Parameter):
        return True
    return leaf.is_leaf and leaf.requires_grad and leaf.grad is not None


def _trained_leaf(target: torch.Tensor, saved_leaf: torch.Tensor | None) -> torch.Tensor | None:
    """`p.data` does not lead back to `p`, so the leaf that was saved on the same storage is asked too."""
    for candidate in (target, base_of(target), saved_leaf):
        if candidate is not None and is_trained(candidate):
            return candidate
    return None
