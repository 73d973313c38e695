"""Which parameters an expression in a training loop leads to, by what its names held in the run."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.memory.behaviour import behaviour
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.training.optimizers import construction
from depinplace_codemods.facts.training import Names, Parameters, Role
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project

EVERY: Parameters = frozenset([-1])  # stands for parameters that are not known
_LIST_PARAMETERS = ("parameters", "named_parameters")
_PASS_ON = operations.VIEWS | operations.READ_ITEMS | operations.RETURN_SELF | {"buffers", "named_buffers"}


def overlap(first: Parameters | set[int], second: Parameters | set[int]) -> bool:
    if not first or not second:
        return False
    return not EVERY.isdisjoint(first) or not EVERY.isdisjoint(second) or not first.isdisjoint(second)


@dataclass(frozen=True)
class Holding:
    role: Role = Role.OTHER
    parameters: Parameters = frozenset()
    path: str = ""  # under which the run knew it
    is_known: bool = True
    is_whole: bool = False  # it stands for all these parameters, not for some of them
    shows_gradients: bool = True  # a `state_dict` does not

    @property
    def at_most(self) -> Parameters:
        return self.parameters if self.is_known else EVERY

    def part(self) -> Holding:
        return replace(self, path="", is_whole=False)


UNKNOWN = Holding(is_known=False)
NO_PARAMETERS = Holding()


def joined(holdings: list[Holding]) -> Holding:
    relevant = [holding for holding in holdings if holding.parameters or not holding.is_known]
    if len(relevant) == 1:
        return replace(relevant[0], path="")
    roles = {holding.role for holding in relevant}
    return Holding(
        roles.pop() if len(roles) == 1 else Role.OTHER,
        frozenset().union(*(holding.parameters for holding in relevant)),
        is_known=all(holding.is_known for holding in relevant),
        is_whole=all(holding.is_whole for holding in relevant),
    )


@dataclass
class Variables:
    """Those of the frame that the run saw, or of a function that it calls."""

    project: Project
    names: Names
    home: cst.CSTNode  # the scope of that frame
    bound: dict[str, Holding] = field(default_factory=dict)
    loop_variables: set[str | None] = field(default_factory=set)  # among those that are bound

    def holding_of(self, node: cst.BaseExpression) -> Holding:
        match node:
            case _ if syntax.is_constant(node):
                return NO_PARAMETERS
            case cst.Name():
                return self._variable(node)
            case cst.Attribute() if self._is_constant(node):
                return NO_PARAMETERS
            case cst.Attribute():
                return self._below(self.holding_of(node.value), f".{node.attr.value}")
            case cst.Subscript():
                return self._item(node)
            case cst.Call():
                return self._result(node)
            case cst.List() | cst.Tuple():
                return joined([self.holding_of(element.value) for element in node.elements])
            case cst.IfExp():
                return joined([self.holding_of(node.body), self.holding_of(node.orelse)]).part()
            case cst.ListComp() | cst.GeneratorExp():
                inner = replace(self, bound=dict(self.bound))
                inner.bind_comprehension(node.for_in)
                return inner.holding_of(node.elt).part()
            case cst.BinaryOperation(operator=cst.Add()):
                parts = [self.holding_of(node.left), self.holding_of(node.right)]
                return joined([part for part in parts if part.role is Role.PARAMETER_LIST])
        return NO_PARAMETERS

    def _is_constant(self, attribute: cst.Attribute) -> bool:
        """A setting on the class is no attribute of the object that the run saw."""
        made = defined.definitions(self.project, attribute)
        return bool(made) and all(isinstance(value, cst.BaseNumber | cst.BaseString) for value in made)

    def bind(self, left: cst.BaseExpression, holding: Holding) -> None:
        for target in syntax.targets(left):
            if isinstance(target, cst.Name):
                self.bound[target.value] = holding

    def bind_items(self, left: cst.BaseExpression, iterated: cst.BaseExpression) -> None:
        """A loop's variable stands for all the items, as the loop comes to each."""
        is_zip = isinstance(iterated, cst.Call) and syntax.dotted(iterated.func) == "zip"
        if isinstance(iterated, cst.Call) and is_zip and isinstance(left, cst.Tuple):
            for element, argument in zip(left.elements, iterated.args, strict=False):
                self.bind_items(element.value, argument.value)
            return
        container = self.holding_of(iterated)
        role = self._role_of_items(container)
        self.bind(left, replace(container, role=role, path=""))
        self.loop_variables.update(map(syntax.dotted, syntax.targets(left)))

    def rounds(self, left: cst.BaseExpression, iterated: cst.BaseExpression) -> list[dict[str, Holding]]:
        """What a loop's variables hold in each round. Empty unless the run has named all the items."""
        function = syntax.dotted(iterated.func) if isinstance(iterated, cst.Call) else None
        if isinstance(iterated, cst.Call) and function == "enumerate" and isinstance(left, cst.Tuple):
            return self.rounds(left.elements[-1].value, iterated.args[0].value)
        container = self.holding_of(iterated)
        if not isinstance(left, cst.Name) or not container.path:
            return []
        items: list[Holding] = []
        while (path := f"{container.path}[{len(items)}]") in self.names:
            items.append(self._named(path))
        is_complete = frozenset().union(*(item.parameters for item in items)) == container.parameters
        return [{left.value: item} for item in items] if is_complete else []

    def bind_comprehension(self, loop: cst.CompFor | None) -> None:
        while loop is not None:
            self.bind_items(loop.target, loop.iter)
            loop = loop.inner_for_in

    def _role_of_items(self, container: Holding) -> Role:
        if container.role is Role.PARAMETER_LIST:
            return Role.PARAMETER
        if container.role is not Role.OTHER or not container.path:
            return container.role
        roles = set()
        for path, named in self.names.items():
            key = path.removeprefix(f"{container.path}[")
            if key != path and key.find("]") == len(key) - 1:
                roles.add(named.role)
        return roles.pop() if len(roles) == 1 else Role.OTHER

    def _named(self, path: str) -> Holding:
        if path not in self.names:
            return UNKNOWN
        return Holding(self.names[path].role, self.names[path].parameters, path, is_whole=True)

    def _variable(self, name: cst.Name) -> Holding:
        if name.value in self.bound:
            return self.bound[name.value]
        source = self.project.source_of(name)
        if source.unit.path != self.project.source_of(self.home).unit.path:
            return UNKNOWN
        if source.scope(name) is not self.home:
            is_local = name.value in flow.local_names(source, source.scope(name))
            return UNKNOWN if is_local else self._named(name.value)
        # The run saw one moment. A variable that is assigned again may have held something else here.
        if made := flow.definition(source, name, name.value):
            is_alias = syntax.dotted(made[1]) is not None and len(syntax.bindings(made[0])) == 1
            if is_alias or name.value not in self.names:
                return self.holding_of(made[1])
        named = self._named(name.value)
        if named.role is Role.OPTIMIZER and (others := self._other_optimizers(name)):
            return joined([named, *others]).part()
        is_reused = len(defined.assignments(source, name)) > 1 and bool(source.loops_around(name))
        if is_reused and named.parameters and made and source.loops_around(made[0]):
            return UNKNOWN
        return named

    def _other_optimizers(self, name: cst.Name) -> list[Holding]:
        """Those that the run has built too, and that another configuration may put into this variable."""
        own = self.names[name.value].parameters
        made = defined.definitions(self.project, name)
        others = [path for path, named in self.names.items() if named.built_at and named.parameters != own]
        return [self._named(path) for path in others if construction(self.project, self.names[path]) in made]

    def _below(self, owner: Holding, step: str) -> Holding:
        if owner.path and owner.path + step in self.names:
            return self._named(owner.path + step)
        if owner.path and owner.role is Role.OTHER and owner.parameters and step.startswith("."):
            return UNKNOWN  # it was None, or did not exist
        return replace(owner.part(), role=Role.OTHER, is_whole=step == ".param_groups" and owner.is_whole)

    def _item(self, item: cst.Subscript) -> Holding:
        container = self.holding_of(item.value)
        key = syntax.constant_key(item)
        if key and container.path + key in self.names:
            return self._named(container.path + key)
        return replace(container.part(), role=self._role_of_items(container))

    def _result(self, call: cst.Call) -> Holding:
        name, owner = syntax.callee(call), syntax.receiver(call)
        installed = defined.installed_name(self.project, call.func)
        if syntax.last_name(installed) in operations.COLLECTIONS | {"filter", "next"}:
            return joined([self.holding_of(argument.value) for argument in call.args])
        if installed or self.holding_of(call.func).role is Role.NETWORK:
            return NO_PARAMETERS
        if self._makes_new_tensor(call):
            return NO_PARAMETERS
        if owner is None:
            return UNKNOWN
        receiver = self.holding_of(owner)
        if name in _LIST_PARAMETERS:
            return replace(receiver, role=Role.PARAMETER_LIST, path="")
        if name == "state_dict":
            return replace(receiver.part(), role=Role.OTHER, shows_gradients=False)
        if name in ("values", "items"):
            return receiver
        if name in _PASS_ON or syntax.is_in_place(call):
            return receiver.part()
        return NO_PARAMETERS if name in operations.TENSOR_METHODS or not receiver.parameters else UNKNOWN

    def _makes_new_tensor(self, call: cst.Call) -> bool:
        """One of the project's functions, which hands on nothing that it was given or has found."""
        does = behaviour(self.project, call)
        return not (does.returns or does.returns_held or does.returns_container)
