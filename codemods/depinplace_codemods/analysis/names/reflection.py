"""Finds where an attribute is reached by a name that is only a string: `getattr`, `setattr`, `add_module`."""

from __future__ import annotations

import re
from collections.abc import Iterable

import libcst as cst

from depinplace_codemods.facts.places import Unit
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project

_REGISTERING = ("register_buffer", "register_parameter", "add_module", "register_module")
# Any `getattr` but one with a plain owner and a plain string.
_COMPUTED_LOOKUP = r"""getattr\b(?!\(\s*[\w.]+,\s*['"]\w+['"]\s*[,)])"""


def registration(call: cst.Call) -> tuple[cst.BaseExpression, cst.BaseExpression] | None:
    """The name and the value in `register_buffer(name, value)`, `setattr(owner, name, value)` and the like."""
    if syntax.callee(call) in _REGISTERING:
        arguments = call.args
    elif syntax.dotted(call.func) == "setattr":
        arguments = call.args[1:]
    else:
        return None
    return (arguments[0].value, arguments[1].value) if len(arguments) > 1 else None


def owner_of(call: cst.Call) -> cst.BaseExpression:
    """The object whose attribute such a call reaches."""
    return syntax.receiver(call) or call.args[0].value


def literal(name: cst.BaseExpression) -> str | None:
    return name.raw_value if isinstance(name, cst.SimpleString) else None


def may_spell(expression: cst.BaseExpression, name: str) -> bool:
    """`f"layer{i}"` may spell `layer3`, and a variable may spell anything."""
    if isinstance(expression, cst.SimpleString):
        return expression.raw_value == name
    return name.startswith(_fixed_start(expression))


def _fixed_start(expression: cst.BaseExpression | None) -> str:
    match expression:
        case cst.SimpleString():
            return re.split("[{%]", expression.raw_value)[0]
        case cst.FormattedString(parts=[cst.FormattedStringText(value=text), *_]):
            return text
        case cst.BinaryOperation():
            return _fixed_start(expression.left)
        case cst.Call() if syntax.callee(expression) == "format":
            return _fixed_start(syntax.receiver(expression))
    return ""


def lookups(project: Project, name: str) -> list[cst.Call]:
    """The calls of `getattr` that may ask for a name."""
    units = {*project.units_matching("getattr", _COMPUTED_LOOKUP), *_quoting(project, name)}
    return _calls_in(
        project, [unit for unit in project.units_with("getattr") if unit in units], "getattr", name
    )


def assignments(project: Project, name: str) -> list[cst.Call]:
    """The calls of `setattr` that may be given a name: by their own file, or by one that imports theirs."""
    quoting = _quoting(project, name)
    units = []
    for unit in project.units_with("setattr"):
        if any(project.names_module(other, unit) for other in quoting):
            units.append(unit)
    return _calls_in(project, units, "setattr", name)


def _calls_in(project: Project, units: Iterable[Unit], function: str, name: str) -> list[cst.Call]:
    found = []
    for unit in units:
        for occurrence in project[unit].occurrences(function):
            call = project[unit].parent(occurrence)
            if isinstance(call, cst.Call) and len(call.args) > 1 and may_spell(call.args[1].value, name):
                found.append(call)
    return found


def is_quoted(project: Project, name: str) -> bool:
    """Whether the name stands as a string of its own, anywhere."""
    return bool(_quoting(project, name))


def _quoting(project: Project, name: str) -> list[Unit]:
    return project.units_matching(name, rf"['\"]{name}['\"]")
