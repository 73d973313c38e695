"""Gets past the errors that PyTorch raises at a write, so that one run finds them all."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch

from depinplace.protocol.run import Outcome
from depinplace.runtime.autograd import events, kernels
from depinplace.runtime.autograd.kernels import Operator
from depinplace.runtime.python.sites import error_is_expected, outward
from depinplace.runtime.tracing.bridges.leaf_copies import LeafCopies
from depinplace.runtime.tracing.bridges.view_bridges import ViewBridges
from depinplace.runtime.tracing.saved import describe, is_expanded
from depinplace.runtime.tracing.tracer import Tracer
from depinplace.runtime.tracing.writers import is_trained
from depinplace_codemods.facts.faults import Fault, Kind

_LEAF = "leaf Variable that requires grad is being used in an in-place operation"
_VIEW = ("is being modified inplace", "has been modified inplace")
_EXPANDED = "more than one element of the written-to tensor refers to a single memory location"


class Refusals:
    def __init__(
        self,
        tracer: Tracer,
        outcome: Outcome,
        report: Callable[[Fault], None],
        views: ViewBridges | None,
        live: bool,
    ) -> None:
        self._keeps_gradients_right = live  # the user goes on with this process's results
        self._tracer, self._outcome, self._report, self._views = tracer, outcome, report, views
        self._leaf_copies = LeafCopies(tracer)

    @contextmanager
    def handling_writes(self) -> Iterator[None]:
        try:
            with kernels.handled_by(self._write), events.on_backward(self._leaf_copies.before_backward):
                yield
        finally:
            self._leaf_copies.close()

    def _write(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        caller = sys._getframe(1).f_back
        # The user's line may have called `F.relu` or `nn.init.normal_`.
        for frame in islice(outward(caller), 3):
            if unit := self._tracer.sites.units[frame.f_code.co_filename]:
                self._outcome.trace.wrote.add((unit, frame.f_lineno))
                break
        try:
            if self._views is None:
                return self._tracer.write(operator, args, kwargs)
            return self._views.write(operator, args, kwargs, self._fault, self._report)
        except RuntimeError as error:
            message = str(error)
            if not any(text in message for text in (_LEAF, _EXPANDED, *_VIEW)) or error_is_expected(caller):
                raise
            target = operator.targets(args, kwargs)[0]
            # For an expanded parameter, PyTorch complains of the leaf first.
            expanded = is_expanded(target)
            is_leaf = _LEAF in message and not expanded
            if not is_leaf and self._keeps_gradients_right:
                kind = Kind.EXPANDED if expanded else Kind.VIEW
                self._report(self._fault(kind, target, operator, args, bridged=False))
                raise
        if is_leaf:
            return self._write_to_leaf(operator, args, kwargs)
        return self._write_to_view(operator, args, kwargs, expanded)

    def _fault(self, kind: Kind, target: torch.Tensor, operator: Operator, args: Any, **facts: Any) -> Fault:
        writer = self._tracer.writers.current(self._tracer.current_path(), target, operator.name, args)
        return Fault(kind, writer.facts if writer else None, tensor=describe(target), **facts)

    def _write_to_leaf(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        targets = [target for target in operator.targets(args, kwargs) if target.requires_grad]
        leaves = [t if t.is_leaf or t._base is None else t._base for t in targets]
        if any(map(is_trained, leaves)):
            self._report(self._fault(Kind.PARAMETER, targets[0], operator, args))
            with torch.no_grad():
                return self._tracer.write(operator, args, kwargs)
        self._report(self._fault(Kind.LEAF, targets[0], operator, args))
        for leaf in leaves:
            if leaf.is_leaf:
                self._leaf_copies.play_copy(leaf)
        return self._tracer.write(operator, args, kwargs)

    def _write_to_view(self, operator: Operator, args: Any, kwargs: dict[str, Any], expanded: bool) -> Any:
        """No bridge is in place, so the values go on and the gradients are no reference."""
        target = operator.targets(args, kwargs)[0]
        kind = Kind.EXPANDED if expanded else Kind.VIEW
        if not expanded and target._base is not None and is_trained(target._base):
            kind = Kind.PARAMETER
        elif expanded and self._views is not None:
            self._outcome.trace.expands |= self._views.lines_that_expanded(target)
        self._report(self._fault(kind, target, operator, args, bridged=kind is Kind.PARAMETER))
        if expanded:
            return target
        # Through `.data` the version stays, or else the next use of the view would raise.
        plain = [arg.data if isinstance(arg, torch.Tensor) else arg for arg in args]
        with torch.no_grad():
            self._tracer.write(operator, tuple(plain), kwargs)
        return target
