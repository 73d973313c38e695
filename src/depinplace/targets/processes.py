"""The first process of a run. Where there is no server to start and end it, the tool does that itself."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from pathlib import Path

from depinplace.protocol import folder as run_folder
from depinplace.protocol.errors import CannotCheck

_SECONDS_TO_DIE = 30


class Running:
    """`wait` blocks until there is an exit status, and `kill` ends every process of the run."""

    def __init__(self, wait: Callable[[], int], kill: Callable[[], None]) -> None:
        self._kill = kill
        self._status: futures.Future[int] = futures.Future()
        threading.Thread(target=self._wait, args=(wait,), daemon=True).start()

    def _wait(self, wait: Callable[[], int]) -> None:
        try:
            self._status.set_result(wait())
        except Exception as error:
            self._status.set_exception(error)

    def status(self, seconds: float) -> int | None:
        """None if it is still running after that time."""
        with suppress(futures.TimeoutError):
            return self._status.result(seconds)
        return None

    def end(self) -> None:
        self._kill()
        futures.wait([self._status], _SECONDS_TO_DIE)


def start(argv: Sequence[str], cwd: str, folder: Path, variables: Mapping[str, str]) -> Running:
    with open(folder / run_folder.LOG, "ab") as log:
        try:
            process = subprocess.Popen(
                argv,
                cwd=cwd,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            raise CannotCheck(f"Cannot start {argv[0]}: {error.strerror}.") from None
    return Running(process.wait, lambda: _kill_all(process, variables[run_folder.PLAN_VARIABLE]))


def _kill_all(first: subprocess.Popen[bytes], plan: str) -> None:
    """A process that has left the session and lost its parent still has the run's variable."""
    import psutil

    doomed = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(run_folder.PLAN_VARIABLE) == plan:
                doomed += [process, *process.children(recursive=True)]
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(first.pid, signal.SIGKILL)
    for process in doomed:
        with suppress(psutil.Error):
            process.kill()
