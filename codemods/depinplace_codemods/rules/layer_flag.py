"""`nn.ReLU(inplace=True)` is built with `inplace=False`, at the call that builds only the harmful layer."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.sharing import Sharing, argument_is_seen, sharing
from depinplace_codemods.edits import Change, Edit
from depinplace_codemods.facts.faults import Fault, Layer
from depinplace_codemods.facts.places import Site
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source

_AFFECTS_OTHERS = 2.95  # it also changes layers or calls that do no harm


def layer_flag(fault: Fault, project: Project) -> Iterator[Edit]:
    layer = fault.write.layer if fault.write else None
    if layer is None or not layer.built:
        return
    shared = _sharing_at_call(fault, project)
    other_calls = list(_other_calls(fault, project))
    if shared is Sharing.SHARED or any(
        argument_is_seen(s, call, call.args[0].value) for s, call in other_calls
    ):
        return
    guilty = {other.write.layer.built for other in project.faults if other.write and other.write.layer}
    faulty_lines = {frame.site.end_line for other in project.faults for frame in other.written[:2]}
    called_harmlessly = any(source.end(call)[0] not in faulty_lines for source, call in other_calls)
    for depth, change in _switches(layer, project):
        bystanders = [built for built in layer.others if built[: depth + 1] == layer.built[: depth + 1]]
        rank = _AFFECTS_OTHERS if called_harmlessly or set(bystanders) - guilty else shared.rank(1.1)
        yield Edit((change,), f"build the `{layer.name}` with `inplace=False`", rank + depth / 1000)


def _switches(layer: Layer, project: Project) -> Iterator[tuple[int, Change]]:
    """Follows the flag outward through the factories that pass it on."""
    name: str | None = "inplace"
    position = layer.flag_position
    for depth, site in enumerate(layer.built):
        source = project[site.unit]
        call = source.node_at(site, cst.Call)
        if call is None or name is None:
            yield from _assignments(source, site, depth)
            return
        flag = syntax.argument(call, name, position)
        if flag is None:  # a default of the factory or of the class
            yield depth, source.add_argument(call, f"{name}=False")
            return
        if source.is_one_line(flag.value):
            yield depth, source.replace(flag.value, "False")
        factory, name = source.scope(call), syntax.dotted(flag.value)
        if not isinstance(factory, cst.FunctionDef) or name not in (names := syntax.parameters(factory)):
            return
        position = names.index(name) - (names[0] in ("self", "cls"))


def _assignments(source: Source, site: Site, depth: int) -> Iterator[tuple[int, Change]]:
    """`layer.inplace = True`."""
    for node in source.nodes_at(site)[:1]:
        statement = source.enclosing(node, cst.Assign)
        if statement is not None and syntax.dotted(statement.value) == "True":
            yield depth, source.replace(statement.value, "False")


def _call_depth(fault: Fault, project: Project) -> int:
    """A layer of the user's own writes in its `forward`, one frame inside its call."""
    layer = fault.write.layer if fault.write else None
    for frame in fault.written[:1]:
        source = project[frame.site.unit]
        for node in source.nodes_at(frame.site)[:1]:
            owner = source.enclosing(node, cst.ClassDef)
            return int(layer is not None and owner is not None and owner.name.value == layer.name)
    return 0


def _sharing_at_call(fault: Fault, project: Project) -> Sharing:
    depth = _call_depth(fault, project)
    for frame in fault.written[depth : depth + 1]:
        source = project[frame.site.unit]
        call = source.node_at(frame.site, cst.Call)
        if call is None or not call.args or isinstance(source.parent(call), cst.Expr):
            return Sharing.SHARED
        argument = call.args[0].value
        name = syntax.dotted(syntax.base(argument))
        if frame.holders is None or name is None or {name, f"{name}[]"} & frame.holders:
            rebinds = flow.binds(source.parent(call) or call, name or "")
            return sharing(fault, project, call, argument, rebinds, depth)
    # The layer sits inside a container, and writes what the layer before it made.
    return Sharing.SHARED if fault.write and fault.write.on_entry_input else Sharing.PRIVATE


def _other_calls(fault: Fault, project: Project) -> Iterator[tuple[Source, cst.Call]]:
    """The other places, reached or not, where the class calls this very layer."""
    layer = fault.write.layer if fault.write else None
    depth = _call_depth(fault, project)
    for frame, site in zip(fault.written[depth : depth + 1], layer.built if layer else (), strict=False):
        source, builder = project[frame.site.unit], project[site.unit]
        ran, built = source.node_at(frame.site, cst.Call), builder.node_at(site, cst.Call)
        if ran is None or built is None or not (spelling := syntax.dotted(ran.func)):
            continue
        if not isinstance(builder.parent(built), cst.Assign | cst.AnnAssign | cst.Return | cst.IfExp):
            continue
        owner = source.enclosing(ran, cst.ClassDef)
        for call in source.calls:
            same = call is not ran and syntax.dotted(call.func) == spelling and call.args
            if same and source.enclosing(call, cst.ClassDef) is owner:
                yield source, call
