"""The two sides of a failed `assert x.size(1) == self.dim`, whose message seldom gives them."""

import ast
from contextlib import suppress
from types import FrameType

from depinplace.runtime.inputs.guess.candidate import Shape
from depinplace.runtime.inputs.guess.reading import read
from depinplace.runtime.inputs.guess.usage import name_of

_HARMLESS = ("size", "dim", "len", "int", "tuple", "list", "numel", "ndimension")


def compared_sizes(frame: FrameType, line: int) -> list[tuple[Shape, Shape]]:
    """Each pair of unequal sizes or shapes in the condition behind this `assert` or `raise`."""
    test = read(frame.f_code).checks.get(line)
    if test is None:
        return []
    pairs = []
    for node in ast.walk(test):
        match node:
            case ast.Compare(first, [ast.Eq() | ast.NotEq(), *_], [second, *_]) if _is_harmless(node):
                with suppress(Exception):
                    left, right = _sizes(first, frame), _sizes(second, frame)
                    if left and right and left != right:
                        pairs.append((left, right))
    return pairs


def _is_harmless(expression: ast.expr) -> bool:
    """Whether it can be evaluated a second time."""
    return all(name_of(call.func) in _HARMLESS for call in ast.walk(expression) if isinstance(call, ast.Call))


def _sizes(node: ast.expr, frame: FrameType) -> Shape:
    value = eval(ast.unparse(node), frame.f_globals, dict(frame.f_locals))
    if not isinstance(value, tuple | list):
        value = [value]
    if set(map(type, value)) == {int} and min(value) > 0:
        return tuple(value)
    return ()
