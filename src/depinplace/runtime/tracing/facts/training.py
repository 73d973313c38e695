"""Facts about a training loop, for the faults where a parameter is updated before a backward that needs it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from depinplace.runtime.autograd import events, graph
from depinplace.runtime.autograd.tensors import is_tensor, tensors_in
from depinplace.runtime.tracing.facts import names
from depinplace_codemods.facts.training import CarriedTensor

Ids = frozenset[int]
_MOST_PARTS = 4


@dataclass(frozen=True)
class _Group:
    """An expression that yields parameters."""

    items: str  # as it would stand between square brackets
    whole: str  # as a list of its own
    ids: Ids
    is_optimizer: bool = False


@dataclass(frozen=True)
class Snapshot:
    """The tensors with a graph that the user's frames could name when an update began."""

    boundary: int  # graph nodes with a lower sequence number are older than the update
    frames: tuple[dict[str, tuple[str, Ids]], ...]  # name -> form, sequence numbers
    functions: tuple[Any, ...]


def _graphed(frame: FrameType) -> Iterator[tuple[str, Any, list[graph.Node]]]:
    for name, value in names.visible(frame, 3):
        try:
            nodes = graph.root_nodes(tensors_in(value))
        except RuntimeError:  # a restricted view whose base was written has no grad_fn to show
            continue
        if nodes:
            yield name, value, nodes


def _numbers(nodes: Sequence[graph.Node]) -> Ids:
    return frozenset(map(graph.sequence_number, nodes))


def _form(value: Any) -> str:
    return next((kind.__name__ for kind in (tuple, list, dict) if isinstance(value, kind)), "tensor")


def take_snapshot(frames: Sequence[FrameType]) -> Snapshot:
    tables = ({name: (_form(value), _numbers(nodes)) for name, value, nodes in _graphed(f)} for f in frames)
    return Snapshot(graph.next_sequence_number(), tuple(tables), tuple(f.f_code for f in frames))


def carriers(
    snapshot: Snapshot, roots: list[graph.Node], frames: Sequence[FrameType]
) -> dict[CarriedTensor, Ids]:
    """The names through which today's graph reaches the graph from before the update.

    Each comes with the parameters that no other way leads to.
    """

    def is_new(node: graph.Node) -> bool:
        return graph.is_leaf(node) or graph.sequence_number(node) >= snapshot.boundary

    near = graph.reachable(roots, descend=is_new)
    directly_trained = frozenset(map(id, graph.leaves(near)))
    crossings = {graph.sequence_number(node): node for node in near if not is_new(node)}
    bent = graph.reachable((node for node in near if is_new(node) and not _only_adds(node)), descend=is_new)
    terms = set(crossings.values()) - set(bent)
    today = {frame.f_code: {name: _numbers(nodes) for name, _, nodes in _graphed(frame)} for frame in frames}
    found = {}
    for depth, table in enumerate(snapshot.frames):
        for name, (form, numbers) in table.items():
            crossed = [crossings[number] for number in numbers & crossings.keys()]
            trained = [leaf for leaf in graph.leaves(graph.reachable(crossed)) if leaf.grad is not None]
            parameters = {id(leaf) for leaf in trained if isinstance(leaf, torch.nn.Parameter)}
            if crossed:
                rebound = today.get(snapshot.functions[depth], {}).get(name) != numbers
                is_term = bool(parameters) and terms.issuperset(crossed)
                carrier = CarriedTensor(depth, name, form, rebound, is_term, frozenset(table))
                found[carrier] = frozenset(parameters) - directly_trained
    return found


def _only_adds(node: graph.Node) -> bool:
    """Whether an operation is one of those that weigh and sum the terms of a loss."""
    name = node.name().partition("Backward")[0]
    scales = name in ("Mul", "Div") and len(graph.children(node)) == 1
    return scales or name in ("Add", "Sub", "Neg", "Sum", "Mean", "Stack", "Clone")


