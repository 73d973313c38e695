"""Turns the tracer's hits into faults, one for each pair of a write and a saved tensor.

A backward pass that frees a graph counts as a write here: it takes from a later pass what that one needs.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from depinplace.runtime.autograd import gpu_saves, graph
from depinplace.runtime.python.sites import CallPath
from depinplace.runtime.tracing.details import Describer, only_its_version_moved
from depinplace.runtime.tracing.facts.updates import FaultyPass, Overwrite, Updates
from depinplace.runtime.tracing.saved import Writer, describe
from depinplace.runtime.tracing.silent_error import GradientErrors
from depinplace.runtime.tracing.tracer import Hit
from depinplace_codemods.facts.faults import Backward, Fault, Frame, Kind

_OPTIMISED_SCRIPT = "differentiable_graph"


@dataclass(eq=False)
class _Record:
    """All the hits of one writer on what one call path saved, in the passes of one call path."""

    writer: Writer | None
    saved: CallPath
    backward: CallPath | None
    fault: Fault
    raises: bool = False
    holders: tuple[frozenset[str] | None, ...] | None = None
    count: int = 0
    overwrite: Overwrite | None = None
    follows_step: bool = False  # an optimizer stepped between the pass that freed the graph and this one


class Faults:
    def __init__(self, updates: Updates, gradient_errors: GradientErrors, on_new: Callable[[], None]) -> None:
        self._updates = updates
        self._gradient_errors = gradient_errors
        self._on_new = on_new
        self._records: dict[tuple[Writer | None, CallPath, CallPath | None], _Record] = {}
        self._refused: dict[object, Fault] = {}
        self.on_unknown_write: Callable[[CallPath], None] = lambda path: None

    def report_refused(self, fault: Fault) -> None:
        stack = fault.written or fault.saved
        if not stack and fault.backward:
            stack = fault.backward.stack
        layer = fault.write.layer if fault.write else None
        # One line can be refused for several views, and can save several inference tensors.
        key = fault.kind, tuple(frame.site for frame in stack), layer, fault.saved[:1]
        known = self._refused.get(key)
        if known:
            bridged = known.bridged and fault.bridged
            self._refused[key] = replace(known, count=known.count + 1, bridged=bridged)
        else:
            self._refused[key] = fault
            self._on_new()

    def report_hits(self, hits: list[Hit], describer: Describer) -> None:
        """All the hits of one backward pass, once it has ended."""
        known = len(self._records)
        faulty_pass = self._faulty_pass(hits, describer)
        for hit in hits:
            for writer in hit.culprits:
                record = self._record_for(hit, writer, describer)
                if faulty_pass:
                    self._note_overwrite(record, hit, faulty_pass)
                if record.holders is None and hit.saved.inspection:
                    record.fault = describer.with_saving_layer(record.fault, hit.saved.inspection)
                _add(record, hit)
        if len(self._records) > known:
            self._on_new()

    def _note_overwrite(self, record: _Record, hit: Hit, faulty_pass: FaultyPass) -> None:
        """A record keeps the facts of the first pass that met it."""
        if record.writer is None or record.backward is None or not _follows_the_loop(record.writer, hit):
            return
        if record.overwrite is None:
            record.overwrite = Overwrite(faulty_pass)
        if record.overwrite.faulty_pass is faulty_pass:
            self._updates.note(record.overwrite, hit, record.backward)

    def _faulty_pass(self, hits: list[Hit], describer: Describer) -> FaultyPass | None:
        """Only for a pass that met an update for the first time, as it walks the graph."""
        new = set()
        for hit in hits:
            for writer in hit.writers:
                is_new = (writer, hit.saved.path, describer.path) not in self._records
                if is_new and _follows_the_loop(writer, hit):
                    new.add(writer)
        if not new or describer.this is None:
            return None
        return self._updates.faulty_pass(describer.this, new)

    def _record_for(self, hit: Hit, writer: Writer | None, describer: Describer) -> _Record:
        saved = hit.saved
        key = writer, saved.path, describer.path
        if key not in self._records:
            gpu_operator = gpu_saves.operator_of(hit.node)
            fault = Fault(
                kind=Kind.FREED if writer and writer.frees else Kind.OVERWRITTEN,
                write=None,
                saver=gpu_operator or _operation(hit.node),
                tensor=describe(saved.tensor),
                is_gradient=saved.is_gradient,
                only_on_gpu=bool(gpu_operator),
                details=describer.details(saved, writer),
            )
            self._records[key] = _Record(*key, fault)
            if writer is None and saved.is_shared:
                self.on_unknown_write(saved.path)
        return self._records[key]

    def found(self) -> list[Fault]:
        records = self._harmful(list(self._records.values()))
        records = _without_echoes(records)
        faults = {record: self._fault(record) for record in records}
        # Where a freed graph has outlived a step too, its stale weights are the fault to repair.
        stale = {record.backward for record, fault in faults.items() if fault.kind is Kind.STALE}
        found = list(self._refused.values())
        for record, fault in faults.items():
            if not (fault.kind is Kind.FREED and record.follows_step and record.backward in stale):
                found.append(fault)
        return found

    def _harmful(self, records: list[_Record]) -> list[_Record]:
        harmful, certain = [], []
        for record in records:
            if record.raises or not self._gradient_errors.is_harmless(record.writer):
                harmful.append(record)
                if not record.fault.is_gradient or self._gradient_errors.largest(record.writer):
                    certain.append(record)
        # A gradient that only looks shared is common. Alone, a plain run can tell; beside other faults, nothing can.
        if certain or self._refused:
            return certain
        return harmful

    def _fault(self, record: _Record) -> Fault:
        writer = record.writer
        holders = record.holders or [None] * len(record.saved.sites)
        saved = tuple(map(Frame, record.saved.sites, holders))
        fault = replace(record.fault, saved=saved, count=record.count)
        if writer:
            fault = replace(fault, write=writer.facts)
        if not record.raises:
            fault = replace(fault, kind=Kind.SILENT, gradient_error=self._gradient_errors.largest(writer))
        if record.backward:
            fault = replace(fault, backward=Backward(tuple(map(Frame, record.backward.sites))))
        if writer and record.overwrite:
            fault = self._updates.refined(fault, writer, record.overwrite, record.follows_step)
        if writer and writer.frees:
            fault = replace(fault, kind=Kind.FREED)
        return fault


def _follows_the_loop(writer: Writer, hit: Hit) -> bool:
    """Whether the rules need to know the training loop around this writer. A silent one often cannot be copied."""
    return writer.facts.is_update or writer.frees or not hit.raises


def _add(record: _Record, hit: Hit) -> None:
    fault = record.fault
    record.count += 1
    record.raises |= hit.raises
    record.follows_step |= hit.follows_step
    if hit.was_freed and not fault.graph_was_freed:
        fault = replace(fault, graph_was_freed=True)
    if fault.only_on_gpu and not gpu_saves.operator_of(hit.node):
        fault = replace(fault, only_on_gpu=False, saver=_operation(hit.node))
    if not hit.bridged and fault.bridged:
        fault = replace(fault, bridged=False)
    if fault.details.is_disjoint and not only_its_version_moved(hit.saved):
        fault = replace(fault, details=replace(fault.details, is_disjoint=False))
    if (seen := hit.saved.inspection) is not None:
        record.holders = tuple(map(_union, record.holders or seen.holders, seen.holders))
        fault = replace(fault, saved_result=seen.is_result, saved_in_library=seen.in_library)
    record.fault = fault


def _without_echoes(records: list[_Record]) -> list[_Record]:
    """Leaves out the records that say again, with fewer places, what another one says."""
    explained = {record.saved for record in records if record.writer}
    placed = {record.writer for record in records if record.fault.saver != _OPTIMISED_SCRIPT}
    kept = []
    for record in records:
        if record.writer is None and not record.raises and record.saved in explained:
            continue
        # TorchScript's optimised graph saves again, with no line, what its first calls saved with one.
        if record.fault.saver == _OPTIMISED_SCRIPT and record.writer in placed:
            continue
        kept.append(record)
    return kept


def _union(first: frozenset[str] | None, second: frozenset[str] | None) -> frozenset[str] | None:
    """None is for a frame that was not looked at."""
    if first is None:
        return second
    if second is None:
        return first
    return first | second


def _operation(node: graph.Node | None) -> str:
    """`NativeBatchNormBackward0` becomes `native_batch_norm`."""
    if node is None:
        return ""
    name = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return name
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name).lower()
