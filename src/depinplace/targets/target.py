"""What to run, from the words on a command line or a table in the settings."""

from __future__ import annotations

import ast
import importlib.util
import math
import os
import shlex
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from depinplace.protocol.control import Budget
from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.programs import Command, Entry, Notebook, Script, is_notebook
from depinplace.protocol.run import Plan
from depinplace.sources.documents import Documents, display
from depinplace.sources.roots import project_root
from depinplace.targets import interpreters
from depinplace.targets.preloading import FOR_NOTEBOOKS, preloadable

DEFAULT_TIMEOUT = 600.0
BUDGET = Budget(seconds=60.0, passes=20_000)  # for finding a fault


@dataclass(frozen=True)
class Request:
    """A target and its options. None means "not given", so that flags can override settings."""

    path: str | None = None
    command: tuple[str, ...] | None = None
    entry: str | None = None
    init: str | None = None
    inputs: tuple[str, ...] | None = None
    reference: str | None = None
    steps: int | Literal["all"] | None = None
    seed: int | None = None
    device: str | None = None
    eval: bool | None = None
    input_grad: bool | None = None
    timeout: float | None = None
    also: tuple[str, ...] | None = None
    python: str | None = None
    sandbox: bool | None = None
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
    python: str = sys.executable

    @property
    def timeout(self) -> float:
        if self.request.steps == "all":
            return self.request.timeout or math.inf
        return self.request.timeout or DEFAULT_TIMEOUT

    @property
    def programs(self) -> str | None:
        """In another environment: the folder where `python`, `pytest` and `torchrun` are looked for first."""
        if self.request.python or self.python != sys.executable:
            return os.path.dirname(self.python)
        return None


def entry_of(request: Request, name: str) -> Entry:
    input_grad = request.input_grad is not False
    return Entry(request.path or "", name, request.init, request.inputs or (), bool(request.eval), input_grad)


def resolve(request: Request, folder: str, documents: Documents) -> Target:
    _check_options(request)
    script = Script(request.path or "", request.arguments or ())
    plan = _with_length(Plan(script, (), request.seed or 0, device=request.device), request)
    python = interpreters.choose(request.python, folder)
    target = _with_root(Target(name_of(request, folder), plan, folder, request, python=python), Path(folder))
    if request.command:
        return _command(target, request.command)
    target = _file(target, documents)
    if request.arguments:  # they are for the script, so its modules are not tried one by one
        return replace(target, defines_classes=False)
    return target


def name_of(request: Request, folder: str) -> str:
    if request.command:
        return shlex.join(request.command)
    name = request.path or ""
    file = os.path.join(folder, name)
    if os.path.exists(file):
        name = display(os.path.abspath(file))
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
    if isinstance(request.steps, str) and request.steps != "all":
        raise CannotCheck(f"--steps takes a number or 'all', not {request.steps!r}.")
    for limit in (request.steps, request.timeout):
        if isinstance(limit, int | float) and not limit > 0:
            raise CannotCheck("--steps and --timeout must be positive.")
    if abs(request.seed or 0) >= 2**63:
        raise CannotCheck("--seed has to fit in 64 bits.")


def parse_steps(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:
        return text


def _with_length(plan: Plan, request: Request) -> Plan:
    if request.steps == "all":
        return plan
    if request.steps:
        return replace(plan, steps=request.steps)
    # The rest of the time limit is for the start, and for what comes after the last stop.
    seconds = min(BUDGET.seconds, (request.timeout or DEFAULT_TIMEOUT) / 3)
    return replace(plan, budget=BUDGET._replace(seconds=seconds))


def _with_root(target: Target, folder: Path) -> Target:
    roots = dict.fromkeys([*target.plan.roots, project_root(folder)])
    return replace(target, plan=replace(target.plan, roots=tuple(roots)))


def _command(target: Target, argv: tuple[str, ...]) -> Target:
    name, *arguments = argv
    if name in ("python", "python3") and target.request.python:
        name = target.python
    places = ["", target.folder, *filter(None, [target.programs])]
    if not any(shutil.which(os.path.join(place, name)) for place in places):
        raise CannotCheck(f"Command not found: {name}")
    for word in argv:
        file = os.path.join(target.folder, word)
        if word.endswith(".py") and os.path.isfile(file):
            target = _with_root(target, Path(file).resolve().parent)
    return replace(target, plan=replace(target.plan, program=Command((name, *arguments))))


def _file(target: Target, documents: Documents) -> Target:
    """A script, a notebook, or an entry in a file or a module."""
    request = target.request
    given = request.path or ""
    file = Path(target.folder, given).resolve()
    if request.entry:
        target = replace(target, plan=replace(target.plan, program=entry_of(request, request.entry)))
    if not file.is_file():
        _require_module_name(request, file)
        return target
    target = _with_root(target, file.parent)
    document = documents[str(file)]
    if is_notebook(file.name):
        return _notebook(target)
    tree = document.syntax()
    beside = os.path.dirname(os.path.join(target.folder, given))
    return replace(
        target,
        preload=preloadable(tree, [target.folder, *target.plan.roots, beside], is_script=not request.entry),
        only_defines=not any(map(_may_train, tree.body)),
        defines_classes=any(isinstance(statement, ast.ClassDef) for statement in tree.body),
    )


def _require_module_name(request: Request, file: Path) -> None:
    given = request.path or ""
    if file.is_dir() and not (request.entry and given.isidentifier()):
        raise CannotCheck(f"{given} is a folder. Name a file, or give a command after --.")
    is_dotted_name = all(map(str.isidentifier, given.split("."))) and not given.endswith(".py")
    if not (request.entry and is_dotted_name):
        raise CannotCheck(f"No such file: {given}")


def _notebook(target: Target) -> Target:
    if target.request.entry:
        raise CannotCheck("A notebook runs from its first cell to its last. Leave out --entry.")
    # Another environment says so as the run starts.
    if target.python == sys.executable and not importlib.util.find_spec("IPython"):
        raise CannotCheck(
            "Notebooks need IPython. Install depinplace with its `notebook` extra, or run: pip install ipython"
        )
    plan = replace(target.plan, program=Notebook(target.request.path or ""))
    return replace(target, plan=plan, preload=FOR_NOTEBOOKS)


def _may_train(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef):
        return False
    return any(isinstance(node, ast.Call) for node in ast.walk(statement))
