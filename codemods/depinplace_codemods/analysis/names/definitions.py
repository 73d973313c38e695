"""Follows a name back to the expressions that may define it, on all paths and through imports.

The order of statements is ignored: a name may hold whatever is assigned to it anywhere in its scope. This
file stops at parameters and at the items of containers. `values` goes on from there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import libcst as cst
from libcst import metadata

from depinplace_codemods.analysis.names import reflection
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Function, remembered, remembered_or


@dataclass(frozen=True)
class Unknown:
    """A value of which the source says nothing."""


@dataclass(frozen=True)
class Installed:
    """Something from outside the project, by its qualified name: `torch.nn.ReLU`, `builtins.len`."""

    name: str


@dataclass(frozen=True)
class Instance:
    """`self` in a method."""

    of: cst.ClassDef


@dataclass(frozen=True)
class Item:
    """One item of a container, at `index` if that is known."""

    container: Value
    index: int | None = None


Value = cst.CSTNode | Installed | Instance | Item | Unknown
UNKNOWN = Unknown()
ANYTHING: frozenset[Value] = frozenset([UNKNOWN])
_COMPUTED_NAME = "<computed>"
_NESTED_CLASS = r"\n[ \t]+class \w+\([^)]*\b[a-z_]\w*[,)]"  # with a variable among its bases
_PLAIN_DECORATORS = ("torch.", "builtins.", "abc.", "typing.", "dataclasses.")


def closure(start: Value, step: Callable[[Value], Iterable[Value] | None]) -> frozenset[Value]:
    """Replaces each value by those that it stands for, until `step` has nothing more to say."""
    final, seen, pending = set(), {start}, [start]
    while pending:
        value = pending.pop()
        following = step(value)
        if following is None:
            final.add(value)
            continue
        new = set(following) - seen
        seen |= new
        pending += new
    return frozenset(final)


@remembered_or(ANYTHING)
def definitions(project: Project, value: Value) -> frozenset[Value]:
    return closure(value, lambda current: step(project, current))


def step(project: Project, value: Value) -> Iterable[Value] | None:
    """What a value stands for, one step back. None if it stands for itself."""
    match value:
        case cst.Name() if not syntax.is_constant(value):
            return _of_name(project, value)
        case cst.Attribute():
            return _of_attribute(project, value)
        case cst.Subscript() if syntax.is_sliced(value):
            return [value.value]
        case cst.Subscript():
            return [Item(value.value, _literal_index(value))]
        case cst.IfExp():
            return [value.body, value.orelse]
        case cst.BooleanOperation():
            return [value.left, value.right]
        case cst.NamedExpr():
            return [value.value]
        case cst.Call():
            return _of_call(project, value)
    return None


def _literal_index(item: cst.Subscript) -> int | None:
    index = item.slice[0].slice
    if len(item.slice) == 1 and isinstance(index, cst.Index) and isinstance(index.value, cst.Integer):
        return index.value.evaluated_value
    return None


def assignments(source: Source, name: cst.Name) -> set[metadata.BaseAssignment]:
    scope = source.scopes.get(name)
    return set() if scope is None else scope[name.value]


def _of_name(project: Project, name: cst.Name) -> list[Value]:
    source = project.source_of(name)
    return _of_variable(project, (source, source.scopes.get(name), name.value))


@remembered
def _of_variable(project: Project, variable: tuple[Source, metadata.Scope | None, str]) -> list[Value]:
    source, scope, name = variable
    found = set() if scope is None else scope[name]
    values = [value for assignment in found for value in _assigned(project, assignment, name)]
    if all(isinstance(assignment.scope, metadata.GlobalScope) for assignment in found):
        for cell in project.other_cells(source.unit, name):
            values += _own_globals(project, cell, name)
    return values or _star_imported(project, source, name, set()) or [UNKNOWN]


def _assigned(project: Project, assignment: metadata.BaseAssignment, name: str) -> list[Value]:
    if not isinstance(assignment, metadata.Assignment):
        return [Installed(f"builtins.{name}")]
    node = assignment.node
    if isinstance(assignment, metadata.ImportAssignment):
        values: list[Value] = []
        for qualified in assignment.get_qualified_names_for(name):
            values += _imported(project, (project.source_of(node), qualified.name))
        return values
    if isinstance(node, cst.Param):
        owner = class_of_self(project, node)
        return [node if owner is None else Instance(owner)]
    if isinstance(node, cst.Name):
        return stored_in(project, node)
    return [node]


def stored_in(project: Project, target: cst.CSTNode) -> list[Value]:
    """What the statement around a target gives it."""
    parent = project.parent(target)
    match parent:
        case cst.AssignTarget():
            assignment = project.parent(parent)
            assert isinstance(assignment, cst.Assign)
            return [assignment.value]
        case cst.AnnAssign() | cst.NamedExpr():
            return [parent.value] if parent.value else []
        case cst.AugAssign():
            return [parent]
        case cst.For() | cst.CompFor():
            return [Item(parent.iter)]
        case cst.Element():
            unpacked = project.parent(parent)
            assert isinstance(unpacked, cst.Tuple | cst.List)
            has_star = any(isinstance(element, cst.StarredElement) for element in unpacked.elements)
            index = None if has_star else unpacked.elements.index(parent)
            return [Item(whole, index) for whole in stored_in(project, unpacked)]
    return [UNKNOWN]


def is_target(source: Source, node: cst.CSTNode) -> bool:
    parent = source.parent(node)
    if isinstance(parent, cst.Element | cst.StarredElement):
        return is_target(source, source.parents[parent])
    return getattr(parent, "target", None) is node


def _own_globals(project: Project, source: Source, name: str) -> list[Value]:
    scope = source.scopes.get(source.module)
    if scope is None:
        return []
    return [value for assignment in scope.assignments[name] for value in _assigned(project, assignment, name)]


def _star_imported(project: Project, source: Source, name: str, seen: set[Source]) -> list[Value]:
    values: list[Value] = []
    seen.add(source)
    for module in _star_imports(source, source.module):
        for other in project.modules(module, source.unit):
            if other not in seen:
                values += _own_globals(project, other, name) or _star_imported(project, other, name, seen)
    return values


@remembered
def _star_imports(source: Source, module: cst.Module) -> list[str]:
    found = []
    for statement in source.find(module, cst.ImportFrom):
        if isinstance(statement.names, cst.ImportStar):
            found.append("." * len(statement.relative) + (syntax.dotted(statement.module) or ""))
    return found


@remembered_or([])
def _imported(project: Project, question: tuple[Source, str]) -> list[Value]:
    """What a qualified name means in the source that imports it."""
    importer, name = question
    if modules := project.modules(name, importer.unit):
        return [source.module for source in modules]
    module, _, member = name.rpartition(".")
    if not module.strip("."):
        module = name.removesuffix(member)
    values: list[Value] = []
    for source in project.modules(module, importer.unit):
        values += _member(project, source, member)
    return values or [Installed(name)]


def _member(project: Project, source: Source, name: str) -> list[Value]:
    """A module's global, or a package's submodule."""
    values = _own_globals(project, source, name) or _star_imported(project, source, name, set())
    return values or [inner.module for inner in project.modules(f".{name}", source.unit)]


def _of_attribute(project: Project, attribute: cst.Attribute) -> list[Value] | None:
    owners = definitions(project, attribute.value)
    if any(isinstance(owner, cst.Param | cst.Attribute | Item) for owner in owners):
        return None
    return field(project, owners, attribute)


def field(project: Project, owners: Iterable[Value], attribute: cst.Attribute) -> list[Value]:
    """What an attribute of any of these owners may be."""
    name = attribute.attr.value
    values: list[Value] = []
    for owner in owners:
        if isinstance(owner, Installed):
            values += _imported(project, (project.source_of(attribute), f"{owner.name}.{name}"))
        elif isinstance(owner, cst.Module):
            values += _member(project, project.source_of(owner), name) or [UNKNOWN]
        elif classes := classes_of(project, owner):
            stored = _stored_by_others(project, name) + _stored_by(project, classes, name)
            if not stored or reflection.is_quoted(project, name):
                values += _stored_by_computed_name(project, classes, name)
            if _stored_by(project, classes, _COMPUTED_NAME):
                values += _given_by_keyword(project, classes, name)
            values += stored or [UNKNOWN]
        elif syntax.dotted(owner if isinstance(owner, cst.Name) else None) != "None":
            values += [UNKNOWN, *_stored_by_others(project, name)]
    return values


def classes_of(project: Project, owner: Value) -> frozenset[cst.ClassDef]:
    """The classes of the project whose code may run for a value, or none if it is not an instance of one."""
    if isinstance(owner, Instance):
        return family(project, owner.of)
    if isinstance(owner, cst.ClassDef):
        return lineage(project, owner)
    if not isinstance(owner, cst.Call):
        return frozenset()
    own = project.source_of(owner).enclosing(owner, cst.ClassDef)
    if own is not None and syntax.dotted(owner.func) == "super":
        return lineage(project, own) - {own}
    found: set[cst.ClassDef] = set()
    for constructor in definitions(project, owner.func):
        if isinstance(constructor, cst.ClassDef):
            found |= lineage(project, constructor)
    return frozenset(found)


def bases(project: Project, own: cst.ClassDef) -> list[Value]:
    return [value for base in own.bases for value in definitions(project, base.value)]


@remembered_or(frozenset())
def lineage(project: Project, own: cst.ClassDef) -> frozenset[cst.ClassDef]:
    """A class, and those of the project from which it inherits."""
    found = {own}
    for base in bases(project, own):
        if isinstance(base, cst.ClassDef):
            found |= lineage(project, base)
    return frozenset(found)


@remembered_or(frozenset())
def heirs(project: Project, own: cst.ClassDef) -> frozenset[cst.ClassDef]:
    """A class, and its subclasses anywhere in the project."""
    found = {own}
    name = own.name.value
    for source in project.mentioning(name, rf"class\s+\w+\s*\([^:]*\b{name}\b|\b{name}\s+as\b"):
        for other in _classes_in(source, source.module):
            if own in bases(project, other):
                found |= heirs(project, other)
    return frozenset(found)


@remembered
def _classes_in(source: Source, module: cst.Module) -> list[cst.ClassDef]:
    return source.find(module, cst.ClassDef)


@remembered
def family(project: Project, own: cst.ClassDef) -> frozenset[cst.ClassDef]:
    """The classes whose methods may get the same `self` as this one's."""
    return frozenset().union(*(lineage(project, heir) for heir in heirs(project, own)))


