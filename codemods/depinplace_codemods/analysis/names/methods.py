"""The project's methods that an expression may run, where no definition leads to them."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.tree import Function

_CALLED_BY_NAME = ("__init__", "__post_init__", "__new__", "__call__")


def methods_named(project: Project, name: str) -> list[Function]:
    """For an object of which the source does not tell the class."""
    found: list[Function] = []
    for source in project.mentioning(name, rf"def {name}\b"):
        for occurrence in source.occurrences(name):
            function = source.parent(occurrence)
            if isinstance(function, cst.FunctionDef) and defined.is_method(project, function):
                found.append(function)
    return found


def implicit_calls(
    project: Project, node: cst.BaseExpression
) -> Iterator[tuple[Function, cst.BaseExpression]]:
    """What runs without a call, each with its `self`: a property, or a special method such as `__getitem__`."""
    parent = project.parent(node)
    if isinstance(node, cst.Attribute) and not isinstance(parent, cst.Call):
        for method in methods_named(project, node.attr.value):
            if syntax.decorator_names(method) - {"staticmethod", "classmethod"}:
                yield method, node.value
    if syntax.dotted(node) in (None, "self"):
        return
    for method in _special_methods(project, node):
        if not isinstance(parent, cst.Attribute) or "attr" in method.name.value:
            yield method, node


def _special_methods(project: Project, instance: cst.BaseExpression) -> Iterator[cst.FunctionDef]:
    for value in defined.definitions(project, instance):
        for own in defined.classes_of(project, value):
            for relative in defined.family(project, own):
                for method in project.source_of(relative).find(relative, cst.FunctionDef):
                    name = method.name.value
                    if name.startswith("__") and name.endswith("__") and name not in _CALLED_BY_NAME:
                        yield method
