"""Decides whether anything else can see a write, and so whether a repair may hide it.

One run proves one path. The run says which names held the tensor; the source says which of them, and which
names on the paths not taken, may be read afterwards.
"""

from __future__ import annotations

from enum import Enum

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.aliases import aliases, may_pass_on, origins
from depinplace_codemods.facts.faults import Fault, Kind, Stack
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source

DOUBTFUL_RANK = 2.9  # after every repair that keeps the write visible


class Sharing(Enum):
    PRIVATE = "private"
    DOUBTFUL = (
        "doubtful"  # a parameter that no known caller reads, in a function that may write it on purpose
    )
    SHARED = "shared"

    def rank(self, when_private: float) -> float:
        return when_private if self is Sharing.PRIVATE else DOUBTFUL_RANK


def sharing(
    fault: Fault,
    project: Project,
    write: cst.CSTNode,
    target: cst.BaseExpression,
    rebinds: bool,
    depth: int = 0,
) -> Sharing:
    """`write` is the node, in the frame at `depth`, that changes `target`.

    With `rebinds`, the repair gives the target's own name the new value.
    """
    frame = fault.written[depth]
    source = project[frame.site.unit]
    statement = source.enclosing(write, cst.BaseSmallStatement)
    scope = source.scope(write)
    made_by = origins(source, target)
    own = syntax.dotted(syntax.base(target))
    others = aliases(source, target) | frame.names | {own or ""}
    others -= {"", *_other_pieces(fault, source, statement, own)}
    if any(is_seen(source, write, alias) for alias in others - ({own} if rebinds else set())):
        return Sharing.SHARED
    arguments = set(syntax.parameters(scope)) if isinstance(scope, cst.FunctionDef | cst.Lambda) else set()
    outside = {origin for origin in made_by if isinstance(origin, str)}
    if not isinstance(scope, cst.Module):  # a local that no path has bound yet comes from nowhere
        outside -= flow.local_names(source, scope) - arguments
    if fault.kind is Kind.LEAF:  # the write could never reach the leaf, so callers lose nothing
        return Sharing.PRIVATE if outside <= arguments | frame.names - {""} else Sharing.SHARED
    if (
        outside - arguments
        or (fault.write and fault.write.on_entry_input)
        or _callers_see(fault.written[depth + 1 :], project, own)
    ):
        return Sharing.SHARED
    if not outside:
        return Sharing.PRIVATE
    if _other_callers_see(fault, project, depth, scope, outside):
        return Sharing.SHARED
    return _intent(fault, source, write, own, rebinds)


def is_seen(source: Source, write: cst.CSTNode, name: str) -> bool:
    """Whether the tensor behind a name may be read once `write` has run."""
    statement = source.enclosing(write, (cst.BaseSmallStatement, cst.BaseCompoundStatement))
    scope = source.scope(write)
    if "." in name or statement is None or name not in flow.local_names(source, scope):
        return True  # state that outlives the function
    if write is not statement and name in flow.reads_outside(source, statement, write):
        return True
    if isinstance(scope, cst.Lambda) or isinstance(statement, cst.Return) or flow.binds(statement, name):
        return False
    return flow.is_read_after(source, statement, name)


def _other_pieces(fault: Fault, source: Source, statement: cst.CSTNode | None, own: str | None) -> set[str]:
    """`b` in `a, b = x.chunk(2)`: the same storage, and none of the same elements."""
    defined = flow.definition(source, statement, own) if statement and own else None
    if (
        defined is None
        or not isinstance(defined[1], cst.Call)
        or syntax.callee(defined[1]) not in syntax.PIECES
    ):
        return set()
    assert isinstance(defined[0], cst.SimpleStatementLine)
    pairs = (pair for small in defined[0].body for pair in syntax.bindings(small))
    return {syntax.dotted(name) or "" for name, value in pairs if value is defined[1]} - {own}


def _callers_see(callers: Stack, project: Project, own: str | None = None) -> bool:
    attribute = f".{own.partition('.')[2]}" if own and "." in own else None
    for frame in callers:
        held = {name for name in frame.names if not (attribute and name.endswith(attribute))}
        if not held:
            continue
        source = project[frame.site.unit]
        call = next(iter(source.nodes_at(frame.site)), None)
        if call is None or any(is_seen(source, call, name) for name in held):
            return True
    return False


