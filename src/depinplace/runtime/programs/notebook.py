"""Runs a notebook's cells in IPython, each compiled under a name that tells its file and cell."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

import nbformat
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.programs import is_notebook
from depinplace.runtime.python.sites import cell_filename
from depinplace_codemods.facts.places import Unit

if TYPE_CHECKING:
    from depinplace.runtime.session import Session

# These cell magics would compile their body under a name of their own. It runs once, as it stands.
_TRANSPARENT = re.compile(r"\A\s*?%%(time|timeit|capture|prun)\b.*")


class _CellStopped(BaseException):
    """Ends a cell's long training loop. The later cells still run."""


class _Shell(InteractiveShell):  # type: ignore[misc]
    def enable_gui(self, gui: Any = None) -> None:
        """There is no screen, so no event loop to join."""

    def enable_matplotlib(self, gui: Any = None) -> tuple[Any, str]:
        return None, "agg"

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        """The error is raised again once the cell has ended."""

    showsyntaxerror = showtraceback


class _Runner:
    def __init__(self, session: Session) -> None:
        self._session = session
        config = Config()
        config.HistoryManager.enabled = False
        folder = os.path.join(session.plan.folder, "tmp")
        self._shell = _Shell.instance(config=config, ipython_dir=folder)
        self._shell.safe_execfile_ipy = self._run_magic(self._shell.safe_execfile_ipy)
        # Dropping leading blank lines would shift the line numbers.
        del self._shell.input_transformer_manager.cleanup_transforms[0]

    def _cells(self, path: str) -> Iterator[tuple[str, str]]:
        path = os.path.realpath(path)
        self._session.outcome.process.files.add(path)
        with open(path, encoding="utf-8-sig") as file:
            cells = nbformat.reads(file.read(), as_version=4).cells
        for number, cell in enumerate(cells, 1):
            if cell.cell_type == "code" and cell.source.strip():
                source = _TRANSPARENT.sub(lambda match: "\n" * match[0].count("\n"), cell.source)
                source = source.lstrip() if source.lstrip().startswith("%%") else source
                yield cell_filename(Unit(path, number)), source

    def run(self, path: str) -> None:
        for name, source in self._cells(path):
            self._shell.compile.get_code_name = lambda *args, name=name: name
            if self._session.observer and self._session.observer.tracing:
                self._session.observer.tracing.lines.resume()
            result = self._shell.run_cell(source, silent=True)
            error = result.error_before_exec or result.error_in_exec
            if isinstance(error, UsageError):
                raise CannotCheck(f"{name}: {error}")
            if error is not None and not isinstance(error, _CellStopped):
                raise error

    def _run_magic(self, original: Any) -> Any:
        def run_file(path: Any, *args: Any, **kwargs: Any) -> None:
            if is_notebook(str(path)):
                self.run(str(path))
            else:
                original(path, *args, **kwargs)

        return run_file

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """Answers before import_ipynb and its kin, whose code tells neither file nor cell."""
        stem = name.rpartition(".")[2]
        for folder in path or ["."]:
            for candidate in (stem, stem.replace("_", " ")):
                if os.path.isfile(file := os.path.join(folder, f"{candidate}.ipynb")):
                    return ModuleSpec(name, self, origin=file)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        shell = self._shell
        module.__file__ = module.__spec__.origin
        vars(module)["get_ipython"] = shell.get_ipython
        outer, shell.user_ns = shell.user_ns, vars(module)
        try:
            for name, source in self._cells(module.__spec__.origin):
                shell.compile.get_code_name = lambda *args, name=name: name
                code = shell.transform_cell(source)
                exec(compile(code, shell.compile.cache(code), "exec", dont_inherit=True), vars(module))
        finally:
            shell.user_ns = outer


def _stop_cell() -> None:
    raise _CellStopped


def run(session: Session, path: str) -> None:
    path = os.path.abspath(path)
    os.chdir(os.path.dirname(path))  # as Jupyter does
    sys.path.insert(0, os.getcwd())
    sys.argv = [""]
    runner = _Runner(session)
    sys.meta_path.append(runner)
    if session.observer:
        session.observer.stop = _stop_cell
    runner.run(path)
