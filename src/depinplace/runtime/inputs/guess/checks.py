"""The two sides of a failed `assert x.size(1) == self.dim`, whose message seldom gives them."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType

from depinplace.runtime.inputs.guess.candidate import Shape
from depinplace.runtime.inputs.guess.reading import read

_HARMLESS = ("size", "dim", "len", "int", "tuple", "list", "numel", "ndimension")


def compared_sizes(frame: FrameType, line: int) -> list[tuple[Shape, Shape]]:
    """Each pair of unequal sizes or shapes in the condition behind this `assert` or `raise`."""
    test = read(frame.f_code).checks.get(line)
    pairs = []
    for left, right in _equations(test) if test else ():
        with suppress(Exception):
            pairs.append((_sizes(left, frame), _sizes(right, frame)))
    return [(left, right) for left, right in pairs if left != right and left and right]


def _equations(test: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in ast.walk(test):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.NotEq):
            callees = [ast.unparse(call.func) for call in ast.walk(node) if isinstance(call, ast.Call)]
            if all(callee.rsplit(".", 1)[-1] in _HARMLESS for callee in callees):
                yield node.left, node.comparators[0]


def _sizes(node: ast.expr, frame: FrameType) -> Shape:
    value = eval(ast.unparse(node), frame.f_globals, dict(frame.f_locals))
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    return sizes if all(type(size) is int and size > 0 for size in sizes) else ()
