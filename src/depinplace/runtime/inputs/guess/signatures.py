"""The parameters that a class or a factory takes."""

import inspect
from inspect import Parameter
from typing import Any

from torch import nn

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def signature_of(target: Any) -> dict[str, Parameter]:
    """Named parameters, with those of the base class where `**kwargs` goes there."""
    if isinstance(target, nn.Module):
        return {}
    functions = [target]
    if inspect.isclass(target):
        functions = [vars(base)["__init__"] for base in target.__mro__ if "__init__" in vars(base)]
    found: dict[str, Parameter] = {}
    for depth, function in enumerate(functions):
        try:
            parameters = list(inspect.signature(function).parameters.values())[inspect.isclass(target) :]
        except (TypeError, ValueError):
            break
        for parameter in parameters:
            if parameter.kind not in _VARIADIC:
                # The subclass may supply it; if not, the error names it.
                inherited = depth and parameter.default is Parameter.empty
                found.setdefault(parameter.name, parameter.replace(default=None) if inherited else parameter)
        if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters):
            break
    return found


def required(target: Any) -> list[str]:
    parameters = [p for p in signature_of(target).values() if p.default is Parameter.empty]
    return ["*" * (p.kind is Parameter.POSITIONAL_ONLY) + p.name for p in parameters]


def takes_only_varargs(target: Any) -> bool:
    code = getattr(target.__init__ if inspect.isclass(target) else target, "__code__", None)
    return bool(code and code.co_flags & inspect.CO_VARARGS) and not signature_of(target)
