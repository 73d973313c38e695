"""Finds the names through which today's graph reaches a graph from before an update.

Autograd numbers its nodes in the order in which it makes them. A snapshot notes the next number when an
update begins, and the numbers behind each name. It holds no node, so it keeps no graph alive.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from depinplace.runtime.autograd import graph
from depinplace.runtime.autograd.tensors import tensors_in
from depinplace.runtime.tracing import names
from depinplace_codemods.facts.training import CarriedTensor, Form, Parameters


class _Held(NamedTuple):
    form: Form
    nodes: frozenset[int]  # by sequence number


@dataclass(frozen=True)
class Snapshot:
    """The tensors with a graph that the user's frames could name when an update began."""

    boundary: int  # graph nodes with a lower sequence number are older than the update
    frames: tuple[tuple[CodeType, dict[str, _Held]], ...]


class Carried(NamedTuple):
    tensor: CarriedTensor
    trains: Parameters
    trains_alone: Parameters  # no other way leads to these


def with_graph(frame: FrameType) -> Iterator[tuple[str, Any, list[graph.Node]]]:
    for name, value in names.visible(frame, 3):
        try:
            nodes = graph.root_nodes(tensors_in(value))
        except RuntimeError:  # a restricted view whose base was written has no grad_fn to show
            continue
        if nodes:
            yield name, value, nodes


def _form(value: Any) -> Form:
    if isinstance(value, torch.Tensor):
        return Form.TENSOR
    if type(value) in (tuple, list) and _are_tensors(value):
        return Form.TUPLE if isinstance(value, tuple) else Form.LIST
    if type(value) is list and all(type(item) is tuple and _are_tensors(item) for item in value):
        return Form.LIST_OF_TUPLES
    if type(value) is dict and _are_tensors(value.values()):
        return Form.DICT
    return Form.OTHER


def _are_tensors(items: Iterable[Any]) -> bool:
    return all(isinstance(item, torch.Tensor) for item in items)


def _held_in(frame: FrameType) -> dict[str, _Held]:
    held = {}
    for name, value, nodes in with_graph(frame):
        held[name] = _Held(_form(value), frozenset(map(graph.sequence_number, nodes)))
    return held


def take_snapshot(frames: Sequence[FrameType]) -> Snapshot:
    tables = tuple((frame.f_code, _held_in(frame)) for frame in frames)
    return Snapshot(graph.next_sequence_number(), tables)


def carried(snapshot: Snapshot, roots: list[graph.Node], frames: Sequence[FrameType]) -> Iterator[Carried]:
    def is_new(node: graph.Node) -> bool:
        return graph.is_leaf(node) or graph.sequence_number(node) >= snapshot.boundary

    near = graph.reachable(roots, descend=is_new)
    directly_trained = frozenset(map(id, graph.leaves(near)))
    crossings = {graph.sequence_number(node): node for node in near if not is_new(node)}
    in_old_terms = _in_old_terms(roots, near, is_new)
    today = {frame.f_code: _held_in(frame) for frame in frames}
    for depth, (code, table) in enumerate(snapshot.frames):
        for name, held in table.items():
            crossed = [crossings[number] for number in held.nodes & crossings.keys()]
            if not crossed:
                continue
            trains = _trained_through(crossed)
            rebound = today.get(code, {}).get(name) != held
            is_term = bool(trains) and not in_old_terms.isdisjoint(crossed)
            tensor = CarriedTensor(depth, name, held.form, rebound, is_term, frozenset(table))
            yield Carried(tensor, trains, trains - directly_trained)


def _in_old_terms(
    roots: list[graph.Node], near: list[graph.Node], is_new: Callable[[graph.Node], bool]
) -> set[graph.Node]:
    """The nodes below those terms of the loss that a detach would turn into constants."""
    top = graph.reachable(roots, descend=lambda node: is_new(node) and _only_adds(node))
    terms = [node for node in top if not is_new(node) or not _only_adds(node)]
    parents = defaultdict(list)
    for node in filter(is_new, near):
        for child in graph.children(node):
            parents[child].append(node)
    pending = [node for node in near if graph.is_leaf(node)]
    above_leaves = set(pending)
    while pending:
        for parent in parents[pending.pop()]:
            if parent not in above_leaves:
                above_leaves.add(parent)
                pending.append(parent)
    return set(graph.reachable([term for term in terms if term not in above_leaves], descend=is_new))


def _trained_through(nodes: list[graph.Node]) -> Parameters:
    leaves = graph.leaves(graph.reachable(nodes))
    return frozenset(
        id(leaf) for leaf in leaves if isinstance(leaf, torch.nn.Parameter) and leaf.grad is not None
    )


def _only_adds(node: graph.Node) -> bool:
    """Whether an operation is one of those that weigh and sum the terms of a loss."""
    name = node.name().partition("Backward")[0]
    scales = name in ("Mul", "Div") and len(graph.children(node)) == 1
    return scales or name in ("Add", "Sub", "Neg", "Sum", "Mean", "Stack", "Clone")