def class_of_self(project: Project, parameter: cst.Param) -> cst.ClassDef | None:
    source = project.source_of(parameter)
    function = source.scope(parameter)
    if not isinstance(function, cst.FunctionDef) or syntax.parameter_nodes(function)[0] is not parameter:
        return None
    owner = source.scope(function)
    return owner if isinstance(owner, cst.ClassDef) and is_method(project, function) else None


def is_method(project: Project, function: Function) -> bool:
    """Whether a call fills in the first parameter."""
    in_class = isinstance(project.source_of(function).scope(function), cst.ClassDef)
    return in_class and "staticmethod" not in syntax.decorator_names(function)


def self_class(project: Project, node: cst.CSTNode) -> cst.ClassDef | None:
    """The class, if the node is a method's `self`."""
    if not isinstance(node, cst.Name):
        return None
    for assignment in assignments(project.source_of(node), node):
        parameter = getattr(assignment, "node", None)
        if isinstance(parameter, cst.Param):
            return class_of_self(project, parameter)
    return None


def _stored_by(project: Project, classes: Iterable[cst.ClassDef], name: str) -> list[Value]:
    return [value for own in classes for value in _fields(project, own).get(name, ())]


@remembered
def _fields(project: Project, own: cst.ClassDef) -> dict[str, list[Value]]:
    """What a class's body and its methods give each attribute."""
    found: dict[str, list[Value]] = {}
    for name, values in _stores(project, own):
        found.setdefault(name, []).extend(values)
    return found


