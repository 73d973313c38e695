"""Tells the user's code from libraries, and turns live frames into sites."""

from __future__ import annotations

import functools
import os
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType

from depinplace.protocol.programs import is_notebook
from depinplace.runtime.python import written_cells
from depinplace.runtime.python.positions import positions
from depinplace_codemods.facts.places import Site, Unit

_PACKAGE = str(Path(__file__).resolve().parents[2])
_CELL = re.compile(r"(.*\.ipynb):cell (\d+)", re.DOTALL | re.IGNORECASE)
_KERNEL_CELL = re.compile(r"<ipython-input-|.*[/\\]ipykernel_\d+[/\\]|<stdin>|<python-input-")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


def cell_filename(unit: Unit) -> str:
    return unit.path if unit.cell is None else f"{unit.path}:cell {unit.cell}"


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(os.path.join(folder, "")) for folder in folders)


def is_installed(path: str) -> bool:
    return not _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep)) or is_within(path, _installation())


@functools.cache
def _installation() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "scripts")]
    return tuple(os.path.realpath(folder) for folder in [*folders, site.getusersitepackages()])


def library_folders() -> tuple[str, ...]:
    """As prefixes of the paths in them."""
    return tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib"))


@functools.cache
def is_machinery(filename: str) -> bool:
    """Whether a file is part of torch, Python or depinplace."""
    path = os.path.realpath(filename)
    if filename.startswith("<frozen") or is_within(path, [_PACKAGE, *sys.modules["torch"].__path__]):
        return True
    return is_within(path, _installation()[:1]) and _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep))


class _Units(dict[str, Unit | None]):
    """For the name of a code object's file, the user's file or cell that it is. None for all other code."""

    def __init__(self, roots: Sequence[str], libraries: Sequence[str]) -> None:
        self._roots, self._libraries = roots, libraries
        self.foreign: set[str] = set()  # the files that are not the user's; a set is quicker to ask

    def __missing__(self, filename: str) -> Unit | None:
        self[filename] = unit = self._classify(filename)
        if unit is None:
            self.foreign.add(filename)
        return unit

    def _classify(self, filename: str) -> Unit | None:
        if cell := _CELL.fullmatch(filename):
            return Unit(cell[1], int(cell[2]))
        if not self._roots and _KERNEL_CELL.match(filename):
            return Unit(filename)
        path = os.path.realpath(filename)
        if filename.startswith("<") or is_notebook(filename) or is_within(path, [_PACKAGE]):
            return None
        if not is_installed(path) and (written := written_cells.cell_of(path)):
            return written
        is_in_project = not self._roots or is_within(path, self._roots)
        if (is_in_project and not is_installed(path)) or is_within(path, self._libraries):
            return Unit(path)
        return None


class CallPath:
    """The user's part of a call stack, innermost first. There is one object for each distinct stack."""

    __slots__ = ("inspections", "sites")

    def __init__(self, sites: tuple[Site, ...]) -> None:
        self.sites = sites
        self.inspections = 0  # how many of its saves the tracer has looked at closely


class Sites:
    """Finds the user's lines on the stack. With no roots, all code that is not installed is the user's."""

    def __init__(self, roots: Sequence[str] = (), libraries: Sequence[str] = ()) -> None:
        self.units = _Units(roots, libraries)
        self._by_instructions: dict[tuple[int, ...], CallPath] = {}
        self._by_sites: dict[tuple[Site, ...], CallPath] = {}
        self._positions: dict[int, tuple[CodeType, list[tuple[int | None, ...]]]] = {}
        self._handed_over: tuple[FrameType, Callable[[], object]] | None = None

    @contextmanager
    def continued_on_other_threads(
        self, caller: FrameType, is_its_work: Callable[[], object]
    ) -> Iterator[None]:
        """A GPU's backward runs on a thread of autograd's own. There, the stack goes on at the waiting caller."""
        self._handed_over = caller, is_its_work
        try:
            yield
        finally:
            self._handed_over = None

    def _waiting_caller(self) -> FrameType | None:
        handed_over = self._handed_over
        if handed_over is None or not is_native_thread():
            return None
        caller, is_its_work = handed_over
        return caller if is_its_work() else None

    def frames(self, start: FrameType | None = None) -> list[FrameType]:
        # Not from this frame: it would hold itself, and with that all its callers' tensors, until a collection.
        stack = (*outward(start or sys._getframe(1)), *outward(self._waiting_caller()))
        return [frame for frame in stack if self.units[frame.f_code.co_filename]]

    def current(self) -> CallPath:
        # Runs for every operator that saves. Code objects hash slowly, so they go by id, kept alive in _positions.
        units, foreign = self.units, self.units.foreign
        instructions: list[int] = []
        frame: FrameType | None
        for frame in (sys._getframe(1), self._waiting_caller()):
            while frame is not None:
                code = frame.f_code
                if code.co_filename not in foreign and units[code.co_filename] is not None:
                    instructions.append(id(code))
                    instructions.append(frame.f_lasti)
                frame = frame.f_back
        key = tuple(instructions)
        path = self._by_instructions.get(key)
        if path is None:
            path = self._by_instructions[key] = self.intern(tuple(map(self.site, self.frames())))
        return path

    def innermost(self) -> CallPath:
        """Only the user's innermost line, which takes the same time however deep the stack is."""
        units, foreign = self.units, self.units.foreign
        frame: FrameType | None = sys._getframe(2)  # our caller is never the user
        while frame is not None:
            code = frame.f_code
            if code.co_filename not in foreign and units[code.co_filename] is not None:
                key = id(code), frame.f_lasti
                path = self._by_instructions.get(key)
                if path is None:
                    path = self._by_instructions[key] = self.intern((self.site(frame),))
                return path
            frame = frame.f_back
        return self.current()  # it may go on in another thread

    def intern(self, sites: tuple[Site, ...]) -> CallPath:
        return self._by_sites.setdefault(sites, CallPath(sites))

    def site(self, frame: FrameType) -> Site:
        code = frame.f_code
        if id(code) not in self._positions:
            self._positions[id(code)] = code, positions(code)
        line, end_line, column, end_column = self._positions[id(code)][1][frame.f_lasti // 2]
        line = line or frame.f_lineno or code.co_firstlineno
        unit = self.units[code.co_filename] or Unit(os.path.realpath(code.co_filename))
        function = f"{code.co_name}:{code.co_firstlineno}"
        return Site(unit, line, end_line or line, column, end_column, function)

    def library_site(self) -> Site | None:
        """The innermost line of a third-party package that runs below the user's innermost line."""
        for frame in outward(sys._getframe()):
            filename = frame.f_code.co_filename
            if self.units[filename]:
                break
            if not is_machinery(filename) and not filename.startswith("<"):
                return self.site(frame)
        return None


def is_native_thread() -> bool:
    """Whether C++ started this thread, so that it has none of the user's frames at its bottom."""
    return type(threading.current_thread()).__name__ == "_DummyThread"


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
