"""The argument for hiding a write: nothing else, anywhere in the project, can read that memory afterwards.

The tensor has to be new on every path, it must not have been handed to anyone who may keep it, and no other
name for it may be read again. If it is an argument, all that has to hold at every call of the function.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from itertools import pairwise

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.memory import hooks, leaves
from depinplace_codemods.analysis.memory.aliases import LOOP_ITEMS, Aliases
from depinplace_codemods.analysis.memory.behaviour import aliases_in, behaviour, keeps_to_itself
from depinplace_codemods.analysis.memory.records import Memories, Memory, State, overlap
from depinplace_codemods.analysis.names import uses
from depinplace_codemods.edits import Obstacle
from depinplace_codemods.facts.faults import REFUSED_WRITES, Fault, Frame, Kind
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Function

HOLDS = "nothing else in the project can read the tensor that was written"


class Sharing:
    """Looks for whoever may see the write of one fault. None means that nobody can."""

    def __init__(self, fault: Fault, project: Project) -> None:
        self._fault, self._project = fault, project
        self._asked: set[cst.Param] = set()

    def of_write(
        self, write: cst.CSTNode, target: cst.BaseExpression, rebinds: bool, depth: int = 0
    ) -> Obstacle | None:
        """`write`, in the frame at `depth`, changes `target`. With `rebinds`, the edit gives it the new value."""
        if self._always_fails(write, target):
            return None
        own = syntax.base_name(target) if rebinds else None
        self._asked.clear()
        return (
            self._in_scope(write, target, own)
            or self._in_the_run(self._fault.written[depth:], write, target, own)
            or self._in_another_grad_mode(write, target)
        )

    def of_result(self, call: cst.BaseExpression, frames: Sequence[Frame]) -> Obstacle | None:
        """For a copy of what `call` returns, which takes all later writes out of the sight of earlier holders."""
        self._asked.clear()
        obstacle = self._in_scope(call, call, None)
        if obstacle is None and self._fault.saved_result:
            obstacle = self._operand_in_the_run(frames, call)
        return obstacle

    def of_argument(self, call: cst.Call, argument: cst.BaseExpression) -> Obstacle | None:
        """For a call that will no longer write to its argument."""
        self._asked.clear()
        return self._at_call(call, argument)

    def _always_fails(self, write: cst.CSTNode, target: cst.BaseExpression) -> bool:
        """`x -= 1` on the whole of an expanded tensor fails in every mode, so nobody can have relied on it."""
        fault, source = self._fault, self._project.source_of(write)
        if fault.kind is not Kind.EXPANDED or not fault.saved or not isinstance(write, cst.AugAssign):
            return False
        made = flow.definition(source, write, target.value) if isinstance(target, cst.Name) else None
        expansion = self._project[fault.saved[0].site.unit].first_node_at(fault.saved[0].site)
        return made is not None and made[1] is expansion

    def _obstacle(self, reason: str, node: cst.CSTNode, is_reader: bool = False) -> Obstacle:
        return Obstacle(reason, self._project.site_of(node), is_reader)

    def _in_scope(self, write: cst.CSTNode, target: cst.BaseExpression, own: str | None) -> Obstacle | None:
        source = self._project.source_of(write)
        aliases = aliases_in(self._project, source.scope(write))
        if aliases is None or target not in aliases.at:
            return self._obstacle("this code could not be followed", write)
        value, state = aliases.at[target]
        value = frozenset(memory for memory in value if not memory.is_container)
        spelled = source.brief(target)
        for name in _names_for(value, state, own):
            if name.startswith(LOOP_ITEMS):
                return self._obstacle(f"`{spelled}` is an item of what a loop runs over", write)
            if reader := reader_of(self._project, write, name):
                return self._obstacle(
                    f"`{name}` may be the same tensor, and is read again", reader, is_reader=True
                )
        for memory in sorted(value, key=lambda memory: source.start(memory.origin)):
            if memory.is_outside and not self._is_own_leaf(memory, own):
                return self._obstacle(f"`{spelled}` may be a tensor that is held elsewhere", memory.origin)
            for escaped, where in state.escaped.items():
                if escaped.overlaps(memory):
                    return self._obstacle(f"`{spelled}` is handed to code that may keep it", where)
            if isinstance(memory.origin, cst.Param) and (obstacle := self._in_callers(memory.origin)):
                return obstacle
        return self._in_hooks(aliases, value, write)

    def _in_another_grad_mode(self, write: cst.CSTNode, target: cst.BaseExpression) -> Obstacle | None:
        """Under `no_grad` a write leaves the tensor its graph, and a new tensor has none."""
        source = self._project.source_of(write)
        aliases = aliases_in(self._project, source.scope(write))
        assert aliases is not None
        origins = [memory.origin for memory in aliases.at[target][0]]
        for block in source.statements_around(write):
            if not isinstance(block, cst.With) or all(block in source.ancestors(each) for each in origins):
                continue
            if not all(_keeps_grad_mode(item.item) for item in block.items):
                return self._obstacle("this may switch autograd off, and a copy would lose its graph", block)
        return None

    def _is_own_leaf(self, memory: Memory, own: str | None) -> bool:
        """A write to a leaf is refused on every path, so nobody can have relied on it."""
        if self._fault.kind is not Kind.LEAF or not isinstance(memory.origin, cst.Call):
            return False
        flag = syntax.keyword(memory.origin, "requires_grad")
        return flag is not None and syntax.dotted(flag.value) == "True"

    def _in_hooks(self, aliases: Aliases, value: Memories, write: cst.CSTNode) -> Obstacle | None:
        """A hook sees what a layer is given and what it returns."""
        if self._fault.kind in REFUSED_WRITES or not hooks.any_keeps(self._project):
            return None  # where PyTorch refuses the write, no hook has ever seen it
        for call in hooks.calls_passed(aliases, value):
            if not self._may_precede(call, write):
                continue
            if registration := hooks.hook_that_keeps(self._project, call):
                return self._obstacle(
                    "a forward hook may keep the tensor, or put another in its place", registration
                )
        return None

    def _may_precede(self, node: cst.CSTNode, write: cst.CSTNode) -> bool:
        source = self._project.source_of(write)
        return source.start(node) < source.end(write) or bool(source.loops_around(write))

    def _in_callers(self, parameter: cst.Param) -> Obstacle | None:
        if parameter in self._asked:
            return None
        self._asked.add(parameter)
        project = self._project
        function = project.source_of(parameter).scope(parameter)
        assert isinstance(function, Function)
        name = parameter.name.value
        if parameter.default is not None and not syntax.is_constant(parameter.default):
            return self._obstacle(f"the default of `{name}` outlives the call", parameter)
        callers = uses.callers_outside(project, function, functools.partial(keeps_to_itself, project))
        with_leaf = self._calls_that_ran() if self._fault.kind is Kind.LEAF else set()
        for use in callers.calls:
            for argument in uses.arguments_for(project, parameter, use):
                if leaves.is_always_leaf(project, argument.value, use.call, with_leaf):
                    continue
                if obstacle := self._at_call(use.call, argument.value):
                    return obstacle
        lost_at = callers.lost_at or self._unforeseen_caller(function, callers)
        if lost_at and self._fault.kind is not Kind.LEAF:
            return self._obstacle(f"`{name}` is an argument, and not all the callers are known", lost_at)
        return None

    def _unforeseen_caller(self, function: Function, callers: uses.Uses) -> cst.CSTNode | None:
        """If the source does not show the call that ran, there may be more that it does not show."""
        known = {use.call for use in callers.calls}
        for inner, outer in pairwise(self._fault.written):
            source = self._project[inner.site.unit]
            node = source.first_node_at(inner.site)
            call = self._project[outer.site.unit].node_at(outer.site, cst.Call)
            if node and source.scope(node) is function and call not in known and not callers.is_shielded:
                return call
        return None

    def _calls_that_ran(self) -> set[cst.CSTNode | None]:
        return {self._project[frame.site.unit].node_at(frame.site, cst.Call) for frame in self._fault.written}

    def _at_call(self, call: cst.Call, argument: cst.BaseExpression) -> Obstacle | None:
        return self._in_scope(call, argument, None)

    def _in_the_run(
        self, frames: Sequence[Frame], write: cst.CSTNode, target: cst.BaseExpression, own: str | None
    ) -> Obstacle | None:
        """The names that really held the memory. They catch what the source's argument assumed wrongly."""
        project = self._project
        if self._fault.kind is Kind.LEAF:
            return None
        aliases = aliases_in(project, project.source_of(write).scope(write))
        assert aliases is not None
        value, state = aliases.at[target]
        wholes = {memory.whole for memory in value}
        for name in sorted(frames[0].names - {own}):
            is_followed = any(memory.whole in wholes for memory in state.names.get(name, ()))
            if not is_followed and not _is_part(own, name) and (reader := reader_of(project, write, name)):
                return self._obstacle(
                    f"`{name}` is the same tensor, and is read again", reader, is_reader=True
                )
        return self._callers_in_the_run(frames[1:], own, write)

    def _callers_in_the_run(
        self, callers: Sequence[Frame], own: str | None, write: cst.CSTNode
    ) -> Obstacle | None:
        attribute = own[own.index(".") :] if own and "." in own else None
        for frame in callers:
            call = self._project[frame.site.unit].first_node_at(frame.site)
            for name in sorted(frame.names):
                if attribute and name.endswith(attribute):
                    continue
                if reader := reader_of(self._project, call, name) if call else write:
                    return self._obstacle(
                        f"the caller's `{name}` is the same tensor, and is read again", reader, True
                    )
        if self._fault.write and self._fault.write.on_entry_input:
            return self._obstacle("the tensor is the model's input, which its caller holds", write)
        return None

    def _operand_in_the_run(self, frames: Sequence[Frame], call: cst.BaseExpression) -> Obstacle | None:
        """The run may show that the saved result was an operand after all."""
        operands = frames[0].names & flow.reads(self._project.source_of(call), call)
        for name in sorted(operands):
            if reader := reader_of(self._project, call, name):
                return self._obstacle(
                    f"`{name}` is the same tensor, and is read again", reader, is_reader=True
                )
        may_return_operand = isinstance(call, cst.Call) and behaviour(self._project, call).returns
        if may_return_operand and frames[0].names:
            return self._callers_in_the_run(frames[1:], None, call)
        return None


