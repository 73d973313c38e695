"""Reads what a statement of a training loop may do, on any of its paths.

Calls of the project's functions are followed, through every subclass. Installed code is taken to touch only
what it is given. A call that cannot be told may do anything.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.memory.behaviour import is_tensor_method
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names import reflection, uses
from depinplace_codemods.analysis.names.methods import implicit_calls, methods_named
from depinplace_codemods.analysis.names.values import values
from depinplace_codemods.analysis.training import other_names
from depinplace_codemods.analysis.training.effects import BACKWARDS, Action, Effects, Event
from depinplace_codemods.analysis.training.holdings import (
    EVERY,
    NO_PARAMETERS,
    UNKNOWN,
    Holding,
    Variables,
    joined,
)
from depinplace_codemods.analysis.training.steps import may_be_wrapper, stepped_by
from depinplace_codemods.facts.training import Names, Role
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.tree import Function, remembered

_MOST_FUNCTIONS = 200
_STEP_HOOKS = (
    *("register_step_pre_hook", "register_step_post_hook"),
    *("register_optimizer_step_pre_hook", "register_optimizer_step_post_hook"),
)
# Methods of a module that change neither its parameters nor their gradients. Lightning's are among them.
_READING_METHODS = operations.READ_ITEMS | {
    *("buffers", "named_buffers", "named_parameters", "parameters", "state_dict"),
    *("get_last_lr", "get_scale", "log", "log_dict", "lr_schedulers", "optimizers", "scale"),
}


def effects_of(project: Project, names: Names, node: cst.CSTNode, unrolled: bool = False) -> Effects:
    """With `unrolled`, a loop over a list of agents gives its events once for each of them."""
    source = project.source_of(node)
    reader = _Reader(project, Variables(project, names, source.scope(node)), unrolled)
    reader.visit(node)
    is_caught = any(isinstance(around, cst.Try) for around in source.statements_around(node)[1:])
    reader.effects.jumps = flow.may_jump(source, node) or (reader.raises and is_caught)
    return reader.effects


class _Reader:
    def __init__(self, project: Project, variables: Variables, unrolls: bool) -> None:
        self._project, self._unrolls = project, unrolls
        self._rounds: list[int] = []  # of the unrolled loops around the node being read
        self._variables = variables
        self._calls: list[cst.Call] = []  # that lead to the function being read
        self._open: list[Function] = []
        self._followed = 0
        self._in_backward = False
        self.effects = Effects()
        self.raises = False  # on purpose, so that a handler may go on from there

    def visit(self, node: cst.CSTNode) -> None:
        match node:
            case cst.Name() | cst.Attribute() | cst.Subscript():
                self._load(node)
            case cst.Call():
                self._call(node)
            case cst.Arg():
                self.visit(node.value)
            case cst.Assign() | cst.AnnAssign():
                self._assignment(node)
            case cst.AugAssign():
                self.visit(node.value)
                self._load(node.target)
                self._write(node.target)
            case cst.For():
                self._loop(node)
            case cst.BaseSimpleComp() | cst.DictComp():
                self._variables.bind_comprehension(node.for_in)
                self._visit_children(node)
            case cst.Del() | cst.NamedExpr():
                self._store_names(node.target)
                self._visit_children(node)
            case cst.Raise() | cst.Assert():
                self.raises = True
                self._visit_children(node)
            case cst.FunctionDef() | cst.ClassDef() | cst.AsName():
                self._store_names(node.name)
            case _:
                self._visit_children(node)

    def _loop(self, loop: cst.For) -> None:
        self.visit(loop.iter)
        self._store_names(loop.target)
        rounds = self._variables.rounds(loop.target, loop.iter) if self._unrolls else []
        self._variables.bind_items(loop.target, loop.iter)
        for number, bound in enumerate(rounds or [{}]):
            self._variables.bound.update(bound)
            self._rounds.append(number)
            self.visit(loop.body)
            self._rounds.pop()
        self._visit_all([loop.orelse])

    def _visit_children(self, node: cst.CSTNode) -> None:
        self._visit_all(self._project.source_of(node).children(node))

    def _visit_all(self, nodes: Iterable[cst.CSTNode | None]) -> None:
        for node in filter(None, nodes):
            self.visit(node)

    # Variables and attributes

    def _place(self, node: cst.CSTNode) -> str:
        """Empty for the local variables of a function that is called, which no other statement can see."""
        match node:
            case cst.Name(value=name):
                is_private = bool(self._open) and name in flow.local_names(
                    self._project.source_of(node), self._open[-1]
                )
                return "" if is_private else name
            case cst.Attribute() if not syntax.viewed(node):
                return f".{node.attr.value}"
            case cst.Subscript() if place := self._place(node.value):
                return place + syntax.constant_key(node)
            case cst.BaseExpression() if inner := syntax.viewed(node):
                return self._place(inner)
        return ""

    def _load(self, node: cst.BaseExpression) -> None:
        self.effects.reads |= self._variables.holding_of(node).parameters
        self._load_path(node)

    def _load_path(self, node: cst.BaseExpression) -> None:
        self.effects.loads.update(filter(None, [self._place(node)]))
        self.effects.loads |= other_names.containers(self._project, node)
        self.effects.reads |= other_names.viewed_parameters(self._project, self._variables.names, node)
        self._run_implicitly(node)
        if isinstance(node, cst.Attribute):
            if node.attr.value == "grad":
                self._read_gradient(node, node.value)
            self._load_path(node.value)
        elif isinstance(node, cst.Subscript):
            self._visit_all(node.slice)
            if not syntax.constant_key(node) or not isinstance(node.value, cst.Name | cst.Attribute):
                self._load_path(node.value)
            else:
                self.effects.loads |= other_names.items(self._project, node)
                self._run_implicitly(node.value)
        elif not isinstance(node, cst.Name):
            self.visit(node)

    def _run_implicitly(self, node: cst.BaseExpression) -> None:
        for function, instance in implicit_calls(self._project, node):
            if function not in self._open:
                bound = dict.fromkeys(syntax.parameters(function)[:1], self._variables.holding_of(instance))
                self._read_body(function, bound)

    def _store_names(self, left: cst.CSTNode) -> None:
        self.effects.stores.update(filter(None, map(self._place, syntax.targets(left))))

    def _change(self, changed: cst.BaseExpression) -> None:
        self._store_names(changed)
        self.effects.stores |= other_names.containers(self._project, changed)

    def _write(self, target: cst.BaseExpression) -> None:
        """The object is changed, not the name."""
        self._change(target)
        if self._project.source_of(target).branches_around(target):  # the run has seen the other writes
            self.effects.stores |= other_names.variables(self._project, target)
        if "grad" not in (syntax.dotted(syntax.base(target)) or "").split(".")[1:]:
            self.effects.writes |= self._variables.holding_of(target).at_most

    def _assignment(self, statement: cst.Assign | cst.AnnAssign) -> None:
        self._visit_all([statement.value])
        for target, value in syntax.bindings(statement):
            self._store_names(target)
            if isinstance(target, cst.Name):
                self._variables.bind(target, self._variables.holding_of(value))
            elif isinstance(target, cst.Subscript):
                self._load_path(target)
                self.effects.stores |= other_names.items(self._project, target)
                self.effects.writes |= self._variables.holding_of(target.value).parameters
            elif isinstance(target, cst.Attribute):
                self._set_attribute(target, value)

    def _set_attribute(self, target: cst.Attribute, value: cst.BaseExpression) -> None:
        self._load_path(target.value)
        self._run_implicitly(target)
        name = target.attr.value
        if name == "grad":
            self._event(Action.CLEAR if syntax.dotted(value) == "None" else Action.USE, target, target.value)
        elif name == "requires_grad":  # a backward pass asks for this when it runs
            self._event(Action.EXPOSE, target, target.value)
        if name in ("data", "requires_grad"):
            self._write(target.value)
        elif (old := self._variables.holding_of(target)).path:
            self.effects.writes |= old.parameters

    # Gradients

    def _read_gradient(self, node: cst.CSTNode, owner: cst.BaseExpression) -> None:
        holding = self._variables.holding_of(owner)
        if holding.path and not holding.parameters:  # it needs a gradient only in another configuration
            self._event(Action.USE, node, Holding(parameters=EVERY))
        else:
            self._event(Action.USE, node, owner)

    def _backward_pass(self, call: cst.Call) -> None:
        inputs = syntax.keyword(call, "inputs")
        if not self._in_backward:
            self._in_backward = True
            for function in _run_by_backward(self._project, None):
                self._enter(call, function)
            self._in_backward = False
        self._event(Action.ADD, call, inputs.value if inputs else UNKNOWN)

    def _event(
        self, action: Action, node: cst.CSTNode, of: cst.BaseExpression | Holding, is_step: bool = False
    ) -> None:
        branches: set[cst.CSTNode] = set()
        for part in (*self._calls, node):
            branches |= self._project.source_of(part).branches_around(part)
        event = Event(action, UNKNOWN, node, frozenset(branches), tuple(self._calls))
        if isinstance(of, Holding):
            self.effects.events.append(replace(event, target=of))
            return
        target = self._variables.holding_of(of)
        if not target.parameters and target.role is Role.OTHER:
            target = UNKNOWN  # it has gradients or steps them, so the run has missed what it holds
        # The same text need not be the same object in two calls of one helper, or in two rounds of a loop.
        source = self._project.source_of(of)
        is_rebound = not flow.reads(source, of).isdisjoint(self._variables.loop_variables)
        rounds = self._rounds if is_rebound else None
        spelling = f"{[id(call) for call in self._calls]} {rounds} {source.code(of)}"
        self.effects.events.append(
            replace(event, target=target, optimizer=of if is_step else None, spelling=spelling)
        )

    # Calls

    def _call(self, call: cst.Call) -> None:
        owner = syntax.receiver(call)
        self._visit_all(call.args)
        self._load_path(owner or call.func)
        called = self._variables.holding_of(call.func)
        if called.role is Role.NETWORK:
            self.effects.reads |= called.parameters
            self.effects.draws = True
        elif not self._training_call(call) and not self._follow(call):
            self._other_call(call)

    def _training_call(self, call: cst.Call) -> bool:
        """A method of an optimizer, a scheduler or a scaler."""
        owner, name = syntax.receiver(call), syntax.callee(call)
        receiver = self._variables.holding_of(owner) if owner else UNKNOWN
        if owner is None or receiver.role not in (Role.OPTIMIZER, Role.SCHEDULER, Role.SCALER):
            return False
        if receiver.role is Role.OPTIMIZER and may_be_wrapper(self._project, owner):
            self._anything(call)
            self._event(Action.USE, call, Holding(parameters=EVERY))
        self.effects.reads |= receiver.parameters if name != "zero_grad" else set()
        if name == "zero_grad":
            self._event(Action.CLEAR, call, owner)
        elif receiver.role is Role.SCALER and name in ("step", "unscale_") and call.args:
            self._step(call, call.args[0].value, is_step=name == "step")
        elif receiver.role is Role.OPTIMIZER and name not in _READING_METHODS:
            self._step(call, owner, is_step=name == "step")
        elif name not in _READING_METHODS:
            self.effects.writes |= receiver.parameters
        return True

    def _step(self, call: cst.Call, optimizer: cst.BaseExpression, is_step: bool = True) -> None:
        self._event(Action.USE, call, optimizer, is_step)
        self.effects.writes |= self.effects.events[-1].target.at_most
        has_closure = optimizer is syntax.receiver(call) and bool(call.args)
        if is_step and (has_closure or any(map(self._project.units_with, _STEP_HOOKS))):
            self._anything(call)

    def _follow(self, call: cst.Call) -> bool:
        """Reads the project's functions that the call may run. False if there are none."""
        if is_tensor_method(self._project, call) or defined.installed_name(self._project, call.func):
            return False
        found = values(self._project, call.func)
        functions = [value for value in found if isinstance(value, Function)]
        functions += uses.initialisers(self._project, call)
        if not functions and isinstance(call.func, cst.Attribute) and syntax.callee(call) not in BACKWARDS:
            functions = methods_named(self._project, syntax.callee(call))
            if syntax.callee(call) in ("step", "zero_grad") or not functions:
                return False
        for function in functions:
            self._enter(call, function)
        if any(isinstance(value, defined.Unknown) for value in found) and isinstance(call.func, cst.Name):
            self._anything(call)
        return bool(functions)

    def _enter(self, call: cst.Call, function: Function) -> None:
        self._followed += 1
        if function in self._open or self._followed > _MOST_FUNCTIONS:
            self._anything(call)
            return
        outer = self._variables
        bound = {}
        for parameter in syntax.parameter_nodes(function):
            given = uses.arguments_for(self._project, parameter, uses.Use(call, tuple(call.args)))
            holdings = [outer.holding_of(argument.value) for argument in given]
            if not given and defined.class_of_self(self._project, parameter):
                holdings = [outer.holding_of(syntax.receiver(call) or call.func)]
            bound[parameter.name.value] = holdings[0] if len(holdings) == 1 else joined(holdings)
        # What the function does to an argument is done to the caller's variable.
        if _changes_an_argument(self._project, function):
            self.effects.stores.update(filter(None, (self._place(argument.value) for argument in call.args)))
        self._calls.append(call)
        self._read_body(function, bound)
        self._calls.pop()

    def _read_body(self, function: Function, bound: dict[str, Holding]) -> None:
        outer = self._variables
        self._variables = replace(outer, bound=bound)
        self._open.append(function)
        self.visit(function.body)
        self._open.pop()
        self._variables = outer

    def _other_call(self, call: cst.Call) -> None:
        project = self._project
        owner, name = syntax.receiver(call), syntax.callee(call)
        installed = defined.installed_name(project, call.func)
        if name in BACKWARDS:
            self._backward_pass(call)
        elif installed == "builtins.getattr" and "grad" in (
            reflection.literal(each.value) for each in call.args
        ):
            self._read_gradient(call, call.args[0].value)
        elif installed:
            self._installed_call(call, installed)
        elif owner is None:
            is_layer = all(isinstance(value, cst.ClassDef) for value in values(project, call.func))
            if not is_layer:
                self._anything(call)
        elif name == "zero_grad":
            self._event(Action.CLEAR, call, owner)
        elif stepped := stepped_by(project, call):
            self._step(call, stepped)
        elif is_tensor_method(project, call):
            self._operation(call, owner)
        else:
            self._method(call, owner)

    def _operation(self, call: cst.Call, subject: cst.BaseExpression | None) -> None:
        name = syntax.callee(call)
        self.effects.draws |= name.rstrip("_") in operations.RANDOM
        if subject is None:
            return
        self.effects.reads |= self._variables.holding_of(subject).parameters
        if name == "requires_grad_" and self._variables.holding_of(subject).at_most:
            self._event(Action.EXPOSE, call, subject)
        if syntax.is_in_place(call):
            self._write(subject)

    def _installed_call(self, call: cst.Call, installed: str) -> None:
        package, name = syntax.root(installed), syntax.last_name(installed)
        is_pure = name in operations.TENSOR_METHODS | operations.GRAD_MODES
        if package == "torch" and is_pure:
            self._operation(call, None)
        elif installed == "torch.autograd.grad":
            self._event(Action.QUERY, call, NO_PARAMETERS)
        elif installed.startswith("torch.nn.utils.clip_grad") and call.args:
            self._event(Action.USE, call, call.args[0].value)
        elif package != "math" and name not in operations.INSPECTING_BUILTINS | operations.COLLECTIONS:
            self._hand_over(call, [argument.value for argument in call.args])

    def _method(self, call: cst.Call, owner: cst.BaseExpression) -> None:
        """Of an installed class, or of a container."""
        receiver = self._variables.holding_of(owner)
        name = syntax.callee(call)
        self.effects.reads |= receiver.at_most
        if name in ("train", "eval", "load_state_dict", "step"):
            self.effects.writes |= receiver.at_most
        elif name in operations.ADD_ONE | operations.ADD_MANY and not receiver.parameters:
            self._change(owner)
        elif _is_callback(self._project, call):
            self._anything(call)
        elif name not in _READING_METHODS:
            self._change(owner)
            self._hand_over(call, [owner, *(argument.value for argument in call.args)])

    def _hand_over(self, call: cst.Call, given: list[cst.BaseExpression]) -> None:
        self.effects.draws = True
        for expression in given:
            holding = self._variables.holding_of(expression)
            if isinstance(expression, cst.Lambda):
                continue
            self.effects.writes |= holding.parameters
            if holding.parameters and holding.shows_gradients:
                self._event(Action.EXPOSE, call, holding)

    def _anything(self, call: cst.Call) -> None:
        self.effects.reads |= EVERY
        self.effects.writes |= EVERY
        self.effects.draws = True
        self._event(Action.EXPOSE, call, UNKNOWN)
        self._hand_over(call, [argument.value for argument in call.args])


