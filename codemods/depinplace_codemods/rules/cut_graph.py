"""Unsafe: a graph that outlives an optimizer step is cut, at the tensors that carry it.

A tensor that is only made too early is made after the step. One that is made once and serves several steps is
made again for each, if a detach would freeze a network. Recurrent state is detached after each step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import libcst as cst

from depinplace_codemods.analysis import definitions as defined
from depinplace_codemods.analysis import flow, recomputing
from depinplace_codemods.edits import Change, Edit
from depinplace_codemods.facts.faults import Fault, Kind
from depinplace_codemods.facts.training import CarriedTensor
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Loop, Statement

_DETACHED = {
    "tensor": "{0}.detach()",
    "tuple": "tuple(t.detach() for t in {0})",
    "list": "[t.detach() for t in {0}]",
    "pairs": "[tuple(t.detach() for t in pair) for pair in {0}]",
    "dict": "{{k: t.detach() for k, t in {0}.items()}}",
}
_NOTE = "This changes the mathematics: gradients no longer flow into the graph of an earlier step."
_RETAINED = "A `retain_graph=True` that served only that graph can go."


class _Cut(NamedTuple):
    changes: tuple[Change, ...]
    description: str
    detached: CarriedTensor | None = None
    keeps_first_step: bool = False
    keeps_first_loss: bool = True


def cut_graph(fault: Fault, project: Project) -> Iterator[Edit]:
    if fault.backward is None or (fault.kind is Kind.FREED and not fault.backward.training.spans_iterations):
        return
    # Several tensors may come from one forward pass, which then has to run once for all of them.
    carriers = _with_those_of_same_step(fault, project)
    careful = [replace(carrier, sole_path=carrier.sole_path or carrier.feeds_others) for carrier in carriers]
    # A critic that learns from a loss of its own can be cut off. If it does not, verification says so.
    for choice, may_recompute in ((carriers, True), (careful, True), (carriers, False)):
        by_frame = [
            _Cutter(fault, project, depth, may_recompute).cuts(choice) for depth in range(len(fault.written))
        ]
        everywhere = [cut for cuts in by_frame for cut in cuts]
        for cuts in filter(None, [*by_frame, everywhere]):
            yield _edit(fault, cuts)
    for carrier in carriers:
        for cut in _in_own_class(fault, project, carrier):
            yield _edit(fault, [cut])


def _with_those_of_same_step(fault: Fault, project: Project) -> list[CarriedTensor]:
    sites = [frame.site for frame in fault.written]
    found = {(carrier.depth, carrier.name): carrier for carrier in fault.carriers}
    for other in project.faults:
        for carrier in other.carriers if [frame.site for frame in other.written] == sites else ():
            found.setdefault((carrier.depth, carrier.name), carrier)
    return [found[key] for key in sorted(found)]


def _edit(fault: Fault, cuts: Sequence[_Cut]) -> Edit:
    notes = [_NOTE]
    for carrier in filter(None, (cut.detached for cut in cuts)):
        if carrier.networks:
            networks = ", ".join(f"`{name}`" for name in carrier.networks)
            notes.append(f"Through `{carrier.name}`, the loss no longer trains {networks}.")
    if fault.kind is Kind.STALE and not fault.graph_was_freed:
        notes.append(_RETAINED)
    return Edit(
        tuple(dict.fromkeys(change for cut in cuts for change in cut.changes)),
        "; ".join(dict.fromkeys(cut.description for cut in cuts)),
        Rank.CUT_GRAPH,
        note=" ".join(dict.fromkeys(notes)),
        safe=False,
        keeps_first_step=all(cut.keeps_first_step for cut in cuts),
        keeps_first_loss=all(cut.keeps_first_loss for cut in cuts),
    )


def _detach(carrier: CarriedTensor, name: str) -> str:
    return f"{name} = {_DETACHED[carrier.form].format(name)}"


def _listed(carriers: Sequence[CarriedTensor]) -> str:
    return ", ".join(f"`{carrier.name}`" for carrier in carriers)


class _Cutter:
    """Works in one frame of the write."""

    def __init__(self, fault: Fault, project: Project, depth: int, may_recompute: bool) -> None:
        self._fault, self._project, self._depth, self._may_recompute = fault, project, depth, may_recompute
        site = fault.written[depth].site
        self._source = source = project[site.unit]
        node = source.first_node_at(site)
        self._around = source.statements_around(node) if node else []
        self._loop = next(iter(source.loops_around(node)), None) if node else None

    def cuts(self, all_carriers: Sequence[CarriedTensor]) -> list[_Cut]:
        carriers = [carrier for carrier in all_carriers if carrier.depth == self._depth]
        if not self._around or not self._trains_here():
            return []
        found: list[_Cut] = []
        state, reused = [], []
        for carrier in carriers:
            if "." not in carrier.name and not flow.reader_after(self._source, self._around[0], carrier.name):
                continue
            if self._is_renewed(carrier):
                state.append(carrier)
            elif (carrier.sole_path or not self._in_same_loop()) and self._may_recompute:
                reused.append(carrier)
            else:
                found += self._detached_once(carrier)
        return [*found, *self._of_state(state), *self._for_each_step(reused)]

    def _trains_here(self) -> bool:
        """A library's `fit` holds all the steps, so nothing can be put between them."""
        assert self._fault.backward is not None
        site = self._fault.written[self._depth].site
        return self._loop is not None or all(
            frame.site.span != site.span for frame in self._fault.backward.stack
        )

    def _in_same_loop(self) -> bool:
        """Whether the backward pass at fault is that of the next round."""
        assert self._fault.backward is not None
        step_line = self._source.last_line(self._around[0])
        sites = [frame.site for frame in self._fault.backward.stack if frame.site.unit == self._source.unit]
        scope = self._source.scope(self._around[0])
        lines = self._source.line_range(scope) if scope is not self._source.module else range(step_line + 1)
        return any(site.line <= step_line and site.line in lines for site in sites)

    def _is_renewed(self, carrier: CarriedTensor) -> bool:
        if self._loop is None:
            return carrier.rebound or (
                self._in_same_loop() and self._assigns(self._source.scope(self._around[0]), carrier)
            )
        assigns = self._assigns(self._loop, carrier)
        return (assigns and self._in_same_loop()) or (carrier.rebound and not assigns)

    def _assigns(self, node: cst.CSTNode, carrier: CarriedTensor) -> bool:
        augmented = [statement.target for statement in self._source.find(node, cst.AugAssign)]
        return flow.assigns(self._source, node, carrier.name) or carrier.name in map(syntax.dotted, augmented)

    def _step(self) -> Statement:
        """The write, or the step that follows where the write is the backward pass that frees the graph."""
        step = self._around[0]
        if self._fault.kind is Kind.FREED:
            for statement in flow.statements_after(self._source, step):
                if any(syntax.callee(call) == "step" for call in self._source.find(statement, cst.Call)):
                    return statement
        return step

    def _of_state(self, carriers: Sequence[CarriedTensor]) -> Iterator[_Cut]:
        source, step = self._source, self._step()
        remade: list[CarriedTensor] = []
        statements: list[Statement] = []
        for carrier in carriers:
            if (
                own := self._made_this_round([*remade, carrier], step)
                if self._may_recompute and carrier.networks
                else None
            ):
                remade.append(carrier)
                statements = own
            else:
                changes = (source.lines_after(step, _detach(carrier, carrier.name)),)
                yield _Cut(
                    changes, f"detach `{carrier.name}` after each step", carrier, keeps_first_step=True
                )
        if not remade:
            return
        crossed = [
            each
            for each in flow.earlier_statements(source, step)
            if source.start(each) > source.start(statements[0])
        ]
        same_block = all(source.block_of(statement) is source.block_of(step) for statement in statements)
        if same_block and recomputing.can_move(self._project, statements, crossed):
            yield _Cut(
                recomputing.moved(source, statements, step, before=False),
                f"compute {_listed(remade)} after the step",
                keeps_first_loss=False,
            )
        else:
            again = source.lines_after(step, *recomputing.repeated(source, statements))
            yield _Cut((again,), f"compute {_listed(remade)} again after the step", keeps_first_step=True)

    def _made_this_round(self, carriers: Sequence[CarriedTensor], step: Statement) -> list[Statement] | None:
        """None for recurrent state, and for a term of the loss: those come from the round before, or serve it."""
        source = self._source
        inside = set(source.walk(self._loop or source.scope(step)))
        before = [statement for statement in flow.earlier_statements(source, step) if statement in inside]
        names = [carrier.name for carrier in carriers]
        statements = recomputing.forward_pass(self._project, before, names, carriers[0].upstream)
        if not statements or any(
            _calls_own_method_on_state(self._project, each, names) for each in statements
        ):
            return None
        return statements

    def _for_each_step(self, carriers: Sequence[CarriedTensor]) -> Iterator[_Cut]:
        source, project = self._source, self._project
        loop = self._loop if self._in_same_loop() else None
        use = self._first_use(carriers, loop)
        if use is None:
            return
        names = [carrier.name for carrier in carriers]
        statements = recomputing.forward_pass(
            project, flow.earlier_statements(source, use), names, carriers[0].upstream
        )
        if not statements:
            return
        description = f"compute {_listed(carriers)} again for each step"
        crossed = [
            each
            for each in flow.earlier_statements(source, use)
            if source.start(each) > source.start(statements[0])
        ]
        is_next_door = loop is not None and all(
            source.block_of(each) is source.block_of(loop) for each in statements
        )
        if is_next_door and recomputing.can_move(project, statements, crossed):
            yield _Cut(
                recomputing.moved(source, statements, use, before=True), description, keeps_first_loss=False
            )
        else:
            again = source.lines_before(use, *recomputing.repeated(source, statements))
            yield _Cut((again,), description, keeps_first_loss=False)

    def _first_use(self, carriers: Sequence[CarriedTensor], loop: Loop | None) -> Statement | None:
        source = self._source
        places = {recomputing.place_of(carrier.name) for carrier in carriers}
        later = [statement for around in self._around for statement in flow.statements_after(source, around)]
        for statement in source.block_of(loop.body.body[0]) if loop else later:
            if not places.isdisjoint(recomputing.effects(self._project, statement).loads):
                return statement
        return None

    def _detached_once(self, carrier: CarriedTensor) -> Iterator[_Cut]:
        source, name = self._source, carrier.name
        made = flow.definition(source, self._loop or self._around[0], name)
        if (
            made
            and carrier.form == "tensor"
            and len(syntax.bindings(made[0])) == 1
            and not self._is_trained_before(made[0], name)
        ):
            yield _Cut(source.call_method(made[1], "detach()"), f"detach `{name}` where it is made", carrier)
        elif self._loop is not None:
            steady = [
                loop for loop in source.loops_around(self._around[0]) if not self._assigns(loop, carrier)
            ]
            for loop in steady[-1:]:
                yield _Cut(
                    (source.lines_before(loop, _detach(carrier, name)),),
                    f"detach `{name}` before the loop",
                    carrier,
                )

    def _is_trained_before(self, made: Statement, name: str) -> bool:
        """Whether another backward pass, between its making and the loop, may need its graph."""
        source = self._source
        between = flow.earlier_statements(source, self._loop or self._around[0])
        return any(
            source.start(each) > source.start(made) and recomputing.trains(source, each) for each in between
        )