def _keeps_grad_mode(context: cst.BaseExpression) -> bool:
    return isinstance(context, cst.Call) and syntax.callee(context) in operations.KEEP_GRAD_MODE


def _names_for(value: Memories, state: State, own: str | None) -> Iterator[str]:
    for name, held in state.names.items():
        if name != own and overlap(held, value):
            yield name


def _is_part(own: str | None, name: str) -> bool:
    return own is not None and (own.startswith(f"{name}.") or name.startswith(f"{own}."))


def reader_of(project: Project, write: cst.CSTNode, name: str) -> cst.CSTNode | None:
    """Code that may read the tensor behind a name once `write` has run."""
    source = project.source_of(write)
    scope = source.scope(write)
    statement = source.enclosing(write, (cst.BaseSmallStatement, cst.BaseCompoundStatement))
    if isinstance(scope, cst.Lambda):
        is_read = name not in syntax.parameters(scope) or name in flow.reads_outside(
            source, scope.body, write
        )
        return scope if is_read else None
    if statement is None or name not in flow.local_names(source, scope):
        return _mention(source, write, name)  # it outlives the function
    if write is not statement and name in flow.reads_outside(source, statement, write):
        return statement
    if _is_repeated(source, write, statement) and not _is_comprehension_variable(source, write, name):
        return statement
    if isinstance(statement, cst.Return) or flow.binds(statement, name):
        return None
    reader = flow.reader_after(source, statement, name)
    if reader is None and isinstance(scope, cst.Module):
        return _reader_elsewhere(project, source, name)
    return reader


