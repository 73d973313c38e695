"""Reads the source of running code: a file's syntax tree, and the statements around a frame's line."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator
from types import FrameType

from depinplace.runtime.python.sites import outward

_EXPECTS_ERROR = re.compile(r"raises|assertRaises(Regex)?")


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # generated code whose source is not what linecache holds
        return ast.Module([], [])


def syntax_of(filename: str) -> ast.Module:
    return _parse("".join(linecache.getlines(filename)))


def enclosing_statements(frame: FrameType) -> list[ast.stmt]:
    """The statements of the frame's own function around its current line, innermost first."""
    found: list[ast.stmt] = []
    pending: list[ast.AST] = [syntax_of(frame.f_code.co_filename)]
    while pending:
        for child in ast.iter_child_nodes(pending.pop()):
            if isinstance(child, ast.excepthandler | ast.match_case):
                pending.append(child)
            elif isinstance(child, ast.stmt) and child.lineno <= frame.f_lineno <= (child.end_lineno or 0):
                pending.append(child)
                found.insert(0, child)
                if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
                    found.clear()
    return found


def error_is_expected(frame: FrameType | None) -> bool:
    """Whether the frame runs inside `pytest.raises` or `assertRaises`, as a call or as a `with` block."""
    for caller in outward(frame):
        code = caller.f_code
        if _EXPECTS_ERROR.fullmatch(code.co_name):
            return True
        is_worth_parsing = any(map(_EXPECTS_ERROR.fullmatch, code.co_names))
        if is_worth_parsing and any(map(_EXPECTS_ERROR.fullmatch, _open_contexts(caller))):
            return True
    return False


def _open_contexts(frame: FrameType) -> Iterator[str]:
    """For each `with a.b(...)` around the frame's line, `b`."""
    for statement in enclosing_statements(frame):
        if not isinstance(statement, ast.With):
            continue
        for item in statement.items:
            if isinstance(item.context_expr, ast.Call):
                yield ast.unparse(item.context_expr.func).rpartition(".")[2]
