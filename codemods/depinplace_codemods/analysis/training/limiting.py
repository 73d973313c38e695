"""Spells the parameters that a backward pass is for, so that the list holds in other configurations too.

They are those of the optimizers that step next. An optimizer's own `param_groups` is always right.
`generator.parameters()` reads better, and is taken where the optimizer is built from a fixed list.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names import mentions
from depinplace_codemods.analysis.names.values import values
from depinplace_codemods.analysis.training import cutting, freezing, optimizers
from depinplace_codemods.analysis.training.effect_reader import effects_of
from depinplace_codemods.analysis.training.effects import Action, Event
from depinplace_codemods.edits import Obstacle, Splice
from depinplace_codemods.facts.faults import Backward
from depinplace_codemods.facts.training import Named, Names, Parameters, Role, Training
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project

_MOST_PARTS = 4
_CHANGES_GROUPS = r"""param_groups\s*(\.|\+?=(?!=))|(?<!\bin group)\[['"]params['"]\]"""


class _Part(NamedTuple):
    path: str
    role: Role


class Limit(NamedTuple):
    listed: str  # an expression for the list of parameters
    iterable: str  # the same for a loop, which needs no list
    parameters: Parameters
    obstacle: Obstacle | None
    may_be_empty: Obstacle | None

    def added_to(self, project: Project, call: cst.Call) -> Splice:
        # An empty list raises, and None means every parameter. A pass that ends at the loss reaches none.
        loss = _loss_variable(call) if self.may_be_empty else None
        listed = f"{self.listed} or [{loss}]" if loss else self.listed
        return project.source_of(call).add_argument(call, f"inputs={listed}")


def limit(
    project: Project, backward: Backward, names: Names, call: cst.Call, wanted: Parameters | None
) -> Limit | None:
    """`wanted` is what the run saw stepped after the call, if it has looked."""
    if syntax.keyword(call, "inputs") or any(argument.star for argument in call.args):
        return None
    training = backward.training
    speller = _Speller(project, training, names, call)
    steps = [use for use in _next_uses(project, names, call) if _is_local_step(project, use, call)]
    parts: list[_Part] = []
    parameters: Parameters = frozenset()
    for step in steps:
        assert step.optimizer is not None
        parts += speller.of_optimizer(project.source_of(call).code(step.optimizer), step.target.path)
        parameters |= step.target.parameters if step.target.is_known else wanted or frozenset()
    if wanted and not wanted <= parameters:
        parts, parameters = speller.of_parameters(wanted)
        steps = []
    if not parts or not parameters:
        return None
    # Whichever optimizer these steps have, the list holds its parameters.
    served = [step.node for step in steps if isinstance(step.node, cst.Call)]
    has_unbuilt = False
    for skipped, optimizer in cutting.open_steps(project, names, call):
        if skipped in served or optimizers.has_run(project, training.lines_stepped, skipped):
            continue
        if extra := speller.of_unbuilt(optimizer):
            has_unbuilt = True
            served.append(skipped)
            parts += extra
            parameters = parameters.union(*(names[part.path].parameters for part in extra))
    may_be_frozen = has_unbuilt or bool(parameters & training.frozen) or freezing.may_freeze(project)
    listed, iterable = _listed(list(dict.fromkeys(parts)), may_be_frozen)
    obstacle = cutting.obstacle(project, backward, names, call, parameters, served)
    may_be_empty = freezing.may_freeze_all(project, names, parameters - training.frozen)
    if _loss_variable(call) is None:
        obstacle = obstacle or may_be_empty
    return Limit(listed, iterable, parameters, obstacle or _reentrant_checkpoint(project), may_be_empty)


def _reentrant_checkpoint(project: Project) -> Obstacle | None:
    """It raises in a backward pass that has `inputs=`, and in `autograd.grad`."""
    for name in ("checkpoint", "checkpoint_sequential"):
        for source in project.loaded_with(name, rf"\b{name}\("):
            for call in source.find(source.module, cst.Call):
                if defined.installed_name(project, call.func) != f"torch.utils.checkpoint.{name}":
                    continue
                flag = syntax.keyword(call, "use_reentrant")
                if flag is None or syntax.dotted(flag.value) != "False":
                    return Obstacle(
                        "a reentrant checkpoint needs a whole backward pass", source.site_of(call)
                    )
    return None


def _loss_variable(call: cst.Call) -> str | None:
    """`loss` in `loss.backward()`, `scaler.scale(loss).backward()` and `self.manual_backward(loss)`."""
    has_loss_first = bool(call.args) and not call.args[0].keyword
    loss = call.args[0].value if has_loss_first else syntax.receiver(call)
    if isinstance(loss, cst.Call) and syntax.callee(loss) == "scale" and loss.args:
        loss = loss.args[0].value
    return syntax.dotted(loss)


def _next_uses(project: Project, names: Names, call: cst.Call) -> Iterator[Event]:
    """Up to the next backward pass."""
    source = project.source_of(call)
    for around in source.statements_around(call):
        for statement in flow.statements_after(source, around):
            for event in effects_of(project, names, statement).events:
                if event.action is Action.ADD:
                    return
                yield event
        if isinstance(source.parent(source.parents[around]), cst.For | cst.While):
            return


def _is_local_step(project: Project, event: Event, call: cst.Call) -> bool:
    """A step whose optimizer the backward call can name too."""
    source = project.source_of(call)
    if event.optimizer is None or project.source_of(event.node).scope(event.node) is not source.scope(call):
        return False
    same_loops = set(source.loops_around(event.node)) <= set(source.loops_around(call))
    is_there = event.target.is_known or event.branches <= source.branches_around(call)
    return same_loops and is_there and not source.find(event.optimizer, cst.Call)


def _listed(parts: Sequence[_Part], may_be_frozen: bool) -> tuple[str, str]:
    """As a list, and as anything that a loop can run over."""
    condition = " if p.requires_grad" if may_be_frozen else ""
    if all(part.role is Role.OPTIMIZER for part in parts):
        groups = " + ".join(f"{part.path}.param_groups" for part in parts)
        comprehension = f'[p for group in {groups} for p in group["params"]{condition}]'
        return comprehension, comprehension
    if len(parts) == 1 and parts[0].role is not Role.PARAMETER:
        iterable = _items(parts[0]).removeprefix("*")
        as_list = iterable if parts[0].role is Role.PARAMETER_LIST else f"list({iterable})"
    else:
        iterable = as_list = f"[{', '.join(map(_items, parts))}]"
    if may_be_frozen:
        iterable = as_list = f"[p for p in {iterable}{condition}]"
    return as_list, iterable


def _items(part: _Part) -> str:
    """As it stands in a list display."""
    if part.role is Role.NETWORK:
        return f"*{part.path}.parameters()"
    if part.role is Role.OPTIMIZER:
        return f'*[p for group in {part.path}.param_groups for p in group["params"]]'
    return part.path if part.role is Role.PARAMETER else f"*{part.path}"


class _Speller:
    def __init__(self, project: Project, training: Training, names: Names, call: cst.Call) -> None:
        self._project, self._training, self._names = project, training, names
        self._source = source = project.source_of(call)
        self._scope = source.scope(call)
        # The run saw one round. These may name another agent in the next.
        self._varying: set[str | None] = set()
        for loop in source.loops_around(call):
            self._varying.update(map(syntax.dotted, syntax.targets(getattr(loop, "target", loop))))
        if isinstance(self._scope, cst.FunctionDef):
            self._varying.update(syntax.parameters(self._scope))

    def of_optimizer(self, spelled: str, path: str) -> list[_Part]:
        plain = self._as_built(path) if path == spelled else []
        return plain or [_Part(spelled, Role.OPTIMIZER)]

    def of_parameters(self, wanted: Parameters) -> tuple[list[_Part], Parameters]:
        """Where the step is in another function, or is done by hand."""
        frozen = self._training.frozen
        for path, named in self._candidates():
            if named.role is Role.OPTIMIZER and named.parameters - frozen == wanted:
                return self.of_optimizer(path, path), named.parameters
        if self._training.lines_stepped:
            return [], frozenset()
        return self._cover(wanted, self._candidates()), wanted

    def of_unbuilt(self, optimizer: cst.BaseExpression) -> list[_Part]:
        """What an optimizer of another configuration would step. Empty unless the backward call can name it all."""
        project = self._project
        unbuilt = optimizers.unbuilt(project, self._training)
        parts = []
        for built in values(project, optimizer):
            if isinstance(built, cst.Name) and built.value == "None":
                continue
            if not isinstance(built, cst.Call) or built not in unbuilt or self._groups_may_grow():
                return []
            listed = built.args[0].value
            held = optimizers.paths_in(project, listed)
            if not _is_fixed_list(project, listed) or not all(map(self._is_at_hand, held)):
                return []
            for node in held:
                path = syntax.dotted(node) or ""
                is_tensor = isinstance(project.parent(node), cst.Element)  # the run misses one that is frozen
                parts.append(_Part(path, Role.PARAMETER if is_tensor else self._names[path].role))
        return parts if all(part.role is not Role.OTHER for part in parts) else []

    def _is_at_hand(self, node: cst.BaseExpression) -> bool:
        """Whether a variable is set once for all configurations, and means the same at the backward call."""
        project, source = self._project, self._source
        named = self._names.get(syntax.dotted(node) or "")
        if not isinstance(node, cst.Name) or named is None or named.parameters & self._training.updated:
            return False
        if project.source_of(node) is not source or source.scope(node) is not self._scope:
            return False
        made = list(defined.definitions(project, node))
        if len(made) != 1 or not isinstance(made[0], cst.Call):
            return False
        return not project.source_of(made[0]).branches_around(made[0])

    def _groups_may_grow(self) -> bool:
        project = self._project
        return bool(project.units_with("add_param_group")) or project.has_text(
            "param_groups", _CHANGES_GROUPS
        )

    def _candidates(self) -> list[tuple[str, Named]]:
        """An item with a constant index stays the same in every round, so it is left out."""
        found = [(path, named) for path, named in self._names.items() if "[" not in path and named.parameters]
        return sorted(found, key=lambda candidate: syntax.root(candidate[0]) not in self._varying)

    def _as_built(self, optimizer: str) -> list[_Part]:
        named = self._names[optimizer]
        given = self._given_to(named)
        if given is None:
            return []
        owner = optimizer.rpartition(".")[0]
        if self._project.source_of(given).code(given) == "self.parameters()" and owner in self._names:
            # The network keeps its own optimizer.
            return self._cover(named.parameters, [(owner, self._names[owner])])
        spelled = {name.value for name in self._project.source_of(given).find(given, cst.Name)}
        root = syntax.root(optimizer)
        candidates = []
        for path, other in self._candidates():
            is_alike = (syntax.root(path) in self._varying) == (root in self._varying)
            if is_alike and syntax.last_name(path) in spelled:
                candidates.append((path, other))
        candidates.sort(key=lambda candidate: syntax.root(candidate[0]) != root)
        if isinstance(given, cst.Name | cst.Attribute):  # the same list holds whatever was put into it
            lists = [candidate for candidate in candidates if candidate[1].role is Role.PARAMETER_LIST]
            if parts := self._cover(named.parameters, lists):
                return parts
        if not _is_fixed_list(self._project, given) or _may_be_rebound(self._project, given):
            return []
        return self._cover(
            named.parameters, candidates or self._candidates() if root not in self._varying else candidates
        )

    def _given_to(self, optimizer: Named) -> cst.BaseExpression | None:
        """An optimizer's parameters, if the source shows them all in one place."""
        project = self._project
        built = optimizers.construction(project, optimizer)
        given = syntax.argument(built, "params", 0) if built else None
        if built is None or given is None or self._groups_may_grow():
            return None
        scope = project.source_of(built).scope(built)
        for rival in optimizers.rivals(project, self._training, built):
            its_own = syntax.argument(rival, "params", 0)
            is_beside = project.source_of(rival).scope(rival) is scope
            if not is_beside or its_own is None or not its_own.value.deep_equals(given.value):
                return None
        return given.value

    def _cover(self, wanted: Parameters, candidates: Sequence[tuple[str, Named]]) -> list[_Part]:
        """The fewest names that hold exactly these parameters."""
        frozen = self._training.frozen
        missing = wanted - frozen
        parts = []
        for path, named in sorted(candidates, key=lambda candidate: -len(candidate[1].parameters)):
            own = named.parameters - frozen
            if named.role in (Role.NETWORK, Role.PARAMETER_LIST, Role.PARAMETER) and own and own <= missing:
                parts.append(_Part(path, named.role))
                missing -= own
        return parts if not missing and len(parts) <= _MOST_PARTS else []


def _is_fixed_list(project: Project, node: cst.BaseExpression) -> bool:
    """Whether it always names the same networks, as `G.parameters()` does."""
    match node:
        case cst.Call() if syntax.callee(node) == "parameters":
            return not node.args and syntax.dotted(syntax.receiver(node)) is not None
        case cst.Call() if syntax.callee(node) in ("list", "chain"):
            return all(_is_fixed_list(project, argument.value) for argument in node.args)
        case cst.BinaryOperation():
            return _is_fixed_list(project, node.left) and _is_fixed_list(project, node.right)
        case cst.List() | cst.Tuple():
            return all(_is_fixed_element(project, element) for element in node.elements)
        case cst.Name():
            made = list(defined.definitions(project, node))
            if len(made) != 1 or not isinstance(made[0], cst.BaseExpression):
                return False
            is_changed = any(_may_grow(project, access) for access in mentions.accesses(project, node))
            return not is_changed and _is_fixed_list(project, made[0])
    return False


def _may_be_rebound(project: Project, listed: cst.BaseExpression) -> bool:
    """Whether a network's name may get another value once the optimizer is built."""
    source = project.source_of(listed)
    for network in optimizers.paths_in(project, listed):
        for value in defined.step(project, network) or ():
            is_beside = isinstance(value, cst.CSTNode) and project.source_of(value).scope(
                value
            ) is source.scope(listed)
            if (
                not is_beside
                or not isinstance(value, cst.BaseExpression)
                or source.start(value) < source.start(listed)
            ):
                continue
            if defined.definitions(project, value) != defined.definitions(
                project, network
            ):  # else it is a wrapper
                return True
    return False


def _is_fixed_element(project: Project, element: cst.BaseElement) -> bool:
    if isinstance(element, cst.StarredElement):
        return _is_fixed_list(project, element.value)
    return syntax.dotted(element.value) is not None


def _may_grow(project: Project, access: cst.CSTNode) -> bool:
    parent = project.parent(access)
    return isinstance(parent, cst.Attribute) and parent.attr.value in operations.ADD_ONE | operations.ADD_MANY
