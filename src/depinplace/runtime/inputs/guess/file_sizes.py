"""Input shapes that the model's file uses itself, as in a demo under `__main__`."""

import ast
import inspect
from contextlib import suppress
from functools import lru_cache
from typing import Any

from depinplace.runtime.inputs.guess.candidate import Shape
from depinplace.runtime.inputs.guess.parameters import literal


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