def _calls_own_method_on_state(project: Project, statement: Statement, names: Sequence[str]) -> bool:
    """A layer may keep its state in an attribute that the statement does not name."""
    source = project.source_of(statement)
    return any("." in name and not flow.assigns(source, statement, name) for name in names)


def _in_own_class(fault: Fault, project: Project, carrier: CarriedTensor) -> Iterator[_Cut]:
    """For an attribute: in the methods that assign it and read it, wherever the steps are taken."""
    if "." not in carrier.name:
        return
    attribute = syntax.last_name(carrier.name)
    for frame in fault.saved:
        source = project[frame.site.unit]
        node = source.first_node_at(frame.site)
        method = source.scope(node) if node else None
        if not isinstance(method, cst.FunctionDef) or not defined.is_method(project, method):
            continue
        name = f"{syntax.parameters(method)[0]}.{attribute}"
        lines = [
            line for line in source.find(method, cst.SimpleStatementLine) if flow.assigns(source, line, name)
        ]
        if lines and method.name.value == "__init__":
            yield from _of_constructor(project, lines[-1], carrier, name)
        elif lines:
            changes = (source.lines_after(lines[-1], _detach(carrier, name)),)
            yield _Cut(changes, f"detach `{name}` once it is made", carrier, keeps_first_step=True)
            if first := _first_reader(source, method, name):
                guarded = f"if {name} is not None:", source.module.default_indent + _detach(carrier, name)
                yield _Cut(
                    (source.lines_before(first, *guarded),),
                    f"detach `{name}` before it is used",
                    carrier,
                    True,
                )