def _stores(project: Project, own: cst.ClassDef) -> Iterator[tuple[str, list[Value]]]:
    source = project.source_of(own)
    for node in source.walk(own.body):
        if isinstance(node, cst.FunctionDef) and source.scope(node) is own:
            is_property = "property" in syntax.decorator_names(node)
            yield node.name.value, [*results(source, node)] if is_property else [node]
        elif isinstance(node, cst.Name) and is_target(source, node) and source.scope(node) is own:
            yield node.value, stored_in(project, node) or [UNKNOWN]  # a dataclass's field has no value
        elif isinstance(node, cst.Attribute) and is_target(source, node) and self_class(project, node.value):
            yield node.attr.value, stored_in(project, node)
        elif isinstance(node, cst.Call) and (registered := reflection.registration(node)):
            yield reflection.literal(registered[0]) or _COMPUTED_NAME, [registered[1]]


def _stored_by_computed_name(project: Project, classes: Iterable[cst.ClassDef], name: str) -> list[Value]:
    """`setattr(self, f"layer{i}", layer)`."""
    found = []
    for value in _stored_by(project, classes, _COMPUTED_NAME):
        assert isinstance(value, cst.BaseExpression)
        call = project.source_of(value).enclosing(project.source_of(value).parents[value], cst.Call)
        registered = reflection.registration(call) if call else None
        if registered and reflection.may_spell(registered[0], name):
            found.append(value)
    return [*found]


