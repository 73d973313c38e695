"""Watches lines of the user's code run: which in-place lines are reached, and where numpy writes."""

from __future__ import annotations

import ast
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import Any

from depinplace.runtime.autograd import events
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.python import line_events
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.sites import Sites, syntax_of
from depinplace_codemods.facts.places import Line

_PASSES = 3
_NOT_WRITES = {"requires_grad_", "detach_", "share_memory_"}
_NOT_TENSORS = (ast.List, ast.Tuple, ast.JoinedStr, ast.ListComp, ast.Dict)
_PLAIN_RESULTS = {"item", "len", "size", "int", "float", "str", "time", "numel", "tolist", "format"}


def in_place_lines(tree: ast.AST) -> set[int]:
    """The lines that look as if they write to a tensor."""
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr)]
    plain = (
        n
        for n in nodes
        if isinstance(n, ast.Assign) and (isinstance(n.value, ast.Constant) or _is_plain(n.value))
    )
    counters = {ast.unparse(target) for assignment in plain for target in assignment.targets}
    return {node.lineno for node in nodes if _writes(node, counters)}


def _writes(node: ast.AST, counters: set[str]) -> bool:
    match node:
        case ast.AugAssign(target=target, value=ast.Constant(value=constant)):
            return not isinstance(constant, str) and ast.unparse(target) not in counters
        case ast.AugAssign(value=value):
            return not _is_plain(value)
        case ast.Assign(targets=targets, value=value):
            items = (
                target for target in targets if ast.unparse(getattr(target, "value", target)) not in counters
            )
            return any(map(_is_item, items)) and not _is_plain(value)
        case ast.Call(func=ast.Attribute(attr=name)) if name.endswith("_") and not name.endswith("__"):
            return name not in _NOT_WRITES
        case ast.Call(keywords=keywords):
            return any(k.arg == "out" or (k.arg == "inplace" and _is_true(k.value)) for k in keywords)
    return False


def _is_true(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is True


def _is_item(target: ast.expr) -> bool:
    if isinstance(target, ast.Tuple):
        return any(map(_is_item, target.elts))
    if not isinstance(target, ast.Subscript):
        return False
    return not (isinstance(target.slice, ast.Constant) and isinstance(target.slice.value, str))


def _is_plain(value: ast.expr) -> bool:
    if isinstance(value, ast.Call):
        return ast.unparse(value.func).rpartition(".")[2] in _PLAIN_RESULTS
    if isinstance(value, ast.BinOp):
        return _is_plain(value.left) and _is_plain(value.right)
    return isinstance(value, _NOT_TENSORS)


class LineWatcher:
    """Python calls back only for functions that still hold a line of interest."""

    def __init__(self, sites: Sites, reached: dict[Line, bool]) -> None:
        self._sites, self._reached = sites, reached
        self._in_file: dict[str, set[int]] = {}
        self._waiting: dict[int, tuple[CodeType, set[int]]] = {}
        self._passes = 0
        self._poll: Callable[[FrameType], None] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with line_events.restored():
            if self._passes < _PASSES:
                self.resume()
            with wrapped(SourceFileLoader, "exec_module", self._import), events.on_backward(self._count):
                yield

    def resume(self) -> None:
        self._passes = 0
        line_events.start(self._on_call)

    def _count(self, this: Pass) -> AbstractContextManager[None]:
        """A trace function slows all Python code. After the first passes, only writes show that a line ran."""
        self._passes += 1
        in_use = self._poll or "PYTEST_CURRENT_TEST" in os.environ
        if self._passes >= _PASSES and not in_use:
            line_events.pause(self._on_call)
        return nullcontext()

    def _import(self, execute: Any, loader: SourceFileLoader, module: Any) -> None:
        """Importing a library makes millions of calls, and none of interest."""
        on_call = line_events.current()
        if on_call in (None, self._on_call):
            on_call = self._on_call if self._sites.units[loader.path] else None
        with line_events.tracing(on_call):
            execute(loader, module)

    def poll(self, callback: Callable[[FrameType], None]) -> None:
        """From now on, calls back before each of the user's lines."""
        self._poll = callback
        self.resume()
        for frame in self._sites.frames():
            frame.f_trace = frame.f_trace or self._on_line

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if not self._sites.units[code.co_filename]:
            return None
        if id(code) not in self._waiting:
            own_lines = {line for _, _, line in code.co_lines()}
            self._waiting[id(code)] = code, self._lines_in(code.co_filename) & own_lines
        return self._on_line if self._waiting[id(code)][1] or self._poll else None

    def _lines_in(self, filename: str) -> set[int]:
        if filename not in self._in_file:
            self._in_file[filename] = in_place_lines(syntax_of(filename))
            if unit := self._sites.units[filename]:
                for line in self._in_file[filename]:
                    self._reached.setdefault((unit, line), False)
        return self._in_file[filename]

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._poll:
            self._poll(frame)
        _, waiting = self._waiting.get(id(frame.f_code), (None, set()))
        if event == "line" and frame.f_lineno in waiting:
            waiting.discard(frame.f_lineno)
            if unit := self._sites.units[frame.f_code.co_filename]:
                self._reached[unit, frame.f_lineno] = True
        return self._on_line
