"""Unsafe: a graph that outlives an optimizer step is cut, at the tensors that carry it.

State that goes from step to step is detached after each step. A tensor that is made once and used by several
steps is detached where it is made, or made again for each step if a detach would freeze a network.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.edits import Change, Edit, Insert
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.facts.training import CarriedTensor
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Statement

_DETACHED = {
    "tensor": "{0}.detach()",
    "tuple": "tuple(t.detach() for t in {0})",
    "list": "[t.detach() for t in {0}]",
    "dict": "{{k: t.detach() for k, t in {0}.items()}}",
}
_NESTED = "[tuple(t.detach() for t in pair) for pair in {0}]"
_NOTE = (
    "This changes the mathematics: gradients no longer flow into the graph of an earlier step. "
    "A `retain_graph=True` that served only that graph can go."
)
_Part = tuple[tuple[Change, ...], str, bool]  # changes, description, whether the first step stays as it is


def cut_graph(fault: Fault, project: Project) -> Iterator[Edit]:
    """A critic that learns from a loss of its own can be cut off. If it does not, verification says so."""
    yield from _edits(fault, project, fault.carriers, 5)
    careful = [
        replace(carrier, sole_path=carrier.sole_path or carrier.feeds_others) for carrier in fault.carriers
    ]
    yield from _edits(fault, project, careful, 5.2)


def _edits(
    fault: Fault, project: Project, all_carriers: Sequence[CarriedTensor], rank: float
) -> Iterator[Edit]:
    """The tensors may have names in several frames. Each frame gives a candidate, and so do all together."""
    by_frame = []
    for depth, frame in enumerate(fault.written):
        source = project[frame.site.unit]
        step = next(iter(source.nodes_at(frame.site)), None)
        carriers = [carrier for carrier in all_carriers if carrier.depth == depth]
        if step is not None and source.statements_around(step):
            by_frame.append([part for carrier in carriers for part in _cut(fault, source, step, carrier)])
    everywhere = [part for parts in by_frame for part in parts]
    for order, parts in enumerate(filter(None, [*by_frame, everywhere])):
        changes = tuple(dict.fromkeys(change for part in parts for change in part[0]))
        description = "; ".join(dict.fromkeys(part[1] for part in parts))
        keeps = all(part[2] for part in parts)
        edit = Edit(changes, description, rank + order / 100, note=_NOTE, safe=False, keeps_first_step=keeps)
        yield edit
        nested = tuple(_as_nested(change) for change in changes)
        yield replace(edit, changes=nested, rank=edit.rank + 0.5)


def _as_nested(change: Change) -> Change:
    """A list may hold an (h, c) pair for each layer."""
    if not isinstance(change, Insert):
        return change
    flat = re.compile(r"\[t\.detach\(\) for t in ([\w.]+)\]")
    return change._replace(
        lines=tuple(flat.sub(lambda match: _NESTED.format(match[1]), line) for line in change.lines)
    )


def _cut(fault: Fault, source: Source, step: cst.CSTNode, carrier: CarriedTensor) -> Iterator[_Part]:
    name, around = carrier.name, source.statements_around(step)
    if "." not in name and not flow.is_read_after(source, around[0], name):
        return
    loop = next(iter(source.loops_around(step)), None)
    detached = f"{name} = {_DETACHED[carrier.form].format(name)}"
    renewed = loop is not None and (flow.assigns(source, loop, name) or _is_augmented(source, loop, name))
    backward = fault.backward.stack if fault.backward else ()
    same_backward = any(
        frame.site.line <= source.start(step)[0] for frame in backward if frame.site.unit == source.unit
    )
    if (renewed and same_backward) or (carrier.rebound and not renewed) or (loop is None and same_backward):
        yield (source.lines_after(around[0], detached),), f"detach `{name}` after each step", True
        return
    use = _next_use(source, around[0], loop if same_backward else None, name)
    if carrier.sole_path or not same_backward:
        if use is not None and (again := _recomputed(source, use, carrier, loop if same_backward else None)):
            yield again, f"compute `{name}` again for each step", False
    elif (defined := flow.definition(source, loop or step, name)) and _is_whole_value(defined[0], carrier):
        yield source.call_method(defined[1], "detach()"), f"detach `{name}` where it is made", False
    elif loop is not None:
        outer = [other for other in source.loops_around(step) if not flow.assigns(source, other, name)][-1]
        yield (source.lines_before(outer, detached),), f"detach `{name}` before the loop", False


def _is_augmented(source: Source, loop: cst.CSTNode, name: str) -> bool:
    return any(isinstance(n, cst.AugAssign) and syntax.dotted(n.target) == name for n in source.walk(loop))


def _is_whole_value(statement: Statement, carrier: CarriedTensor) -> bool:
    unpacks = isinstance(statement, cst.SimpleStatementLine) and len(syntax.bindings(statement.body[-1])) != 1
    return carrier.form == "tensor" and not unpacks


def _next_use(
    source: Source, step: Statement, loop: cst.For | cst.While | None, name: str
) -> Statement | None:
    block = source.block_of(step)
    later = loop.body.body if loop else block[block.index(step) + 1 :]
    root = name.partition(".")[0]
    return next(
        (
            s
            for s in later
            if isinstance(s, Statement) and root in flow.reads(source, s) and name in source.code(s)
        ),
        None,
    )


def _recomputed(
    source: Source, use: Statement, carrier: CarriedTensor, loop: cst.CSTNode | None
) -> tuple[Change, ...]:
    """Repeats the statements that made the tensor before its use. One that nobody else needs is moved."""
    chain: dict[Statement, str] = {}
    pending: list[tuple[cst.CSTNode, str]] = [(use, carrier.name)]
    while pending:
        node, name = pending.pop()
        if (defined := flow.definition(source, node, name)) is not None and defined[0] not in chain:
            chain[defined[0]] = name
            pending += [
                (defined[0], upstream) for upstream in flow.reads(source, defined[1]) & carrier.upstream
            ]
    statements = sorted(chain, key=source.start)
    indent = source.indent_of(use)
    if (
        loop is not None
        and len(statements) == 1
        and not _is_needed_outside(source, statements[0], loop, carrier.name)
    ):
        moved = source.move(statements, use, before=True)
        return moved, *source.reindent(statements, source.indent_of(statements[0]), indent)
    lines = [
        line.removeprefix(source.indent_of(statement))
        for statement in statements
        for line in source.lines[source.start(statement)[0] - 1 : source.last_line(statement)]
    ]
    return (source.lines_before(use, *lines),) if lines else ()


def _is_needed_outside(source: Source, made: Statement, loop: cst.CSTNode, name: str) -> bool:
    between = (s for s in flow.earlier_statements(source, loop) if source.start(s) > source.start(made))
    unpacks = isinstance(made, cst.SimpleStatementLine) and len(syntax.bindings(made.body[-1])) != 1
    return unpacks or any(name.partition(".")[0] in flow.reads(source, statement) for statement in between)
