"""Gets past the errors that PyTorch raises at a write, so that one run finds them all."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from depinplace.protocol.run import Outcome
from depinplace.runtime.autograd import engine, events, kernels
from depinplace.runtime.autograd.kernels import Call
from depinplace.runtime.autograd.tensors import base_of, is_expanded, is_part_of_expanded, root_of, tensors_in
from depinplace.runtime.autograd.transforms import is_transformed
from depinplace.runtime.python.sites import CallPath
from depinplace.runtime.python.syntax import error_is_expected
from depinplace.runtime.tracing.bridges.inference import InferenceBridges
from depinplace.runtime.tracing.bridges.leaf_copies import LeafCopies
from depinplace.runtime.tracing.bridges.view_bridges import ViewBridges
from depinplace.runtime.tracing.naming import Naming, running_layer
from depinplace.runtime.tracing.saved import describe
from depinplace.runtime.tracing.tracer import Tracer
from depinplace.runtime.tracing.writers import is_trained
from depinplace_codemods.facts.faults import Details, Fault, Kind
from depinplace_codemods.facts.places import Line

_LEAF = "leaf Variable that requires grad is being used in an in-place operation"
_VIEW = ("is being modified inplace", "has been modified inplace")
_EXPANDED = "more than one element of the written-to tensor refers to a single memory location"
_INFERENCE = "Inplace update to inference tensor outside InferenceMode"


class Refusals:
    """With `is_live`, the user goes on with this process's gradients, so what cannot be bridged raises."""

    def __init__(
        self, tracer: Tracer, outcome: Outcome, report: Callable[[Fault], None], is_live: bool
    ) -> None:
        self._tracer = tracer
        self._outcome = outcome
        self._is_live = is_live
        self._leaf_copies = LeafCopies(tracer)
        self._masked: dict[CallPath, tuple[Fault, set[Line]]] = {}  # faults if their backward pass fails
        self._details: dict[CallPath, Details] = {}
        self.report = report
        self.views: ViewBridges | None = None
        self.inference: InferenceBridges | None = None
        self.on_write: Callable[[FrameType | None, Sequence[torch.Tensor]], None] | None = None

    @contextmanager
    def handling_writes(self) -> Iterator[None]:
        try:
            with kernels.handled_by(self._write), events.on_backward(self._leaf_copies.before_backward):
                yield
        finally:
            self._leaf_copies.close()

    def _write(self, call: Call) -> Any:
        if self.on_write is not None:
            self.on_write(sys._getframe(1).f_back, call.targets)
        try:
            if self.views is None:
                result = self._tracer.write(call)
            else:
                result = self.views.write(call, self._fault, self.report)
        except RuntimeError as error:
            kind = _refusal(str(error), call)
            if kind is None or error_is_expected(sys._getframe()):
                raise
            if not self._may_go_on(kind, call):
                self.report(self._fault(kind, call, bridged=False))
                raise
        else:
            if call.targets and call.targets[0].requires_grad and base_of(call.targets[0]) is not None:
                self._note_if_expanded(call)
            return result
        if kind is Kind.LEAF:
            return self._write_to_leaf(call)
        if kind is Kind.INFERENCE_WRITE:
            return self._write_to_inference_tensor(call)
        return self._write_to_view(call, kind)

    def _may_go_on(self, kind: Kind, call: Call) -> bool:
        if kind is Kind.LEAF:
            return not is_transformed(call.targets[0])  # a transform forbids `requires_grad_`
        if kind is Kind.INFERENCE_WRITE and not _carries_gradient(call):
            return True
        return not self._is_live

    def _fault(self, kind: Kind, call: Call, **facts: Any) -> Fault:
        return self._fault_at(kind, call.targets[0], call.operator.name, call.args, **facts)

    def _fault_at(self, kind: Kind, target: torch.Tensor, operation: str, args: Any, **facts: Any) -> Fault:
        path = self._tracer.current_path()
        writer = self._tracer.writers.current(path, target, operation, args)
        if path not in self._details:
            naming = Naming(self._tracer.sites.frames())
            name = ""
            if is_trained(root_of(target)):
                name = naming.name_of(root_of(target), running_layer())
            layer = naming.layer(writer.layer) if writer else ""
            self._details[path] = Details(name, writing_layer=layer)
        write = writer.facts if writer else None
        return Fault(kind, write, tensor=describe(target), details=self._details[path], **facts)

    def report_write(self, kind: Kind, target: torch.Tensor, operation: str, args: Any, **facts: Any) -> None:
        self.report(self._fault_at(kind, target, operation, args, **facts))

    def _write_to_leaf(self, call: Call) -> Any:
        targets = [target for target in call.targets if target.requires_grad]
        leaves = [target if target.is_leaf else root_of(target) for target in targets]
        if any(map(is_trained, leaves)):
            self.report_write(Kind.PARAMETER, targets[0], call.operator.name, call.args)
            with torch.no_grad():
                return self._tracer.write(call)
        self.report_write(Kind.LEAF, targets[0], call.operator.name, call.args)
        for leaf in leaves:
            if leaf.is_leaf:
                self._leaf_copies.play_copy(leaf)
        return self._tracer.write(call)

    def _write_to_inference_tensor(self, call: Call) -> Any:
        """PyTorch raises as it moves the version, so the values have been written already."""
        made_at = self.inference.origin_of(call.targets[0]) if self.inference else ()
        bridged = not _carries_gradient(call)
        self.report(self._fault(Kind.INFERENCE_WRITE, call, saved=made_at, origin=made_at, bridged=bridged))
        return call.result_in_place()

    def _write_to_view(self, call: Call, kind: Kind) -> Any:
        """No bridge is in place, so the values go on and the gradients are no reference."""
        target = call.targets[0]
        if kind is Kind.EXPANDED:
            self._outcome.trace.expands |= self._lines_that_expanded(target)
            self.report(self._fault(kind, call, bridged=False))
            return call.result_in_place()
        if base_of(target) is not None and is_trained(root_of(target)):
            self.report(self._fault(Kind.PARAMETER, call))
        else:
            self.report(self._fault(Kind.VIEW, call, bridged=False))
        # Through `.data` the version stays, or else the next use of the view would raise.
        plain = tuple(arg.data if isinstance(arg, torch.Tensor) else arg for arg in call.args)
        with torch.no_grad():
            self._tracer.write(Call(call.operator, plain, call.kwargs))
        return call.result_in_place()

    def _lines_that_expanded(self, target: torch.Tensor) -> set[Line]:
        return self.views.lines_that_expanded(target) if self.views else set()

    def _note_if_expanded(self, call: Call) -> None:
        """PyTorch lets a masked or indexed write to an expanded tensor pass, and fails in its backward."""
        target = call.targets[0]
        if torch.is_grad_enabled() and is_expanded(target):
            fault = self._fault(Kind.EXPANDED, call, bridged=False)
            self._masked[self._tracer.current_path()] = fault, self._lines_that_expanded(target)

    def backward_failed(self, message: str, path: CallPath) -> None:
        if _EXPANDED in message:
            for fault, lines in self._masked.values():
                self._outcome.trace.expands |= lines
                self.report(fault)
        if path.sites:
            self._outcome.trace.backward_error = message, path.sites[0]


def _refusal(message: str, call: Call) -> Kind | None:
    if _INFERENCE in message:
        return Kind.INFERENCE_WRITE
    if not call.targets or not any(text in message for text in (_LEAF, _EXPANDED, *_VIEW)):
        return None
    node = engine.current_node()
    if node is not None and node.name().endswith("CopySlices"):  # the backward of a masked write
        return None
    target = call.targets[0]
    if is_expanded(target):  # for an expanded parameter, PyTorch complains of the leaf first
        return Kind.EXPANDED
    if _LEAF not in message:
        return Kind.VIEW
    return Kind.EXPANDED if is_part_of_expanded(target) else Kind.LEAF


def _carries_gradient(call: Call) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(call.args))