def _first_reader(source: Source, method: cst.FunctionDef, name: str) -> Statement | None:
    for statement in method.body.body:
        if isinstance(statement, Statement) and name in map(
            syntax.dotted, source.find(statement, cst.Attribute)
        ):
            return statement
    return None


def _of_constructor(project: Project, line: Statement, carrier: CarriedTensor, name: str) -> Iterator[_Cut]:
    """A tensor that the constructor computes from parameters is computed by each method that reads it."""
    source = project.source_of(line)
    owner = source.enclosing(line, cst.ClassDef)
    pairs = syntax.bindings(line)
    if owner is None or len(pairs) != 1:
        return
    constructor = source.scope(line)
    uses_locals = flow.reads(source, pairs[0][1]) & (
        flow.local_names(source, constructor) - {syntax.root(name)}
    )
    draws = any(syntax.callee(call) in operations.RANDOM for call in source.find(line, cst.Call))
    if carrier.networks and not uses_locals and not draws:
        methods = [method for method in source.find(owner, cst.FunctionDef) if method is not constructor]
        readers = filter(None, (_first_reader(source, method, name) for method in methods))
        changes = tuple(source.lines_before(reader, *source.lines_of(line)) for reader in readers)
        if changes:
            yield _Cut(changes, f"compute `{name}` again where it is used", keeps_first_step=True)
    if carrier.form == "tensor":
        yield _Cut(source.call_method(pairs[0][1], "detach()"), f"detach `{name}` where it is made", carrier)
