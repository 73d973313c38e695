"""Runs a plan's program in this process, and ends the process."""

from __future__ import annotations

import atexit
import dataclasses
import importlib
import os
import sys
import threading
import traceback
import weakref
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from depinplace.protocol import folder as run_folder
from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.programs import Entry, Guess, ListModules, Notebook, Script
from depinplace.protocol.run import Plan
from depinplace.runtime.overlay import loading
from depinplace.runtime.session import Session

_OWN_FILES = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def main() -> NoReturn:
    plan: Plan = run_folder.load(Path(os.environ[run_folder.PLAN_VARIABLE]))
    sys.argv = [getattr(plan.program, "path", "")]
    if isinstance(plan.program, Script):
        sys.argv += plan.program.arguments
    session = Session(plan)
    session.start()
    status = 0
    try:
        _run_program(session)
    except CannotCheck as error:
        session.fail(str(error))
    except SystemExit as leaving:
        status = _exit_status(leaving.code)
    except BaseException as error:
        status = 1
        _print_traceback(error)
    # What the interpreter does at its end, without the half second that it takes to unload torch.
    threading._shutdown()  # type: ignore[attr-defined]
    _skip_torch_finalizers()
    atexit._run_exitfuncs()
    session.leave(status)


def _exit_status(code: object) -> int:
    if code is None:
        return 0
    if isinstance(code, int):
        return code
    print(code, file=sys.stderr)
    return 1


def _skip_torch_finalizers() -> None:
    """They only unregister operators, one by one."""
    for finalizer, info in vars(weakref.finalize)["_registry"].copy().items():
        if getattr(info.func, "__module__", "") == "torch.library":
            finalizer.atexit = False


def _run_program(session: Session) -> None:
    session.watch_variables()
    match session.plan.program:
        case Script(path):
            _run_script(session, path)
        case Notebook(path):
            _run_notebook(session, path)
        case _:
            _run_model(session)


def _run_script(session: Session, path: str) -> None:
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    session.outcome.process.files.add(os.path.realpath(path))
    main = sys.modules["__main__"] = ModuleType("__main__")
    loading.run_as_main(path, vars(main))


def _run_notebook(session: Session, path: str) -> None:
    try:
        from depinplace.runtime.programs import notebook
    except ModuleNotFoundError as error:
        raise CannotCheck(
            f"Notebooks need {error.name} where they run. Run: {sys.executable} -m pip install ipython"
        ) from None
    importlib.import_module("torch")  # the cells are steered through the observer
    notebook.run(session, path)


def _run_model(session: Session) -> None:
    importlib.import_module("torch")  # by itself first, so that an old one is named as such
    from depinplace.runtime import inputs
    from depinplace.runtime.programs import entry, importing

    try:
        match program := session.plan.program:
            case Entry():
                entry.run(session, program)
            case Guess(wanted):
                recipe = entry.guess(session, wanted)
                session.outcome.answer = dataclasses.replace(wanted, init=recipe.init, inputs=recipe.inputs)
            case ListModules(path):
                module = importing.import_target(path, session.plan.roots)
                session.outcome.answer = importing.module_classes(module)
    except (inputs.GuessError, inputs.SpecError) as error:
        raise CannotCheck(str(error)) from None


def _print_traceback(error: BaseException) -> None:
    """The user's traceback, without the frames of depinplace, IPython and the import system."""
    summary = traceback.TracebackException.from_exception(error)
    hidden = (_OWN_FILES, "<frozen ", *getattr(sys.modules.get("IPython"), "__path__", ()))

    def is_shown(frame: traceback.FrameSummary) -> bool:
        return not frame.filename.startswith(hidden) and "importlib" not in frame.filename

    link: traceback.TracebackException | None = summary
    while link is not None:
        link.stack[:] = filter(is_shown, link.stack)
        link = link.__cause__ or link.__context__
    print("".join(summary.format()), file=sys.stderr, end="")
