"""Watches lines of the user's code run: which in-place lines and updates are reached, and where numpy writes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import Any

from depinplace.protocol.control import Extent
from depinplace.runtime.autograd import events
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.control import candidates
from depinplace.runtime.python import line_events
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.sites import CallPath, Sites
from depinplace.runtime.python.syntax import syntax_of
from depinplace_codemods.facts.places import Line

_PASSES = 3


class LineWatcher:
    """Python calls back only for functions that still hold a line of interest."""

    def __init__(self, sites: Sites, reached: dict[Line, bool]) -> None:
        self._sites, self._reached = sites, reached
        self._in_file: dict[str, set[int]] = {}
        self._waiting: dict[int, tuple[CodeType, set[int]]] = {}
        self._unfreezings: set[Line] = set()  # those that have yet to run
        self._passes = 0
        self._backward_calls: set[CallPath] = set()
        self._poll: Callable[[FrameType], None] | None = None
        self.extent = Extent()  # is told the files and the updates in them
        self.on_reached: Callable[[], None] = lambda: None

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
        """A trace function slows all Python code, so it only stays for the first passes of each backward call.

        After them, only writes, backward passes and steps show that a line ran. Nothing shows that of an unfreezing.
        """
        if (call := self._sites.current()) not in self._backward_calls:
            self._backward_calls.add(call)
            if line_events.is_free():
                self.resume()
        self._passes += 1
        in_use = self._poll or self._unfreezings or "PYTEST_CURRENT_TEST" in os.environ
        if self._passes >= _PASSES and not in_use:
            line_events.pause(self._on_call)
        return nullcontext()

    def _import(self, execute: Any, loader: SourceFileLoader, module: Any) -> None:
        """Importing a library makes millions of calls, and none of interest."""
        on_call = line_events.current()
        if line_events.is_free() or on_call == self._on_call:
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
        if self._waiting[id(code)][1] or self._poll:
            return self._on_line
        return None

    def _lines_in(self, filename: str) -> set[int]:
        if filename not in self._in_file:
            tree = syntax_of(filename)
            unfreezings = {node.lineno for node in candidates.unfreezings(tree)}
            updates = unfreezings | {call.lineno for call in candidates.update_calls(tree)}
            self._in_file[filename] = candidates.in_place_lines(tree) | updates
            if unit := self._sites.units[filename]:
                self.extent.units.add(unit)
                self.extent.updates.update((unit, line) for line in updates)
                self._unfreezings.update((unit, line) for line in unfreezings)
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
                self._unfreezings.discard((unit, frame.f_lineno))
                self.on_reached()
        return self._on_line
