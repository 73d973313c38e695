"""Finds the places in the whole project that may read a variable, an attribute, a function or a class."""

from __future__ import annotations

from collections.abc import Iterable

import libcst as cst
from libcst import metadata

from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names import reflection
from depinplace_codemods.analysis.names.definitions import definitions
from depinplace_codemods.source import operations
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.tree import remembered


def accesses(project: Project, target: cst.CSTNode) -> list[cst.CSTNode]:
    """The places that may read what is stored in a variable, a parameter or an attribute."""
    if isinstance(target, cst.Param):
        target = target.name
    while isinstance(target, cst.Subscript):
        target = target.value
    if isinstance(target, cst.Attribute):
        return attribute_reads(project, target.attr.value, defined.self_class(project, target.value))
    if not isinstance(target, cst.Name):
        return []
    source = project.source_of(target)
    return _reads_of(project, defined.assignments(source, target), target)


def _reads_of(
    project: Project, assignments: Iterable[metadata.BaseAssignment], name: cst.Name
) -> list[cst.CSTNode]:
    found: dict[cst.CSTNode, None] = {}
    for assignment in assignments:
        found.update(dict.fromkeys(access.node for access in assignment.references))
        if isinstance(assignment.scope, metadata.GlobalScope):
            found.update(dict.fromkeys(_imports_of(project, name)))
        elif isinstance(assignment.scope, metadata.ClassScope):
            found.update(dict.fromkeys(attribute_reads(project, name.value, None)))
    return list(found)


def _imports_of(project: Project, name: cst.Name) -> list[cst.CSTNode]:
    """Where other files and cells read a global. A file may hand it on under another name."""
    meant = _meanings(project, name)
    readers: list[cst.CSTNode] = []
    spellings = [(project.source_of(name).unit, name.value)]
    for home, word in spellings:
        for source in project.may_import(home, word):
            for occurrence in source.occurrences(word):
                parent = source.parent(occurrence)
                if isinstance(parent, cst.ImportAlias) and parent.evaluated_alias:
                    readers += [access.node for each in _alias(project, parent) for access in each.references]
                    if (source.unit, parent.evaluated_alias) not in spellings:
                        spellings.append((source.unit, parent.evaluated_alias))
                elif isinstance(parent, cst.Attribute) and parent.attr is occurrence:
                    readers.append(parent)
                elif not isinstance(parent, cst.ImportAlias) and _is_read(project, occurrence):
                    readers.append(occurrence)
    return [reader for reader in readers if meant & definitions(project, reader)]


def _alias(project: Project, alias: cst.ImportAlias) -> set[metadata.BaseAssignment]:
    scope = project.source_of(alias).scopes.get(project.source_of(alias).parents[alias])
    return scope[alias.evaluated_alias or ""] if scope else set()


def _meanings(project: Project, name: cst.Name) -> frozenset[defined.Value]:
    parent = project.parent(name)
    if isinstance(parent, cst.FunctionDef | cst.ClassDef):
        return frozenset([parent])
    return definitions(project, name) - defined.ANYTHING


def _is_read(project: Project, name: cst.Name) -> bool:
    source = project.source_of(name)
    parent = source.parent(name)
    is_label = name in (getattr(parent, "name", None), getattr(parent, "keyword", None))
    return not is_label and not defined.is_target(source, name) and not source.enclosing(name, cst.ImportFrom)


def attribute_reads(project: Project, name: str, owner: cst.ClassDef | None) -> list[cst.CSTNode]:
    """Every `.name` in the project, except on the `self` of classes that are not related to the owner."""
    family = defined.family(project, owner) if owner else frozenset()
    pattern = rf"(?<!\bself)\.{name}\b" if owner else rf"\.{name}\b"
    sources = {*project.mentioning(name, pattern), *map(project.source_of, family)}
    found: list[cst.CSTNode] = []
    for source in sorted(sources, key=lambda source: (source.unit.path, source.unit.cell or 0)):
        for attribute in source.attributes(name):
            if defined.is_target(source, attribute) or defined.installed_name(project, attribute):
                continue
            if not family or _may_belong(project, attribute.value, family):
                found.append(attribute)
    for call in reflection.lookups(project, name):
        known = {
            own
            for value in definitions(project, call.args[0].value)
            for own in defined.classes_of(project, value)
        }
        if known & family or (not known and reflection.is_quoted(project, name)):
            found.append(call)
    return found


@remembered
def layer_lists(project: Project, owner: cst.ClassDef) -> list[cst.CSTNode]:
    """`net.children()` and its kin, where `net` may be of this class."""
    found: list[cst.CSTNode] = []
    for method in operations.LIST_LAYERS:
        for attribute in attribute_reads(project, method, owner):
            if isinstance(attribute, cst.Attribute) and not _is_built_by_library(project, attribute.value):
                call = project.parent(attribute)
                found.append(call if isinstance(call, cst.Call) else attribute)
    return found


def _is_built_by_library(project: Project, expression: cst.BaseExpression) -> bool:
    made = definitions(project, expression)
    return all(isinstance(value, cst.Call) and defined.installed_name(project, value.func) for value in made)


def _may_belong(project: Project, owner: cst.BaseExpression, family: frozenset[cst.ClassDef]) -> bool:
    for value in definitions(project, owner):
        classes = defined.classes_of(project, value)
        if classes & family or (not classes and not _is_torchs(project, value)):
            return True
    return False


def _is_torchs(project: Project, value: defined.Value) -> bool:
    """Whether a value is one of torch's own tensors or objects, or `super()` where that leads out of the project."""
    if isinstance(value, cst.BinaryOperation):
        return True
    if not isinstance(value, cst.Call):
        return False
    return defined.installed_name(project, value.func).startswith(("torch.", "builtins.super"))


def references(project: Project, definition: cst.FunctionDef | cst.ClassDef) -> list[cst.CSTNode]:
    """The places that name a function, a method or a class."""
    source = project.source_of(definition)
    owner = source.scope(definition)
    if isinstance(owner, cst.ClassDef):
        return attribute_reads(project, definition.name.value, owner)
    scope = source.scopes.get(definition)
    found = _reads_of(project, scope[definition.name.value] if scope else (), definition.name)
    for call in reflection.lookups(project, definition.name.value):
        if any(isinstance(value, cst.Module) for value in definitions(project, call.args[0].value)):
            found.append(call)
    return found
