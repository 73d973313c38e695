"""`unbind`, `split` and `chunk` give way to views of the same elements that may be written."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.facts.places import Site
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source


def writable_views(fault: Fault, project: Project) -> Iterator[Edit]:
    for frame in fault.saved[:1]:
        source = project[frame.site.unit]
        call = source.node_at(frame.site, (cst.Call, cst.BaseExpression))
        if not isinstance(call, cst.Call) or syntax.callee(call) not in syntax.PIECES:
            yield from _iteration(source, frame.site)
        elif source.is_one_line(call) and (base := syntax.subject(call)) is not None:
            for code in _same_pieces(source, call, base):
                yield Edit(
                    (source.replace(call, code),),
                    f"take writable views instead of `{syntax.callee(call)}`",
                    2.3,
                )


def _same_pieces(source: Source, call: cst.Call, base: cst.BaseExpression) -> Iterator[str]:
    kind, tensor = syntax.callee(call), source.code(base)
    first = int(bool(call.args) and call.args[0].value is base)
    dimension = syntax.argument(call, "dim", first + (kind != "unbind"))
    dim = source.code(dimension.value) if dimension else "0"
    is_repeatable = not any(isinstance(node, cst.Call) for node in source.walk(base))
    if kind == "unbind":
        if is_repeatable:
            yield f"[{tensor}.select({dim}, i) for i in range({tensor}.size({dim}))]"
        return
    amount = syntax.argument(call, "chunks" if kind == "chunk" else "split_size", first)
    if amount is None:
        return
    size = source.code(amount.value)
    if isinstance(amount.value, cst.List | cst.Tuple):
        sizes = [source.code(element.value) for element in amount.value.elements]
        bounds = ", ".join(" + ".join(sizes[:count]) for count in range(1, len(sizes)))
        yield f"{tensor}.tensor_split([{bounds}], {dim})"
    elif kind == "chunk" and size == "2":  # with more chunks, the two spread a remainder differently
        yield f"{tensor}.tensor_split(2, {dim})"
    elif is_repeatable:
        size = size if isinstance(amount.value, cst.Integer | cst.Name | cst.Attribute) else f"({size})"
        step = f"-(-{tensor}.size({dim}) // {size})" if kind == "chunk" else size
        yield f"{tensor}.tensor_split(list(range({step}, {tensor}.size({dim}), {step})), {dim})"
        if kind != "chunk":
            yield f"{tensor}.tensor_split([sum({size}[:i]) for i in range(1, len({size}))], {dim})"


def _iteration(source: Source, site: Site) -> Iterator[Edit]:
    """Looping over a tensor, or unpacking it, unbinds it."""
    for node in source.walk(source.module):
        value = (
            node.iter if isinstance(node, cst.For) else node.value if isinstance(node, cst.Assign) else None
        )
        if value is None or source.start(node)[0] != site.line:
            continue
        for part in syntax.shared_parts(value):
            if (name := syntax.dotted(part)) and not isinstance(
                source.parent(part), cst.Attribute | cst.Subscript
            ):
                rows = source.replace(part, f"[{name}[i] for i in range(len({name}))]")
                yield Edit((rows,), f"index `{name}` instead of unbinding it", 2.3)
