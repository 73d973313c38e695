"""Follows a training loop around a parameter update that spoils a backward pass, to tell which fault it is."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import torch
from torch.optim import Optimizer

from depinplace.runtime.autograd import events, graph
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.python.sites import CallPath
from depinplace.runtime.tracing.facts import training
from depinplace.runtime.tracing.saved import Writer
from depinplace.runtime.tracing.tracer import Hit, Tracer
from depinplace_codemods.facts.faults import Fault, Kind
from depinplace_codemods.facts.training import CarriedTensor, Training

_MOST_SNAPSHOTS = 64


@dataclass(eq=False)
class FaultyPass:
    """The optimizers that step next after a faulty backward."""

    names: training.BackwardNames
    carriers: dict[Writer, dict[CarriedTensor, training.Ids]] = field(default_factory=dict)
    optimizers: set[int] = field(default_factory=set)
    parameters: set[int] = field(default_factory=set)

    def steps_any(self, parameters: training.Ids) -> bool:
        """With no optimizer, any of them may be stepped by hand."""
        return bool(parameters & self.parameters if self.optimizers else parameters)


@dataclass(eq=False)
class Overwrite:
    """What one update did to one saved tensor, in the first pass that met it."""

    faulty_pass: FaultyPass
    repeats_backward: bool = False  # the same backward line ran between the save and the write
    behind: frozenset[int] = frozenset()  # the leaves that the overwritten tensor helps to train

    @property
    def sequel(self) -> FaultyPass:
        return self.faulty_pass


Sequel, Spoiled = FaultyPass, Overwrite


class Updates:
    def __init__(self, tracer: Tracer, on_new: Callable[[], None]) -> None:
        self._tracer, self._on_new = tracer, on_new
        self._faulty_passs: list[FaultyPass] = []
        self._passes = 0
        self._last_pass: dict[CallPath, int] = {}
        self._step_paths: set[CallPath] = set()
        self._snapshot_at: dict[Writer, int] = {}
        tracer.writers.on_update = self._update

    def watching(self) -> AbstractContextManager[None]:
        return events.on_step(self._before_step, self._after_step)

    def backward_started(self) -> None:
        self._faulty_passs = [faulty_pass for faulty_pass in self._faulty_passs if not faulty_pass.optimizers]

    def backward_finished(self, path: CallPath) -> None:
        self._passes += 1
        self._tracer.tick += 1
        self._last_pass[path] = self._tracer.tick

    def faulty_pass(self, this: Pass, writers: set[Writer]) -> FaultyPass:
        roots, frames = graph.root_nodes(this.roots), self._tracer.sites.frames(this.frame)
        carriers = {w: training.carriers(w.snapshot, roots, frames) for w in writers if w.snapshot}
        self._faulty_passs.append(FaultyPass(training.BackwardNames(roots, frames), carriers))
        return self._faulty_passs[-1]

    sequel_of = faulty_pass

    def note(self, overwrite: Overwrite, hit: Hit, backward: CallPath) -> None:
        overwrite.repeats_backward |= self._last_pass.get(backward, -1) > hit.saved.tick
        overwrite.behind |= graph.leaf_ids([hit.node] if hit.node else [])

    def refined(self, fault: Fault, writer: Writer, overwrite: Overwrite) -> Fault:
        """The fault with its true kind, and with the facts that reordering needs."""
        backward, faulty_pass = fault.backward, overwrite.faulty_pass
        assert backward is not None
        carriers = tuple(
            replace(
                carrier,
                sole_path=carrier.sole_path or faulty_pass.steps_any(behind),
                feeds_others=bool(behind),
            )
            for carrier, behind in faulty_pass.carriers.get(writer, {}).items()
        )
        is_carried = overwrite.repeats_backward and bool(carriers)
        if writer.optimizer in faulty_pass.optimizers if writer.optimizer else is_carried:
            fault = replace(fault, kind=Kind.STALE, carriers=carriers)
        elif fault.kind is Kind.OVERWRITTEN and _is_between(writer):
            fault = replace(fault, kind=Kind.ORDER)
        wanted = faulty_pass.names.wanted(frozenset(faulty_pass.parameters), writer.leaves)
        loop = Training(
            inputs=faulty_pass.names.expressions(wanted),
            foreign=faulty_pass.names.foreign(wanted, writer.leaves),
            steps_run=frozenset((s.unit, s.line) for path in self._step_paths for s in path.sites),
            updated=faulty_pass.names.owners(writer.leaves),
            needs_saved=bool(wanted & overwrite.behind),
        )
        return replace(fault, backward=replace(backward, training=loop))

    def _update(self, writer: Writer, leaf: torch.Tensor) -> None:
        writer.leaves.add(id(leaf))
        if self._snapshot_at.get(writer) != self._passes and writer.snapshots < _MOST_SNAPSHOTS:
            self._snapshot_at[writer] = self._passes
            writer.snapshots += 1
            writer.snapshot = training.take_snapshot(self._tracer.sites.frames())

    def _before_step(self, optimizer: Optimizer) -> None:
        for faulty_pass in self._faulty_passs:
            faulty_pass.optimizers.add(id(optimizer))
            faulty_pass.parameters.update(id(p) for p in events.parameters_of(optimizer) if p.requires_grad)
        self._tracer.writers.optimizer = id(optimizer)
        self._step_paths.add(self._tracer.current_path())

    def _after_step(self, optimizer: Optimizer) -> None:
        self._tracer.writers.optimizer = None
        if self._faulty_passs:
            self._on_new()


def _is_between(writer: Writer) -> bool:
    """Whether the update is part of the training loop, and not of a forward pass."""
    return not any(site.function.startswith("forward:") for site in writer.path.sites)
