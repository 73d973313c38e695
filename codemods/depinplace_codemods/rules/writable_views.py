"""`unbind`, `split` and `chunk` give way to views of the same elements that may be written."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.edits import Edit, Obstacle
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.facts.places import Site
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project

_HOLDS = "the new views show the same elements, so every write still reaches the base"


def writable_views(fault: Fault, project: Project) -> Iterator[Edit]:
    if not fault.saved:
        return
    site = fault.saved[0].site
    source = project[site.unit]
    call = source.node_at(site, cst.Call)
    if call is None or syntax.callee(call) not in operations.PIECES:
        yield from _iteration(project, site)
        return
    base = syntax.subject(call)
    if base is not None and source.is_one_line(call):
        description = f"take writable views instead of `{syntax.callee(call)}`"
        for code in _same_pieces(project, call, base):
            obstacle = _symbolic_tracing(project) if "range(" in code else None
            yield Edit((source.replace(call, code),), description, Rank.WRITABLE_VIEWS, _HOLDS, obstacle)


def _symbolic_tracing(project: Project) -> Obstacle | None:
    """Under `torch.fx` a size is a proxy, which `range` refuses."""
    for source in project.mentioning("fx"):
        for name in source.occurrences("fx"):
            return Obstacle("`torch.fx` cannot loop over a tensor's size", source.site_of(name))
    return None


def _unpacked_count(project: Project, call: cst.Call) -> int:
    """3 in `a, b, c = x.chunk(3)`, where any other number of pieces raises. 0 if the source does not tell."""
    statement = project.parent(call)
    target = statement.targets[0].target if isinstance(statement, cst.Assign) else None
    if not isinstance(target, cst.Tuple | cst.List):
        return 0
    is_open = any(isinstance(element, cst.StarredElement) for element in target.elements)
    return 0 if is_open else len(target.elements)


def _same_pieces(project: Project, call: cst.Call, base: cst.BaseExpression) -> Iterator[str]:
    source = project.source_of(call)
    kind, tensor = syntax.callee(call), source.operand(base)
    first = int(bool(call.args) and call.args[0].value is base)
    dimension = syntax.argument(call, "dim", first if kind == "unbind" else first + 1)
    dim = source.code(dimension.value) if dimension else "0"
    is_repeatable = not source.find(base, cst.Call)
    count = _unpacked_count(project, call)
    if kind == "unbind":
        if is_repeatable and count > 1:
            yield ", ".join(f"{tensor}.select({dim}, {piece})" for piece in range(count))
        elif is_repeatable:
            index = source.unused_name("i") if "i" in flow.reads(source, call) else "i"
            yield f"[{tensor}.select({dim}, {index}) for {index} in range({tensor}.size({dim}))]"
        return
    amount = syntax.argument(call, "chunks" if kind == "chunk" else "split_size", first)
    if amount is None:
        return
    size = source.operand(amount.value) if not isinstance(amount.value, cst.Integer) else amount.value.value
    if isinstance(amount.value, cst.List | cst.Tuple):
        sizes = [source.code(element.value) for element in amount.value.elements]
        bounds = ", ".join(" + ".join(sizes[:count]) for count in range(1, len(sizes)))
        yield f"{tensor}.tensor_split([{bounds}], {dim})"
    elif kind == "chunk" and size == "2":  # with more chunks, the two spread a remainder differently
        yield f"{tensor}.tensor_split(2, {dim})"
    elif is_repeatable:
        step = f"-(-{tensor}.size({dim}) // {size})" if kind == "chunk" else size
        if count > 1:
            bounds = ", ".join(step if piece == 1 else f"{piece} * {step}" for piece in range(1, count))
            yield f"{tensor}.tensor_split([{bounds}], {dim})"
        yield f"{tensor}.tensor_split(list(range({step}, {tensor}.size({dim}), {step})), {dim})"
        if kind != "chunk":
            yield f"{tensor}.tensor_split([sum({size}[:i]) for i in range(1, len({size}))], {dim})"


def _iteration(project: Project, site: Site) -> Iterator[Edit]:
    """Looping over a tensor, or unpacking it, unbinds it."""
    source = project[site.unit]
    for node in source.find(source.module, (cst.For, cst.Assign)):
        if source.start(node)[0] != site.line:
            continue
        iterated = node.iter if isinstance(node, cst.For) else node.value  # type: ignore[attr-defined]
        candidates = [iterated]
        if isinstance(iterated, cst.Call) and syntax.callee(iterated) in operations.COLLECTIONS:
            candidates = [argument.value for argument in iterated.args]
        for tensor in candidates:
            if name := syntax.dotted(tensor):
                rows = source.replace(tensor, f"[{name}[i] for i in range(len({name}))]")
                yield Edit((rows,), f"index `{name}` instead of unbinding it", Rank.WRITABLE_VIEWS, _HOLDS)
