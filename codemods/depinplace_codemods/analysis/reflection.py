"""Finds where an attribute is reached by a name that is only a string: `getattr`, `setattr`, `add_module`."""

from __future__ import annotations

import re

import libcst as cst

from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project

_REGISTERING = ("register_buffer", "register_parameter", "add_module", "register_module")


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


def builtin_calls(project: Project, function: str) -> list[cst.Call]:
    """All the calls of `getattr`, or of `setattr`."""
    key = builtin_calls, function
    if key not in project.answers:
        found = []
        for source in project.mentioning(function):
            for occurrence in source.occurrences(function):
                call = source.parent(occurrence)
                if isinstance(call, cst.Call) and len(call.args) > 1:
                    found.append(call)
        project.answers[key] = found
    return list(project.answers[key])


def is_quoted(project: Project, name: str) -> bool:
    """Whether the name stands as a string of its own, anywhere."""
    return project.has_text(name, rf"['\"]{name}['\"]")
