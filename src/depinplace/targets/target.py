"""What to run, from the words on a command line or a table in the settings."""

from __future__ import annotations

import ast
import importlib.util
import os
import shlex
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.programs import Command, Entry, Notebook, Program, Script, is_notebook
from depinplace.protocol.run import Plan
from depinplace.sources.documents import Documents, display
from depinplace.targets.preloading import FOR_NOTEBOOKS, preloadable

DEFAULT_TIMEOUT = 600.0
_PROJECT_MARKERS = (".git", "pyproject.toml", "setup.py", "setup.cfg")


@dataclass(frozen=True)
class Request:
    """A target and its options. None means "not given", so that flags can override settings."""

    path: str | None = None
    command: tuple[str, ...] | None = None
    entry: str | None = None
    init: str | None = None
    inputs: tuple[str, ...] | None = None
    reference: str | None = None
    steps: int | None = None
    seed: int | None = None
    device: str | None = None
    eval: bool | None = None
    input_grad: bool | None = None
    timeout: float | None = None
    also: tuple[str, ...] | None = None
    arguments: tuple[str, ...] | None = None  # of a script
    variant: str | None = None  # the `--also` that changed an entry's flags


@dataclass(frozen=True)
class Target:
    name: str
    plan: Plan
    folder: str  # the working directory of its runs
    request: Request
    preload: tuple[str, ...] = ()  # import statements that may run once, ahead of all runs
    only_defines: bool = False  # a file that runs nothing by itself
    defines_classes: bool = False

    @property
    def timeout(self) -> float:
        return self.request.timeout or DEFAULT_TIMEOUT


def entry_of(request: Request, name: str) -> Entry:
    input_grad = request.input_grad is not False
    return Entry(request.path or "", name, request.init, request.inputs or (), bool(request.eval), input_grad)


def resolve(request: Request, folder: str, documents: Documents) -> Target:
    _check_options(request)
    name = name_of(request, folder)
    if request.arguments:
        if not Path(folder, request.path or "").is_file():
            raise CannotCheck(f"No such file: {request.path}")
        request = replace(
            request, path=None, command=(sys.executable, request.path or "", *request.arguments)
        )
    roots = [_project_root(Path(folder))]
    program: Program
    tree = ast.Module([], [])
    if request.command:
        if not shutil.which(request.command[0]) and not shutil.which(
            os.path.join(folder, request.command[0])
        ):
            raise CannotCheck(f"Command not found: {request.command[0]}")
        program = Command(request.command)
        named = (Path(folder, word) for word in request.command if word.endswith(".py"))
        roots += [_project_root(file.resolve().parent) for file in named if os.path.isfile(file)]
    else:
        given = request.path or ""
        file = Path(folder, given).resolve()
        program = entry_of(request, request.entry) if request.entry else Script(given)
        if file.is_file():
            roots.append(_project_root(file.parent))
            document = documents[str(file)]
            if is_notebook(file.name):
                program = _notebook(request)
            else:
                tree = document.syntax()
        elif file.is_dir() and not (request.entry and given.isidentifier()):
            raise CannotCheck(f"{given} is a folder. Name a file, or give a command after --.")
        elif not request.entry or given.endswith(".py") or not all(map(str.isidentifier, given.split("."))):
            raise CannotCheck(f"No such file: {given}")
    plan = Plan(program, tuple(dict.fromkeys(roots)), request.seed or 0, request.steps, request.device)
    beside = os.path.dirname(os.path.join(folder, request.path or ""))
    return Target(
        name,
        plan,
        folder,
        request,
        FOR_NOTEBOOKS
        if isinstance(program, Notebook)
        else preloadable(tree, [folder, *roots, beside], not request.entry),
        only_defines=not any(map(_may_train, tree.body)),
        defines_classes=any(isinstance(statement, ast.ClassDef) for statement in tree.body),
    )


def name_of(request: Request, folder: str) -> str:
    if request.command:
        return shlex.join(request.command)
    file = os.path.join(folder, request.path or "")
    name = display(os.path.abspath(file)) if os.path.exists(file) else request.path or ""
    if request.arguments:
        return f"{name} -- {shlex.join(request.arguments)}"
    if request.variant:
        return f"{name} --entry {request.entry} ({request.variant})"
    if request.entry:
        return f"{name} --entry {request.entry}"
    return name


def _check_options(request: Request) -> None:
    if request.command and (request.path or request.entry):
        raise CannotCheck("Give either a file (with --entry, if any) or a command, not both.")
    if not request.entry and (request.init is not None or request.inputs or request.reference):
        raise CannotCheck("--init, --input and --reference describe one model. Name it with --entry.")
    if (request.steps is not None and request.steps < 1) or (
        request.timeout is not None and request.timeout <= 0
    ):
        raise CannotCheck("--steps and --timeout must be positive.")


def _notebook(request: Request) -> Notebook:
    if request.entry:
        raise CannotCheck("A notebook runs from its first cell to its last. Leave out --entry.")
    if missing := [name for name in ("IPython", "nbformat") if not importlib.util.find_spec(name)]:
        raise CannotCheck(
            f"Notebooks need {' and '.join(missing)}. Install depinplace with its `notebook` extra, "
            "or run: pip install ipython nbformat"
        )
    return Notebook(request.path or "")


def _project_root(start: Path) -> str:
    """The repository, else the outermost package's folder, else the folder itself."""
    start = start.resolve()
    folders = [
        folder for folder in (start, *start.parents) if folder not in (Path.home(), Path(start.anchor))
    ]
    for marker in _PROJECT_MARKERS:
        if root := next((folder for folder in folders if (folder / marker).exists()), None):
            return str(root)
    while (start / "__init__.py").is_file() and start != start.parent:
        start = start.parent
    return str(start)


def _may_train(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef):
        return False
    return any(isinstance(node, ast.Call) for node in ast.walk(statement))
