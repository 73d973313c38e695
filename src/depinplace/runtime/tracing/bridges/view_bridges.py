"""Makes writable stand-ins for the views that PyTorch refuses to write to, and reports writes to them.

This changes the graph and costs time, so it is done only in a further run, after PyTorch has refused.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import BackwardHook

from depinplace.runtime.autograd import engine, graph, kernels, saving
from depinplace.runtime.autograd.kernels import Call
from depinplace.runtime.autograd.tensors import address_of, base_of, is_tensor, root_of, storage_key
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.sites import is_machinery
from depinplace.runtime.tracing.tracer import Tracer
from depinplace_codemods.facts.faults import Fault, Frame, Kind, Stack
from depinplace_codemods.facts.places import Line

_PIECE = "depinplace.piece"


@dataclass
class _Origin:
    """Where the restricted views of a storage were made."""

    kind: Kind
    stack: Stack
    operation: str
    pieces: list[weakref.ref[torch.Tensor]] = field(default_factory=list)  # outputs of split or unbind
    source: torch.Tensor | None = None  # what a bridging copy stands for
    bridged: bool = True


class ViewBridges:
    def __init__(self, tracer: Tracer, expands: frozenset[Line]) -> None:
        self._tracer, self._expands = tracer, expands
        self._origins: dict[int, _Origin] = {}

    def installed(self) -> ExitStack:
        aten = torch.ops.aten

        def split(overload: Any) -> Callable[..., Any]:
            return lambda tensor, sizes, dim=0: self._split(overload(tensor, sizes, dim), tensor, dim)

        intercepted = {
            "split.Tensor": split(aten.split.Tensor),
            "split_with_sizes": split(aten.split_with_sizes.default),
            "unbind.int": self._unbind,
            "expand": lambda *args, **kwargs: self._expand(aten.expand.default(*args, **kwargs)),
        }
        stack = ExitStack()
        stack.enter_context(kernels.intercepted(intercepted))
        stack.enter_context(saving.around_functions(self._apply))
        for name in ("setup_input_hook", "setup_output_hook"):
            stack.enter_context(wrapped(BackwardHook, name, self._hooking))
        return stack

    def lines_that_expanded(self, tensor: torch.Tensor) -> set[Line]:
        origin = self._origins.get(storage_key(tensor))
        return {(frame.site.unit, frame.site.line) for frame in origin.stack[:1]} if origin else set()

    def write(self, call: Call, fault_at: Callable[..., Fault], report: Callable[[Fault], None]) -> Any:
        targets = call.targets
        origin = self._origins.get(storage_key(targets[0])) if targets else None
        if origin is None or not origin.bridged or (origin.kind is Kind.VIEW and not _is_tracked(targets[0])):
            return self._tracer.write(call)
        target = targets[0]
        pieces = [piece for reference in origin.pieces if (piece := reference()) is not None]
        # A write wipes the history of all the views on a storage, so this is asked first.
        refused = not origin.pieces or any(piece is target for piece in pieces) or _derives_from_piece(target)
        result = self._tracer.write(call)
        fault = fault_at(origin.kind, call, saved=origin.stack, saver=origin.operation)
        if refused:
            report(fault)
        for piece in pieces:
            node: Any = piece.grad_fn
            node.metadata[_PIECE] = True
            if not refused:  # the base was written, which PyTorch refuses when a piece is used again
                node.register_prehook(lambda grads: report(fault))
        if origin.source is not None:
            self._write_through(origin.source, root_of(target))
        return result

    def _write_through(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        """Whoever holds the tensor behind a stand-in sees the new values, as they would under no_grad."""
        self._tracer.release(source, copy=True)
        source.data.copy_(copy.data)

    def _remember(self, tensor: torch.Tensor, kind: Kind, operation: str, **facts: Any) -> _Origin:
        stack = tuple(map(Frame, self._tracer.current_path().sites))
        storage = tensor.untyped_storage()
        origin = self._origins[address_of(storage)] = _Origin(kind, stack, operation, **facts)
        weakref.finalize(storage, self._origins.pop, address_of(storage), None)
        return origin

    def _pieces(self, pieces: list[torch.Tensor], operation: str) -> list[torch.Tensor]:
        for piece in pieces:
            piece.grad_fn.metadata[_PIECE] = True  # type: ignore[union-attr,index]
        if pieces:
            self._remember(pieces[0], Kind.VIEW, operation, pieces=[*map(weakref.ref, pieces)])
        return pieces

    def _split(self, pieces: list[torch.Tensor], tensor: torch.Tensor, dim: int) -> list[torch.Tensor]:
        if not _is_tracked(tensor):
            return pieces
        views, start = [], 0
        for piece in pieces:
            views.append(tensor.narrow(dim, start, piece.size(dim)))
            start += piece.size(dim)
        return self._pieces(views, "split or chunk")

    def _unbind(self, tensor: torch.Tensor, dim: int = 0) -> Any:
        if not _is_tracked(tensor):
            return torch.ops.aten.unbind.int(tensor, dim)
        return self._pieces([tensor.select(dim, index) for index in range(tensor.size(dim))], "unbind")

    def _expand(self, view: torch.Tensor) -> torch.Tensor:
        if engine.current_node() is not None or 0 not in view.stride() or type(view) is not torch.Tensor:
            return view
        sites = self._tracer.current_path().sites
        if sites and (sites[0].unit, sites[0].line) in self._expands:
            view = view.clone()
            self._remember(view, Kind.EXPANDED, "expand")
        elif storage_key(view) not in self._origins:
            self._remember(view, Kind.EXPANDED, "expand", bridged=False)
        return view

    def _copied(self, result: Any, operation: str, writes_through: bool = True) -> Any:
        """Resetting a view's creation flag instead would skip the custom backward."""
        if isinstance(result, tuple) and any(map(is_tensor, result)):
            items = [self._copied(item, operation, writes_through) for item in result]
            return tuple(items) if type(result) is tuple else type(result)(*items)
        if not is_tensor(result) or base_of(result) is None or not _is_tracked(result):
            return result
        copy = result.clone()
        self._remember(copy, Kind.VIEW, operation, source=result if writes_through else None)
        return copy

    def _apply(self, apply: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = apply(*args, **kwargs)
        return (
            result
            if is_machinery(function.forward.__code__.co_filename)
            else self._copied(result, function.__name__)
        )

    def _hooking(self, setup: Any, hook: BackwardHook, values: Any) -> Any:
        """Only forward hooks can hold an output behind its stand-in, and they want it as the layer made it."""
        return self._copied(setup(hook, values), "a full backward hook", setup.__name__ == "setup_input_hook")


def _is_tracked(tensor: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad and not tensor.is_nested


def _derives_from_piece(tensor: torch.Tensor) -> bool:
    if base_of(tensor) is None or not _is_tracked(tensor):
        return False
    try:
        node: Any = tensor.grad_fn
        base = root_of(tensor).grad_fn
    except RuntimeError:  # a restricted view that no bridge covers: the write will report it
        return False
    while node is not None and node is not base:
        if _PIECE in node.metadata:
            return True
        node = next(iter(graph.children(node)), None)
    return False