def _other_callers_see(
    fault: Fault, project: Project, depth: int, scope: cst.CSTNode, written: set[str]
) -> bool:
    """Looks at every call that is spelled like the one that ran, or that names the function."""
    if not isinstance(scope, cst.FunctionDef):
        return False
    names = syntax.parameters(scope)
    names = names[1:] if names[:1] in (["self"], ["cls"]) else names
    source = project[fault.written[depth].site.unit]
    name = scope.name.value
    # Every module has these, so a call in another file says nothing about this one.
    elsewhere = [] if name in ("forward", "__call__", "__init__") else project.calling(name)
    calls = [
        (where, call)
        for where in dict.fromkeys([source, *elsewhere])
        for call in where.calls
        if syntax.callee(call) == name
    ]
    for frame in fault.written[depth + 1 : depth + 2]:
        caller = project[frame.site.unit]
        if (ran := caller.node_at(frame.site, cst.Call)) and (spelling := syntax.dotted(ran.func)):
            owner = caller.enclosing(ran, cst.ClassDef)
            alike = (call for call in caller.calls if syntax.dotted(call.func) == spelling)
            calls += [(caller, call) for call in alike if caller.enclosing(call, cst.ClassDef) is owner]
    for where, call in calls:
        given = (syntax.argument(call, name, names.index(name)) for name in written if name in names)
        if any(argument_is_seen(where, call, argument.value) for argument in given if argument):
            return True
    return False


def argument_is_seen(source: Source, call: cst.Call, argument: cst.BaseExpression) -> bool:
    """Whether a write to an argument, made by the call, may be read by the caller."""
    holders = aliases(source, argument)
    holders |= {syntax.dotted(part) or "" for part in syntax.shared_parts(argument)}
    return any(is_seen(source, call, alias) for alias in holders - {""})


def saves_shared_operand(fault: Fault, project: Project, node: cst.CSTNode, depth: int) -> bool:
    """Whether a call saved its result, which is or may be an operand that other names still show.

    A copy of the operand would hide this call's write from them, and a copy of the result the later ones.
    """
    if not fault.saved_result or not isinstance(node, cst.Call):
        return False
    frame = fault.saved[depth]
    source = project[frame.site.unit]
    given = filter(None, (syntax.subject(node), *(argument.value for argument in node.args)))
    operands = [operand for operand in given if syntax.dotted(syntax.base(operand)) in frame.names]
    operands += [argument.value for argument in node.args[:1] if may_pass_on(source, node)]
    is_callers = (fault.write and fault.write.on_entry_input) or _callers_see(
        fault.saved[depth + 1 :], project
    )
    return any(is_callers or argument_is_seen(source, node, operand) for operand in operands)


def _intent(fault: Fault, source: Source, write: cst.CSTNode, own: str | None, rebinds: bool) -> Sharing:
    """A function that hands the new value on does not count on its caller to see the write."""
    scope = source.scope(write)
    results = [node.value for node in source.walk(scope) if isinstance(node, cst.Return) and node.value]
    if not results and not isinstance(scope, cst.Lambda):
        return Sharing.SHARED
    returned = {syntax.dotted(part) for result in results for part in syntax.shared_parts(result)}
    reused = own is not None and flow.assigns(source, scope, own)
    handed_on = not rebinds or reused or own in returned or fault.kind is Kind.SILENT
    return Sharing.PRIVATE if handed_on else Sharing.DOUBTFUL


def can_rebind(source: Source, write: cst.CSTNode, target: cst.BaseExpression) -> bool:
    """Assigning to a name that the function does not own would make a new local."""
    path = syntax.dotted(target)
    if path is None or (isinstance(target, cst.Attribute) and syntax.viewed(target)):
        return False
    return "." in path or path in flow.own_names(source, source.scope(write))


def rest_of_block(source: Source, node: cst.CSTNode) -> range:
    """The lines that are sure to run after a node."""
    around = source.statements_around(node)
    return (
        range(source.start(node)[0], source.last_line(source.block_of(around[0])[-1]) + 1)
        if around
        else range(0)
    )
