"""`y = sigmoid(z)` becomes `y = sigmoid(z).clone()`, so that the writes go to a copy of what it saved.

The same frees the result of `expand`, of a custom Function or of a hooked module, which may not be written.
"""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis.sharing import saves_shared_operand
from depinplace_codemods.edits import Change, Edit
from depinplace_codemods.facts.faults import PIECE_MAKERS, Fault, Frame, Kind
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source


def copy_result(fault: Fault, project: Project) -> Iterator[Edit]:
    refused = fault.kind in (Kind.VIEW, Kind.EXPANDED)
    if (fault.write and fault.write.is_update) or fault.saver in PIECE_MAKERS:
        return
    write_sites = {frame.site.span for frame in fault.written}
    for depth, frame in enumerate(fault.saved):
        source = project[frame.site.unit]
        node = source.node_at(frame.site, (cst.Call, cst.BinaryOperation))
        if node is None or (frame.site.span in write_sites and frame.site.column is not None):
            return
        if saves_shared_operand(fault, project, node, depth):
            return
        statement = source.parent(node)
        rank = (2 if refused or fault.saved_result else 2.7) + min(len(source.loops_around(node)), 3) / 10
        if isinstance(statement, cst.Assign) and isinstance(statement.targets[0].target, cst.Tuple):
            yield from _unpacked(fault, source, frame, statement, rank + 0.01)
        elif not isinstance(statement, cst.Expr):
            description = f"copy the result of `{fault.saver}`" if fault.saver else "copy the result"
            yield Edit(source.call_method(node, "clone()"), description, rank + depth / 100)
        if not isinstance(statement, cst.Return):
            return


def _unpacked(
    fault: Fault, source: Source, saving: Frame, statement: cst.Assign, rank: float
) -> Iterator[Edit]:
    """`values, indices = x.max(1)`: one of the results is copied in the next statement."""
    frames = [
        f for f in fault.written if (f.site.unit, f.site.function) == (source.unit, saving.site.function)
    ]
    for target, _ in syntax.bindings(statement):
        name, line = syntax.dotted(target), source.parent(statement)
        if name and (not frames or frames[0].holders is None or name in frames[0].holders):
            code = f"{name} = {name}.clone()"
            after: Change = source.suffix(statement, f"; {code}", outermost=True)
            if isinstance(line, cst.SimpleStatementLine) and line.body[-1] is statement:
                after = source.lines_after(line, code)
            yield Edit((after,), f"copy `{name}`", rank)
