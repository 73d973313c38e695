"""One process's part in a run: sets up its view of the files, and watches torch once that is imported."""

from __future__ import annotations

import atexit
import os
import re
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from depinplace.protocol import folder as run_folder
from depinplace.protocol.control import Extent
from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.run import Outcome, Plan
from depinplace.protocol.sandbox import Sandbox
from depinplace.runtime.control import loops, variables
from depinplace.runtime.overlay import loading, renaming
from depinplace.runtime.participant import Participant
from depinplace.runtime.python.patches import after_import, wrapped

if TYPE_CHECKING:
    from depinplace.runtime.observer import Observer

_OLDEST_TORCH = (2, 3)


class Session(Participant):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.observer: Observer | None = None
        self._stack = ExitStack()  # never closed: the patches last as long as the process

    def start(self) -> None:
        enter = self._stack.enter_context
        self._set_up_files()
        enter(loading.from_source(self.sites, lambda path: self.outcome.process.files.add(path)))
        if self.plan.cuts_loops:
            enter(loops.with_counters(self.sites))
        enter(after_import("torch", self._watch_torch))
        enter(wrapped(os, "_exit", self._exit))
        atexit.register(self.finish)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)
        if self.plan.owner and os.name == "posix":
            threading.Thread(
                target=_die_with, args=(self.plan.owner,), name="depinplace", daemon=True
            ).start()

    def watch_variables(self) -> None:
        """In a fork that has imported torch before the program could set them."""

        def on_import(changed: dict[str, str]) -> None:
            self.outcome.process.is_before_torch = False
            if changed:  # the tool starts the run again
                self.outcome.process.early_variables = changed
                self.leave(0)

        if self.plan.preloaded:
            self.outcome.process.is_before_torch = True
            variables.before_first_import(self.plan.preloaded, on_import)

    def _set_up_files(self) -> None:
        sandbox = self.plan.sandbox
        if sandbox in (Sandbox.OVERLAY, Sandbox.LANDLOCK):
            self._stack.enter_context(renaming.by_copying())
        has_edits = os.path.exists(os.path.join(self.plan.folder, "files"))
        if sandbox.needs_python_view or (sandbox is Sandbox.NONE and has_edits):
            from depinplace.runtime.overlay import view

            self._stack.enter_context(view.installed(self.plan))

    def _watch_torch(self, torch: Any) -> None:
        try:
            from depinplace.runtime.observer import Observer

            observer = Observer(self)
            self._stack.enter_context(observer.watching())
            self.observer = observer
        except Exception as error:  # a private interface differs, which is no fault of the program
            self.fail(_unsupported(str(torch.__version__), error))

    def _forked(self) -> None:
        self._lock = threading.RLock()
        parent = self.outcome.extent
        extent = Extent(in_place_lines=parent.in_place_lines, units=parent.units, updates=parent.updates)
        vars(self.outcome).update(vars(Outcome(extent=extent)))
        if self.observer:
            self.observer.forked()

    def _fill_in(self) -> None:
        if self.observer:
            self.observer.fill_in()

    def _close(self) -> None:
        self.outcome.process.raised = hasattr(sys, "last_value")
        if self.observer:
            self.observer.close()

    def _exit(self, original: Any, status: int) -> None:
        """multiprocessing's children end here, and run no exit handlers."""
        try:
            self.finish()
        except Exception:
            status = 1
            sys.excepthook(*sys.exc_info())
        original(status)


def _unsupported(version: str, error: Exception) -> str:
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if numbers < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        return f"{sys.executable} has torch {version}, and depinplace needs {oldest} or newer."
    if isinstance(error, CannotCheck):
        return str(error)
    return f"depinplace cannot watch torch {version}: {error!r}. See docs/versions.md."


def _die_with(owner: int) -> None:
    with suppress(OSError):
        while True:
            os.kill(owner, 0)
            time.sleep(0.5)
    os.killpg(0, 9)


def join(plan_path: str) -> None:
    """For a Python process that a command, or the program itself, has started."""
    with suppress(FileNotFoundError):  # a process that outlived its run
        plan: Plan = run_folder.load(Path(plan_path))
        session = Session(plan)
        script = getattr(sys, "argv", [""])[0]
        if os.path.isfile(script) and (unit := session.sites.units[script]):
            session.outcome.process.files.add(unit.path)
            if plan.cuts_loops or (plan.replay and unit in plan.replay.origins):
                loading.take_over_script(script)
        session.start()
