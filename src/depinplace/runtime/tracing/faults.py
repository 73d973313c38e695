"""Turns the tracer's hits into faults, one for each pair of a write and a saved tensor."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from depinplace.runtime.autograd import events
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.python.sites import CallPath, error_is_expected
from depinplace.runtime.tracing import silent_error
from depinplace.runtime.tracing.facts.updates import Sequel, Spoiled, Updates
from depinplace.runtime.tracing.saved import Writer, describe
from depinplace.runtime.tracing.tracer import Hit, Tracer
from depinplace_codemods.facts.faults import Backward, Fault, Frame, Kind

_OPTIMISED_SCRIPT = "differentiable_graph"


@dataclass(eq=False)
class _Running:
    """A backward pass in progress."""

    this: Pass
    path: CallPath
    hits: list[Hit] = field(default_factory=list)
    expects_error: bool | None = None


@dataclass(eq=False)
class _Record:
    writer: Writer | None
    saved: CallPath
    backward: CallPath | None
    fault: Fault
    raises: bool = False
    holders: tuple[frozenset[str] | None, ...] | None = None
    count: int = 0
    spoiled: Spoiled | None = None


class Faults:
    def __init__(self, tracer: Tracer, on_new: Callable[[], None]) -> None:
        self._tracer, self._on_new = tracer, on_new
        self._records: dict[tuple[Writer | None, CallPath, CallPath | None], _Record] = {}
        self._refused: dict[Any, Fault] = {}
        self._running: dict[int, _Running] = {}
        self._updates, self._damage = Updates(tracer, on_new), silent_error.Damage()
        self.on_unknown_write: Callable[[CallPath], None] = lambda path: None
        tracer.on_hit = self._hit

    def collecting(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(events.on_backward(self._backward))
        stack.enter_context(self._updates.watching())
        stack.enter_context(self._damage.watching())
        return stack

    def report_refused(self, fault: Fault) -> None:
        key = fault.kind, tuple(frame.site for frame in fault.written), fault.write and fault.write.layer
        known = self._refused.get(key)
        self._refused[key] = replace(known, count=known.count + 1) if known else fault
        if not known:
            self._on_new()

    def found(self) -> list[Fault]:
        records = [
            r for r in list(self._records.values()) if r.raises or not self._damage.is_harmless(r.writer)
        ]
        # A gradient that only looks shared is common. Alone, a plain run can tell; beside other faults, nothing can.
        sure = [r for r in records if not r.fault.is_gradient or self._damage.largest(r.writer)]
        records = sure if sure or self._refused else records
        explained = {record.saved for record in records if record.writer}
        records = [
            record for record in records if record.writer or record.raises or record.saved not in explained
        ]
        # TorchScript's optimised graph saves again, with no line, what its first calls saved with one.
        placed = {record.writer for record in records if record.fault.saver != _OPTIMISED_SCRIPT}
        records = [r for r in records if r.fault.saver != _OPTIMISED_SCRIPT or r.writer not in placed]
        return [*self._refused.values(), *map(self._fault, records)]

    def _hit(self, hit: Hit) -> bool:
        if self._damage.exposed is not None:
            return not hit.raises and not self._damage.exposed.isdisjoint(hit.culprits)
        # A GPU runs backward on a thread of its own.
        running = self._running.get(threading.get_ident()) or next(iter(self._running.values()), None)
        if running is None:
            self._record(hit, None)
            return False
        if running.expects_error is None:
            running.expects_error = error_is_expected(running.this.frame)
        if not running.expects_error:
            running.hits.append(hit)
        elif hit.raises:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: [{hit.saved.tensor.type()} {list(hit.saved.tensor.shape)}] is at version "
                f"{hit.saved.tensor._version}; expected version {hit.saved.version} instead."
            )
        return running.expects_error

    @contextmanager
    def _backward(self, this: Pass) -> Iterator[None]:
        tracer, known = self._tracer, len(self._records)
        running = self._running[threading.get_ident()] = _Running(this, tracer.current_path())
        tracer.writers.backward_path = running.path
        self._updates.backward_started()
        if tracer.gradients_were_written or any(map(silent_error.is_changed_silently, list(tracer.copied))):
            this.keep_graph = True  # to measure the damage afterwards
        try:
            yield
            if this.keep_graph:
                silent = {
                    writer
                    for hit in running.hits
                    if hit.bridged and not hit.raises
                    for writer in hit.culprits
                }
                self._damage.measure(this, silent)
        finally:
            del self._running[threading.get_ident()]
            tracer.writers.backward_path = None
            tracer.backward_finished()
            sequel = self._sequel(running)
            for hit in running.hits:
                self._record(hit, running, sequel)
            self._updates.backward_finished(running.path)
            if len(self._records) > known:
                self._on_new()

    def _sequel(self, running: _Running) -> Sequel | None:
        """Only for a pass that met an update for the first time, as it walks the graph."""
        keys = ((writer, hit.saved.path, running.path) for hit in running.hits for writer in hit.writers)
        new = {key[0] for key in keys if key[0].facts.is_update and key not in self._records}
        return self._updates.sequel_of(running.this, new) if new else None

    def _record(self, hit: Hit, running: _Running | None, sequel: Sequel | None = None) -> None:
        saved = hit.saved
        for writer in hit.culprits:
            key = writer, saved.path, running.path if running else None
            record = self._records.get(key)
            if record is None:
                fault = Fault(
                    Kind.OVERWRITTEN,
                    None,
                    saver=_operation(hit.node),
                    tensor=describe(saved.tensor),
                    is_gradient=saved.is_gradient,
                )
                record = self._records[key] = _Record(*key, fault)
                if writer is None and saved.watch.shared:
                    self.on_unknown_write(saved.path)
            if running and sequel and writer and writer.facts.is_update:
                record.spoiled = record.spoiled or Spoiled(sequel)
                if record.spoiled.sequel is sequel:
                    self._updates.note(record.spoiled, hit, running.path)
            record.count += 1
            record.raises |= hit.raises
            if not hit.bridged:
                record.fault = replace(record.fault, bridged=False)
            if (seen := saved.inspection) is not None:
                record.holders = tuple(map(_union, record.holders or seen.holders, seen.holders))
                record.fault = replace(
                    record.fault, saved_result=seen.is_result, saved_in_library=seen.in_library
                )

    def _fault(self, record: _Record) -> Fault:
        writer = record.writer
        fault = replace(
            record.fault,
            kind=Kind.OVERWRITTEN if record.raises else Kind.SILENT,
            write=writer.facts if writer else None,
            saved=tuple(map(Frame, record.saved.sites, record.holders or [None] * len(record.saved.sites))),
            backward=Backward(tuple(map(Frame, record.backward.sites))) if record.backward else None,
            count=record.count,
            gradient_error=None if record.raises else self._damage.largest(writer),
        )
        return self._updates.refined(fault, writer, record.spoiled) if writer and record.spoiled else fault


def _union(first: frozenset[str] | None, second: frozenset[str] | None) -> frozenset[str] | None:
    return first if second is None else second | (first or second)


def _operation(node: Any) -> str:
    """`NativeBatchNormBackward0` becomes `native_batch_norm`."""
    if node is None:
        return ""
    name = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    return name if isinstance(node, torch.autograd.function.BackwardCFunction) else _snake_case(name)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name).lower()
