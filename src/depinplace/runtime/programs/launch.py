"""Runs a plan's program in this process, and ends the process."""

from __future__ import annotations

import atexit
import dataclasses
import os
import sys
import threading
import traceback
import weakref
from types import ModuleType
from typing import NoReturn

from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.programs import Entry, Guess, ListModules, Notebook, Script
from depinplace.protocol.run import Plan
from depinplace.runtime.overlay import loading
from depinplace.runtime.session import Session

_OWN_FILES = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def run(plan: Plan) -> NoReturn:
    sys.argv = [getattr(plan.program, "path", "")]
    session = Session(plan)
    session.start()
    status = 0
    try:
        _run_program(session)
    except CannotCheck as error:
        session.fail(str(error))
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        if status and not isinstance(leaving.code, int):
            print(leaving.code, file=sys.stderr)
    except BaseException as error:
        status = 1
        _print_traceback(error)
    # What the interpreter does at its end, without the half second that it takes to unload torch.
    threading._shutdown()  # type: ignore[attr-defined]
    _skip_torch_finalizers()
    atexit._run_exitfuncs()
    session.leave(status)


def _skip_torch_finalizers() -> None:
    """They only unregister operators, one by one."""
    for finalizer, info in list(vars(weakref.finalize)["_registry"].items()):
        if getattr(info.func, "__module__", "") == "torch.library":
            finalizer.atexit = False


def _run_program(session: Session) -> None:
    from depinplace.runtime import inputs
    from depinplace.runtime.programs import entry, importing

    try:
        match program := session.plan.program:
            case Script(path):
                sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
                session.outcome.process.files.add(os.path.realpath(path))
                main = sys.modules["__main__"] = ModuleType("__main__")
                loading.run_as_main(path, vars(main))
            case Notebook(path):
                from depinplace.runtime.programs import notebook

                notebook.run(session, path)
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
    link: traceback.TracebackException | None = summary
    while link is not None:
        frames = (
            f for f in link.stack if not f.filename.startswith(hidden) and "importlib" not in f.filename
        )
        link.stack[:] = frames
        link = link.__cause__ or link.__context__
    print("".join(summary.format()), file=sys.stderr, end="")