def _groups(frame: FrameType) -> Iterator[_Group]:
    for name, value in names.visible(frame, 2):
        if issubclass(type(value), torch.nn.Module):
            yield from _group(f"{name}.parameters()", list(value.parameters()), is_list=False)
        elif issubclass(type(value), Optimizer):
            listed = f'p for group in {name}.param_groups for p in group["params"]'
            parameters = events.parameters_of(value)
            condition = "" if all(p.requires_grad for p in parameters) else " if p.requires_grad"
            yield _Group(f"*[{listed}{condition}]", f"[{listed}{condition}]", _trainable(parameters), True)
        elif is_tensor(value):
            if value.is_leaf and value.requires_grad:
                yield _Group(name, f"[{name}]", frozenset([id(value)]))
        elif type(value) in (list, tuple) and value and all(is_tensor(p) and p.is_leaf for p in value):
            yield from _group(name, value, is_list=True)


def _owners(frame: FrameType) -> Iterator[tuple[str, Ids]]:
    for name, value in names.visible(frame, 2):
        if issubclass(type(value), torch.nn.Module) and name != "self":
            yield name.rpartition(".")[2], frozenset(map(id, value.parameters()))
        elif issubclass(type(value), Optimizer):
            yield name.rpartition(".")[2], frozenset(map(id, events.parameters_of(value)))


def _group(expression: str, parameters: Sequence[torch.Tensor], is_list: bool) -> Iterator[_Group]:
    if not (ids := _trainable(parameters)):
        return
    if all(parameter.requires_grad for parameter in parameters):
        yield _Group(f"*{expression}", expression if is_list else f"list({expression})", ids)
    else:  # `inputs=` raises on a frozen parameter
        listed = f"[p for p in {expression} if p.requires_grad]"
        yield _Group(f"*{listed}", listed, ids)


def _trainable(parameters: Sequence[torch.Tensor]) -> Ids:
    return frozenset(id(parameter) for parameter in parameters if parameter.requires_grad)


class BackwardNames:
    """What the frames of a faulty backward could name. Whom it was for shows only at the next step."""

    def __init__(self, roots: list[graph.Node], frames: Sequence[FrameType]) -> None:
        nodes = graph.reachable(roots)
        self._leaves = graph.leaves(nodes)  # kept, so that their ids stay theirs
        self._groups = list(_groups(frames[0])) if frames else []
        self._owners = [pair for frame in frames for pair in _owners(frame)]
        in_graph = set(nodes) - set(roots)
        self._tensors = [
            {
                name: graph.leaf_ids(made_by)
                for name, value, made_by in _graphed(frame)
                if is_tensor(value) and made_by[0] in in_graph
            }
            for frame in frames
        ]

    def wanted(self, stepped_next: Ids, overwritten: set[int]) -> Ids:
        """The parameters that the backward is for. With no optimizer: those of the untouched networks."""
        if stepped_next:
            return stepped_next
        reached = frozenset(map(id, self._leaves))
        untouched = [
            group.ids for group in self._groups if group.ids & reached and not group.ids & overwritten
        ]
        touched = [group.ids for group in self._groups if group.ids & overwritten]
        smallest = [ids for ids in touched if not any(other < ids for other in touched)]
        return frozenset().union(*untouched).difference(*smallest)

    def expressions(self, wanted: Ids) -> tuple[str, ...]:
        """Ways to list exactly these parameters, plainest first."""
        exact = [group for group in self._groups if group.ids == wanted]
        plain = sorted((g.whole for g in exact if not g.is_optimizer), key=lambda whole: "(" in whole)
        parts: list[_Group] = []
        taken: set[int] = set()
        for group in sorted(self._groups, key=lambda group: -len(group.ids)):
            if group.ids < wanted and not group.is_optimizer and not group.ids & taken:
                parts.append(group)
                taken |= group.ids
        if 0 < len(parts) <= _MOST_PARTS and taken == wanted:
            plain.append(f"[{', '.join(part.items for part in parts)}]")
        return (*plain, *(group.whole for group in exact if group.is_optimizer))

    def owners(self, overwritten: set[int]) -> frozenset[str]:
        return frozenset(name for name, ids in self._owners if ids & overwritten)

    def foreign(self, wanted: Ids, overwritten: set[int]) -> tuple[frozenset[str], ...]:
        return tuple(
            frozenset(name for name, ids in tensors.items() if ids & overwritten and not ids & wanted)
            for tensors in self._tensors
        )
