"""Cuts in one frame of the optimizer's step, for the tensors that this frame can name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.training import recomputing
from depinplace_codemods.facts.faults import Fault, Kind
from depinplace_codemods.facts.training import CarriedTensor, Form
from depinplace_codemods.rules.cut_graph.cuts import Cut, can_detach, detaching
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.tree import Loop, Statement


class AroundStep:
    def __init__(self, fault: Fault, project: Project, depth: int, may_recompute: bool) -> None:
        assert fault.backward is not None
        self._fault, self._project, self._depth, self._may_recompute = fault, project, depth, may_recompute
        self._backward_sites = [frame.site for frame in fault.backward.stack]
        self._site = fault.written[depth].site
        self._source = source = project[self._site.unit]
        node = source.first_node_at(self._site)
        self._around = self._from_update(source.statements_around(node)) if node else []
        self._loop = next(iter(source.loops_around(self._around[0])), None) if self._around else None

    def _from_update(self, around: list[Statement]) -> list[Statement]:
        """A step by hand is the whole loop over the parameters, with the `no_grad` around it."""
        source = self._source
        backward_lines = {site.line for site in self._backward_sites if site.unit == source.unit}
        for index, statement in enumerate(around):
            if not backward_lines.isdisjoint(source.line_range(statement)):
                is_by_hand = index > 1 and all(
                    isinstance(each, cst.For | cst.With) for each in around[1:index]
                )
                return around[index - 1 :] if is_by_hand else around
        return around

    def cuts(self, carriers: Sequence[CarriedTensor]) -> list[Cut]:
        if not self._around or not self._trains_here():
            return []
        found: list[Cut] = []
        state, reused = [], []
        for carrier in carriers:
            if carrier.depth != self._depth or not self._is_read_later(carrier):
                continue
            if self._is_renewed(carrier):
                state.append(carrier)
            elif self._may_recompute and (carrier.sole_path or not self._is_next_round()):
                reused.append(carrier)
            else:
                found += self._detached_once(carrier)
        return [*found, *self._of_state(state), *self._for_each_step(reused)]

    def _trains_here(self) -> bool:
        """A library's `fit` holds all the steps, so nothing can be put between them."""
        holds_backward = any(site.span == self._site.span for site in self._backward_sites)
        return self._loop is not None or not holds_backward

    def _is_read_later(self, carrier: CarriedTensor) -> bool:
        is_attribute = "." in carrier.name
        return is_attribute or flow.reader_after(self._source, self._around[0], carrier.name) is not None

    def _is_next_round(self) -> bool:
        """Whether the backward pass at fault stands above the step, and so belongs to the next round."""
        source, write = self._source, self._around[0]
        scope = source.scope(write)
        first_line = 0 if scope is source.module else source.start(scope)[0]
        above = range(first_line, source.last_line(write) + 1)
        return any(site.unit == source.unit and site.line in above for site in self._backward_sites)

    def _is_renewed(self, carrier: CarriedTensor) -> bool:
        """Whether each round gives it a new value."""
        if self._loop is None:
            function = self._source.scope(self._around[0])
            return carrier.rebound or (self._is_next_round() and self._assigns(function, carrier))
        if self._assigns(self._loop, carrier):
            return self._is_next_round()
        return carrier.rebound

    def _assigns(self, node: cst.CSTNode, carrier: CarriedTensor) -> bool:
        augmented = [statement.target for statement in self._source.find(node, cst.AugAssign)]
        return flow.assigns(self._source, node, carrier.name) or carrier.name in map(syntax.dotted, augmented)

    def _step(self) -> Statement:
        """The write, or the step that follows where the write is the backward pass that frees the graph."""
        write = self._around[0]
        if self._fault.kind is Kind.FREED:
            for statement in flow.statements_after(self._source, write):
                if any(syntax.callee(call) == "step" for call in self._source.find(statement, cst.Call)):
                    return statement
        return write

    def _last_step(self, carriers: Sequence[CarriedTensor]) -> Statement:
        """Several optimizers may step the network behind a tensor. It is cut once, below all of them."""
        source, step = self._source, self._step()
        for other in self._other_steps({carrier.name for carrier in carriers}):
            blocks = [source.block_of(statement) for statement in source.statements_around(other)]
            for own in source.statements_around(step):
                if source.block_of(own) in blocks:
                    beside = source.statements_around(other)[blocks.index(source.block_of(own))]
                    step = max(own, beside, key=source.start)
                    break
        return step

    def _other_steps(self, names: set[str]) -> Iterator[cst.CSTNode]:
        """Those in the same loop that one of these tensors outlives too."""
        source = self._source
        for other in self._project.faults:
            for carrier in other.carriers:
                site = other.written[carrier.depth].site
                if carrier.name not in names or site.unit != source.unit or site.span == self._site.span:
                    continue
                node = source.first_node_at(site)
                if node and self._loop and next(iter(source.loops_around(node)), None) is self._loop:
                    yield node

    # Tensors that each round hands to the next

    def _of_state(self, carriers: Sequence[CarriedTensor]) -> Iterator[Cut]:
        step = self._last_step(carriers)
        remade: list[CarriedTensor] = []
        statements: list[Statement] = []
        for carrier in carriers:
            if making := self._made_this_round([*remade, carrier], step):
                remade.append(carrier)
                statements = making
            elif can_detach(carrier):
                after = self._source.lines_after(step, detaching(self._project, carrier, carrier.name))
                yield Cut(
                    (after,), f"detach `{carrier.name}` after each step", carrier, keeps_first_step=True
                )
        if remade:
            yield self._after_step(remade, statements, step)

    def _made_this_round(self, carriers: Sequence[CarriedTensor], step: Statement) -> list[Statement] | None:
        """The statements to run again. None for recurrent state, and for what a running sum takes in."""
        source, latest = self._source, carriers[-1]
        if not self._may_recompute or not latest.networks or self._is_accumulated(latest, step):
            return None
        inside = set(source.walk(self._loop or source.scope(step)))
        before = [statement for statement in flow.earlier_statements(source, step) if statement in inside]
        names = [carrier.name for carrier in carriers]
        statements = recomputing.forward_pass(self._project, before, names, carriers[0].upstream)
        # An attribute that a statement sets only through a call is a layer's own state, and a call advances it.
        for name in names:
            if "." in name and not all(flow.assigns(source, each, name) for each in statements or ()):
                return None
        return statements

    def _is_accumulated(self, carrier: CarriedTensor, step: Statement) -> bool:
        """As `z` in `mean = 0.9 * mean + 0.1 * z`, below the step."""
        source = self._source
        for statement in flow.statements_after(source, step):
            for line in source.find(statement, (cst.Assign, cst.AugAssign)):
                assert isinstance(line, cst.Assign | cst.AugAssign)
                read = set(map(syntax.dotted, source.walk(line.value)))
                assigned = {syntax.dotted(target) for target, _ in syntax.bindings(line)} - {None}
                if carrier.name in read and (isinstance(line, cst.AugAssign) or assigned & read):
                    return True
        return False

    def _after_step(
        self, carriers: Sequence[CarriedTensor], statements: list[Statement], step: Statement
    ) -> Cut:
        source = self._source
        in_same_block = all(source.block_of(statement) is source.block_of(step) for statement in statements)
        if in_same_block and self._can_move(statements, step):
            moved = recomputing.moved(source, statements, step, before=False)
            return Cut(moved, f"compute {_listed(carriers)} after the step", keeps_first_loss=False)
        again = source.lines_after(step, *recomputing.repeated(source, statements))
        return Cut((again,), f"compute {_listed(carriers)} again after the step", keeps_first_step=True)

    def _can_move(self, statements: Sequence[Statement], down_to: Statement) -> bool:
        return recomputing.can_move(self._project, statements, self._between(statements[0], down_to))

    def _between(self, first: Statement, last: Statement) -> list[Statement]:
        source = self._source
        earlier = flow.earlier_statements(source, last)
        return [statement for statement in earlier if source.start(statement) > source.start(first)]

    # Tensors that are made once, and serve several steps

    def _for_each_step(self, carriers: Sequence[CarriedTensor]) -> Iterator[Cut]:
        source = self._source
        loop = self._loop if self._is_next_round() else None
        use = self._first_use(carriers, loop)
        if use is None:
            return
        names = [carrier.name for carrier in carriers]
        before = flow.earlier_statements(source, use)
        statements = recomputing.forward_pass(self._project, before, names, carriers[0].upstream)
        if not statements:
            return
        is_beside_loop = loop and all(source.block_of(each) is source.block_of(loop) for each in statements)
        if is_beside_loop and self._can_move(statements, use):
            changes = recomputing.moved(source, statements, use, before=True)
        else:
            changes = (source.lines_before(use, *recomputing.repeated(source, statements)),)
        yield Cut(changes, f"compute {_listed(carriers)} again for each step", keeps_first_loss=False)

    def _first_use(self, carriers: Sequence[CarriedTensor], loop: Loop | None) -> Statement | None:
        """In the loop, or else after the step."""
        source = self._source
        if loop:
            statements = source.block_of(loop.body.body[0])
        else:
            statements = [each for around in self._around for each in flow.statements_after(source, around)]
        places = {recomputing.place_of(carrier.name) for carrier in carriers}
        for statement in statements:
            if not places.isdisjoint(recomputing.effects(self._project, statement).loads):
                return statement
        return None

    def _detached_once(self, carrier: CarriedTensor) -> Iterator[Cut]:
        source, name = self._source, carrier.name
        if value := self._detachable_value(carrier):
            yield Cut(source.call_method(value, "detach()"), f"detach `{name}` where it is made", carrier)
            return
        loops = [loop for loop in source.loops_around(self._around[0]) if not self._assigns(loop, carrier)]
        if loops and can_detach(carrier):
            before_outermost = source.lines_before(loops[-1], detaching(self._project, carrier, name))
            yield Cut((before_outermost,), f"detach `{name}` before the loop", carrier)

    def _detachable_value(self, carrier: CarriedTensor) -> cst.BaseExpression | None:
        """The expression that makes a tensor, unless a backward pass before the loop may need its graph."""
        start = self._loop or self._around[0]
        made = flow.definition(self._source, start, carrier.name)
        if made is None or carrier.form is not Form.TENSOR:
            return None
        statement, value = made
        is_trained = any(recomputing.trains(self._source, each) for each in self._between(statement, start))
        return value if len(syntax.bindings(statement)) == 1 and not is_trained else None


def _listed(carriers: Sequence[CarriedTensor]) -> str:
    return ", ".join(f"`{carrier.name}`" for carrier in carriers)
