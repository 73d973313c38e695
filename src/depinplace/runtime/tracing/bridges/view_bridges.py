"""Makes writable stand-ins for the views that PyTorch refuses to write to, and reports writes to them.

The pieces of `split` and `unbind` become ordinary views of the same elements. An expanded tensor, and a view
that a custom Function or a backward hook returns, become copies. This changes the graph and costs time, so it
is done only in a further run, after PyTorch has refused.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import BackwardHook

from depinplace.runtime.autograd import engine, graph, kernels, saving
from depinplace.runtime.autograd.kernels import Call
from depinplace.runtime.autograd.tensors import base_of, is_tensor, root_of, storage_key, tensors_in
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.sites import is_machinery
from depinplace.runtime.tracing import names
from depinplace.runtime.tracing.tracer import Tracer
from depinplace_codemods.facts.faults import Fault, Frame, Kind, Stack
from depinplace_codemods.facts.places import Line

_PIECE = "depinplace.piece"  # in the metadata of a piece's node: its origin


@dataclass(eq=False)
class _Origin:
    """Where restricted views were made."""

    kind: Kind
    stack: Stack
    operation: str
    source: torch.Tensor | None = None  # what a bridging copy stands for
    bridged: bool = True


_Pieces = list[tuple[torch.Tensor, _Origin]]


@dataclass
class _Restricted:
    """The restricted views on one storage. A storage can be split several times."""

    whole: _Origin | None = None
    was_split: bool = False
    pieces: list[tuple[weakref.ref[torch.Tensor], _Origin]] = field(default_factory=list)

    def live_pieces(self) -> _Pieces:
        alive = []
        for reference, origin in self.pieces:
            if (piece := reference()) is not None:
                alive.append((piece, origin))
        self.pieces = [(weakref.ref(piece), origin) for piece, origin in alive]
        return alive


class ViewBridges:
    def __init__(self, tracer: Tracer, expands: frozenset[Line]) -> None:
        self._tracer = tracer
        self._expands = expands
        self._restricted: dict[int, _Restricted] = {}  # by storage

    def installed(self) -> ExitStack:
        aten = torch.ops.aten
        intercepted: dict[str, Callable[..., Any]] = {
            "split.Tensor": functools.partial(self._split, aten.split.Tensor),
            "split_with_sizes": functools.partial(self._split, aten.split_with_sizes.default),
            "unbind.int": self._unbind,
            "expand": self._expand,
        }
        stack = ExitStack()
        stack.enter_context(kernels.intercepted(intercepted))
        stack.enter_context(saving.around_functions(self._apply))
        for name in ("setup_input_hook", "setup_output_hook"):
            stack.enter_context(wrapped(BackwardHook, name, self._hooking))
        return stack

    def lines_that_expanded(self, tensor: torch.Tensor) -> set[Line]:
        restricted = self._restricted.get(storage_key(tensor))
        if restricted is None or restricted.whole is None or not restricted.whole.stack:
            return set()
        site = restricted.whole.stack[0].site
        return {(site.unit, site.line)}

    def write(self, call: Call, fault_at: Callable[..., Fault], report: Callable[[Fault], None]) -> Any:
        restricted = self._restricted.get(storage_key(call.targets[0])) if call.targets else None
        if restricted is None:
            return self._tracer.write(call)
        target, whole = call.targets[0], restricted.whole
        # A write wipes the history of all the views on a storage, so these are asked first.
        pieces = self._pieces_beside(target, restricted)
        written = _splits_behind(target, pieces)

        def reporter(origin: _Origin) -> Callable[..., None]:
            """The fault is described now, while the write is on the stack, and may be reported from a hook."""
            fault = fault_at(origin.kind, call, saved=origin.stack, saver=origin.operation)
            return lambda *gradients: report(fault)

        result = self._tracer.write(call)
        for origin in written:
            reporter(origin)()
        for piece, origin in pieces:
            node = _mark(piece, origin)
            if not written:  # the base was written, which PyTorch refuses when a piece is used again
                node.register_prehook(reporter(origin))
        if whole and whole.bridged and (whole.kind is Kind.EXPANDED or _is_tracked(target)):
            reporter(whole)()
            if whole.source is not None:
                self._write_through(whole.source, root_of(target))
        return result

    def _pieces_beside(self, target: torch.Tensor, restricted: _Restricted) -> _Pieces:
        """The restricted views on the target's storage that the program still holds."""
        if not restricted.was_split or not _is_tracked(target):
            return []
        pieces = restricted.live_pieces()
        return pieces + self._named_views_of_pieces(target, pieces)

    def _named_views_of_pieces(self, target: torch.Tensor, pieces: _Pieces) -> _Pieces:
        """A view of a piece is restricted too, and can outlive it: `[part.view(...) for part in x.split(...)]`."""
        views, key = [], storage_key(target)
        seen = {id(piece) for piece, _ in pieces}
        for frame in self._tracer.sites.frames():
            for _, value in names.visible(frame, 1):
                for tensor in tensors_in(value):
                    if id(tensor) in seen or storage_key(tensor) != key:
                        continue
                    seen.add(id(tensor))
                    if splits := _splits_behind(tensor, []):
                        views.append((tensor, splits[0]))
        return views

    def _write_through(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        """Whoever holds the tensor behind a stand-in sees the new values, as they would under no_grad."""
        self._tracer.release(source, copy=True)
        source.data.copy_(copy.data)

    def _origin(self, kind: Kind, operation: str, **facts: Any) -> _Origin:
        stack = tuple(map(Frame, self._tracer.current_path().sites))
        return _Origin(kind, stack, operation, **facts)

    def _on_storage_of(self, tensor: torch.Tensor) -> _Restricted:
        key = storage_key(tensor)
        if key not in self._restricted:
            self._restricted[key] = _Restricted()
            weakref.finalize(tensor.untyped_storage(), self._restricted.pop, key, None)
        return self._restricted[key]

    def _as_pieces(self, pieces: list[torch.Tensor], operation: str) -> list[torch.Tensor]:
        origin = self._origin(Kind.VIEW, operation)
        for piece in pieces:
            _mark(piece, origin)
            restricted = self._on_storage_of(piece)
            restricted.pieces.append((weakref.ref(piece), origin))
            restricted.was_split = True
        return pieces

    def _split(self, overload: Any, tensor: torch.Tensor, sizes: Any, dim: int = 0) -> Any:
        pieces = overload(tensor, sizes, dim)
        if not _is_tracked(tensor):
            return pieces
        views, start = [], 0
        for piece in pieces:
            views.append(tensor.narrow(dim, start, piece.size(dim)))
            start += piece.size(dim)
        return self._as_pieces(views, "split or chunk")

    def _unbind(self, tensor: torch.Tensor, dim: int = 0) -> Any:
        if not _is_tracked(tensor):
            return torch.ops.aten.unbind.int(tensor, dim)
        return self._as_pieces([tensor.select(dim, index) for index in range(tensor.size(dim))], "unbind")

    def _expand(self, *args: Any, **kwargs: Any) -> Any:
        """Only the lines that an earlier run has blamed make a copy. The others are noted, to be blamed."""
        view = torch.ops.aten.expand.default(*args, **kwargs)
        if engine.current_node() is not None or 0 not in view.stride() or type(view) is not torch.Tensor:
            return view
        sites = self._tracer.current_path().sites
        is_blamed = bool(sites) and (sites[0].unit, sites[0].line) in self._expands
        if is_blamed:
            view = view.clone()
        restricted = self._on_storage_of(view)
        restricted.whole = restricted.whole or self._origin(Kind.EXPANDED, "expand", bridged=is_blamed)
        return view

    def _copied(self, result: Any, operation: str, writes_through: bool = True) -> Any:
        """Resetting a view's creation flag instead would skip the custom backward."""
        if isinstance(result, tuple) and any(map(is_tensor, result)):
            items = [self._copied(item, operation, writes_through) for item in result]
            return tuple(items) if type(result) is tuple else type(result)(*items)
        if not is_tensor(result) or base_of(result) is None or not _is_tracked(result):
            return result
        copy = result.clone()
        origin = self._origin(Kind.VIEW, operation)
        if writes_through:
            origin.source = result
        self._on_storage_of(copy).whole = origin
        return copy

    def _apply(self, apply: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = apply(*args, **kwargs)
        if is_machinery(function.forward.__code__.co_filename):
            return result
        return self._copied(result, function.__name__)

    def _hooking(self, setup: Any, hook: BackwardHook, values: Any) -> Any:
        """Only forward hooks can hold an output behind its stand-in, and they want it as the layer made it."""
        is_input = setup.__name__ == "setup_input_hook"
        return self._copied(setup(hook, values), "a full backward hook", writes_through=is_input)


def _is_tracked(tensor: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad and not tensor.is_nested


def _mark(piece: torch.Tensor, origin: _Origin) -> graph.Node:
    node: graph.Node = piece.grad_fn
    node.metadata[_PIECE] = origin
    return node


def _splits_behind(tensor: torch.Tensor, pieces: _Pieces) -> list[_Origin]:
    """The splits between a view and its base, nearest first."""
    if base_of(tensor) is None or not _is_tracked(tensor):
        return []
    found = [origin for piece, origin in pieces if piece is tensor]
    try:
        node: graph.Node = tensor.grad_fn
        base = root_of(tensor).grad_fn
    except RuntimeError:  # a restricted view that no bridge covers: the write will report it
        return found
    while node is not None and node is not base:
        origin = node.metadata.get(_PIECE)
        if origin is not None and origin not in found:
            found.append(origin)
        node = graph.first_child(node)
    return found
