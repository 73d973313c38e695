"""The parameters that a class or a factory takes."""

import ast
import inspect
from collections.abc import Iterator
from inspect import Parameter
from types import GenericAlias
from typing import Any

from torch import nn

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def is_module_class(value: Any) -> bool:
    # Python 3.10 takes `list[int]` for a class, but `issubclass` refuses it.
    return not isinstance(value, GenericAlias) and inspect.isclass(value) and issubclass(value, nn.Module)


def signature_of(target: Any) -> dict[str, Parameter]:
    """Named parameters, with those of the base class where `**kwargs` goes there."""
    found: dict[str, Parameter] = {}
    for depth, parameters in enumerate(_parameter_lists(target)):
        passes_on = False
        for parameter in parameters:
            passes_on |= parameter.kind is Parameter.VAR_KEYWORD
            if parameter.kind in _VARIADIC:
                continue
            if depth and parameter.default is Parameter.empty:
                # The subclass may supply it; if not, the error names it.
                parameter = parameter.replace(default=None)
            found.setdefault(parameter.name, parameter)
        if not passes_on:
            break
    return found


def _parameter_lists(target: Any) -> Iterator[list[Parameter]]:
    """Of a function, or of each `__init__` up a class's bases."""
    try:
        if inspect.isclass(target):
            for base in target.__mro__:
                if "__init__" in vars(base):
                    yield list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        elif not isinstance(target, nn.Module):
            yield list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):  # written in C
        return


def required(target: Any) -> list[str]:
    """A star marks those that can only be given by position."""
    names = []
    for name, parameter in signature_of(target).items():
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            name = f"*{name}"
        if parameter.default is Parameter.empty:
            names.append(name)
    return names


def takes_only_varargs(target: Any) -> bool:
    function = target.__init__ if inspect.isclass(target) else target
    code = getattr(function, "__code__", None)
    return bool(code and code.co_flags & inspect.CO_VARARGS) and not signature_of(target)


def passed_arguments(call: ast.Call, target: Any) -> dict[str, ast.expr]:
    """What a call in the source gives to each parameter of `target`, as far as that can be told."""
    passed = {}
    for name, argument in zip(signature_of(target), call.args, strict=False):
        if isinstance(argument, ast.Starred):
            break
        passed[name] = argument
    for keyword in call.keywords:
        if keyword.arg:
            passed[keyword.arg] = keyword.value
    return passed