@remembered
def _run_by_backward(project: Project, _: None) -> list[Function]:
    """The program's own code that a backward pass may run: custom Functions, and hooks on gradients."""
    found: list[Function] = []
    for source in project.loaded_with("backward", r"def backward\b"):
        for name in source.occurrences("backward"):
            function = source.parent(name)
            if isinstance(function, cst.FunctionDef) and "staticmethod" in syntax.decorator_names(function):
                found.append(function)
    for method in operations.GRADIENT_HOOKS:
        for source in project.loaded_with(method):
            for argument in (argument for call in source.method_calls(method) for argument in call.args):
                found += [hook for hook in values(project, argument.value) if isinstance(hook, Function)]
    return found


def _is_callback(project: Project, call: cst.Call) -> bool:
    """Whether the project assigns the attribute that is called, so that it is no installed method."""
    name = syntax.callee(call)
    return project.has_text(name, rf"\.{name}\s*=(?!=)")


def _changes_an_argument(project: Project, function: Function) -> bool:
    source = project.source_of(function)
    changed: list[cst.BaseExpression] = [
        statement.target for statement in source.find(function, cst.AugAssign)
    ]
    for item in source.find(function, cst.Subscript):
        if defined.is_target(source, item):
            changed.append(item)
    for call in source.find(function, cst.Call):
        if syntax.is_in_place(call) or syntax.callee(call) in operations.ADD_ONE | operations.ADD_MANY:
            changed += filter(None, [syntax.receiver(call)])
    return any(syntax.base_name(target) in syntax.parameters(function) for target in changed)
