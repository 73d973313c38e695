"""Runs a notebook's cells in IPython, each compiled under a name that tells its file and cell."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.notebooks import Cell, code_cells
from depinplace.protocol.programs import is_notebook
from depinplace.runtime.programs.jupyter.failures import Failures
from depinplace.runtime.programs.jupyter.hosted import HostedModules, draw_bars_as_text
from depinplace.runtime.programs.jupyter.installers import Installers
from depinplace.runtime.programs.jupyter.shell import Shell
from depinplace.runtime.programs.jupyter.skips import Skips
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.sites import cell_filename
from depinplace_codemods.facts.places import Unit

if TYPE_CHECKING:
    from depinplace.runtime.session import Session

# These cell magics would compile their body under a name of their own. It runs once, as it stands.
_TRANSPARENT = re.compile(r"\A(\s*?%%(time|timeit|capture|prun)\b.*)+")
# Colab allows these, such as `#@title`, where IPython wants a cell magic to come first.
_COMMENTS_BEFORE_MAGIC = re.compile(r"\A(\s*#.*\n)+(?=\s*%%)")
_CONTINUED_MAGIC = re.compile(r"^[ \t]*[!%][A-Za-z{](.*\\\r?\n)+.*", re.MULTILINE)


class _CellStopped(BaseException):
    """Ends a cell's long training loop. The later cells still run."""


class _Cells:
    """Runs notebooks. It is also a finder and loader for those that are imported."""

    def __init__(self, session: Session, shell: Shell, skips: Skips) -> None:
        self._session, self._shell, self._skips = session, shell, skips
        self._failures = Failures(session.plan, skips)
        self._sources: list[str] = []

    def run(self, path: str) -> None:
        for unit, cell in self._read(path):
            if "skip-execution" in cell.tags:
                self._skips.at(unit, 1, "Skipped the cell: it is tagged `skip-execution`.")
                continue
            self._sources.append(cell.source)
            if "raises-exception" in cell.tags:
                error = self.raises(unit, cell)
            else:
                error = self._run_cell(unit, cell)
            if error is not None and not isinstance(error, _CellStopped):
                self._pass_over_or_raise(unit, cell, error)

    def _pass_over_or_raise(self, unit: Unit, cell: Cell, error: BaseException) -> None:
        if not isinstance(error, Exception) or isinstance(error, CannotCheck):
            raise error
        if "raises-exception" in cell.tags and not self._session.plan.replay:
            self._failures.record(unit, error, "The cell fails, as its tag says")
        elif not self._failures.is_passed_over(unit, error, self._sources, self._has_trained()):
            if isinstance(error, UsageError):
                raise CannotCheck(f"{cell_filename(unit)}: {error}")
            raise error

    def raises(self, unit: Unit, cell: Cell) -> BaseException | None:
        """Below a frame of this name an in-place error is taken as intended, as inside `pytest.raises`."""
        return self._run_cell(unit, cell)

    def _run_cell(self, unit: Unit, cell: Cell) -> BaseException | None:
        observer = self._session.observer
        if observer:
            observer.stop = _stop_cell
            if observer.tracing:
                observer.tracing.lines.resume()
        result = self._shell.run_cell(self._prepared(unit, cell), silent=True)
        error: BaseException | None = result.error_before_exec or result.error_in_exec
        return error

    def _has_trained(self) -> bool:
        if self._session.outcome.extent.backwards:
            return True
        return any(Path(self._session.plan.folder).glob("*.claim"))  # a program that a cell started has

    def _read(self, path: str) -> list[tuple[Unit, Cell]]:
        path = os.path.realpath(path)
        self._session.outcome.process.files.add(path)
        with open(path, encoding="utf-8-sig") as file:
            cells = code_cells(file.read())
        return [(Unit(path, cell.number), cell) for cell in cells if cell.source.strip()]

    def _prepared(self, unit: Unit, cell: Cell) -> str:
        """The cell's source, changed so that IPython leaves each line of Python where it is."""
        source = _COMMENTS_BEFORE_MAGIC.sub(_blanked, cell.source)
        source = _TRANSPARENT.sub(_blanked, source)
        stripped = source.lstrip()
        if stripped.startswith("%%"):
            self._shell.turn_to(unit, source.count("\n") - stripped.count("\n"))
            return stripped
        self._shell.turn_to(unit, 0)
        return _CONTINUED_MAGIC.sub(_on_one_line, source)

    def run_file(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """What `%run` does with a notebook or an .ipy file."""
        if is_notebook(str(path)):
            self.run(str(path))
        else:
            original(path, *args, **kwargs)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """Answers before import_ipynb and its kin, whose code tells neither file nor cell."""
        stem = name.rpartition(".")[2]
        for folder in path or ["."]:
            for candidate in (stem, stem.replace("_", " ")):
                if os.path.isfile(file := os.path.join(folder, f"{candidate}.ipynb")):
                    return ModuleSpec(name, self, origin=file)  # type: ignore[arg-type]
        return _written_module(name, path or sys.path)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        shell = self._shell
        module.__file__ = module.__spec__.origin
        vars(module)["get_ipython"] = shell.get_ipython
        outer, shell.user_ns = shell.user_ns, vars(module)
        try:
            for unit, cell in self._read(module.__spec__.origin):
                code = shell.transform_cell(self._prepared(unit, cell))
                exec(compile(code, shell.compile.cache(code), "exec", dont_inherit=True), vars(module))
        finally:
            shell.user_ns = outer


def _written_module(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    """Where the run's files lie in a view made in Python, the import system's own finder misses new ones."""
    for folder in folders:
        base = os.path.abspath(os.path.join(folder, name.rpartition(".")[2]))
        for file in (os.path.join(base, "__init__.py"), f"{base}.py"):
            if os.path.isfile(file):
                return importlib.util.spec_from_file_location(name, file)
        if os.path.isdir(base):
            package = ModuleSpec(name, None, is_package=True)
            package.submodule_search_locations = [base]
            return package
    return None


def _blanked(lines: re.Match[str]) -> str:
    return "\n" * lines[0].count("\n")


def _on_one_line(magic: re.Match[str]) -> str:
    joined, breaks = re.subn(r"\\\r?\n", " ", magic[0])
    return joined + "\n" * breaks


def _stop_cell() -> None:
    raise _CellStopped


def run(session: Session, path: str) -> None:
    skips = Skips(session.sites, session.outcome.notes)
    path = os.path.abspath(path)
    os.chdir(os.path.dirname(path))  # as Jupyter does
    sys.path[:0] = [os.getcwd(), ""]  # the second follows `%cd`
    sys.argv = [""]
    # As on a hosted machine, `!python` is the notebook's own.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    draw_bars_as_text()
    installers = Installers(skips)
    shell = Shell.start(os.path.join(session.plan.folder, "tmp"), session.sites, skips, installers)
    cells = _Cells(session, shell, skips)
    sys.meta_path.insert(0, HostedModules(session.sites, skips))
    sys.meta_path.append(cells)
    with installers.refused(), wrapped(shell, "safe_execfile_ipy", cells.run_file):
        cells.run(path)
