"""Follows a function, a class or a layer forward through the whole project, to the calls that may run it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import libcst as cst

from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names import reflection
from depinplace_codemods.analysis.names.definitions import definitions
from depinplace_codemods.analysis.names.mentions import accesses, attribute_reads, layer_lists, references
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.tree import Function, remembered, remembered_or

_MOST_HOPS = 16
_CALL_FIRST_ARGUMENT = ("functools.partial", "torch.utils.checkpoint.checkpoint")
_KEEP_NOTHING = operations.INSPECTING_BUILTINS | {"super", "getattr"}
_CARRYING = (
    *(cst.BaseElement, cst.BaseDictElement, cst.List, cst.Tuple, cst.Set, cst.Dict, cst.BaseComp),
    *(cst.IfExp, cst.BooleanOperation, cst.BinaryOperation),
)
_IGNORING = (
    *(cst.Expr, cst.If, cst.While, cst.Assert, cst.Comparison, cst.ComparisonTarget, cst.UnaryOperation),
    *(cst.Annotation, cst.Index, cst.FormattedStringExpression, cst.Del),
)


class Use(NamedTuple):
    """A call, and those of its arguments that reach what was followed."""

    call: cst.Call
    arguments: tuple[cst.Arg, ...]


@dataclass
class Uses:
    calls: list[Use] = field(default_factory=list)
    lost_at: cst.CSTNode | None = None  # where it is handed to code that cannot be followed
    is_shielded: bool = False  # calls were left out, see `calls_of`


@remembered_or(Uses([], cst.Pass()))
def callers(project: Project, function: Function) -> Uses:
    return callers_outside(project, function, lambda sequential: False)


def callers_outside(project: Project, function: Function, shields: Callable[[cst.Call], bool]) -> Uses:
    """The calls of a function. For `shields`, see `calls_of`."""
    if isinstance(function, cst.Lambda):
        return calls_of(project, [function], shields)
    name = function.name.value
    owner = project.source_of(function).scope(function)
    if not isinstance(owner, cst.ClassDef) or name not in ("__init__", "__call__", "forward"):
        uses = calls_of(project, references(project, function), shields)
        is_operator = name.startswith("__") and name.endswith("__")
        is_decorated = not defined.has_plain_decorators(project, function)
        if is_operator or is_decorated or not project.can_read_all(name):
            uses.lost_at = uses.lost_at or function
        return uses
    built = _constructions(project, owner)
    starts = [node for node in references(project, function) if _is_on_known_class(project, node)]
    if name != "__init__":
        starts += [use.call for use in built.calls] + _selves(project, owner)
    uses = calls_of(project, starts, shields)
    if name == "__init__":
        uses.calls += [use for use in built.calls if _may_start_with(project, use.call, function)]
    uses.lost_at = uses.lost_at or built.lost_at
    return uses


def _may_start_with(project: Project, call: cst.Call, initialiser: cst.FunctionDef) -> bool:
    known = initialisers(project, call)
    return initialiser in known or not known


def _is_on_known_class(project: Project, node: cst.CSTNode) -> bool:
    """Every module has a `forward`. Only on `self`, `super()` or a class is it known to be this one's."""
    if not isinstance(node, cst.Attribute):
        return False
    return any(defined.classes_of(project, value) for value in definitions(project, node.value))


def _selves(project: Project, owner: cst.ClassDef) -> list[cst.CSTNode]:
    """`self(x)`."""
    found: list[cst.CSTNode] = []
    for own in defined.family(project, owner):
        for call in project.source_of(own).find(own, cst.Call):
            if defined.self_class(project, call.func):
                found.append(call.func)
    return found


@remembered
def _constructions(project: Project, owner: cst.ClassDef) -> Uses:
    named = [node for heir in defined.heirs(project, owner) for node in references(project, heir)]
    uses = calls_of(project, named, lambda sequential: False)
    is_registered = not all(
        defined.has_plain_decorators(project, heir) for heir in defined.heirs(project, owner)
    )
    if is_registered or not project.can_read_all(owner.name.value):
        uses.lost_at = owner
    return uses


