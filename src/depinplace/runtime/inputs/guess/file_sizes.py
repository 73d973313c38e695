"""Sizes that the model's file uses itself: in a larger network, or in a demo under `__main__`."""

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from depinplace.runtime.inputs.guess import vocabulary
from depinplace.runtime.inputs.guess.candidate import ArgumentPath, Shape
from depinplace.runtime.inputs.guess.parameters import literal
from depinplace.runtime.inputs.signatures import passed_arguments


def sizes_passed_to(entry: Any) -> Iterator[dict[ArgumentPath, str]]:
    """For each call of `entry`, the arguments that are written out as numbers or lists.

    Strings and flags are left out, as they may name a file to write or weights to download.
    """
    for call in _calls(entry):
        if not (isinstance(call.func, ast.Name) and call.func.id == getattr(entry, "__name__", None)):
            continue
        sizes: dict[ArgumentPath, str] = {}
        for name, node in passed_arguments(call, entry).items():
            text = ast.unparse(node)
            if name not in vocabulary.DOWNLOADS and _is_sizes(literal(text)):
                sizes[(name,)] = text
        if sizes:
            yield sizes


def random_shapes(entry: Any) -> list[Shape]:
    """The shapes in calls such as `torch.randn(1, 3, 224, 224)`, with a batch of two."""
    shapes = []
    for call in _calls(entry):
        if ast.unparse(call.func) not in ("torch.rand", "torch.randn", "torch.ones", "torch.zeros"):
            continue
        sizes = [literal(ast.unparse(argument)) for argument in call.args]
        if sizes and isinstance(sizes[0], list | tuple):
            sizes = list(sizes[0])
        if set(map(type, sizes[1:])) == {int}:
            shapes.append((2, *sizes[1:]))
    return list(dict.fromkeys(reversed(shapes)))  # a demo comes last


def _is_sizes(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_sizes, value))
    return type(value) in (int, float)


def _calls(entry: Any) -> list[ast.Call]:
    with suppress(AttributeError, OSError, TypeError):
        function = getattr(entry, "forward", entry)
        return _calls_in("".join(inspect.findsource(inspect.unwrap(function))[0]))
    return []


@lru_cache(maxsize=4)
def _calls_in(source: str) -> list[ast.Call]:
    try:
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    except SyntaxError:
        return []
    return sorted(calls, key=lambda call: call.lineno)
