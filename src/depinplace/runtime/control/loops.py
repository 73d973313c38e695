"""Lets a loop of the running program be ended from outside, as if by `break`.

Python has no way to do that, so each loop of the user's code is compiled with a counter of its own:

    counter = 0
    for batch in loader:
        if counter < 0: break
        counter += 1
        ...
    del counter

The counter is a local variable, which tells how far the loop has got and is set to -1 to end it. Being a plain
integer, it means nothing to those who read the bytecode, such as torch.compile. TorchScript reads the source file.
Modules, scripts, notebook cells and spawned children all reach the compiler through `builtins.compile`.
"""

from __future__ import annotations
import __future__

import ast
import builtins
import sys
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from depinplace.runtime.python.patches import replaced
from depinplace.runtime.python.sites import Sites, is_machinery, outward
from depinplace.runtime.python.syntax import enclosing_statements

_BLOCKS = ("body", "orelse", "finalbody")


def _counter(loop: ast.stmt) -> str:
    return f"_depinplace_loop_{loop.lineno}"


@dataclass(frozen=True)
class LiveLoop:
    frame: FrameType
    node: ast.For | ast.While

    @property
    def iterations(self) -> int | None:
        """The number that have begun. None for a loop without a counter, as in a library."""
        return self.frame.f_locals.get(_counter(self.node))

    @property
    def lines(self) -> range:
        return range(self.node.lineno, (self.node.end_lineno or 0) + 1)

    @property
    def body_lines(self) -> range:
        return range(max(self.node.body[0].lineno, self.node.lineno + 1), self.lines.stop)

    def name(self) -> Hashable:
        """Its place and its callers, so that a second `fit()` is another loop and a second epoch is not."""
        callers = [(caller.f_code.co_filename, caller.f_lineno) for caller in outward(self.frame.f_back)]
        return self.frame.f_code.co_filename, self.node.lineno, *callers

    def end_after_this_iteration(self) -> None:
        self.frame.f_locals[_counter(self.node)] = -1
        if sys.version_info < (3, 13):  # `f_locals` is a copy there
            import ctypes

            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.frame), 0)


class LoopFinder:
    def __init__(self) -> None:
        self._around: dict[tuple[str, int], list[ast.For | ast.While]] = {}

    def around(self, start: FrameType) -> list[LiveLoop]:
        """The loops that the frame runs in, from the innermost. Those of torch and Python do not count."""
        loops = []
        for frame in outward(start):
            if not is_machinery(frame.f_code.co_filename):
                loops += [LiveLoop(frame, node) for node in self._in_frame(frame)]
        return loops

    def _in_frame(self, frame: FrameType) -> list[ast.For | ast.While]:
        key = frame.f_code.co_filename, frame.f_lineno
        if key not in self._around:
            statements = enclosing_statements(frame)
            self._around[key] = [node for node in statements if isinstance(node, ast.For | ast.While)]
        return self._around[key]


def with_counters(sites: Sites) -> AbstractContextManager[None]:
    original: Any = builtins.compile

    def compile(
        source: Any,
        filename: Any,
        mode: str,
        flags: int = 0,
        dont_inherit: Any = False,
        *rest: Any,
        **options: Any,
    ) -> Any:
        if not dont_inherit:  # it would inherit from this frame instead of the caller's
            flags |= sys._getframe(1).f_code.co_flags & __future__.annotations.compiler_flag
        wants_code = mode == "exec" and not flags & ast.PyCF_ONLY_AST
        if wants_code and isinstance(filename, str) and sites.units[filename]:
            with suppress(RecursionError):  # a tree may not be as deep as source may
                tree = original(source, filename, mode, flags | ast.PyCF_ONLY_AST, True)
                add_counters(tree)
                return original(tree, filename, mode, flags, True, *rest, **options)
        return original(source, filename, mode, flags, True, *rest, **options)

    return replaced(builtins, "compile", compile)


def add_counters(node: ast.AST, in_class_body: bool = False) -> None:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        if any("jit" in ast.unparse(decorator) for decorator in node.decorator_list):
            return  # numba cannot run a loop in parallel that has a `break`
        in_class_body = False
    elif isinstance(node, ast.ClassDef):
        in_class_body = True  # where a variable is an attribute, or a member of an enum
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.excepthandler | ast.match_case):
            add_counters(child, in_class_body)
    for name in _BLOCKS:
        if not in_class_body and (block := getattr(node, name, None)):
            setattr(node, name, list(_counted(block)))


def _counted(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in block:
        if isinstance(statement, ast.For | ast.While) and _may_train(statement):
            name = _counter(statement)
            statement.body[:0] = _at(statement, f"if {name} < 0: break\n{name} += 1")
            yield from _at(statement, f"{name} = 0")
            yield statement
            yield from _at(statement, f"del {name}")
        else:
            yield statement


def _may_train(loop: ast.For | ast.While) -> bool:
    """A loop on one line is left alone: Python 3.10 tells the operations of a line apart by their order."""
    if loop.body[0].lineno == loop.lineno:
        return False
    return any(isinstance(node, ast.Call) for statement in loop.body for node in ast.walk(statement))


def _at(loop: ast.stmt, source: str) -> list[ast.stmt]:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt | ast.expr):
            node.lineno = node.end_lineno = loop.lineno
            node.col_offset = node.end_col_offset = loop.col_offset
    return tree.body