def initialisers(project: Project, call: cst.Call) -> list[cst.FunctionDef]:
    """The `__init__` that a call of a class runs first."""
    found = []
    pending = list(definitions(project, call.func))
    seen = set()
    while pending:
        value = pending.pop()
        if isinstance(value, cst.ClassDef) and value not in seen:
            seen.add(value)
            own = defined.methods(project, [value], "__init__")
            found += own
            if not own:
                pending += defined.bases(project, value)
    return found


def calls_of(project: Project, starts: Iterable[cst.CSTNode], shields: Callable[[cst.Call], bool]) -> Uses:
    """The calls of whatever these expressions are or hold.

    A `Sequential` for which `shields` is true keeps its layers from the tensors of its callers. Its calls are
    left out, and only the code that takes it apart is followed.
    """
    follower = _Follower(project, shields)
    follower.add(starts, is_shielded=False)
    follower.run()
    return follower.uses


class _Follower:
    def __init__(self, project: Project, shields: Callable[[cst.Call], bool]) -> None:
        self._project, self._shields = project, shields
        self._pending: list[tuple[cst.CSTNode, bool]] = []
        self._seen: set[tuple[cst.CSTNode, bool]] = set()
        self._is_shielded = False
        self.uses = Uses()

    def add(self, nodes: Iterable[cst.CSTNode], is_shielded: bool | None = None) -> None:
        for node in nodes:
            entry = node, self._is_shielded if is_shielded is None else is_shielded
            if entry not in self._seen:
                self._seen.add(entry)
                self._pending.append(entry)

    def run(self) -> None:
        """Breadth first. What passes through a common name, such as `.model`, would flood a large project."""
        for _ in range(_MOST_HOPS):
            current, self._pending = self._pending, []
            for node, self._is_shielded in current:
                self._follow(node)
        if self._pending:
            self.uses.lost_at = self.uses.lost_at or self._pending[0][0]

    def _store(self, left: cst.CSTNode, is_shielded: bool | None = None) -> None:
        for target in syntax.targets(left):
            self.add(accesses(self._project, target), is_shielded)
            if isinstance(target, cst.Attribute):
                self._store_in_module(target.value, is_shielded)

    def _store_in_module(self, owner: cst.BaseExpression, is_shielded: bool | None = None) -> None:
        """A module hands out its layers without their names."""
        if own := defined.self_class(self._project, owner):
            self.add(layer_lists(self._project, own), is_shielded)

    def _found(self, call: cst.Call, arguments: Iterable[cst.Arg]) -> None:
        self.uses.is_shielded |= self._is_shielded
        if not self._is_shielded:
            self.uses.calls.append(Use(call, tuple(arguments)))

    def _lose(self, node: cst.CSTNode) -> None:
        if not self._is_shielded:
            self.uses.lost_at = self.uses.lost_at or node

    def _follow(self, node: cst.CSTNode) -> None:
        parent = self._project.parent(node)
        match parent:
            case cst.Call():
                self._found(parent, parent.args)
            case cst.Attribute():
                self._follow_attribute(parent)
            case cst.Arg():
                self._follow_argument(parent)
            case cst.Subscript():
                if not defined.is_target(self._project.source_of(parent), parent):
                    self.add([parent], is_shielded=False)
            case cst.For() | cst.CompFor():
                self._store(parent.target, is_shielded=False)
            case cst.Assign():
                for assigned in parent.targets:
                    self._store(assigned.target)
            case cst.AnnAssign() | cst.AugAssign():
                self._store(parent.target)
            case cst.Param():
                self.add(accesses(self._project, parent))
            case cst.Return() | cst.Lambda():
                self._follow_result(node)
            case _ if isinstance(parent, _CARRYING):
                self.add([parent])
            case _ if not isinstance(parent, _IGNORING):
                self._lose(node)

    def _follow_attribute(self, attribute: cst.Attribute) -> None:
        name = attribute.attr.value
        call = self._project.parent(attribute)
        if name in ("forward", "__call__", "module"):
            self.add([attribute])
        elif isinstance(call, cst.Call) and name in operations.RETURN_SELF:
            self.add([call])
        elif isinstance(call, cst.Call) and name in operations.READ_ITEMS:
            self.add([call], is_shielded=False)

    def _follow_result(self, result: cst.CSTNode) -> None:
        function = self._project.source_of(result).scope(result)
        assert isinstance(function, Function)
        if isinstance(function, cst.FunctionDef) and "property" in syntax.decorator_names(function):
            self.add(references(self._project, function))
            return
        uses = callers(self._project, function)
        self.add(use.call for use in uses.calls)
        if uses.lost_at:
            self._lose(result)

    def _follow_argument(self, argument: cst.Arg) -> None:
        project = self._project
        call = project.parent(argument)
        if not isinstance(call, cst.Call):
            return  # the base of a class
        installed = defined.installed_name(project, call.func)
        name = syntax.last_name(installed)
        owner = syntax.receiver(call)
        if name == "Sequential":
            self.add([call], self._is_shielded or self._shields(call))
        elif installed.startswith("torch.nn.") and name in operations.CALL_ACTIVATION:
            self.uses.is_shielded = True
            self.add(attribute_reads(project, "activation", None))
        elif name in operations.COLLECTIONS | operations.WRAPPERS:
            self.add([call])
        elif installed in _CALL_FIRST_ARGUMENT and argument is call.args[0]:
            self._found(call, call.args[1:])
            if name == "partial":
                self.add([call])
        elif installed.startswith("builtins.") and name in _KEEP_NOTHING:
            return
        elif registered := reflection.registration(call):
            if argument.value is registered[1]:
                self._follow_registration(call, reflection.literal(registered[0]))
        elif owner is not None and syntax.callee(call) in operations.ADD_ONE | operations.ADD_MANY:
            self._store(owner)
        else:
            self._follow_into(call, argument)

    def _follow_registration(self, call: cst.Call, name: str | None) -> None:
        owner = reflection.owner_of(call)
        if name is None:
            self._lose(call)
            return
        if defined.self_class(self._project, owner):
            self._store_in_module(owner)
        else:
            self._store(owner)
        self.add(attribute_reads(self._project, name, None))

    def _follow_into(self, call: cst.Call, argument: cst.Arg) -> None:
        project = self._project
        called = definitions(project, call.func)
        functions = [value for value in called if isinstance(value, Function)] + initialisers(project, call)
        if not functions or not all(isinstance(value, Function | cst.ClassDef) for value in called):
            self._lose(argument)
        for function in functions:
            for parameter in syntax.parameter_nodes(function):
                if argument in arguments_for(project, parameter, Use(call, tuple(call.args))):
                    self.add(accesses(project, parameter))


def arguments_for(project: Project, parameter: cst.Param, use: Use) -> list[cst.Arg]:
    """The arguments of a call that may end up in a parameter."""
    function = project.source_of(parameter).scope(parameter)
    assert isinstance(function, Function)
    return syntax.arguments_for(parameter, function, use.arguments, _filled_in(project, function, use.call))


def _filled_in(project: Project, function: Function, call: cst.Call) -> int:
    """How many parameters the call gives no argument for: `self`, or the `ctx` of a custom Function."""
    is_forward = isinstance(function, cst.FunctionDef) and function.name.value == "forward"
    if is_forward and syntax.callee(call) == "apply":
        owner = project.source_of(function).scope(function)
        takes_no_ctx = isinstance(owner, cst.ClassDef) and defined.methods(project, [owner], "setup_context")
        return 0 if takes_no_ctx else 1
    if not defined.is_method(project, function):
        return 0
    owner_of_call = syntax.receiver(call)
    if owner_of_call is None or "classmethod" in syntax.decorator_names(function):
        return 1
    names_it = isinstance(function, cst.FunctionDef) and syntax.callee(call) == function.name.value
    on_class = any(isinstance(value, cst.ClassDef) for value in definitions(project, owner_of_call))
    return int(not (names_it and on_class))
