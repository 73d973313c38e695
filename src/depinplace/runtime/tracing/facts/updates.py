"""Follows a training loop around a write that spoils a backward pass, to tell which fault it is.

Whom a backward pass was for shows only at the next step, so each faulty pass stays open until then.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import FrameType

import torch
from torch.optim import Optimizer

from depinplace.protocol.tracing import MOST_SNAPSHOTS
from depinplace.runtime.autograd import events, graph
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.autograd.tensors import is_tensor
from depinplace.runtime.python.sites import CallPath
from depinplace.runtime.tracing.facts import carriers
from depinplace.runtime.tracing.facts.roles import Roles
from depinplace.runtime.tracing.saved import Writer
from depinplace.runtime.tracing.tracer import Hit, Tracer
from depinplace_codemods.facts.faults import Fault, Kind
from depinplace_codemods.facts.places import Line, Site
from depinplace_codemods.facts.training import CarriedTensor, Names, Parameters, Role, Training


class FaultyPass:
    """What the frames of a faulty backward pass could name, and the optimizers that step next."""

    def __init__(self, roots: list[graph.Node], frames: Sequence[FrameType], roles: Roles) -> None:
        nodes = graph.reachable(roots)
        self._leaves = graph.leaves(nodes)  # kept, so that their ids stay theirs
        self._checksums = self._current_checksums()
        self.names = tuple(map(roles.in_frame, frames))
        self.frozen = roles.frozen
        self._tensors = [_leaves_by_name(frame, set(nodes) - set(roots)) for frame in frames]
        self.carried: dict[Writer, list[carriers.Carried]] = {}
        self.precedes_step = False
        self.optimizers: set[int] = set()
        self.stepped: set[int] = set()

    def note_step(self, optimizer: Optimizer) -> None:
        """An optimizer that holds none of the pass's leaves, as MAML's outer one, says nothing about it."""
        self.precedes_step = True
        stepped = {id(parameter) for parameter in events.parameters_of(optimizer) if parameter.requires_grad}
        if not stepped.isdisjoint(map(id, self._leaves)):
            self.optimizers.add(events.identity_of(optimizer))
            self.stepped |= stepped

    def _current_checksums(self) -> list[torch.Tensor]:
        return [leaf.detach().sum() for leaf in self._leaves]

    def leaves_have_changed(self) -> bool:
        """Since the pass. An update through `.data` moves no version counter."""
        return not all(map(torch.equal, self._checksums, self._current_checksums()))

    def wanted(self, updated: Parameters) -> Parameters:
        """The parameters that the pass is for. With no optimizer: those of the untouched networks."""
        if self.optimizers or not self.names:
            return frozenset(self.stepped)
        reached = frozenset(map(id, self._leaves))
        named = self.names[0].values()
        groups = [each.parameters for each in named if each.role in (Role.NETWORK, Role.PARAMETER_LIST)]
        # Only the writes to saved tensors are seen, so a bias looks untouched. It goes with its layer.
        grouped: Parameters = frozenset().union(*groups)
        groups += [each.parameters - grouped for each in named if each.role is Role.PARAMETER]
        untouched = [group for group in groups if group & reached and not group & updated]
        return frozenset().union(*untouched) - self.frozen

    def foreign(self, wanted: Parameters, at_fault: Parameters) -> tuple[frozenset[str], ...]:
        found = []
        for tensors in self._tensors:
            leading_there = {name for name, leaves in tensors.items() if leaves & at_fault}
            found.append(frozenset(name for name in leading_there if not tensors[name] & wanted))
        return tuple(found)

    def carriers_of(self, writer: Writer) -> tuple[CarriedTensor, ...]:
        found = []
        for tensor, trains, trains_alone in self.carried.get(writer, ()):
            # With no optimizer, any of them may be stepped by hand.
            would_freeze = bool(trains_alone & self.stepped if self.optimizers else trains_alone)
            sole_path = tensor.sole_path or would_freeze
            networks = _networks(self.names, trains)
            found.append(
                replace(tensor, sole_path=sole_path, feeds_others=bool(trains_alone), networks=networks)
            )
        return tuple(found)


def _leaves_by_name(frame: FrameType, nodes: set[graph.Node]) -> dict[str, Parameters]:
    """For each named tensor that one of the nodes has made, the leaves behind it."""
    found = {}
    for name, value, made_by in carriers.with_graph(frame):
        if is_tensor(value) and made_by[0] in nodes:
            found[name] = graph.leaf_ids(made_by)
    return found


def _networks(frames: Sequence[Names], parameters: Parameters) -> tuple[str, ...]:
    """The names of the networks that hold these parameters, and as little else as possible."""
    chosen: list[str] = []
    for names in frames:
        networks = {path: named.parameters for path, named in names.items() if named.role is Role.NETWORK}
        whole = [path for path, own in networks.items() if own and own <= parameters]
        for path in [*whole, *networks]:
            if networks[path] & parameters:
                chosen.append(path)
                parameters -= networks[path]
    return tuple(chosen)


@dataclass(eq=False)
class Overwrite:
    """What one update did to one saved tensor, in the first pass that met it."""

    faulty_pass: FaultyPass
    repeats_backward: bool = False  # the same backward line has run since the save
    behind: Parameters = frozenset()  # the leaves that the overwritten tensor helps to train


class Updates:
    def __init__(self, tracer: Tracer, on_new: Callable[[], None]) -> None:
        self._tracer, self._on_new = tracer, on_new
        self.limits_snapshots = True  # each walks through the user's variables
        self._awaiting_step: list[FaultyPass] = []
        self._passes = 0
        self._last_pass: dict[CallPath, int] = {}
        self._step_paths: set[CallPath] = set()
        self._build_paths: set[CallPath] = set()
        self._built_at: dict[Parameters, Site] = {}
        self._snapshot_at: dict[Writer, int] = {}
        tracer.writers.on_update = self._update

    def watching(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(events.on_step(self._before_step, self._after_step))
        stack.enter_context(events.on_new_parameters(self._built))
        return stack

    def backward_started(self) -> None:
        self._awaiting_step = [waiting for waiting in self._awaiting_step if not waiting.precedes_step]

    def backward_finished(self, path: CallPath) -> None:
        self._passes += 1
        self._tracer.tick += 1
        self._last_pass[path] = self._tracer.tick

    def faulty_pass(self, this: Pass, writers: set[Writer]) -> FaultyPass:
        roots = graph.root_nodes(this.roots)
        frames = self._tracer.sites.frames(this.frame)
        faulty_pass = FaultyPass(roots, frames, Roles(self._built_at))
        for writer in writers:
            if writer.snapshot:
                faulty_pass.carried[writer] = list(carriers.carried(writer.snapshot, roots, frames))
        self._awaiting_step.append(faulty_pass)
        return faulty_pass

    def note(self, overwrite: Overwrite, hit: Hit, backward: CallPath) -> None:
        overwrite.repeats_backward |= self._last_pass.get(backward, -1) > hit.saved.tick
        overwrite.behind |= graph.leaf_ids([hit.node] if hit.node else [])

    def refined(self, fault: Fault, writer: Writer, overwrite: Overwrite, follows_step: bool) -> Fault:
        """The fault with its true kind, and with the facts that the rules for training loops need."""
        faulty_pass = overwrite.faulty_pass
        assert fault.backward is not None
        if not writer.facts.is_update and not writer.frees:
            training = Training(names=faulty_pass.names, frozen=faulty_pass.frozen)
            return replace(fault, backward=replace(fault.backward, training=training))
        updated = frozenset() if writer.frees else frozenset(writer.leaves)
        wanted = faulty_pass.wanted(updated)
        in_one_iteration = writer.frees and not follows_step and _precedes_any_update(faulty_pass, writer)
        training = Training(
            names=faulty_pass.names,
            wanted=wanted,
            updated=updated,
            frozen=faulty_pass.frozen,
            foreign=faulty_pass.foreign(wanted, updated or overwrite.behind),
            behind_saved=overwrite.behind,
            spans_iterations=overwrite.repeats_backward and not in_one_iteration,
            lines_stepped=_lines(self._step_paths),
            lines_built=_lines(self._build_paths),
        )
        fault = replace(fault, carriers=faulty_pass.carriers_of(writer))
        kind = _kind(fault, writer, faulty_pass, training)
        assert fault.backward is not None
        return replace(fault, kind=kind, backward=replace(fault.backward, training=training))

    def _update(self, writer: Writer, leaf: torch.Tensor) -> None:
        writer.leaves.add(id(leaf))
        has_had_enough = self.limits_snapshots and writer.snapshots >= MOST_SNAPSHOTS
        if self._snapshot_at.get(writer) != self._passes and not has_had_enough:
            self._snapshot_at[writer] = self._passes
            writer.snapshots += 1
            writer.snapshot = carriers.take_snapshot(self._tracer.sites.frames())

    def _built(self, parameters: list[torch.Tensor]) -> None:
        path = self._tracer.current_path()
        self._build_paths.add(path)
        if path.sites:
            self._built_at[frozenset(map(id, parameters))] = path.sites[0]

    def _before_step(self, optimizer: Optimizer) -> None:
        for faulty_pass in self._awaiting_step:
            faulty_pass.note_step(optimizer)
        self._tracer.writers.optimizer = events.identity_of(optimizer)
        self._step_paths.add(self._tracer.current_path())

    def _after_step(self, optimizer: Optimizer) -> None:
        self._tracer.writers.optimizer = None
        if self._awaiting_step:
            self._on_new()


def _precedes_any_update(faulty_pass: FaultyPass, writer: Writer) -> bool:
    """Several passes may share one backward line: the losses of one step, or the rows of a Jacobian."""
    if faulty_pass.optimizers:
        return True
    grows = any(carried.tensor.rebound for carried in faulty_pass.carried.get(writer, ()))
    return not grows and not faulty_pass.leaves_have_changed()


def _lines(paths: set[CallPath]) -> frozenset[Line]:
    return frozenset((site.unit, site.end_line) for path in paths for site in path.sites)


def _kind(fault: Fault, writer: Writer, faulty_pass: FaultyPass, training: Training) -> Kind:
    if writer.optimizer:
        is_stale = writer.optimizer in faulty_pass.optimizers
    else:
        # A target network that is blended by hand is stale only to a pass that trains it.
        trains_it = training.needs_saved or not faulty_pass.optimizers
        is_stale = training.spans_iterations and bool(fault.carriers) and trains_it
    if is_stale:
        return Kind.STALE
    in_forward = any(site.function.startswith("forward:") for site in writer.path.sites)
    return Kind.ORDER if fault.kind is Kind.OVERWRITTEN and not in_forward else fault.kind