def _mention(source: Source, write: cst.CSTNode, name: str) -> cst.CSTNode:
    """The next place that spells a name, or else the write itself."""
    for occurrence in source.occurrences(syntax.last_name(name)):
        if source.start(occurrence) > source.end(write):
            return occurrence
    return write


def _is_repeated(source: Source, write: cst.CSTNode, statement: cst.CSTNode) -> bool:
    """In a comprehension, the next round reads the name again."""
    comprehension = source.enclosing(write, cst.BaseComp)
    return comprehension is not None and statement in source.ancestors(comprehension)


def _is_comprehension_variable(source: Source, write: cst.CSTNode, name: str) -> bool:
    comprehension = source.enclosing(write, cst.BaseComp)
    assert comprehension is not None
    return any(
        name in map(syntax.dotted, syntax.targets(loop.target))
        for loop in source.find(comprehension, cst.CompFor)
    )


def _reader_elsewhere(project: Project, source: Source, name: str) -> cst.CSTNode | None:
    """Another cell of the notebook, or a file that imports the global."""
    for cell in project.other_cells(source.unit, name):
        if reader := flow.first_reader(cell, cell.module.body, name):
            return reader
    if source.unit.cell is not None:
        return None
    for other in project.may_import(source.unit, name):
        for statement in other.find(other.module, cst.ImportFrom):
            module = "." * len(statement.relative) + (syntax.dotted(statement.module) or "")
            if name in flow.reads(other, statement) and source in project.modules(module, other.unit):
                return statement
    return None


def can_rebind(source: Source, write: cst.CSTNode, target: cst.BaseExpression) -> bool:
    """Assigning to a name that the function does not own would make a new local."""
    path = syntax.dotted(target)
    if path is None or (isinstance(target, cst.Attribute) and syntax.viewed(target)):
        return False
    return "." in path or path in flow.own_names(source, source.scope(write))
