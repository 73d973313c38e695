"""What one process of a run tells the tool: its name, what it has seen so far, and how it ended."""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from depinplace.protocol import folder as run_folder
from depinplace.protocol.run import Outcome, Plan
from depinplace.runtime.python.sites import Sites

_PEER_WAIT = 10.0


class Participant:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.sites = Sites(plan.roots, plan.libraries)
        self.outcome = Outcome()
        self._lock = threading.RLock()
        self._command = " ".join(sys.argv)

    def _fill_in(self) -> None:
        """Brings the outcome up to date before it is published."""

    def _close(self) -> None:
        """Completes the outcome as the process ends."""

    def label(self) -> str:
        """Claims a name that the matching process of another run will claim too."""
        process = self.outcome.process
        with self._lock:
            if not process.label:
                process.is_child = bool(multiprocessing.current_process()._identity)
                process.label = self._claim(self._role())
            return process.label

    def _role(self) -> str:
        """A digest of what tells this process from the others of its run."""
        child = multiprocessing.current_process()._identity
        command = "" if child else self._command.replace(self.plan.folder, "")
        marks = command, child, os.environ.get("RANK"), os.environ.get("PYTEST_XDIST_WORKER")
        return hashlib.sha256(ascii(marks).encode()).hexdigest()[:12]

    def _claim(self, role: str) -> str:
        """Processes with the same role are numbered in the order in which they come."""
        number = 0
        while True:
            with suppress(FileExistsError):
                Path(self.plan.folder, f"{role}-{number}.claim").touch(exist_ok=False)
                return f"{role}-{number}"
            number += 1

    def publish(self) -> None:
        """Also called while the program runs, so that a process that is killed has told what it found."""
        with self._lock:
            self._fill_in()
            run_folder.store(self.outcome, Path(self.plan.folder, f"{os.getpid()}.outcome"))

    def finish(self) -> None:
        with self._lock:
            if not self.outcome.process.finished:
                self.outcome.process.finished = True
                self._close()
                self.publish()

    def fail(self, message: str) -> NoReturn:
        self.outcome.process.error = message
        self.leave(2)

    def leave(self, status: int) -> NoReturn:
        self.finish()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        os._exit(status)

    def leave_with_peers(self, peers: int) -> NoReturn:
        """A rank that left at once could cut off the last message to a slower one."""
        self.finish()
        Path(self.plan.folder, f"{os.getpid()}.stopped").touch()
        deadline = time.monotonic() + _PEER_WAIT
        while len(list(Path(self.plan.folder).glob("*.stopped"))) < peers and time.monotonic() < deadline:
            time.sleep(0.02)
        self.leave(0)
