"""Catches the arguments with which a network builds one of its parts."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from inspect import Parameter
from typing import Any

from depinplace.runtime.inputs.signatures import signature_of
from depinplace.runtime.python.patches import wrapped


class _Caught(BaseException):
    """Leaves the network half built. Its own `except Exception` cannot swallow this."""


def arguments_of(part: type, network: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments, by name, of the first `part` that `network(*args, **kwargs)` builds."""

    def catch(original: Any, instance: Any, /, *its_args: Any, **its_kwargs: Any) -> None:
        raise _Caught(by_name(part, its_args, its_kwargs))

    try:
        with method_wrapped(part, "__init__", catch):
            network(*args, **kwargs)
    except _Caught as caught:
        arguments: dict[str, Any] | None = caught.args[0]
        if arguments is None:
            raise TypeError(f"{part.__name__} gets arguments that have no names") from None
        return arguments
    raise ValueError(f"{getattr(network, '__name__', network)} builds no {part.__name__}")


def by_name(part: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """None if some of them can only be given by position."""
    named = {}
    for parameter, value in zip(signature_of(part).values(), args, strict=False):
        if parameter.kind is Parameter.POSITIONAL_OR_KEYWORD:
            named[parameter.name] = value
    if len(named) < len(args):
        return None
    return named | kwargs


def method_wrapped(part: type, name: str, around: Callable[..., Any]) -> ExitStack:
    """Also in the copies of the class that exist because its file was imported under two names."""
    stack = ExitStack()
    for copy in _copies_of(part):
        stack.enter_context(wrapped(copy, name, around))
    return stack


def _copies_of(part: type) -> list[type]:
    copies = [part]
    file = _file_of(part)
    if not file:
        return copies
    for module in list(sys.modules.values()):
        other = getattr(module, "__dict__", {}).get(part.__name__)
        if isinstance(other, type) and other not in copies and _file_of(other) == file:
            copies.append(other)
    return copies


def _file_of(part: type) -> str:
    file = getattr(sys.modules.get(part.__module__), "__file__", None) or ""
    return file and os.path.realpath(file)