def _given_by_keyword(project: Project, classes: frozenset[cst.ClassDef], name: str) -> list[Value]:
    """A constructor may store each of its `**options` as an attribute."""
    found: list[Value] = []
    for source in project.mentioning(name, rf"[(,]\s*{name}\s*="):
        for occurrence in source.occurrences(name):
            argument, call = source.parent(occurrence), source.enclosing(occurrence, cst.Call)
            if not isinstance(argument, cst.Arg) or argument.keyword is not occurrence or call is None:
                continue
            if not classes.isdisjoint(classes_of(project, call)):
                found.append(argument.value)
    return found


@remembered
def _stored_by_others(project: Project, name: str) -> list[Value]:
    """`model.head = nn.Identity()`, anywhere."""
    values: list[Value] = []
    for source in project.mentioning(name, rf"(?<!\bself)\.{name}\b[^\n(=<>!]*=(?!=)"):
        for attribute in source.attributes(name):
            if is_target(source, attribute) and not self_class(project, attribute.value):
                values += stored_in(project, attribute)
    for source in project.mentioning(name, _NESTED_CLASS):
        for own in _classes_in(source, source.module):
            if any(isinstance(base, cst.Param) for base in bases(project, own)):  # it may extend any class
                values += _fields(project, own).get(name, ())
    for call in reflection.assignments(project, name):
        if not self_class(project, call.args[0].value):
            values.append(call.args[-1].value)
    return values


def _of_call(project: Project, call: cst.Call) -> list[Value] | None:
    owner = syntax.receiver(call)
    if owner is not None and syntax.callee(call) in operations.RETURN_SELF - {"apply"}:
        return None if syntax.callee(call) in operations.CASTS else [owner]
    is_on_tensor = owner is not None and not self_class(project, owner)
    if is_on_tensor and syntax.callee(call) in operations.TENSOR_METHODS:
        return None
    functions = definitions(project, call.func)
    if call.args and any(is_wrapper(function) for function in functions):
        return [call.args[0].value]
    if not functions or not all(isinstance(function, Function) for function in functions):
        return None
    values: list[Value] = []
    for function in functions:
        assert isinstance(function, Function)
        values += results(project.source_of(function), function) or [UNKNOWN]
    return values


def has_plain_decorators(project: Project, definition: Function | cst.ClassDef) -> bool:
    """Any other decorator may change what it is given, as `lru_cache` does, or keep it, as a registry does."""
    for decorator in () if isinstance(definition, cst.Lambda) else definition.decorators:
        named = decorator.decorator.func if isinstance(decorator.decorator, cst.Call) else decorator.decorator
        if not installed_name(project, named).startswith(_PLAIN_DECORATORS):
            return False
    return True


def is_wrapper(function: Value) -> bool:
    return isinstance(function, Installed) and syntax.last_name(function.name) in operations.WRAPPERS


@remembered
def results(source: Source, function: Function) -> list[cst.BaseExpression]:
    if isinstance(function, cst.Lambda):
        return [function.body]
    returns = source.find(function, cst.Return)
    return [
        statement.value for statement in returns if statement.value and source.scope(statement) is function
    ]


def installed_name(project: Project, expression: cst.BaseExpression) -> str:
    """The qualified name, if the expression is sure to be one thing from outside the project."""
    first = expression
    while isinstance(first, cst.Attribute):
        first = first.value
    if not isinstance(first, cst.Name) or not _is_global(project, first):
        return ""
    found = list(definitions(project, expression))
    return found[0].name if len(found) == 1 and isinstance(found[0], Installed) else ""


def _is_global(project: Project, name: cst.Name) -> bool:
    """Spares the search for the values of variables."""
    for assignment in assignments(project.source_of(name), name):
        if isinstance(getattr(assignment, "node", None), cst.Name | cst.Param):
            return isinstance(assignment.scope, metadata.GlobalScope)
    return True


def methods(project: Project, classes: Iterable[cst.ClassDef], name: str) -> list[cst.FunctionDef]:
    return [value for value in _stored_by(project, classes, name) if isinstance(value, cst.FunctionDef)]
