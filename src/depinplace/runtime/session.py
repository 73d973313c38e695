"""One process's part in a run: contains its files from the start, and watches torch once that is imported."""

from __future__ import annotations

import atexit
import functools
import os
import re
import subprocess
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
from depinplace.runtime.overlay import library_files, loading
from depinplace.runtime.overlay.files import Files
from depinplace.runtime.overlay.redirects import Redirects
from depinplace.runtime.overlay.shadow import Shadow
from depinplace.runtime.participant import Participant
from depinplace.runtime.python import sites
from depinplace.runtime.python.patches import after_import, wrapped

if TYPE_CHECKING:
    from depinplace.runtime.observer import Observer

# Python joins the run. The others are what libraries ask about the machine, and their compilers.
_LEAVES_NO_FILES = re.compile(
    r"python.*|uname|file|lscpu|ldconfig|nvidia-smi|git|objdump|ld|nvcc|ptxas|(gc|c)c|[gc]\+\+"
)


class Session(Participant):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.observer: Observer | None = None
        self._stack = ExitStack()  # never closed: the patches last as long as the process

    def start(self) -> None:
        enter = self._stack.enter_context
        self._register()
        unchanged = () if self.plan.libraries else sites.library_folders()
        redirects = Redirects(Shadow(self.plan.folder, self.plan.roots), unchanged)
        enter(redirects.stack)
        Files(redirects).install()
        library_files.install(redirects)
        enter(loading.from_source(self.sites, lambda path: self.outcome.process.files.add(path)))
        enter(after_import("torch", self._watch_torch))
        enter(wrapped(os, "_exit", self._exit))
        atexit.register(self.finish)
        enter(wrapped(subprocess.Popen, "__init__", self._popen))
        for name in filter(functools.partial(hasattr, os), ("system", "forkpty")):
            enter(wrapped(os, name, self._launch))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)
        threading.Thread(target=self._die_with_owner, name="depinplace", daemon=True).start()

    def _register(self) -> None:
        """torchrun starts its workers in sessions of their own, out of reach of the process group."""
        Path(self.plan.folder, f"{os.getpid()}.pid").touch()

    def _launch(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.outcome.process.started_programs = True
        return original(*args, **kwargs)

    def _popen(self, original: Any, process: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
        program = args if isinstance(args, str | bytes | os.PathLike) else next(iter(args := list(args)), "")
        if kwargs.get("shell") or not _LEAVES_NO_FILES.fullmatch(os.path.basename(os.fsdecode(program))):
            self.outcome.process.started_programs = True
        original(process, args, *rest, **kwargs)

    def _die_with_owner(self) -> None:
        if os.name != "posix":
            return
        with suppress(OSError):
            while True:
                os.kill(self.plan.owner, 0)
                time.sleep(0.5)
        os.killpg(0, 9)

    def _watch_torch(self, torch: Any) -> None:
        try:
            from depinplace.runtime.observer import Observer

            observer = Observer(self)
            self._stack.enter_context(observer.watching())
            self.observer = observer
        except CannotCheck as error:
            self.fail(str(error))
        except Exception as error:  # a private interface has changed, which is no fault of the program
            self.fail(f"depinplace cannot watch torch {torch.__version__}: {error!r}. See docs/limits.md.")

    def _forked(self) -> None:
        self._lock = threading.RLock()
        extent = Extent(in_place_lines=self.outcome.extent.in_place_lines)
        vars(self.outcome).update(vars(Outcome(extent=extent)))
        if self.observer:
            self.observer.forked()

    def _fill_in(self) -> None:
        if self.observer:
            self.observer.fill_in()

    def _close(self) -> None:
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


def join(plan_path: str) -> None:
    """For a Python process that a command, or the program itself, has started."""
    with suppress(FileNotFoundError):  # a process that outlived its run
        plan: Plan = run_folder.load(Path(plan_path))
        session = Session(plan)
        script = sys.argv[0] if getattr(sys, "argv", None) else ""
        if os.path.isfile(script) and (unit := session.sites.units[script]):
            session.outcome.process.files.add(unit.path)
            if plan.replay and unit in plan.replay.origins:
                loading.take_over_script(script)
        session.start()
