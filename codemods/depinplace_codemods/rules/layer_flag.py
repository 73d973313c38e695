"""`nn.ReLU(inplace=True)` is built with `inplace=False`, at the call that builds only the harmful layer."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis.memory import hooks
from depinplace_codemods.analysis.memory.behaviour import keeps_to_itself
from depinplace_codemods.analysis.memory.sharing import Sharing
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names import mentions, uses
from depinplace_codemods.analysis.names.values import values
from depinplace_codemods.edits import Change, Edit, Obstacle
from depinplace_codemods.facts.faults import Fault, Kind, Layer
from depinplace_codemods.facts.places import Site
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project

_HOLDS = "every call of this layer in the project takes its result, and nothing reads the input afterwards"


def layer_flag(fault: Fault, project: Project) -> Iterator[Edit]:
    layer = fault.write.layer if fault.write else None
    if layer is None or not layer.built:
        return
    guilty = {other.write.layer.built for other in project.faults if other.write and other.write.layer}
    for depth, change, constructions in _switches(layer, project):
        found = uses.calls_of(project, constructions, functools.partial(keeps_to_itself, project))
        bystanders = {built for built in layer.others if built[: depth + 1] == layer.built[: depth + 1]}
        affects_others = bool(bystanders - guilty) or (depth == 0 and _has_harmless_call(project, found))
        rank = Rank.SHARED_LAYER_FLAG if affects_others else Rank.LAYER_FLAG
        description = f"build the `{layer.name}` with `inplace=False`"
        yield Edit((change,), description, rank, _HOLDS, _obstacle(fault, project, found))


def _switches(layer: Layer, project: Project) -> Iterator[tuple[int, Change, list[cst.CSTNode]]]:
    """Follows the flag outward through the factories that pass it on, with the layers that it reaches."""
    name, position = "inplace", layer.flag_position
    reached: list[cst.CSTNode] = []
    for depth, site in enumerate(layer.built):
        source = project[site.unit]
        call = source.node_at(site, cst.Call)
        if call is None:
            yield from _assignment(project, site, depth)
            return
        reached = reached or [call]
        flag = syntax.argument(call, name, position)
        if flag is None:  # a default of the factory or of the class
            yield depth, source.add_argument(call, f"{name}=False"), reached
            return
        if source.is_one_line(flag.value):
            yield depth, source.replace(flag.value, "False"), reached
        factory = source.scope(call)
        name = syntax.dotted(flag.value) or ""
        if not isinstance(factory, cst.FunctionDef) or name not in syntax.parameters(factory):
            return
        index = syntax.parameters(factory).index(name)
        given_to = _flagged_layers(project, syntax.parameter_nodes(factory)[index], call)
        if given_to is None:
            return
        reached = [*reached, *given_to]
        position = index - defined.is_method(project, factory)


def _flagged_layers(project: Project, parameter: cst.Param, known: cst.Call) -> list[cst.Call] | None:
    """The other layers that a factory gives its flag to. None if it does anything else with it."""
    layers = []
    for access in mentions.accesses(project, parameter):
        call = project.parent(project.source_of(access).parents[access])
        if call is known:
            continue
        if not isinstance(call, cst.Call) or not defined.installed_name(project, call.func).startswith(
            "torch.nn."
        ):
            return None
        layers.append(call)
    return layers


def _assignment(project: Project, site: Site, depth: int) -> Iterator[tuple[int, Change, list[cst.CSTNode]]]:
    """`layer.inplace = True`."""
    source = project[site.unit]
    target = source.node_at(site, cst.Attribute)
    statement = source.enclosing(target, cst.Assign) if target else None
    if target is None or statement is None or syntax.dotted(statement.value) != "True":
        return
    layers = list(values(project, target.value))
    calls: list[cst.CSTNode] = [layer for layer in layers if isinstance(layer, cst.Call)]
    if len(calls) == len(layers):
        yield depth, source.replace(statement.value, "False"), calls


def _has_harmless_call(project: Project, found: uses.Uses) -> bool:
    faulty = {
        (frame.site.unit, frame.site.end_line) for fault in project.faults for frame in fault.written[:2]
    }
    for use in found.calls:
        source = project.source_of(use.call)
        if (source.unit, source.end(use.call)[0]) not in faulty:
            return True
    return False


def _obstacle(fault: Fault, project: Project, found: uses.Uses) -> Obstacle | None:
    for use in found.calls:
        if isinstance(project.parent(use.call), cst.Expr):
            return Obstacle(
                "this call drops the layer's result, and counts on the write", project.site_of(use.call)
            )
        if use.arguments and (
            obstacle := Sharing(fault, project).of_argument(use.call, use.arguments[0].value)
        ):
            return obstacle
    if found.lost_at:
        return Obstacle("the layer is handed to code that cannot be followed", project.site_of(found.lost_at))
    if fault.write and fault.write.on_entry_input:
        return Obstacle("the tensor is the model's input, which its caller holds")
    if fault.kind is not Kind.VIEW and not found.calls and hooks.any_keeps(project):
        return Obstacle("a forward hook may keep the layer's input")
    return None
