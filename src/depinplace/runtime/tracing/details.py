"""Looks up what the explanation of a fault needs and the rules do not, while its backward pass still stands."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import torch

from depinplace.runtime.autograd import graph, modes
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.autograd.tensors import is_tensor, items_in, tensors_in
from depinplace.runtime.python.sites import CallPath, Sites
from depinplace.runtime.python.syntax import syntax_of
from depinplace.runtime.tracing import names
from depinplace.runtime.tracing.naming import Naming
from depinplace.runtime.tracing.saved import Inspection, Saved, Writer
from depinplace.runtime.tracing.writers import is_trained
from depinplace_codemods.facts.faults import Details, Fault
from depinplace_codemods.facts.places import Site

_ADDING = {"append", "appendleft", "extend", "insert", "setdefault", "update"}


class Describer:
    """Describes the hits of one backward pass. `this` is None for a tensor that was unpacked outside any pass."""

    def __init__(
        self,
        sites: Sites,
        this: Pass | None = None,
        path: CallPath | None = None,
        stepped: Mapping[int, frozenset[int]] | None = None,
        first_new_node: int = 0,
    ) -> None:
        self.this = this
        self.path = path
        self._sites = sites
        self._stepped = stepped or {}
        self._first_new_node = first_new_node
        self._naming = Naming(sites.frames(this.frame if this else None))

    def details(self, saved: Saved, writer: Writer | None) -> Details:
        naming = self._naming
        saving_layer = saved.inspection.layer if saved.inspection else None
        details = Details(
            writing_layer=naming.layer(writer.layer if writer else None),
            loss=self._loss,
            is_disjoint=only_its_version_moved(saved),
        )
        base = saved.base()
        if base is not None and base.is_leaf:
            details = replace(details, tensor=naming.name_of(base, saving_layer))
        if writer is None or not (writer.facts.is_update or writer.frees):
            return details
        if base is not None and is_trained(base):
            stepped = self._stepped.get(writer.optimizer or 0, frozenset())
            network = naming.network_of(base, stepped)
            details = replace(details, network=network, saving_layer=naming.owner_of(base))
        container, filled_at = self._container
        return replace(details, container=container, filled_at=filled_at)

    def with_saving_layer(self, fault: Fault, inspection: Inspection) -> Fault:
        """Apart from the other details, as the first hit may be on a tensor that was not inspected."""
        layer = fault.details.saving_layer or self._naming.layer(inspection.layer)
        return replace(fault, details=replace(fault.details, saving_layer=layer))

    @cached_property
    def _loss(self) -> str:
        roots = self.this.roots if self.this else []
        if len(roots) != 1:
            return ""
        return self._naming.outermost_variable(roots[0]) or self._naming.name_of(roots[0])

    @cached_property
    def _container(self) -> tuple[str, Site | None]:
        """A container through which this pass reaches a graph from before the last one, and its `append`."""
        if self.this is None:
            return "", None
        nodes = graph.reachable(graph.root_nodes(self.this.roots))
        old = {node for node in nodes if graph.sequence_number(node) < self._first_new_node}
        for name, value in self._naming.visible:
            if is_tensor(value) or old.isdisjoint(_nodes_in(value)):
                continue
            additions = list(_additions_to(name.rpartition(".")[2], self._sites))
            if len(additions) == 1:
                return name, additions[0]
            if additions:  # the source does not tell which of them it was
                return name, None
        return "", None


def _nodes_in(container: object) -> list[graph.Node]:
    tensors = list(tensors_in(container))
    for record in items_in(container):  # such as a dataclass for each transition
        tensors += tensors_in(names.attributes(record))
    try:
        return graph.root_nodes(tensors)
    except RuntimeError:  # a restricted view whose base was written has no grad_fn to show
        return []


def _additions_to(name: str, sites: Sites) -> Iterator[Site]:
    """The likes of `anything.name.append(x)` and `name[i] = x` in the user's files that have run."""
    for filename, unit in list(sites.units.items()):
        if unit is None:
            continue
        for node in ast.walk(syntax_of(filename)):
            if isinstance(node, ast.Call | ast.Subscript | ast.AugAssign) and _filled_name(node) == name:
                end_line = node.end_lineno or node.lineno
                yield Site(unit, node.lineno, end_line, node.col_offset, node.end_col_offset)


def _filled_name(node: ast.AST) -> str:
    """The last part of the name of the container that a node adds to."""
    match node:
        case ast.Call(func=ast.Attribute(value=container, attr=verb)) if verb in _ADDING:
            return _last_name(container)
        case ast.Subscript(value=container, ctx=ast.Store()) | ast.AugAssign(target=container, op=ast.Add()):
            return _last_name(container)
    return ""


def _last_name(container: ast.expr) -> str:
    while isinstance(container, ast.Subscript):  # `memory["states"].append(x)`
        container = container.value
    return ast.unparse(container).rpartition(".")[2]


def only_its_version_moved(saved: Saved) -> bool:
    """Whether the tensor is a slice, and the writes to the rest of its storage have left its values alone."""
    tensor = saved.tensor
    if saved.copy is None or not saved.moved or type(tensor) is not torch.Tensor:
        return False
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    with modes.no_torch_function():
        is_slice = tensor.numel() * tensor.element_size() < tensor.untyped_storage().nbytes()
    return is_slice and not saved.differs()
