"""Sizes that the model's file uses itself: in a larger network, or in a demo under `__main__`."""

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from depinplace.runtime.inputs.guess.candidate import Path, Shape
from depinplace.runtime.inputs.guess.parameters import literal
from depinplace.runtime.inputs.guess.signatures import signature_of


def sizes_passed_to(entry: Any) -> Iterator[dict[Path, str]]:
    """For each call of `entry`, the arguments that are written out as numbers or lists.

    Strings and flags are left out, as they may name a file to write or weights to download.
    """
    names = [name for name in signature_of(entry) if name not in ("pretrained", "download")]
    for call in _calls(entry):
        if isinstance(call.func, ast.Name) and call.func.id == getattr(entry, "__name__", None):
            if any(isinstance(argument, ast.Starred) for argument in call.args):
                continue
            given = [
                *zip(signature_of(entry), call.args, strict=False),
                *((k.arg, k.value) for k in call.keywords),
            ]
            texts: dict[Path, str] = {(name,): ast.unparse(node) for name, node in given if name in names}
            if sizes := {path: text for path, text in texts.items() if _is_sizes(literal(text))}:
                yield sizes


def random_shapes(entry: Any) -> list[Shape]:
    """The shapes in calls such as `torch.randn(1, 3, 224, 224)`, with a batch of two."""
    shapes = []
    for call in _calls(entry):
        if ast.unparse(call.func) in ("torch.rand", "torch.randn", "torch.ones", "torch.zeros"):
            sizes = [literal(ast.unparse(argument)) for argument in call.args]
            sizes = list(sizes[0]) if sizes and isinstance(sizes[0], list | tuple) else sizes
            if len(sizes) > 1 and all(type(size) is int for size in sizes[1:]):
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
