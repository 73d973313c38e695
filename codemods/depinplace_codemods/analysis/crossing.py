"""Whether statements may change places on the paths that the run did not take.

Verification vouches for the code that ran. A jump, or a branch that uses the updated network, may not have.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.source import syntax
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import LOOPS, Statement


def may_jump(source: Source, statements: Sequence[Statement]) -> bool:
    """Whether control may leave the statements other than at their end, or by an exception."""
    for statement in statements:
        inside = set(source.walk(statement))
        for node in inside:
            if isinstance(node, cst.Break | cst.Continue) and source.enclosing(node, LOOPS) not in inside:
                return True
            if isinstance(node, cst.Return | cst.Yield) and source.scope(node) not in inside:
                return True
    return False


def may_use_update(fault: Fault, source: Source, statements: Sequence[Statement]) -> bool:
    """Whether a branch names the updated network, its optimizer or a scheduler."""
    updated = fault.backward.training.updated if fault.backward else frozenset()
    names = (node.value for node in _conditional(fault, source, statements) if isinstance(node, cst.Name))
    return any(name in updated or "sched" in name.lower() for name in names)


def may_touch_gradients(fault: Fault, source: Source, statements: Sequence[Statement]) -> bool:
    """Whether a branch makes, clears or uses gradients, which a backward pass must then not overtake."""
    names = (node.value for node in _conditional(fault, source, statements) if isinstance(node, cst.Name))
    return any(name in ("backward", "step") or ("grad" in name and name != "no_grad") for name in names)


def may_accumulate(fault: Fault, source: Source, block: Sequence[Statement], step: Statement) -> bool:
    """Whether an iteration may skip the step and keep its gradients, which a later backward pass then adds to."""
    updated = fault.backward.training.updated if fault.backward else frozenset()
    if not isinstance(step, cst.If) or "backward" in _words(source, step):
        return False
    always = (_words(source, line) for line in block if isinstance(line, cst.SimpleStatementLine))
    return not any("zero_grad" in words and words & updated for words in always)


def _words(source: Source, statement: Statement) -> set[str]:
    return {node.value for node in source.walk(statement) if isinstance(node, cst.Name)}


def may_change(source: Source, statements: Sequence[Statement], readers: Sequence[cst.CSTNode]) -> bool:
    """Whether the statements give a new value to a name that the readers then read."""
    nodes = (node for statement in statements for node in source.walk(statement))
    targets = (node.target for node in nodes if isinstance(node, cst.AssignTarget | cst.AugAssign))
    changed = {syntax.dotted(syntax.base(part)) for target in targets for part in syntax.targets(target)}
    mentioned = {syntax.dotted(node) for reader in readers for node in source.walk(reader)}
    return any("." in name or flow.first_use(source, readers, name) for name in changed & mentioned if name)


def _conditional(fault: Fault, source: Source, statements: Sequence[Statement]) -> Iterator[cst.CSTNode]:
    """The nodes under a condition, also in the functions of this file that the statements call.

    The branches that lead to the write or to the backward pass are known to have run.
    """
    frames = (*fault.written, *(fault.backward.stack if fault.backward else ()))
    sites = (frame.site for frame in frames if frame.site.unit == source.unit)
    ran = {
        around for site in sites for node in source.nodes_at(site)[:1] for around in source.ancestors(node)
    }
    pending: list[tuple[cst.CSTNode, bool]] = [(statement, False) for statement in statements]
    seen = set(pending)
    while pending:
        node, uncertain = pending.pop()
        if uncertain:
            yield node
        inner = [
            (child, uncertain or (_is_branch(node, child) and child not in ran))
            for child in source.children(node)
        ]
        if isinstance(node, cst.Call):
            inner += [
                (function.body, uncertain) for function in source.functions.get(syntax.callee(node), ())
            ]
        pending += (item for item in inner if item not in seen)
        seen.update(inner)


def _is_branch(parent: cst.CSTNode, child: cst.CSTNode) -> bool:
    if isinstance(parent, cst.If | cst.IfExp | cst.While):
        return child is not parent.test
    return isinstance(child, cst.ExceptHandler | cst.MatchCase)
